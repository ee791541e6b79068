"""Folds into a convolution or a product what stands next to it: a scale, a batch normalisation, padding."""

from collections.abc import Mapping

import numpy as np

from mindrt.backend import Array, Node, Value, constant, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.rewrites.matching import MatchContext, Rules, either_order, made_by, number, varies_only_along

FOLDS = rules = Rules()

_WEIGHTED = (op.convolution, op.transposed_convolution, op.matmul)
_LARGEST_BIAS = 256
"""As a multiple of the largest weight. A larger one takes many digits off the sums, which is a way of rounding them."""


def has_epilogue(node: Node, callback: Callback) -> bool:
    """Whether the device computes what follows a product while its sums are still in registers."""
    device = callback.context.device
    support = device.fusion if device else None
    return support is not None and node.operator in support.anchors - support.bare_anchors - support.bias_anchors


def _layer(value: Value, context: MatchContext) -> tuple[Node, Array | None] | None:
    """The node with constant weights that gives `value`, and the constant bias that is added to it, if any."""
    if value.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64) or context.uses(value) != 1:
        return None
    sums = [(term, bias.constant) for term, bias in either_order(value, op.add) if bias.constant is not None]
    term, bias = sums[0] if sums else (value, None)
    node = context.sole(term, *_WEIGHTED)
    weights = node.inputs[1].constant if node else None
    if node is None or weights is None or term.shape != value.shape:
        return None
    return None if bias is not None and _largest(bias) > _LARGEST_BIAS * _largest(weights) else (node, bias)


def _largest(array: Array) -> float:
    return float(max(array.max(initial=0), -array.min(initial=0)))


def _scaled_weights(node: Node, scale: Array) -> Array:
    """The weights of a node whose result is to be `scale` times as large. There is one scale for each channel."""
    weights = np.asarray(node.inputs[1].constant)
    window = (1,) * (weights.ndim - 2)
    if node.operator is op.convolution:
        scale = scale.reshape(-1, 1, *window)
    elif node.operator is op.transposed_convolution:
        groups = node.attribute("groups", int)
        scale = scale.reshape(groups, -1, *window).repeat(len(weights) // groups, axis=0)
    return np.asarray(weights * scale)


@rules.on(op.multiply)
def scale_into_weights(node: Node, context: MatchContext) -> Value | None:
    """`(conv(x, w) + b) * s` as `conv(x, w * s) + b * s`: the first half of a batch normalisation."""
    shape = context.callback.output_shape(node)
    for value, scale in either_order(node.output, op.multiply):
        if scale.constant is None or value.shape != shape or not (found := _layer(value, context)):
            continue
        layer, bias = found
        axis = len(shape) - 1 if layer.operator is op.matmul else 1
        channels = shape[axis]
        if not varies_only_along(scale, [axis], shape) or not isinstance(channels, int) or 0 in layer.inputs[1].shape:
            continue
        # Shared weights would be held twice. A product's may fit 16 bits exactly until they are scaled.
        if context.uses(layer.inputs[1]) > 1 or (layer.operator is op.matmul and has_epilogue(layer, context.callback)):
            continue
        with np.errstate(all="ignore"):
            weights = _scaled_weights(layer, np.broadcast_to(scale.constant.ravel(), channels))
            bias = None if bias is None else bias * scale.constant
        if np.isfinite(weights).all() and (bias is None or np.isfinite(bias).all()):
            result = layer.operator(layer.inputs[0], constant(weights), **layer.attributes)
            return result if bias is None else op.add(result, constant(bias))
    return None


@rules.on(op.add)
def shift_into_bias(node: Node, context: MatchContext) -> Value | None:
    """`conv(x, w) + b + t` as `conv(x, w) + (b + t)`: the second half."""
    for value, shift in either_order(node.output, op.add):
        if shift.constant is None or not (found := _layer(value, context)) or found[1] is None:
            continue
        layer, bias = found[0], found[1]
        if np.broadcast(bias, shift.constant).size > max(bias.size, shift.constant.size):
            continue
        with np.errstate(all="ignore"):
            total = bias + shift.constant
        return op.add(layer.output, constant(total)) if np.isfinite(total).all() else None
    return None


@rules.on(op.convolution, op.sum_pool, op.max_pool)
def padding_into_window(node: Node, context: MatchContext) -> Value | None:
    neutral = dtypes.lowest(context.callback.input_type(node)) if node.operator is op.max_pool else 0
    found = padding_for_window(node.inputs[0], neutral, node)
    return found and node.operator(found[0], *node.inputs[1:], **found[1])


def padding_for_window(value: Value, fill: float, node: Node) -> tuple[Value, Mapping[str, object]] | None:
    """What `value` is before it is padded with `fill`, and the attributes with which `node` would do that itself."""
    padded = made_by(value, op.pad)
    if not padded or padded.attributes["mode"] != "constant" or number(padded.inputs[1]) != fill:
        return None
    if any(padded.dims(side)[:2] != (0, 0) for side in ("before", "after")):
        return None
    amounts = {
        side: tuple(own + more for own, more in zip(node.dims(side), padded.dims(side)[2:], strict=True))
        for side in ("before", "after")
    }
    return padded.inputs[0], {**node.attributes, **amounts}
