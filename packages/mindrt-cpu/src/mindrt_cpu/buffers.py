"""Memory for results. Fresh pages cost a fault each, more than filling them does, so dropped ones are used again."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np

from mindrt.backend import Array, DType

_CACHE_LINE = 64
_SMALL = 1 << 14
"""Bytes. The C library keeps smaller blocks at hand by itself."""
_ALWAYS_KEPT = 8 << 20
_MOST_KEPT = 256 << 20


class Recycler:
    """Lends aligned memory to arrays, and takes it back when an array and all its views are gone.

    It needs no lock, since each change is one operation on a list or a dictionary.
    """

    def __init__(self) -> None:
        self._lent: dict[int, tuple[weakref.ref[Array], memoryview]] = {}
        self._idle: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._idle_bytes = 0

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size < _SMALL:
            return np.empty(shape, dtype)
        # Eight sizes to each doubling, so that a growing tensor fits its last room many times.
        size += -size % (1 << (size.bit_length() - 4))
        try:
            room = self._idle[size].pop()
            self._idle_bytes -= size
        except IndexError:
            room = self._allocate(size)
        # Views lead back to the first array that has no array as its base, and so keep this one alive.
        array = np.frombuffer(room, dtype, count)
        watch = weakref.ref(array, self._take_back)
        self._lent[id(watch)] = watch, room
        return array.reshape(shape)

    def trim(self) -> None:
        self._idle.clear()
        self._idle_bytes = 0

    def _allocate(self, size: int) -> memoryview:
        """New room takes the place of as much that is idle, so that recycling does not raise the peak."""
        wanted = max(self._idle_bytes - size, _ALWAYS_KEPT)
        for rooms in list(self._idle.values()):
            with suppress(IndexError):
                while self._idle_bytes > wanted:
                    freed = len(rooms.pop())
                    self._idle_bytes -= freed
        room = np.empty(size + _CACHE_LINE, np.uint8)
        return room[-room.ctypes.data % _CACHE_LINE :][:size].data

    def _take_back(self, watch: weakref.ref[Array]) -> None:
        _, room = self._lent.pop(id(watch))
        if self._idle_bytes + (size := len(room)) <= _MOST_KEPT:
            self._idle[size].append(room)
            self._idle_bytes += size
