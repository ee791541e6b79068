"""Sizes that pass through floats, as `ceil(height / 2)` does in a traced model, kept as expressions.

Left to kernels, each would end a stretch and come back as a symbol that nothing is known of. Here a float is a
dimension that holds its ordinal: its place among the float64 numbers, which keeps their order and so their bounds.
Each step is computed in the node's own dtype, so the result is the one that kernels would give.
"""

import itertools
from collections.abc import Callable
from functools import cache

import numpy as np

from mindrt import operators as op
from mindrt.ir import Array, Dim, DType, Operator, Value, dims, dtypes, elements_of, from_elements
from mindrt.ir.builder import MOST_ELEMENTS
from mindrt.ir.deferral import rearranged
from mindrt.ir.expressions import Bounds, Expression, Function, call

_MONOTONIC: dict[Operator, np.ufunc] = {
    op.add: np.add,
    op.subtract: np.subtract,
    op.multiply: np.multiply,
    op.divide: np.divide,
    op.negative: np.negative,
    op.floor: np.floor,
    op.ceil: np.ceil,
    op.rint: np.rint,
    op.sqrt: np.sqrt,
    op.maximum: np.maximum,
    op.minimum: np.minimum,
    op.convert: np.positive,
}
"""Correctly rounded on every device, and with their extremes at the corners of their operands' bounds."""
_MOST_STEPS = 24
_DEEPEST = 64
_MAGNITUDE = 2**63 - 1


class _Unknown(Exception):
    """The floats are not made of sizes alone, or may not be finite."""


def truncated_sizes(x: Value, dtype: DType) -> Value | None:
    """`x` cast to the integer `dtype`, if it is a small float tensor made of sizes and constants."""
    if x.dtype not in dtypes.FLOATS or x.constant is not None or dtype not in (dtypes.INT32, dtypes.INT64):
        return None
    try:
        elements = [call(_TRUNCATE, ordinal) for ordinal in _ordinals(x, {}, _MOST_STEPS).flat]
    except _Unknown:
        return None
    # Sizes are taken not to overflow, as in integer arithmetic, but a constant among them is checked.
    limits = np.iinfo(dtype)
    if all(it.depth <= _DEEPEST if isinstance(it, Expression) else limits.min <= it <= limits.max for it in elements):
        return from_elements(elements, dims.Sizes().of(x.shape), dtype)
    return None


def _ordinals(x: Value, seen: dict[Value, Array], steps: int) -> Array:
    if x not in seen:
        if not steps or not dims.is_static(x.shape) or not 0 < dims.Sizes()[x.type.size] <= MOST_ELEMENTS:
            raise _Unknown
        seen[x] = np.asarray(_compute(x, lambda operand: _ordinals(operand, seen, steps - 1)), object)
    return seen[x]


def _compute(x: Value, ordinals: Callable[[Value], Array]) -> Array:
    node = x.producer
    if x.constant is not None and x.dtype in dtypes.FLOATS:
        return _each(_ordinal, x.constant)
    if node is None or x.dtype not in dtypes.FLOATS:
        raise _Unknown
    if node.operator is op.convert and (sizes := elements_of(node.inputs[0])) is not None:
        return _each(lambda size: call(_from_integer(x.dtype), size), sizes)
    if node.operator in _MONOTONIC:
        function = _lifted(_MONOTONIC[node.operator], x.dtype)
        return _each(lambda *operands: call(function, *operands), *map(ordinals, node.inputs))
    if (moved := rearranged(node, ordinals)) is None:
        raise _Unknown
    return moved


def _each(function: Callable[..., Dim], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _ordinal(number: float) -> int:
    if not np.isfinite(number):
        raise _Unknown
    bits = int(np.float64(number).view(np.int64))
    return bits if bits >= 0 else bits ^ _MAGNITUDE


def _number(ordinal: int) -> np.float64:
    return np.int64(ordinal if ordinal >= 0 else ordinal ^ _MAGNITUDE).view(np.float64)


def _function(name: str, apply: Callable[..., int]) -> Function:
    def bounds(*operands: Bounds) -> Bounds:
        if name == np.divide.__name__ and _number(operands[1][0]) <= 0 <= _number(operands[1][1]):
            raise _Unknown
        corners = [apply(*corner) for corner in itertools.product(*operands)]
        return min(corners), max(corners)

    return Function(name, np.errstate(all="ignore")(apply), np.errstate(all="ignore")(bounds))


@cache
def _lifted(ufunc: np.ufunc, dtype: DType) -> Function:
    return _function(ufunc.__name__, lambda *operands: _ordinal(ufunc(*(dtype.type(_number(it)) for it in operands))))


@cache
def _from_integer(dtype: DType) -> Function:
    return _function(dtype.name, lambda size: _ordinal(dtype.type(float(size))))


_TRUNCATE = _function("int", lambda ordinal: int(_number(ordinal)))
