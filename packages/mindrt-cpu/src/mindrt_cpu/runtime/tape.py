"""A sequence of kernels as a table of words, which native code walks with the GIL released.

The table never changes. Each argument in it is the sum of a constant, one of the shape's sizes and the address of one
of the launch's arrays, so a new shape costs one evaluation of the distinct sizes, and a launch one foreign call.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from mindrt.backend import Array, Dim, Origin, after_fork
from mindrt_cpu.runtime.pool import SCRATCH_BYTES, process_pool
from mindrt_cpu.runtime.system import Pages
from mindrt_cpu.runtime.words import LAUNCH_BYTES, NO_ARRAY, Header, Status

_CHECK_NANOSECONDS = 20_000_000
"""How often a walk calls back into Python, where Ctrl-C, cancellation and deadlines are seen."""
_DATA_WORD = object.__basicsize__ // 8
"""Where an ndarray keeps the address of its data. Every extension module compiles this in, so NumPy cannot move it."""
_TUPLE_ITEMS = tuple.__basicsize__
"""Where a tuple keeps the addresses of its items, which they compile in too."""
_fill_header = struct.Struct(f"{Header.LOOP + 1}q").pack_into


class Callee(Protocol):
    """A function of machine code, which stays where it is for as long as this object lives."""

    @property
    def symbol(self) -> str: ...

    @property
    def address(self) -> int: ...


class Machinery(NamedTuple):
    """The code that walks a tape, and that of the pool's workers."""

    walker: Callee
    worker: Callee


class Place(NamedTuple):
    """Where a buffer lies: in which of a launch's arrays, and how many bytes in."""

    array: int
    offset: Dim = 0


class Call(NamedTuple):
    """One kernel on a tape."""

    function: Callee
    arguments: tuple[Dim | Place | Array, ...]
    """An array is one that the kernel keeps, such as packed weights."""
    checks: Mapping[int, tuple[Dim, tuple[Origin, ...]]]
    """For each site at which it checks an index, the size of the axis and the nodes to blame."""

    def moved(self, locate: Callable[[int], Place | Array]) -> Call:
        """The same call on other arrays. `locate` says where each of its own lies now."""

        def move(place: Place) -> Place | Array:
            found = locate(place.array)
            return Place(found.array, found.offset + place.offset) if isinstance(found, Place) else found

        return self._replace(arguments=tuple(move(it) if isinstance(it, Place) else it for it in self.arguments))


class TapeFault(Exception):
    """A kernel met a value that it cannot work with."""

    def __init__(self, step: int, site: int, value: int) -> None:
        super().__init__(step, site, value)
        self.step = step
        self.site = site
        self.value = value


class Tape:
    """Immutable, so any number of runs may walk it at once.

    For each call the table holds its function, its number of arguments, and three words for each. It ends with a 0.
    """

    def __init__(self, calls: Iterable[Call], machinery: Machinery) -> None:
        self._calls = tuple(calls)
        self._machinery = machinery
        self._starts: list[int] = []
        self._table = table = array("q")
        places: dict[Dim, int] = {0: 0}
        for call in self._calls:
            self._starts.append(len(table))
            table.extend((call.function.address, len(call.arguments)))
            for argument in call.arguments:
                if isinstance(argument, np.ndarray):
                    table.extend((argument.__array_interface__["data"][0], 0, NO_ARRAY))
                    continue
                number, offset = argument if isinstance(argument, Place) else (NO_ARRAY, argument)
                if isinstance(offset, int):
                    table.extend((offset, 0, number))
                else:
                    table.extend((0, places.setdefault(offset, len(places)), number))
        table.append(0)
        self.dims = tuple(places)
        """The sizes whose values `run` needs."""
        self._address = table.buffer_info()[0]
        self._walk = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(machinery.walker.address)

    def run(
        self,
        sizes: array[int],
        arrays: tuple[Array | None, ...] | array[int],
        threads: int,
        check: Callable[[], object],
        loop: int = 0,
    ) -> None:
        """Run every kernel on `arrays`, which are dense. `check` is called now and then, and may raise to stop.

        With the address of a `loop`, it runs them trip after trip, and `arrays` are the `id`s that the trips exchange.
        """
        pool = process_pool()
        threads = pool.enlist(threads, self._machinery.worker)
        # `check` may run a signal handler that launches another tape, so this one keeps its memory to itself.
        spare = _caller.spare
        memory = spare.pop() if spare else _LaunchMemory()
        # Asking NumPy for an address takes a microsecond, so the walker reads those from the objects.
        objects = id(arrays) + _TUPLE_ITEMS if isinstance(arrays, tuple) else arrays.buffer_info()[0]
        header = memory.header
        _fill_header(
            header, 0, self._address, sizes.buffer_info()[0], objects, _DATA_WORD, pool.address, threads,
            memory.pages.address, id(check), _CHECK_NANOSECONDS, loop,
        )  # fmt: skip
        try:
            if site := self._walk(memory.address):
                raise TapeFault(self._starts.index(header[Header.CURSOR]), site - 1, header[Header.FAULT_VALUE])
        finally:
            spare.append(memory)


class _LaunchMemory:
    def __init__(self) -> None:
        self.pages = Pages(LAUNCH_BYTES)
        ctypes.memmove(self.pages.address + SCRATCH_BYTES + 8 * Status.KEY, os.urandom(8), 8)
        self.header = array("q", [0] * len(Header))
        self.address = ctypes.c_void_p(self.header.buffer_info()[0])


class _Caller(threading.local):
    def __init__(self) -> None:
        self.spare: list[_LaunchMemory] = []


_caller = _Caller()
# A child that kept its parent's memory would draw the same random numbers.
after_fork(lambda: _caller.spare.clear())
