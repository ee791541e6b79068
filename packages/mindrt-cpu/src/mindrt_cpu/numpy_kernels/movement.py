"""Kernels that rearrange elements. Those of view operators copy nothing where strides can do the work."""

from itertools import repeat
from types import EllipsisType
from typing import Literal

import numpy as np

from mindrt.backend import Array
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.table import NUMPY_KERNELS, kernel

Integers = tuple[int, ...]
Index = tuple[int | slice | EllipsisType, ...]


@NUMPY_KERNELS.register(op.reshape)
def reshape(x: Array, *, shape: Integers) -> Array:
    return x.reshape(shape)


@NUMPY_KERNELS.register(op.transpose)
def transpose(x: Array, *, permutation: Integers) -> Array:
    return x.transpose(permutation)


NUMPY_KERNELS.register(op.broadcast_to)(np.broadcast_to)


@NUMPY_KERNELS.register(op.strided_slice)
def strided_slice(x: Array, *, starts: Integers, shape: Integers, steps: Integers) -> Array:
    # Two slices, because a backward slice that ends at the first element has no stop that Python can write.
    onwards: Index = (*map(slice, starts, repeat(None), steps), ...)
    within: Index = (*map(slice, shape), ...)
    return x[onwards][within]


@NUMPY_KERNELS.register(op.concat)
def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def pad_constant(x: Array, fill: Array | float, before: Integers, after: Integers) -> Array:
    axes = list(zip(before, x.shape, after, strict=True))
    padded = np.full([low + size + high for low, size, high in axes], fill, x.dtype)
    inner: Index = (*(slice(low, low + size) for low, size, _ in axes), ...)
    padded[inner] = x
    return padded


@kernel(op.pad)
def pad(
    x: Array, fill: Array, *, before: Integers, after: Integers, mode: Literal["constant", "reflect", "edge", "wrap"]
) -> Array:
    if mode == "constant" or x.ndim == 0:
        return pad_constant(x, fill, before, after)
    return np.pad(x, list(zip(before, after, strict=True)), mode)


@NUMPY_KERNELS.register(op.iota)
def iota(*, size: int) -> Array:
    return np.arange(size, dtype=np.int64)


@NUMPY_KERNELS.register(op.write_rows)
def write_rows(room: Array, rows: Array, starts: Array, *, axis: int) -> Array:
    count = rows.shape[axis]
    for sequence, start in np.ndenumerate(np.clip(starts, 0, room.shape[axis] - count)):
        room[(*sequence, *[slice(None)] * (axis - starts.ndim), slice(start, start + count))] = rows[sequence]
    return room
