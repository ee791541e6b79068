"""Recognises GELU, sigmoid, SiLU and softmax where they are written out."""

import math

from mindrt.backend import Node, Value
from mindrt.backend import operators as op
from mindrt_graphkernel.rewrites.matching import (
    MatchContext,
    Rules,
    either_order,
    factors,
    is_near,
    made_by,
    number,
    operand_of,
    unbroadcast,
    with_number,
)

ACTIVATIONS = rules = Rules()

_CUBIC = 0.044715


def _less_one(value: Value) -> Value | None:
    """`x`, where `value` is `1 + x`."""
    found = with_number(value, op.add)
    return found[0] if found and found[1] == 1 else None


def _is_multiple(value: Value, times: float, *of: Value) -> bool:
    """Whether `value` is the product of the tensors `of` and the number `times`."""
    for depth in range(4):
        tensors, scale = factors(value, depth)
        if sorted(tensors, key=id) == sorted(of, key=id):
            return is_near(scale, times, value)
    return False


def _is_cubic(value: Value, x: Value) -> bool:
    """Whether `value` is `sqrt(2 / pi) * (x + 0.044715 * x**3)`, with `x` factored out or not."""
    for depth in (1, 2):
        tensors, scale = factors(value, depth)
        rest = [tensor for tensor in tensors if tensor is not x]
        if len(rest) != 1 or not is_near(scale, math.sqrt(2 / math.pi), x):
            continue
        if len(tensors) == 1:
            return any(a is x and _is_multiple(b, _CUBIC, x, x, x) for a, b in either_order(rest[0], op.add))
        square = _less_one(rest[0])
        return len(tensors) == 2 and square is not None and _is_multiple(square, _CUBIC, x, x)
    return False


@rules.on(op.multiply, op.divide)
def gelu(node: Node, context: MatchContext) -> Value | None:
    """`0.5 * x * (1 + gate)` in any order, where the gate is `erf(x / sqrt(2))` or the tanh of a cubic."""
    for x, other in _halved_pairs(node.output):
        gate = _less_one(other)
        if gate is None or x.shape != context.callback.output_shape(node):
            continue
        if (inner := operand_of(gate, op.erf)) and _is_multiple(inner, math.sqrt(0.5), x):
            return op.gelu(x)
        if (inner := operand_of(gate, op.tanh)) and _is_cubic(inner, x):
            return op.gelu(x, approximate=True)
    return None


def _halved_pairs(value: Value) -> list[tuple[Value, Value]]:
    """`a` and `b`, both ways round, where `value` is `0.5 * a * b`."""
    tensors, scale = factors(value, 2)
    return [(tensors[0], tensors[1]), (tensors[1], tensors[0])] if len(tensors) == 2 and scale == 0.5 else []


@rules.on(op.divide)
def sigmoid(node: Node, context: MatchContext) -> Value | None:
    """`1 / (1 + exp(-x))`, and SiLU as `x / (1 + exp(-x))`, whose one form is `x * sigmoid(x)`."""
    numerator, denominator = node.inputs
    power = _less_one(denominator)
    negated = power and operand_of(power, op.exp)
    x = negated and operand_of(negated, op.negative)
    if not x or x.shape != context.callback.output_shape(node):
        return None
    if numerator is x:
        return op.multiply(x, op.sigmoid(x))
    return op.sigmoid(x) if number(numerator) == 1 else None


def _shifted_by_maximum(value: Value, total: Node) -> Value | None:
    """`x`, where `value` is `x - max(x)` over the axes of `total`. Without the shift, overflow would differ."""
    difference = made_by(value, op.subtract)
    peak = difference and made_by(unbroadcast(difference.inputs[1]), op.reduce_max)
    if not difference or not peak or peak.attributes != total.attributes or peak.inputs[0] is not difference.inputs[0]:
        return None
    return peak.inputs[0] if peak.inputs[0].shape == value.shape else None


@rules.on(op.divide)
def softmax(node: Node, context: MatchContext) -> Value | None:
    weights, divisor = node.inputs
    total, shifted = made_by(unbroadcast(divisor), op.reduce_sum), operand_of(weights, op.exp)
    if (
        not total
        or not shifted
        or total.inputs[0] is not weights
        or weights.shape != context.callback.output_shape(node)
    ):
        return None
    x = _shifted_by_maximum(shifted, total)
    return x and op.softmax(x, axes=total.integers("axes"))
