"""Operators that combine or order the elements along axes. Reduced axes stay, with size 1."""

from collections.abc import Callable, Sequence, Set
from functools import reduce

import numpy as np

from mindrt.ir import Array, Dim, DType, Fusion, Operator, Value, ValueType, dims, dtypes, operator, require
from mindrt.operators.elementwise import cast, divide, widened
from mindrt.operators.movement import narrow, scalar_of
from mindrt.operators.rules import common_dtype, require_axes, with_size


def _reduction(name: str, among: Set[DType], on_dims: Callable[[Dim, Dim], Dim] | None = None) -> Operator:
    def rule(x: Value, *, axes: tuple[int, ...]) -> ValueType:
        require_axes(x, *axes)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return ValueType(common_dtype(x, among=among), shape)

    def on_elements(x: Array, *, axes: tuple[int, ...]) -> Dim | None:
        return reduce(on_dims, x.flat) if on_dims and x.size and len(axes) == np.ndim(x) else None

    return Operator(name, rule, Fusion.REDUCTION, element_rule=on_elements)


# Over no elements each gives its identity. 16-bit floats accumulate in float32, and NaN wins a maximum or minimum.
reduce_sum = _reduction("reduce_sum", dtypes.NUMBERS, lambda a, b: a + b)
reduce_product = _reduction("reduce_product", dtypes.NUMBERS, lambda a, b: a * b)
reduce_max = _reduction("reduce_max", dtypes.ALL, dims.maximum)
reduce_min = _reduction("reduce_min", dtypes.ALL, dims.minimum)
reduce_mean = _reduction("reduce_mean", dtypes.NUMBERS)


@reduce_mean.decomposes
def _(x: Value, *, axes: tuple[int, ...]) -> Value:
    # Integers stay integers, since float64 would round those past 2**53.
    wide = widened(x) if x.dtype in dtypes.FLOATS or x.dtype == dtypes.UINT64 else cast(x, dtypes.INT64)
    total = reduce_sum(wide, axes=axes)
    return cast(divide(total, scalar_of(dims.product(x.shape[axis] for axis in axes), total.dtype)), x.dtype)


def _position_of_extreme(x: Value, *, axis: int) -> ValueType:
    """The first position of the extreme element, or of NaN."""
    require_axes(x, axis)
    require(dims.less(0, x.shape[axis]), "axis {} of {} has no elements to choose from", axis, x.type)
    return ValueType(dtypes.INT64, with_size(x.shape, axis, 1))


argmax = Operator("argmax", _position_of_extreme, Fusion.OPAQUE)
argmin = Operator("argmin", _position_of_extreme, Fusion.OPAQUE)


def _running(x: Value, *, axis: int) -> ValueType:
    """Each element combined with all before it."""
    require_axes(x, axis)
    return ValueType(common_dtype(x, among=dtypes.NUMBERS), x.shape)


cumulative_sum = Operator("cumulative_sum", _running, Fusion.OPAQUE)
cumulative_product = Operator("cumulative_product", _running, Fusion.OPAQUE)


@operator()
def sort(x: Value, *, axis: int, descending: bool = False) -> Sequence[ValueType]:
    """The sorted elements and their int64 positions. Equal elements keep their order, and NaN is the greatest."""
    require_axes(x, axis)
    return x.type, ValueType(dtypes.INT64, x.shape)


@operator()
def top_k(x: Value, *, axis: int, count: Dim, descending: bool = True) -> Sequence[ValueType]:
    """The first `count` of what `sort` gives."""
    require_axes(x, axis)
    fits = dims.both(dims.less_equal(0, count), dims.less_equal(count, x.shape[axis]))
    require(fits, "cannot take {} elements from axis {} of {}", count, axis, x.type)
    shape = with_size(x.shape, axis, count)
    return ValueType(x.dtype, shape), ValueType(dtypes.INT64, shape)


@top_k.decomposes
def _(x: Value, *, axis: int, count: Dim, descending: bool) -> Sequence[Value]:
    return [narrow(result, axis, 0, count) for result in sort.many(x, axis=axis, descending=descending)]
