"""Memory for results. Fresh pages cost a fault each, more than filling them does, so dropped ones are used again."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from mindrt.backend import Array, DType

_CACHE_LINE = 64
_SMALL = 1 << 14
"""Bytes. The C library keeps smaller blocks at hand by itself."""
_ALWAYS_KEPT = 8 << 20
_MOST_KEPT = 256 << 20


@dataclass(slots=True)
class _Block:
    memory: memoryview
    mark_idle: Callable[[object], object]
    """Called when its array goes. It is built-in code: Python discards a Ctrl-C that arrives in a finaliser."""
    array: weakref.ref[Array] | None = None


class Recycler:
    """Lends aligned memory to arrays, and takes it back when an array and all its views are gone.

    Dropping an array runs no code that could enforce a bound. So only the blocks of the last `_MOST_KEPT` bytes that
    were allocated are remembered, and an older one goes with its array.

    It needs no lock: each change is one operation on a container, and at worst a block is not used again.
    """

    def __init__(self) -> None:
        self._allocated = 0
        """Bytes so far. Its value before a block was allocated is that block's key."""
        self._blocks: dict[int, _Block] = {}
        self._keys_by_age: deque[int] = deque()
        self._idle: defaultdict[int, dict[int, object]] = defaultdict(dict)
        """For each size, the keys of the blocks that no array has."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size < _SMALL:
            return np.empty(shape, dtype)
        # Eight sizes to each doubling, so that a growing tensor fits its last block many times.
        size += -size % (1 << (size.bit_length() - 4))
        try:
            block = self._blocks[self._idle[size].popitem()[0]]
        except KeyError:
            block = self._allocate(size)
        # Views lead back to the first array that has no array as its base, and so keep this one alive.
        array = np.frombuffer(block.memory, dtype, count)
        block.array = weakref.ref(array, block.mark_idle)
        return array.reshape(shape)

    def trim(self) -> None:
        self._blocks.clear()
        self._idle.clear()

    def _allocate(self, size: int) -> _Block:
        self._free_idle(size)
        if size > _MOST_KEPT:
            return _Block(_aligned(size), mark_idle=bool)
        key = self._allocated
        self._allocated += size
        with suppress(IndexError):
            while self._keys_by_age[0] < self._allocated - _MOST_KEPT:
                if old := self._blocks.pop(old_key := self._keys_by_age.popleft(), None):
                    self._idle[len(old.memory)].pop(old_key, None)
        self._keys_by_age.append(key)
        block = self._blocks[key] = _Block(_aligned(size), partial(self._idle[size].__setitem__, key))
        return block

    def _free_idle(self, wanted: int) -> None:
        """A new block takes the place of as much that is idle, so that recycling does not raise the peak."""
        idle = list(self._idle.items())
        excess = min(wanted, sum([size * len(keys) for size, keys in idle]) - _ALWAYS_KEPT)
        for size, keys in idle:
            while keys and excess > 0:
                with suppress(KeyError):
                    del self._blocks[keys.popitem()[0]]
                excess -= size


def _aligned(size: int) -> memoryview:
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size].data
