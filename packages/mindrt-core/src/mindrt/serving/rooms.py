"""A state's caches in buffers with room to spare, which runs extend where they lie.

A run writes only past the rows that a cache has, so whoever holds the older `Rooms` still has what it had. Only one
run may do that for any `Rooms`. A second, from a copy of the state, first moves to buffers of its own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from mindrt.device.context import DeviceContext
from mindrt.device.tensor import DeviceTensor
from mindrt.ir import Array, DType
from mindrt.ir.caches import Cache

_LEAST_CAPACITY = 16
_ALIGNMENT = 64


class Room:
    """One cache. It never changes, although the spare rows of its buffer do."""

    __slots__ = ("buffer", "cache", "filled", "shape")

    def __init__(self, cache: Cache, buffer: DeviceTensor, shape: tuple[int, ...], filled: Sequence[int]) -> None:
        self.cache = cache
        self.buffer = buffer
        self.shape = shape
        self.filled = filled
        """If the cache is revised: for each sequence, the row from which all count as zeros."""

    @staticmethod
    def around(cache: Cache, contents: Array, capacity: int, device: DeviceContext) -> Room:
        axis = cache.axis
        buffer = _zeros((*contents.shape[:axis], capacity, *contents.shape[axis + 1 :]), contents.dtype)
        buffer[tuple(map(slice, contents.shape))] = contents
        filled = _filled_rows(contents) if cache.revised else ()
        return Room(cache, DeviceTensor.upload(buffer, device), contents.shape, filled)

    def moved(self, capacity: int) -> Room | None:
        """The same cache in another buffer, if its device can make that by itself."""
        axis = self.cache.axis
        old = self.buffer
        shape = (*self.shape[:axis], capacity, *self.shape[axis + 1 :])
        array = None if self.cache.revised else old.device.enlarged(old.array, self.shape, shape)
        if array is None:
            return None
        return Room(self.cache, DeviceTensor(array, old.dtype, shape, old.device), self.shape, ())

    @property
    def spare(self) -> int:
        return self.buffer.shape[self.cache.axis] - self.shape[self.cache.axis]

    def read(self) -> Array:
        """The cache on the host. It may share the buffer's memory."""
        contents = self.buffer.download()[tuple(map(slice, self.shape))]
        if self.filled:
            contents = contents.copy()
            for sequence, filled in zip(contents, self.filled, strict=True):
                sequence[:, filled:] = 0
        return contents

    def after(self, written: DeviceTensor, length: int, filled: Sequence[int]) -> Room:
        """What a run has made of it. `written` is the buffer as the device has given it back."""
        axis = self.cache.axis
        buffer = DeviceTensor(written.array, written.dtype, written.shape, written.device, self.buffer.owner)
        return Room(self.cache, buffer, (*self.shape[:axis], length, *self.shape[axis + 1 :]), filled)


class Rooms:
    """All of a state's, by the names of their inputs."""

    __slots__ = ("_permit", "by_name")

    def __init__(self, by_name: Mapping[str, Room], *, is_taken: bool = False) -> None:
        self.by_name = by_name
        self._permit = [] if is_taken else [True]

    def take_spare_rows(self, added: Sequence[int]) -> bool:
        """Whether the caller, and from now on nobody else, may write so many rows after each cache."""
        if all(room.spare >= count for room, count in zip(self.by_name.values(), added, strict=True)):
            with suppress(IndexError):
                return self._permit.pop()
        return False

    def return_spare_rows(self) -> None:
        """After a failed run that has wholly stopped. Not for a revised cache, whose spare rows must be zero."""
        if not any(room.cache.revised for room in self.by_name.values()):
            self._permit.append(True)

    def after(self, written: Mapping[str, DeviceTensor], added: Sequence[int], marks: list[int]) -> Rooms | None:
        """What a run has made of them. None if it meant to change rows that were filled, which spoils its results."""
        starts = iter(marks)
        lengths = iter(marks[len(self.filled()) :])
        rooms = {}
        for (name, room), count in zip(self.by_name.items(), added, strict=True):
            length = next(lengths) if room.cache.revised else room.shape[room.cache.axis] + count
            filled = [next(starts) + count for _ in room.filled]
            if not all(before + count <= now <= length for before, now in zip(room.filled, filled, strict=True)):
                return None
            rooms[name] = room.after(written[name], length, filled)
        return Rooms(rooms)

    def filled(self) -> list[int]:
        return [row for room in self.by_name.values() for row in room.filled]


def capacities_for(needed: Sequence[int], row_bytes: Sequence[int], available: int | None) -> list[int]:
    """Twice the rows that are needed. Under a limit, the spare ones take at most a quarter of what would be left."""
    roomy = [max(2 * rows, _LEAST_CAPACITY) for rows in needed]
    if available is None:
        return roomy
    least = sum(rows * size for rows, size in zip(needed, row_bytes, strict=True))
    most = sum(rows * size for rows, size in zip(roomy, row_bytes, strict=True))
    share = min(max(available - least, 0) / 4 / max(most - least, 1), 1)
    return [rows + int((wanted - rows) * share) for rows, wanted in zip(needed, roomy, strict=True)]


def _zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """From the start of a cache line. The system gives large ones no memory until they are written."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _filled_rows(contents: Array) -> list[int]:
    """For each sequence of [batch, heads, length, size], one more than its last row that is not all zeros."""
    is_used = contents.view(f"u{contents.itemsize}").any(axis=(1, 3))
    return [*map(int, (is_used * np.arange(1, contents.shape[2] + 1)).max(axis=1, initial=0))]
