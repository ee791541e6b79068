"""Sizes that pass through floats, as `ceil(height / 2)` does in a traced model, kept as expressions.

Left to kernels, each would end a stretch and come back as a symbol that nothing is known of.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from mindrt import operators as op
from mindrt.ir import Array, Dim, DType, Operator, Value, dims, dtypes, elements_of, float_dims, from_elements
from mindrt.ir.builder import MOST_ELEMENTS
from mindrt.ir.deferral import rearranged
from mindrt.ir.overflow import WRAPPING, follow

_FUNCTIONS: dict[Operator, np.ufunc] = {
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
_MOST_STEPS = 24


class _Unknown(Exception):
    """The floats are not made of sizes alone."""


def truncated_sizes(x: Value, dtype: DType) -> Value | None:
    """`x` cast to the integer `dtype`, if it is a small float tensor made of sizes and constants."""
    if x.dtype not in dtypes.FLOATS or x.constant is not None or dtype not in WRAPPING:
        return None
    try:
        elements = _each(partial(float_dims.to_integer, dtype=dtype), dtype, _ordinals(x, {}, _MOST_STEPS))
    except (_Unknown, float_dims.NotFinite):
        return None
    return from_elements(list(elements.flat), elements.shape, dtype)


def _ordinals(x: Value, seen: dict[Value, Array], steps: int) -> Array:
    if x not in seen:
        if not steps or not dims.is_static(x.shape) or not 0 < dims.Sizes()[x.type.size] <= MOST_ELEMENTS:
            raise _Unknown
        seen[x] = np.asarray(_compute(x, lambda operand: _ordinals(operand, seen, steps - 1)), object)
    return seen[x]


def _compute(x: Value, ordinals: Callable[[Value], Array]) -> Array:
    node = x.producer
    if x.constant is not None and x.dtype in dtypes.FLOATS:
        return np.asarray(np.frompyfunc(float_dims.ordinal, 1, 1)(x.constant), object)
    if node is None or x.dtype not in dtypes.FLOATS:
        raise _Unknown
    if node.operator is op.convert and (sizes := elements_of(node.inputs[0])) is not None:
        return _each(partial(float_dims.from_integer, dtype=x.dtype), x.dtype, sizes)
    if ufunc := _FUNCTIONS.get(node.operator):
        return _each(partial(float_dims.apply, ufunc, x.dtype), x.dtype, *map(ordinals, node.inputs))
    if (moved := rearranged(node, ordinals)) is None:
        raise _Unknown
    return moved


def _each(function: Callable[..., Dim], dtype: DType, *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(partial(follow, function, dtype), len(arrays), 1)(*arrays), object)
