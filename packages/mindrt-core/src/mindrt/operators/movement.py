"""Operators that rearrange elements or make them from positions. Sizes are attributes, and may be symbolic."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from mindrt.ir import (
    Array,
    Dim,
    DType,
    Fusion,
    Shape,
    Value,
    ValueType,
    View,
    constant,
    dims,
    dtypes,
    from_elements,
    operator,
    require,
)
from mindrt.ir.expressions import LARGEST_SIZE, bounds_of, terms_of
from mindrt.operators.elementwise import add, cast, multiply
from mindrt.operators.rules import (
    common_dtype,
    positive_axes,
    require_axes,
    require_broadcasts_to,
    require_shape,
    same_size,
    with_size,
)


@operator(Fusion.VIEW)
def reshape(x: Value, *, shape: Shape) -> ValueType:
    """The elements of `x`, in row-major order, under `shape`. Every size is given: there is no -1, and 0 means empty.

    It takes any dtype, and may return a view of `x`.
    """
    require_shape(shape)
    require(dims.equal(x.type.size, dims.product(shape)), "cannot reshape {} to {}", x.type, shape)
    return ValueType(x.dtype, shape)


reshape.on_elements(lambda x, *, shape: x.reshape(shape))
reshape.on_views(View.reshape)


@operator(Fusion.VIEW)
def transpose(x: Value, *, permutation: tuple[int, ...]) -> ValueType:
    """Axis `i` of the result is axis `permutation[i]` of `x`.

    It takes any dtype, and may return a view of `x`.
    """
    require(sorted(permutation) == list(range(x.rank)), "{} is no order of the axes of {}", permutation, x.type)
    return ValueType(x.dtype, tuple(x.shape[axis] for axis in permutation))


transpose.on_elements(lambda x, *, permutation: x.transpose(permutation))


@transpose.on_views
def _(x: View, *, permutation: tuple[int, ...]) -> View:
    return View(tuple(x.shape[axis] for axis in permutation), tuple(x.strides[axis] for axis in permutation), x.offset)


@operator(Fusion.VIEW)
def broadcast_to(x: Value, *, shape: Shape) -> ValueType:
    """`x` repeated to `shape`, along its axes of size 1 and along new axes in front, as in NumPy.

    It takes any dtype, and may return a view of `x`.
    """
    require_shape(shape)
    require_broadcasts_to(x.shape, shape)
    return ValueType(x.dtype, shape)


broadcast_to.on_elements(np.broadcast_to)
broadcast_to.on_views(View.broadcast_to)


@operator(Fusion.VIEW)
def strided_slice(x: Value, *, starts: Shape, shape: Shape, steps: Shape) -> ValueType:
    """Along each axis, the elements `start + step * i` for `i` below the size in `shape`. A step may be negative.

    All those elements exist: `slice_axis` clamps Python's bounds into this form. Where a size is 0, the start may lie
    outside `x`. It takes any dtype, and may return a view of `x`.
    """
    require(len(starts) == len(shape) == len(steps) == x.rank, "a slice of {} needs bounds for each axis", x.type)
    return ValueType(x.dtype, shape)


@strided_slice.on_elements
def _(x: Array, *, starts: tuple[int, ...], shape: tuple[int, ...], steps: tuple[int, ...]) -> Array:
    ranges = [[start + step * i for i in range(size)] for start, size, step in zip(starts, shape, steps, strict=True)]
    return x[np.ix_(*ranges)]


@strided_slice.on_views
def _(x: View, *, starts: Shape, shape: Shape, steps: Shape) -> View:
    offset = sum((start * stride for start, stride in zip(starts, x.strides, strict=True)), x.offset)
    return View(shape, tuple(map(_stepped, x.strides, steps, shape)), offset)


def _stepped(stride: Dim, step: Dim, size: Dim) -> Dim:
    """A step may be of any length along an axis where it is never taken, and a stride must still fit 64 bits."""
    product = step * stride
    most = LARGEST_SIZE if isinstance(product, int) else 2**62 // LARGEST_SIZE
    is_safe = isinstance(step, int) and all(abs(times) <= most for times in terms_of(product).values())
    return product if step in (1, -1) or is_safe else dims.select(dims.less(1, size), product, 0)


@operator()
def concat(*parts: Value, axis: int) -> ValueType:
    """One or more parts joined along `axis`.

    They have one dtype, of any kind, and the same sizes along the other axes. A part may be empty.
    """
    require(len(parts) > 0, "there is nothing to concatenate")
    first, *others = parts
    require_axes(first, axis)
    shape = first.shape
    for part in others:
        facts = ("cannot concatenate {} and {} along axis {}", first.type, part.type, axis)
        require(part.rank == first.rank, *facts)
        pairs = enumerate(zip(shape, part.shape, strict=True))
        shape = tuple(a + b if index == axis else same_size(a, b, *facts) for index, (a, b) in pairs)
    return ValueType(common_dtype(*parts, among=dtypes.STORABLE), shape)


concat.on_elements(lambda *parts, axis: np.concatenate(parts, axis))


@operator()
def pad(
    x: Value,
    fill: Value,
    *,
    before: Shape,
    after: Shape,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> ValueType:
    """Widens each axis by the amounts in `before` and `after`, as `numpy.pad` does.

    `x` has any dtype, and `fill` is a scalar of it. `mode` is "constant", which alone reads `fill`, "reflect", "edge"
    or "wrap". The amounts are not negative, and may exceed the size of their axis.
    """
    require(len(before) == len(after) == x.rank, "padding {} needs two amounts for each axis", x.type)
    require(fill.rank == 0, "the fill value must be a scalar, not {}", fill.type)
    require_shape((*before, *after))
    for size, low, high in zip(x.shape, before, after, strict=True):
        if mode != "constant":
            require(dims.either(dims.less(0, size), dims.equal(low + high, 0)), "{} has no elements to repeat", x.type)
    shape = tuple(low + size + high for size, low, high in zip(x.shape, before, after, strict=True))
    return ValueType(common_dtype(x, fill, among=dtypes.STORABLE), shape)


@operator()
def leave_room(x: Value, *, starts: Shape, shape: Shape) -> ValueType:
    """A tensor of `shape` that has `x` from `starts` on. `x` fits, and nothing reads the other elements.

    Only the compiler adds it, for a device that `joins_in_place`: `x` is part of a concatenation of that shape.
    """
    require(len(starts) == len(shape) == x.rank, "the room for {} needs a start and a size for each axis", x.type)
    return ValueType(x.dtype, shape)


@leave_room.decomposes
def _(x: Value, *, starts: Shape, shape: Shape) -> Value:
    after = tuple(size - start - own for size, start, own in zip(shape, starts, x.shape, strict=True))
    return pad(x, dtypes.zero(x.dtype), before=starts, after=after)


@operator(Fusion.GENERATOR)
def iota(*, size: Dim) -> ValueType:
    """The vector of the int64 numbers from 0 up to, and without, `size`."""
    require_shape((size,))
    return ValueType(dtypes.INT64, (size,))


iota.on_elements(lambda *, size: np.array(range(size), object))


def scalar_of(size: Dim, dtype: DType = dtypes.INT64) -> Value:
    return cast(from_elements([size], ()), dtype)


def arange(start: Dim, count: Dim, step: Dim = 1) -> Value:
    positions = iota(size=count)
    scaled = positions if step == 1 else multiply(positions, scalar_of(step))
    return scaled if start == 0 else add(scaled, scalar_of(start))


def full(shape: Shape, fill: float, dtype: DType) -> Value:
    return broadcast_to(constant(fill, dtype), shape=shape)


def reshape_inferring(x: Value, shape: Shape) -> Value:
    """Reshape, where one size may be the number -1 and takes what is left."""
    if any(map(is_from_data, shape)):
        return _reshape_inferring_at_run_time(x, shape)
    require(shape.count(-1) <= 1, "the shape {} has more than one -1", shape)
    given = dims.product(size for size in shape if size != -1)
    require(-1 not in shape or given != 0, "the shape {} has both 0 and -1, so the -1 could be any size", shape)
    rest = x.type.size // given if -1 in shape else 0
    return reshape(x, shape=tuple(rest if size == -1 else size for size in shape))


def _reshape_inferring_at_run_time(x: Value, shape: Shape) -> Value:
    """Only the run knows which size is the -1."""
    inferred = [dims.equal(size, -1) if size == -1 or is_from_data(size) else 0 for size in shape]
    given = dims.product(dims.select(flag, 1, size) for flag, size in zip(inferred, shape, strict=True))
    require(dims.less_equal(sum(inferred), dims.less(0, given)), "cannot reshape {} to {}", x.type, shape)
    rest = x.type.size // given
    return reshape(x, shape=tuple(dims.select(flag, rest, size) for flag, size in zip(inferred, shape, strict=True)))


def is_from_data(size: Dim) -> bool:
    """Whether a size comes from a tensor's contents unbounded, so that it may be 0 or -1 on purpose."""
    return bounds_of(size)[0] <= -(2**31) and any(symbol.bounds[0] < 0 for symbol in dims.symbols_of([size]))


def expand_dims(x: Value, *axes: int) -> Value:
    """`x` with a size of 1 at each of `axes`, which count in the result."""
    shape = list(x.shape)
    for axis in positive_axes(axes, x.rank + len(axes)):
        shape.insert(axis, 1)
    return reshape(x, shape=tuple(shape))


def squeeze(x: Value, *axes: int) -> Value:
    dropped = positive_axes(axes, x.rank)
    for axis in dropped:
        require(dims.equal(x.shape[axis], 1), "cannot squeeze axis {} of {}, whose size is not 1", axis, x.type)
    return reshape(x, shape=tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


def move_axis(x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(target % x.rank, order.pop(source))
    return transpose(x, permutation=tuple(order))


def matrix_transpose(x: Value) -> Value:
    require(x.rank >= 2, "cannot transpose {} as a matrix", x.type)
    return move_axis(x, -1, -2)


def narrow(x: Value, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Value:
    """`size` elements along one axis, all of which are known to exist."""
    starts, steps = with_size((0,) * x.rank, axis, start), with_size((1,) * x.rank, axis, step)
    return strided_slice(x, starts=starts, shape=with_size(x.shape, axis, size), steps=steps)


def slice_axis(x: Value, axis: int, start: Dim | None = None, stop: Dim | None = None, step: Dim = 1) -> Value:
    """Python's `start:stop:step` along one axis."""
    require(1 - dims.equal(step, 0), "the step of a slice cannot be 0")
    size, backward = x.shape[axis], dims.less(step, 0)

    def bound(index: Dim | None, first: bool) -> Dim:
        # Going backwards, -1 stands for "before the first element".
        low, high = -backward, size - backward
        if index is None:
            return dims.select(backward, high, low) if first else dims.select(backward, low, high)
        if isinstance(index, int) and abs(index) >= 2**60:
            return high if index > 0 else low
        return dims.select(dims.less(index, 0), dims.maximum(index + size, low), dims.minimum(index, high))

    begin, end = bound(start, first=True), bound(stop, first=False)
    span = dims.maximum(dims.select(backward, begin - end, end - begin), 0)
    stride = dims.minimum(dims.maximum(step, -step), 2**48)
    return narrow(x, axis, begin, dims.ceil_divide(span, stride), dims.select(backward, -stride, stride))


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Value, axis: int, sizes: Shape) -> list[Value]:
    require_shape(sizes)
    require(dims.equal(sum(sizes), x.shape[axis]), "cannot split axis {} of {} into {}", axis, x.type, sizes)
    return [narrow(x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def stack(parts: Sequence[Value], axis: int) -> Value:
    widened = [expand_dims(part, axis) for part in parts]
    return concat(*widened, axis=axis % widened[0].rank)


def tile(x: Value, repeats: Shape) -> Value:
    require(len(repeats) == x.rank, "tiling {} needs a count for each axis, not {}", x.type, repeats)
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = reshape(x, shape=tuple(size for _, own in pairs for size in (1, own)))
    repeated = broadcast_to(spaced, shape=tuple(size for pair in pairs for size in pair))
    return reshape(repeated, shape=tuple(count * size for count, size in pairs))
