"""Recognises layer and RMS normalisation where they are written out.

The bare normalisation is found first. The scale and the bias that follow are then taken in, one node at a time.
"""

import math

from mindrt.backend import Node, Value, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.rewrites.matching import (
    MatchContext,
    Rules,
    either_order,
    made_by,
    number,
    operand_of,
    unbroadcast,
    varies_only_along,
    with_number,
)

NORMALISATIONS = rules = Rules()

_NO_BIAS = -0.0
"""The only number whose addition changes nothing."""


def _over_root(node: Node) -> tuple[Value, Value] | None:
    """`x` and `y`, where the node is `x / sqrt(y)`, `x * (1 / sqrt(y))` or `x * y ** -0.5`."""
    if node.operator is op.divide:
        radicand = operand_of(unbroadcast(node.inputs[1]), op.sqrt)
        return (node.inputs[0], radicand) if radicand else None
    for x, factor in either_order(node.output, op.multiply):
        inverse, power = made_by(unbroadcast(factor), op.divide), made_by(unbroadcast(factor), op.power)
        if inverse and number(inverse.inputs[0]) == 1 and (radicand := operand_of(inverse.inputs[1], op.sqrt)):
            return x, radicand
        if power and number(power.inputs[1]) == -0.5:
            return x, power.inputs[0]
    return None


def _uncentred(value: Value, axes: tuple[int, ...]) -> Value | None:
    """`x`, where `value` is `x - mean(x)` over `axes`."""
    difference = made_by(value, op.subtract)
    mean = difference and made_by(unbroadcast(difference.inputs[1]), op.reduce_mean)
    if not difference or not mean or mean.integers("axes") != axes or mean.inputs[0] is not difference.inputs[0]:
        return None
    return mean.inputs[0] if mean.inputs[0].shape == value.shape else None


@rules.on(op.divide, op.multiply)
def normalisation(node: Node, context: MatchContext) -> Value | None:
    if not (found := _over_root(node)) or context.callback.output_type(node) not in dtypes.FLOATS:
        return None
    x, radicand = found
    mean_square, epsilon = with_number(radicand, op.add) or (radicand, 0.0)
    mean = made_by(mean_square, op.reduce_mean)
    square = mean and made_by(mean.inputs[0], op.multiply)
    if not mean or not square or square.inputs != (x, x) or x.shape != context.callback.output_shape(node):
        return None
    axes = mean.integers("axes")
    if source := _uncentred(x, axes):
        return op.layer_norm(source, 1, _NO_BIAS, axes=axes, epsilon=epsilon)
    return op.rms_norm(x, 1, axes=axes, epsilon=epsilon)


def _has_no_bias(norm: Node) -> bool:
    return all(bias.scalar == 0 and math.copysign(1, bias.scalar) < 0 for bias in norm.inputs[2:])


def _is_weight(value: Value, norm: Node, context: MatchContext) -> bool:
    """A factor that would make the result larger, as `[2]` does to `[1, 1]`, is no part of the normalisation."""
    return varies_only_along(value, norm.integers("axes"), context.callback.output_shape(norm))


@rules.on(op.multiply)
def scale_of_normalisation(node: Node, context: MatchContext) -> Value | None:
    for normalised, scale in either_order(node.output, op.multiply):
        norm = context.sole(normalised, op.layer_norm, op.rms_norm)
        if norm and norm.inputs[1].scalar == 1 and _has_no_bias(norm) and _is_weight(scale, norm, context):
            return norm.operator(norm.inputs[0], scale, *norm.inputs[2:], **norm.attributes)
    return None


@rules.on(op.add)
def bias_of_normalisation(node: Node, context: MatchContext) -> Value | None:
    for normalised, bias in either_order(node.output, op.add):
        norm = context.sole(normalised, op.layer_norm)
        if norm and _has_no_bias(norm) and _is_weight(bias, norm, context):
            return op.layer_norm(*norm.inputs[:2], bias, **norm.attributes)
    return None
