"""Operators that combine or order the elements along axes. Reduced axes stay, with size 1."""

from collections.abc import Callable, Sequence, Set
from functools import reduce

import numpy as np

from mindrt.ir import Array, Dim, DType, Fusion, Operator, Value, ValueType, dims, dtypes, operator, require
from mindrt.operators.elementwise import cast, divide, widened
from mindrt.operators.movement import narrow, scalar_of
from mindrt.operators.rules import common_dtype, name_dtypes, require_axes, with_size


def _reduction(
    name: str, among: Set[DType], summary: str, on_dims: Callable[[Dim, Dim], Dim] | None = None
) -> Operator:
    def rule(x: Value, *, axes: tuple[int, ...]) -> ValueType:
        require_axes(x, *axes)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return ValueType(common_dtype(x, among=among), shape)

    def on_elements(x: Array, *, axes: tuple[int, ...]) -> Dim | None:
        return reduce(on_dims, x.flat) if on_dims and x.size and len(axes) == np.ndim(x) else None

    rule.__doc__ = f"It takes {name_dtypes(among)}, and keeps the dtype. Each of `axes` stays, with size 1."
    return Operator(name, rule, Fusion.REDUCTION, element_rule=on_elements, summary=summary)


reduce_sum = _reduction(
    "reduce_sum",
    dtypes.NUMBERS,
    "The sum, or 0 of no elements. 16-bit floats accumulate in float32, and integers wrap around.",
    lambda a, b: a + b,
)
reduce_product = _reduction(
    "reduce_product",
    dtypes.NUMBERS,
    "The product, or 1 of no elements. 16-bit floats accumulate in float32, and integers wrap around.",
    lambda a, b: a * b,
)
reduce_max = _reduction(
    "reduce_max",
    dtypes.ALL,
    "The greatest element, or NaN if there is one. Of no elements it is the dtype's lowest value, -inf for floats.",
    dims.maximum,
)
reduce_min = _reduction(
    "reduce_min",
    dtypes.ALL,
    "The least element, or NaN if there is one. Of no elements it is the dtype's highest value, inf for floats.",
    dims.minimum,
)
reduce_mean = _reduction(
    "reduce_mean",
    dtypes.NUMBERS,
    "The mean, or NaN of no floats. Integers are summed in 64 bits, and their mean is rounded towards zero.",
)


@reduce_mean.decomposes
def _(x: Value, *, axes: tuple[int, ...]) -> Value:
    # Integers stay integers, since float64 would round those past 2**53.
    wide = widened(x) if x.dtype in dtypes.FLOATS or x.dtype == dtypes.UINT64 else cast(x, dtypes.INT64)
    total = reduce_sum(wide, axes=axes)
    return cast(divide(total, scalar_of(dims.product(x.shape[axis] for axis in axes), total.dtype)), x.dtype)


def _position_of_extreme(x: Value, *, axis: int) -> ValueType:
    """The result is int64, and `axis` stays with size 1. The first NaN wins, and else the first of equal elements. The
    axis is never empty.
    """
    require_axes(x, axis)
    require(dims.less(0, x.shape[axis]), "axis {} of {} has no elements to choose from", axis, x.type)
    return ValueType(dtypes.INT64, with_size(x.shape, axis, 1))


argmax = Operator("argmax", _position_of_extreme, Fusion.OPAQUE, summary="Where the greatest element along `axis` is.")
argmin = Operator("argmin", _position_of_extreme, Fusion.OPAQUE, summary="Where the least element along `axis` is.")


def _running(x: Value, *, axis: int) -> ValueType:
    """Each element is combined with all before it. It takes floats and integers, and keeps the dtype and the shape.
    Integers wrap around.
    """
    require_axes(x, axis)
    return ValueType(common_dtype(x, among=dtypes.NUMBERS), x.shape)


cumulative_sum = Operator("cumulative_sum", _running, Fusion.OPAQUE, summary="The running sum along `axis`.")
cumulative_product = Operator(
    "cumulative_product", _running, Fusion.OPAQUE, summary="The running product along `axis`."
)


@operator()
def sort(x: Value, *, axis: int, descending: bool = False) -> Sequence[ValueType]:
    """The elements sorted along `axis`, and their int64 positions in `x`. Both have the shape of `x`.

    Equal elements keep their order, also when `descending`, and NaN is the greatest.
    """
    require_axes(x, axis)
    return x.type, ValueType(dtypes.INT64, x.shape)


@operator()
def top_k(x: Value, *, axis: int, count: Dim, descending: bool = True) -> Sequence[ValueType]:
    """The first `count` along `axis` of both results of `sort`. `count` lies from 0 to the size of the axis."""
    require_axes(x, axis)
    fits = dims.both(dims.less_equal(0, count), dims.less_equal(count, x.shape[axis]))
    require(fits, "cannot take {} elements from axis {} of {}", count, axis, x.type)
    shape = with_size(x.shape, axis, count)
    return ValueType(x.dtype, shape), ValueType(dtypes.INT64, shape)


@top_k.decomposes
def _(x: Value, *, axis: int, count: Dim, descending: bool) -> Sequence[Value]:
    return [narrow(result, axis, 0, count) for result in sort.many(x, axis=axis, descending=descending)]
