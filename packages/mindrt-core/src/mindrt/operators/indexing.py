"""Operators that read or write at positions held in tensors.

A negative index counts from the end. Every kernel checks its indices, and one out of range fails the run.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from mindrt.ir import Array, Dim, Fusion, Shape, Value, ValueType, dims, dtypes, new_size, operator, require
from mindrt.operators.elementwise import add, clip, minimum, multiply, remainder, subtract
from mindrt.operators.movement import arange, concat, iota, narrow, pad, scalar_of, squeeze
from mindrt.operators.rules import common_dtype, require_axes, same_size, with_size

Combine = Literal["replace", "add", "multiply", "maximum", "minimum"]


@operator(Fusion.GATHER)
def take(x: Value, indices: Value, *, axis: int) -> ValueType:
    """As `numpy.take`: the shape of `indices` takes the place of `axis`.

    `x` has any dtype. The indices are int32 or int64, and a negative one counts from the end. One out of range raises
    `KernelError.bad_index`.
    """
    require_axes(x, axis)
    common_dtype(indices, among={dtypes.INT32, dtypes.INT64})
    return ValueType(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@take.on_elements
def _(x: Array, indices: Array, *, axis: int) -> Array | None:
    size = x.shape[axis]
    if not all(isinstance(index, int) and -size <= index < size for index in indices.flat):
        return None
    return np.asarray(np.take(x, indices.astype(np.int64), axis), object)


@pad.decomposes
def _(x: Value, fill: Value, *, before: Shape, after: Shape, mode: str) -> Value | None:
    """Padding that repeats elements gathers them. Along the last padded axis only the borders need that."""
    axes = [axis for axis in range(x.rank) if (before[axis], after[axis]) != (0, 0)]
    if mode == "constant" or not axes:
        return None
    *outer, last = axes

    def stretch(x: Value, axis: int, start: Dim, count: Dim) -> Value:
        return take(x, _repeated_positions(arange(start, count), x.shape[axis], mode), axis=axis)

    for axis in outer:
        x = stretch(x, axis, -before[axis], before[axis] + x.shape[axis] + after[axis])
    left, right = stretch(x, last, -before[last], before[last]), stretch(x, last, x.shape[last], after[last])
    return concat(*[left] * (before[last] != 0), x, *[right] * (after[last] != 0), axis=last)


def _repeated_positions(positions: Value, size: Dim, mode: str) -> Value:
    if mode == "edge":
        return clip(positions, 0, scalar_of(size - 1))
    period = scalar_of(dims.maximum(size if mode == "wrap" else 2 * size - 2, 1))
    within = remainder(positions, period)
    return within if mode == "wrap" else minimum(within, subtract(period, within))


def _require_alike_but_for(axis: int, x: Value, indices: Value) -> None:
    require_axes(x, axis)
    common_dtype(indices, among={dtypes.INT32, dtypes.INT64})
    facts = ("the indices {} do not fit {} along axis {}", indices.type, x.type, axis)
    require(x.rank == indices.rank, *facts)
    for size, wanted in zip(with_size(x.shape, axis, 0), with_size(indices.shape, axis, 0), strict=True):
        require(dims.less_equal(wanted, size), *facts)


@operator(Fusion.GATHER)
def take_along_axis(x: Value, indices: Value, *, axis: int) -> ValueType:
    """`result[i, j] = x[i, indices[i, j]]`, for axis 1. Along the other axes `indices` may be shorter than `x`.

    `x` has any dtype, and the result has the shape of `indices`. The indices are int32 or int64, and a negative one
    counts from the end. One out of range raises `KernelError.bad_index`.
    """
    _require_alike_but_for(axis, x, indices)
    return ValueType(x.dtype, indices.shape)


@operator()
def scatter_along_axis(
    x: Value, indices: Value, updates: Value, *, axis: int, combine: Combine = "replace"
) -> ValueType:
    """A copy of `x` with `updates` combined in at the positions that `take_along_axis` reads.

    `updates` has the dtype of `x` and the shape of `indices`. `combine` is "replace", "add", "multiply", "maximum" or
    "minimum". Updates at one position all count, except that any one of them may win a replacement. The indices are
    int32 or int64, and a negative one counts from the end. One out of range raises `KernelError.bad_index`.
    """
    _require_alike_but_for(axis, x, indices)
    facts = ("the updates {} and the indices {} differ in shape", updates.type, indices.type)
    require(updates.rank == indices.rank, *facts)
    for a, b in zip(updates.shape, indices.shape, strict=True):
        same_size(a, b, *facts)
    return ValueType(common_dtype(x, updates, among=dtypes.STORABLE if combine == "replace" else dtypes.ALL), x.shape)


@operator()
def nonzero(x: Value) -> ValueType:
    """The int64 positions of the elements of a vector that are not zero.

    The vector has any dtype, and NaN is not zero. The positions rise. Their count depends on the data, so the kernel
    makes its own result.
    """
    common_dtype(x)
    require(x.rank == 1, "expected a vector, not {}", x.type)
    return ValueType(dtypes.INT64, (new_size("nonzero"),))


def pick(x: Value, axis: int, index: int) -> Value:
    """`x` at one fixed position along an axis, which is dropped."""
    size = x.shape[axis]
    inside = dims.both(dims.less_equal(-size, index), dims.less(index, size))
    require(inside, "index {} is out of range for axis {} of {}", index, axis, x.type)
    return squeeze(narrow(x, axis, index + size if index < 0 else index, 1), axis)


def flat_positions(shape: Shape, coordinates: Sequence[Value]) -> Value:
    """The row-major positions in `shape` of the `coordinates`, one tensor for each axis, which broadcast together."""
    total = None
    for size, coordinate in zip(shape, coordinates, strict=True):
        # Reading the coordinate from a range wraps a negative one and checks it, on every backend.
        checked = take(iota(size=size), coordinate, axis=0)
        total = checked if total is None else add(multiply(total, scalar_of(size)), checked)
    return scalar_of(0) if total is None else total
