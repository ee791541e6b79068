"""A sequence of kernels as a table of words, which native code walks with the GIL released.

The table never changes. Each argument in it is the sum of a constant, one of the shape's sizes and the address of one
of the launch's arrays, so a new shape costs one evaluation of the distinct sizes, and a launch one foreign call.
"""

from __future__ import annotations

import ctypes
import enum
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from mindrt.backend import Array, Dim
from mindrt_cpu.native.codegen import INT64, Code, Pointer, Value, clamp, minimum
from mindrt_cpu.native.jit import CompiledFunction, Compiler
from mindrt_cpu.native.pool import Share, Work
from mindrt_cpu.native.program import (
    MOST_ARGUMENTS,
    PLANNING,
    Argument,
    Buffer,
    Fault,
    Held,
    Passed,
    Program,
)
from mindrt_cpu.native.system_calls import now
from mindrt_cpu.runtime.pool import SCRATCH_BYTES, process_pool
from mindrt_cpu.runtime.system import Pages

_TURN_NANOSECONDS = 20_000_000
"""How often a walk returns to Python, where Ctrl-C, cancellation and deadlines are seen."""
_FIRST_BATCH = 32
"""Chunks for each thread before the first look at the clock. Most kernels have no more."""
_NO_ARRAY = -1
_DATA_WORD = object.__basicsize__ // 8
"""Where an ndarray keeps the address of its data. Every extension module compiles this in, so NumPy cannot move it."""


class _Frame(enum.IntEnum):
    """The words of one launch. After them come its arrays' `id`s: asking NumPy for an address takes a microsecond."""

    TABLE = 0
    SIZES = 1
    POOL = 2
    THREADS = 3
    SCRATCH = 4
    CURSOR = 5
    """The word of the table at which the next kernel starts."""
    CHUNK = 6
    BATCH = 7
    """How many chunks each thread gets between two looks at the clock."""
    FAULT = 8
    ARRAYS = FAULT + len(Fault)


@dataclass(frozen=True)
class _Walk:
    """`(frame)`: go on from the frame's cursor. Returns 1 at the end, and 0 after a fault or when its turn is over.

    For each kernel the table holds its function, its number of arguments, and three words for each. It ends with a 0.
    """

    def emit(self, k: Code) -> None:
        frame = k.pointer(k.parameters(1)[0], INT64)
        threads, scratch, fault = frame[_Frame.THREADS], frame[_Frame.SCRATCH], frame + _Frame.FAULT
        table, arguments = k.pointer(frame[_Frame.TABLE], INT64), k.stack(INT64, MOST_ARGUMENTS)
        end_of_turn = now(k) + _TURN_NANOSECONDS
        with k.loop_while(lambda: table[frame[_Frame.CURSOR]].differs(0)):
            entry = table + frame[_Frame.CURSOR]
            function, count = entry[0], entry[1]
            with k.loop(0, count) as place:
                arguments[place] = self._argument(k, entry + 2 + place * 3, frame)
            chunks = k.call(function, arguments, PLANNING, threads, scratch, fault)
            with k.loop_while(lambda: (frame[_Frame.CHUNK] < chunks) & fault[Fault.SITE].equals(0)):
                first, batch, began = frame[_Frame.CHUNK], frame[_Frame.BATCH], now(k)
                length = minimum(chunks - first, threads * batch)
                k.call(Share(), frame[_Frame.POOL], function, arguments, first, length, threads, scratch, fault)
                frame[_Frame.CHUNK] = first + length
                with k.when((first + length < chunks) & fault[Fault.SITE].equals(0)):
                    ended = now(k)
                    frame[_Frame.BATCH] = clamp(batch * _TURN_NANOSECONDS // (ended - began + 1), 2, 8 * batch)
                    with k.when(ended > end_of_turn):
                        k.give(0)
            with k.when(fault[Fault.SITE].differs(0)):
                k.give(0)
            frame[_Frame.CURSOR], frame[_Frame.CHUNK] = frame[_Frame.CURSOR] + 2 + count * 3, 0
            frame[_Frame.BATCH] = _FIRST_BATCH
            with k.when(now(k) > end_of_turn):
                k.give(0)
        k.give(1)

    @staticmethod
    def _argument(k: Code, terms: Pointer, frame: Pointer) -> Value:
        word = k.variable(terms[0] + k.pointer(frame[_Frame.SIZES], INT64)[terms[1]])
        with k.when(terms[2].differs(_NO_ARRAY)):
            word += k.pointer(frame[terms[2] + _Frame.ARRAYS], INT64)[_DATA_WORD]
        return word


@dataclass(frozen=True)
class Place:
    """Where a buffer lies: in which of a launch's arrays, and how many bytes in."""

    array: int
    offset: Dim = 0


@dataclass(frozen=True)
class Step:
    program: Program
    locate: Callable[[Buffer], Place | Held]


class TapeFault(Exception):
    """A kernel met a value that it cannot work with."""

    def __init__(self, step: int, site: int, value: int) -> None:
        super().__init__(step, site, value)
        self.step, self.site, self.value = step, site, value


def machinery(compiler: Compiler) -> tuple[CompiledFunction, CompiledFunction]:
    """The code that walks a tape and that of the pool's workers."""
    return compiler.routine(_Walk()), compiler.routine(Work())


class Tape:
    """Immutable, so any number of runs may walk it at once."""

    def __init__(self, steps: Iterable[Step], compiler: Compiler) -> None:
        self._programs: list[Program] = []
        self._held: list[Held] = []
        self._starts: list[int] = []
        self._table = array("q")
        places: dict[Dim, int] = {0: 0}

        def terms(argument: Argument | int, step: Step) -> tuple[int, int, int]:
            if isinstance(argument, Passed):
                return terms(argument.dim, step)
            found = step.locate(argument) if isinstance(argument, Buffer) else argument
            if isinstance(found, Held):
                self._held.append(found)
                return found.array.ctypes.data, 0, _NO_ARRAY
            place = found if isinstance(found, Place) else Place(_NO_ARRAY, found)
            if isinstance(place.offset, int):
                return place.offset, 0, place.array
            return 0, places.setdefault(place.offset, len(places)), place.array

        for step in steps:
            self._programs.append(step.program)
            self._starts.append(len(self._table))
            self._table.extend((step.program.function.address, len(step.program.arguments)))
            for argument in step.program.arguments:
                self._table.extend(terms(argument, step))
        self._table.append(0)
        self.dims = tuple(places)
        """The sizes whose values `run` needs."""
        self._walker, self._work = (it.mapped for it in machinery(compiler))
        self._walk = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self._walker.address)

    def run(self, sizes: array[int], arrays: Sequence[Array], threads: int, check: Callable[[], object]) -> None:
        """Run every kernel on `arrays`, which are dense. `check` is called now and then, and may raise to stop."""
        pool = process_pool()
        table, threads = self._table.buffer_info()[0], pool.enlist(threads, self._work)
        header = (table, sizes.buffer_info()[0], pool.address, threads, _caller.scratch.address, 0, 0, _FIRST_BATCH)
        frame = array("q", [*header, 0, 0, *map(id, arrays)])
        while not self._walk(frame.buffer_info()[0]):
            if site := frame[_Frame.FAULT + Fault.SITE]:
                raise TapeFault(self._starts.index(frame[_Frame.CURSOR]), site - 1, frame[_Frame.FAULT + Fault.VALUE])
            check()


class _Caller(threading.local):
    def __init__(self) -> None:
        self.scratch = Pages(SCRATCH_BYTES)


_caller = _Caller()
