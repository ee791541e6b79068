"""Kernels that combine or order the elements along axes."""

import numpy as np

from mindrt.backend import Array, dtypes
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.table import kernel


def _reduce(combine: np.ufunc, x: Array, axes: tuple[int, ...], identity: float) -> Array:
    return np.asarray(combine.reduce(x, axes, x.dtype, keepdims=True, initial=identity))


@kernel(op.reduce_sum, widen=True)
def reduce_sum(x: Array, *, axes: tuple[int, ...]) -> Array:
    return _reduce(np.add, x, axes, 0)


@kernel(op.reduce_product, widen=True)
def reduce_product(x: Array, *, axes: tuple[int, ...]) -> Array:
    return _reduce(np.multiply, x, axes, 1)


@kernel(op.reduce_max, widen=True)
def reduce_max(x: Array, *, axes: tuple[int, ...]) -> Array:
    return _reduce(np.maximum, x, axes, dtypes.lowest(x.dtype))


@kernel(op.reduce_min, widen=True)
def reduce_min(x: Array, *, axes: tuple[int, ...]) -> Array:
    return _reduce(np.minimum, x, axes, dtypes.highest(x.dtype))


@kernel(op.argmax, widen=True)
def argmax(x: Array, *, axis: int) -> Array:
    return np.asarray(x.argmax(axis, keepdims=True), np.int64)


@kernel(op.argmin, widen=True)
def argmin(x: Array, *, axis: int) -> Array:
    return np.asarray(x.argmin(axis, keepdims=True), np.int64)


@kernel(op.cumulative_sum, widen=True)
def cumulative_sum(x: Array, *, axis: int) -> Array:
    return x.cumsum(axis, x.dtype)


@kernel(op.cumulative_product, widen=True)
def cumulative_product(x: Array, *, axis: int) -> Array:
    return x.cumprod(axis, x.dtype)


@kernel(op.sort, widen=True)
def sort(x: Array, *, axis: int, descending: bool) -> tuple[Array, Array]:
    if descending:
        # Reversing before as well as after keeps equal elements in their order.
        positions = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, stable=True), axis)
    else:
        positions = x.argsort(axis, stable=True)
    return np.take_along_axis(x, positions, axis), positions.astype(np.int64, copy=False)


@kernel(op.top_k, widen=True)
def top_k(x: Array, *, axis: int, count: int, descending: bool) -> tuple[Array, Array]:
    rows = np.moveaxis(x, axis, -1)
    size, candidates = rows.shape[-1], None
    if 0 < count < size // 2:
        rank = size - count if descending else count - 1
        last = np.partition(rows, rank)[..., rank, None]
        inside = np.flatnonzero(~(rows < last if descending else rows > last))
        # With a tie or a NaN at the boundary a row has too many, and only sorting all of it tells which come first.
        if inside.size == last.size * count:
            candidates = inside.reshape(*rows.shape[:-1], count) % size
            rows = np.take_along_axis(rows, candidates, -1)
    elements, order = (result[..., :count] for result in sort(rows, axis=x.ndim - 1, descending=descending))
    positions = order if candidates is None else np.take_along_axis(candidates, order, -1)
    return np.moveaxis(elements, -1, axis), np.moveaxis(positions, -1, axis)
