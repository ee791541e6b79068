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
from mindrt_cpu.native.codegen import INT64, Code, Pointer, Value
from mindrt_cpu.native.jit import CompiledFunction, Compiler
from mindrt_cpu.native.pool import Share, Work
from mindrt_cpu.native.program import (
    PLANNING,
    Argument,
    Buffer,
    Held,
    Passed,
    Program,
)
from mindrt_cpu.native.status import LAUNCH_BYTES, Status, release_gil, should_stop, status_after, take_gil
from mindrt_cpu.runtime.pool import process_pool
from mindrt_cpu.runtime.system import Pages

_CHECK_NANOSECONDS = 20_000_000
"""How often a walk calls back into Python, where Ctrl-C, cancellation and deadlines are seen."""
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
    """The address of `LAUNCH_BYTES`."""
    CHECK = 5
    CHECK_INTERVAL = 6
    CURSOR = 7
    """The word of the table at which the latest kernel starts."""
    FAULT_VALUE = 8
    ARRAYS = 9


@dataclass(frozen=True)
class _Walk:
    """`(frame)`, called with the GIL held. Returns 0, or after a fault its site.

    For each kernel the table holds its function, its number of arguments, and three words for each. It ends with a 0.
    """

    def emit(self, k: Code) -> None:
        frame = k.pointer(k.parameters(1)[0], INT64)
        table = k.pointer(frame[_Frame.TABLE], INT64)
        status = status_after(k, frame[_Frame.SCRATCH])
        status[Status.SITE] = 0
        status[Status.CHECK] = frame[_Frame.CHECK]
        status[Status.CHECK_INTERVAL] = frame[_Frame.CHECK_INTERVAL]
        release_gil(k, status)
        cursor = k.variable(0)
        with k.loop_while(lambda: table[cursor].differs(0) & status[Status.SITE].equals(0)):
            frame[_Frame.CURSOR] = cursor
            entry = table + cursor
            with k.loop(0, entry[1]) as place:
                status[place + Status.ARGUMENTS] = self._argument(k, entry + 2 + place * 3, frame)
            self._run_kernel(k, entry[0], frame, status)
            cursor += 2 + entry[1] * 3
        take_gil(k, status)
        frame[_Frame.FAULT_VALUE] = status[Status.VALUE]
        k.give(status[Status.SITE])

    @staticmethod
    def _run_kernel(k: Code, function: Value, frame: Pointer, status: Pointer) -> None:
        arguments = status + Status.ARGUMENTS
        threads = frame[_Frame.THREADS]
        scratch = frame[_Frame.SCRATCH]
        status[Status.STAGE] = 0
        status[Status.STAGES] = 1
        with k.loop_while(lambda: (status[Status.STAGE] < status[Status.STAGES]) & status[Status.SITE].equals(0)):
            chunks = k.call(function, arguments, PLANNING, threads, scratch, status)
            with k.when(chunks > 0):
                k.call(Share(), frame[_Frame.POOL], function, arguments, chunks, threads, scratch, status)
            should_stop(k, status, scratch)
            status[Status.STAGE] += 1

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
        self._walk = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self._walker.address)

    def run(self, sizes: array[int], arrays: Sequence[Array], threads: int, check: Callable[[], object]) -> None:
        """Run every kernel on `arrays`, which are dense. `check` is called now and then, and may raise to stop."""
        pool = process_pool()
        threads = pool.enlist(threads, self._work)
        # `check` may run a signal handler that launches another tape, so this one keeps its pages to itself.
        spare = _caller.spare_pages
        pages = spare.pop() if spare else Pages(LAUNCH_BYTES)
        header = (self._table.buffer_info()[0], sizes.buffer_info()[0], pool.address, threads, pages.address)
        frame = array("q", [*header, id(check), _CHECK_NANOSECONDS, 0, 0, *map(id, arrays)])
        try:
            site = self._walk(frame.buffer_info()[0])
        finally:
            spare.append(pages)
        if site:
            raise TapeFault(self._starts.index(frame[_Frame.CURSOR]), site - 1, frame[_Frame.FAULT_VALUE])


class _Caller(threading.local):
    def __init__(self) -> None:
        self.spare_pages: list[Pages] = []


_caller = _Caller()
