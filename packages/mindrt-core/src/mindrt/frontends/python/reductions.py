"""The functions that combine, order or search along axes, and the products."""

from collections.abc import Callable
from typing import NamedTuple

from mindrt import operators as op
from mindrt.frontends.python.definition import ArrayFunction, array_function
from mindrt.frontends.python.promotion import (
    Operand,
    axes_of,
    axis_of,
    converted,
    dtype_of,
    integers_of,
    lifted,
    promoted,
)
from mindrt.ir import Operator, Value, dims, dtypes, require
from mindrt.operators.unique import distinct
from mindrt.serving.methods import Axes

__all__ = [
    "all", "any", "argmax", "argmin", "argsort", "count_nonzero", "cumulative_prod", "cumulative_sum", "log_softmax",
    "matmul", "max", "mean", "min", "prod", "softmax", "sort", "std", "sum", "tensordot", "unique_all", "unique_counts",
    "unique_inverse", "unique_values", "var", "vecdot",
]  # fmt: skip


def _reduce(operator: Operator, x: Value, axis: Axes, keepdims: bool) -> Value:
    axes = axes_of(x, axis)
    reduced = operator(x, axes=axes) if axes else x
    return reduced if keepdims else op.squeeze(reduced, *axes)


def _accumulating(x: Operand, dtype: object) -> Value:
    """Sums and products of narrow integers are kept in 64 bits."""
    value = lifted(x)
    if dtype is not None or value.dtype in dtypes.FLOATS:
        return op.cast(value, value.dtype if dtype is None else dtype_of(dtype))
    return op.cast(value, dtypes.UINT64 if value.dtype in dtypes.UNSIGNED else dtypes.INT64)


def _total(name: str, operator: Operator) -> ArrayFunction:
    def definition(x: Operand, /, axis: Axes = None, *, dtype: object = None, keepdims: bool = False) -> Value:
        return _reduce(operator, _accumulating(x, dtype), axis, keepdims)

    return array_function(definition, name)


def _reduction(name: str, operator: Operator, prepare: Callable[[Operand, Axes], Value]) -> ArrayFunction:
    def definition(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return _reduce(operator, prepare(x, axis), axis, keepdims)

    return array_function(definition, name)


def _not_empty(x: Operand, axis: Axes) -> Value:
    value = lifted(x)
    for index in axes_of(value, axis):
        require(dims.less(0, value.shape[index]), "axis {} of {} has no elements to choose from", index, value.type)
    return value


def _position(name: str, operator: Operator) -> ArrayFunction:
    def definition(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Value:
        value = lifted(x)
        if axis is None:
            found = operator(_flat(value), axis=0)
            return op.reshape(found, shape=(1,) * value.rank if keepdims else ())
        found = operator(value, axis=axis_of(value, axis))
        return found if keepdims else op.squeeze(found, axis_of(value, axis))

    return array_function(definition, name)


def _running(name: str, operator: Operator, identity: int) -> ArrayFunction:
    def definition(
        x: Operand, /, axis: int | None = None, *, dtype: object = None, include_initial: bool = False
    ) -> Value:
        value = _accumulating(x, dtype)
        require(axis is not None or value.rank == 1, "{} is no vector, so `axis` must name one of its axes", value.type)
        along = axis_of(value, 0 if axis is None else axis)
        result = operator(value, axis=along)
        if not include_initial:
            return result
        return op.concat(op.full(op.with_size(value.shape, along, 1), identity, value.dtype), result, axis=along)

    return array_function(definition, name)


def _flat(x: Value) -> Value:
    return op.reshape(x, shape=(x.type.size,))


def _bools(x: Operand, axis: Axes) -> Value:
    return converted(x, dtypes.BOOL)


sum = _total("sum", op.reduce_sum)
prod = _total("prod", op.reduce_product)
max = _reduction("max", op.reduce_max, _not_empty)
min = _reduction("min", op.reduce_min, _not_empty)
mean = _reduction("mean", op.reduce_mean, lambda x, axis: promoted(x, floating=True)[0])
all = _reduction("all", op.reduce_min, _bools)
any = _reduction("any", op.reduce_max, _bools)
count_nonzero = _reduction("count_nonzero", op.reduce_sum, lambda x, axis: op.cast(_bools(x, axis), dtypes.INT64))
argmax = _position("argmax", op.argmax)
argmin = _position("argmin", op.argmin)
cumulative_sum = _running("cumulative_sum", op.cumulative_sum, 0)
cumulative_prod = _running("cumulative_prod", op.cumulative_product, 1)


def _spread(name: str, finish: Callable[[Value], Value]) -> ArrayFunction:
    def definition(x: Operand, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> Value:
        (value,) = promoted(x, floating=True)
        wide = op.widened(value)
        centred = op.subtract(wide, _reduce(op.reduce_mean, wide, axis, keepdims=True))
        count = op.scalar_of(dims.product(value.shape[index] for index in axes_of(value, axis)), wide.dtype)
        freedom = op.maximum(op.subtract(count, converted(correction, wide.dtype)), 0)
        squares = _reduce(op.reduce_sum, op.multiply(centred, centred), axis, keepdims)
        return op.cast(finish(op.divide(squares, freedom)), value.dtype)

    return array_function(definition, name)


var = _spread("var", lambda variance: variance)
std = _spread("std", op.sqrt)


@array_function
def softmax(x: Operand, /, axis: Axes = -1) -> Value:
    (value,) = promoted(x, floating=True)
    return op.softmax(value, axes=axes_of(value, axis))


@array_function
def log_softmax(x: Operand, /, axis: Axes = -1) -> Value:
    (value,) = promoted(x, floating=True)
    return op.log_softmax(value, axes=axes_of(value, axis))


@array_function
def sort(x: Operand, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Value:
    return op.sort.many(lifted(x), axis=axis_of(lifted(x), axis), descending=descending)[0]


@array_function
def argsort(x: Operand, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Value:
    return op.sort.many(lifted(x), axis=axis_of(lifted(x), axis), descending=descending)[1]


class UniqueAll(NamedTuple):
    values: Value
    indices: Value
    inverse_indices: Value
    counts: Value


class UniqueCounts(NamedTuple):
    values: Value
    counts: Value


class UniqueInverse(NamedTuple):
    values: Value
    inverse_indices: Value


def _unique(x: Operand) -> UniqueAll:
    """In rising order. Every NaN is distinct."""
    value = lifted(x)
    ordered, order = op.sort.many(_flat(value), axis=0)
    (size,) = ordered.shape
    positions = op.iota(size=size)
    previous = op.take(ordered, op.maximum(op.subtract(positions, 1), 0), axis=0)
    is_first = op.logical_or(op.equal(positions, 0), op.not_equal(ordered, previous))
    firsts, inverse, counts = distinct(order, is_first)
    return UniqueAll(op.take(_flat(value), firsts, axis=0), firsts, op.reshape(inverse, shape=value.shape), counts)


unique_all = array_function(_unique, "unique_all")


@array_function
def unique_values(x: Operand, /) -> Value:
    return _unique(x).values


@array_function
def unique_counts(x: Operand, /) -> UniqueCounts:
    found = _unique(x)
    return UniqueCounts(found.values, found.counts)


@array_function
def unique_inverse(x: Operand, /) -> UniqueInverse:
    found = _unique(x)
    return UniqueInverse(found.values, found.inverse_indices)


@array_function
def matmul(x1: Operand, x2: Operand, /) -> Value:
    a, b = promoted(x1, x2)
    return op.dot(a, b)


@array_function
def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Value:
    a, b = (op.move_axis(x, axis_of(x, axis), -1) for x in promoted(x1, x2))
    return op.squeeze(op.matmul(op.expand_dims(a, -2), op.expand_dims(b, -1)), -2, -1)


@array_function
def tensordot(x1: Operand, x2: Operand, /, axes: int | tuple[Axes, Axes] = 2) -> Value:
    a, b = promoted(x1, x2)
    if isinstance(axes, tuple | list):
        left, right = ([axis_of(x, axis) for axis in integers_of(side)] for x, side in zip((a, b), axes, strict=True))
    else:
        (count,) = integers_of(axes)
        left, right = [axis_of(a, axis) for axis in range(-count, 0)], [axis_of(b, axis) for axis in range(count)]
    facts = ("cannot contract the axes {} of {} with the axes {} of {}", left, a.type, right, b.type)
    require(len(left) == len(right), *facts)
    depth = dims.product(op.same_size(a.shape[i], b.shape[j], *facts) for i, j in zip(left, right, strict=True))
    rows, columns = ([axis for axis in range(x.rank) if axis not in side] for x, side in ((a, left), (b, right)))
    outer, inner = tuple(a.shape[axis] for axis in rows), tuple(b.shape[axis] for axis in columns)
    first = op.reshape(op.transpose(a, permutation=(*rows, *left)), shape=(dims.product(outer), depth))
    second = op.reshape(op.transpose(b, permutation=(*right, *columns)), shape=(depth, dims.product(inner)))
    return op.reshape(op.matmul(first, second), shape=outer + inner)
