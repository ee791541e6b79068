"""Writes the function that walks a tape. `runtime/tape.py` lays out what it reads."""

from __future__ import annotations

from dataclasses import dataclass

from mindrt_cpu.native.codegen import INT64, UINT8, Code, Index, Pointer, Value
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.pool import Share, Work
from mindrt_cpu.native.program import PLANNING
from mindrt_cpu.native.status import release_gil, should_stop, status_after, take_gil
from mindrt_cpu.runtime.tape import Machinery
from mindrt_cpu.runtime.words import NO_ARRAY, Header, Loop, Status


def machinery(compiler: Compiler) -> Machinery:
    return Machinery(compiler.routine(_Walk()), compiler.routine(Work()))


@dataclass(frozen=True)
class _Walk:
    """`(header)`, called with the GIL held. Returns 0, or after a fault its site."""

    def emit(self, k: Code) -> None:
        header = k.pointer(k.parameters(1)[0], INT64)
        status = status_after(k, header[Header.SCRATCH])
        status[Status.SITE] = 0
        status[Status.CHECK] = header[Header.CHECK]
        status[Status.CHECK_INTERVAL] = header[Header.CHECK_INTERVAL]
        release_gil(k, status)
        walks_again = k.variable(1)
        with k.loop_while(lambda: walks_again.differs(0)):
            self._walk_once(k, header, status)
            walks_again.set(k.index(0))
            with k.when(header[Header.LOOP].differs(0) & status[Status.SITE].equals(0)):
                walks_again.set(self._end_trip(k, header))
        take_gil(k, status)
        header[Header.FAULT_VALUE] = status[Status.VALUE]
        k.give(status[Status.SITE])

    def _walk_once(self, k: Code, header: Pointer, status: Pointer) -> None:
        table = k.pointer(header[Header.TABLE], INT64)
        cursor = k.variable(0)
        with k.loop_while(lambda: table[cursor].differs(0) & status[Status.SITE].equals(0)):
            header[Header.CURSOR] = cursor
            entry = table + cursor
            with k.loop(0, entry[1]) as place:
                status[place + Status.ARGUMENTS] = self._argument(k, entry + 2 + place * 3, header)
            self._run_kernel(k, entry[0], header, status)
            cursor += 2 + entry[1] * 3

    @staticmethod
    def _run_kernel(k: Code, function: Value, header: Pointer, status: Pointer) -> None:
        arguments = status + Status.ARGUMENTS
        threads = header[Header.THREADS]
        scratch = header[Header.SCRATCH]
        status[Status.STAGE] = 0
        status[Status.STAGES] = 1
        with k.loop_while(lambda: (status[Status.STAGE] < status[Status.STAGES]) & status[Status.SITE].equals(0)):
            chunks = k.call(function, arguments, PLANNING, threads, scratch, status)
            with k.when(chunks > 0):
                k.call(Share(), header[Header.POOL], function, arguments, chunks, threads, scratch, status)
            should_stop(k, status, scratch)
            status[Status.STAGE] += 1

    @staticmethod
    def _argument(k: Code, terms: Pointer, header: Pointer) -> Value:
        word = k.variable(terms[0] + k.pointer(header[Header.SIZES], INT64)[terms[1]])
        with k.when(terms[2].differs(NO_ARRAY)):
            word += _elements(k, header, terms[2])
        return word

    @staticmethod
    def _end_trip(k: Code, header: Pointer) -> Value:
        """Pass a trip's results on to the next. Gives 0 if there is none."""
        loop = k.pointer(header[Header.LOOP], INT64)
        objects = k.pointer(header[Header.OBJECTS], INT64)
        loop[Loop.GOES_ON] = k.pointer(_elements(k, header, loop[Loop.CONDITION]), UINT8)[0].to(INT64)
        with k.loop(0, loop[Loop.COPIES]) as number:
            source, target, size, advance = (loop[number * 4 + len(Loop) + word] for word in range(4))
            start = _elements(k, header, target) + advance * loop[Loop.MADE]
            k.call_symbol(
                "memcpy", INT64, k.pointer(start, UINT8), k.pointer(_elements(k, header, source), UINT8), size
            )
        with k.loop(0, loop[Loop.SWAPS]) as number:
            swap = loop + len(Loop) + loop[Loop.COPIES] * 4 + number * 2
            objects[swap[0]], objects[swap[1]] = objects[swap[1]], objects[swap[0]]
        k.pointer(_elements(k, header, 0), INT64)[0] += 1
        loop[Loop.MADE] += 1
        return (loop[Loop.GOES_ON].differs(0) & (loop[Loop.MADE] < loop[Loop.MOST])).to(INT64)


def _elements(k: Code, header: Pointer, number: Index) -> Value:
    """The address of the elements of one of the launch's arrays."""
    array = k.pointer(header[Header.OBJECTS], INT64)[number]
    return k.pointer(array, INT64)[header[Header.DATA_WORD]]
