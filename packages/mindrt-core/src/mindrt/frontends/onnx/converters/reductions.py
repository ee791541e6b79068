"""Converters for the operators that combine or compare the elements along axes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.converters.operands import axes_of
from mindrt.frontends.onnx.registry import Ints, converter
from mindrt.ir import Operator, Value, constant, dims, dtypes, require

Reduce: TypeAlias = Callable[[Value, Ints], Value]


def _over(operator: Operator, x: Value, axes: Ints) -> Value:
    return operator(x, axes=axes) if axes else x


def _sum(x: Value, axes: Ints) -> Value:
    return _over(op.reduce_sum, x, axes)


def _real(x: Value) -> Value:
    return op.cast(x, dtypes.FLOAT64) if x.dtype in dtypes.INTEGERS else op.widened(x)


def _sum_of_squares(x: Value, axes: Ints) -> Value:
    return _sum(op.multiply(x, x), axes)


def _finite_or_zero(x: Value) -> Value:
    """What to subtract before `exp`. Taking an infinite maximum from itself would give NaN."""
    return op.where(op.less(op.absolute(x), np.inf), x, 0)


def _log_sum_exp(x: Value, axes: Ints) -> Value:
    shift = _finite_or_zero(_over(op.reduce_max, _real(x), axes))
    return op.add(op.log(_sum(op.exp(op.subtract(_real(x), shift)), axes)), shift)


_REDUCTIONS: dict[str, Reduce] = {
    "ReduceL1": lambda x, axes: _sum(op.absolute(x), axes),
    "ReduceL2": lambda x, axes: op.sqrt(_sum_of_squares(_real(x), axes)),
    "ReduceLogSum": lambda x, axes: op.log(_sum(_real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": partial(_over, op.reduce_max),
    "ReduceMean": partial(_over, op.reduce_mean),
    "ReduceMin": partial(_over, op.reduce_min),
    "ReduceProd": partial(_over, op.reduce_product),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum_of_squares(op.widened(x), axes),
}


def _register_reduction(name: str, combine: Reduce) -> None:
    def over(x: Value, axes: Sequence[int], keepdims: bool) -> Value:
        chosen = tuple(sorted({op.positive_axis(axis, x.rank) for axis in axes}))
        result = op.cast(combine(x, chosen), x.dtype)
        return result if keepdims else op.squeeze(result, *chosen)

    @converter(name)
    def by_attribute(x: Value, *, axes: Ints = (), keepdims: bool = True) -> Value:
        return over(x, axes or range(x.rank), keepdims)

    @converter(name, since=13 if name == "ReduceSum" else 18)
    def by_input(
        x: Value, axes: Value | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
    ) -> Value:
        given = () if axes is None else axes_of(axes)
        return over(x, given if given or noop_with_empty_axes else range(x.rank), keepdims)


def _register_extreme(name: str, find: Operator) -> None:
    @converter(name)
    def position(x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Value:
        axis = op.positive_axis(axis, x.rank)
        found = find(op.flip(x, axis) if select_last_index else x, axis=axis)
        if select_last_index:
            found = op.subtract(op.scalar_of(x.shape[axis] - 1), found)
        return found if keepdims else op.squeeze(found, axis)


def _register_running(name: str, accumulate: Operator, identity: int) -> None:
    @converter(name)
    def running(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
        require(dims.equal(axis.type.size, 1), "expected one axis, not {}", axis.type)
        along = op.positive_axis(axes_of(axis)[0], x.rank)
        source = op.flip(x, along) if reverse else x
        result = accumulate(_delayed(source, along, identity) if exclusive else source, axis=along)
        return op.flip(result, along) if reverse else result


def _delayed(x: Value, axis: int, fill: float) -> Value:
    """`x` moved one place along an axis, with `fill` first."""
    first = op.full(op.with_size(x.shape, axis, 1), fill, x.dtype)
    return op.narrow(op.concat(first, x, axis=axis), axis, 0, x.shape[axis])


for _name, _combine in _REDUCTIONS.items():
    _register_reduction(_name, _combine)
_register_extreme("ArgMax", op.argmax)
_register_extreme("ArgMin", op.argmin)
_register_running("CumSum", op.cumulative_sum, 0)
_register_running("CumProd", op.cumulative_product, 1)


@converter("LogCumSumExp")
def running_log_sum_exp(x: Value, *, axis: int = 0) -> Value:
    """No one shift suits every prefix, so prefixes are joined in pairs, twice as far apart in each round."""
    axis = op.positive_axis(axis, x.rank)
    size = x.shape[axis]
    positions = op.iota(size=size)

    def join(trip: Value, going: Value, total: Value, distance: Value) -> Sequence[Value]:
        earlier = op.take(total, op.maximum(op.subtract(positions, distance), 0), axis=axis)
        shift = _finite_or_zero(op.maximum(total, earlier))
        joined = op.add(op.log(op.add(op.exp(op.subtract(total, shift)), op.exp(op.subtract(earlier, shift)))), shift)
        reached = op.reshape(op.less_equal(distance, positions), shape=op.with_size((1,) * x.rank, axis, size))
        doubled = op.multiply(distance, 2)
        return op.less(doubled, op.scalar_of(size)), op.where(reached, joined, total), doubled

    total, _ = op.loop(op.scalar_of(size), constant(True), [op.widened(x), constant(1, dtypes.INT64)], join)
    return op.cast(total, x.dtype)


def _hardmax(x: Value, *, axes: Ints) -> Value:
    axis, size = axes[0], dims.product(x.shape[axis] for axis in axes)
    rows = op.reshape(x, shape=(*x.shape[:axis], size, *x.shape[axes[-1] + 1 :]))
    positions = op.reshape(op.iota(size=size), shape=op.with_size((1,) * rows.rank, axis, size))
    return op.reshape(op.cast(op.equal(op.argmax(rows, axis=axis), positions), x.dtype), shape=x.shape)


def _register_normalised(name: str, normalise: Callable[..., Value]) -> None:
    @converter(name)
    def over_trailing_axes(x: Value, *, axis: int = 1) -> Value:
        return normalise(x, axes=tuple(range(op.positive_axis(axis, x.rank), x.rank)))

    @converter(name, since=13)
    def over_one_axis(x: Value, *, axis: int = -1) -> Value:
        return normalise(x, axes=(op.positive_axis(axis, x.rank),))


_register_normalised("Softmax", op.softmax)
_register_normalised("LogSoftmax", op.log_softmax)
_register_normalised("Hardmax", _hardmax)
