"""Turns the products of a statically quantised model, which are written in floats, back into products of bytes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mindrt.backend import Array, Graph, Node, Value, constant, decompose, dims, dtypes, rewrite
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.rewrites.matching import (
    Rules,
    Scene,
    either_order,
    made_by,
    operand_of,
    reshaped,
    varies_only_along,
)

QUANTISATION = rules = Rules()

_OF_BYTES = {op.matmul: op.integer_matmul, op.convolution: op.integer_convolution}
_HALF_OF_INT32 = 2**30
"""A sum of products and a bias may each be this large."""


def multiply_bytes(graph: Graph, callback: Callback) -> Graph:
    """What no product takes as bytes is opened up, so that later rules see constant floats and plain arithmetic."""
    if not any(node.operator is op.dequantize_bytes for node in graph.nodes):
        return graph
    graph = rules.apply(graph, callback)
    return rewrite(
        graph, lambda node: decompose(node) if node.operator is op.dequantize_bytes else None, callback.context.folder
    )


class _Bytes(NamedTuple):
    numbers: Value
    scale: Value
    zero: Value


def _as_bytes(value: Value, axes: tuple[int, ...]) -> _Bytes | None:
    """The bytes that `value` stands for, if their scale and zero vary along `axes` only."""
    node = made_by(value, op.dequantize_bytes)
    fits = node and all(varies_only_along(parameter, axes, value.shape) for parameter in node.inputs[1:])
    return _Bytes(*node.inputs) if node and fits else None


@rules.on(op.reshape, op.strided_slice, op.take)
def move_bytes(node: Node, scene: Scene) -> Value | None:
    """So that a product finds the bytes behind a view, and a table of embeddings stays small."""
    if not (found := _as_bytes(node.inputs[0], ())):
        return None
    moved = node.operator(found.numbers, *node.inputs[1:], **node.attributes)
    return op.dequantize_bytes(moved, reshaped(found.scale, ()), reshaped(found.zero, ()))


@rules.on(op.transpose)
def transpose_bytes(node: Node, scene: Scene) -> Value | None:
    if not (source := made_by(node.inputs[0], op.dequantize_bytes)):
        return None
    full = (reshaped(it, (*[1] * (node.output.rank - it.rank), *it.shape)) for it in source.inputs)
    return op.dequantize_bytes(*(op.transpose(it, **node.attributes) for it in full))


@rules.on(*_OF_BYTES)
def product_of_bytes(node: Node, scene: Scene) -> Value | None:
    is_matrix, device, shape = node.operator is op.matmul, scene.callback.context.device, node.inputs[1].shape
    exact = _OF_BYTES[node.operator]
    if not device or not device.fusion or exact not in device.fusion.anchors:
        return None
    x, weights = _as_bytes(node.inputs[0], ()), _as_bytes(node.inputs[1], (len(shape) - 1 if is_matrix else 0,))
    depth = shape[-2] if is_matrix else dims.product(shape[1:])
    if not x or not weights or weights.numbers.constant is None or not dims.at_most(depth * 255**2, _HALF_OF_INT32):
        return None
    sums = exact(x.numbers, weights.numbers, reshaped(x.zero, ()), weights.zero, **node.attributes)
    # A filter is the first axis of the weights, and the second of the result.
    columns = weights.scale if is_matrix else reshaped(weights.scale, weights.scale.shape[:-1])
    return op.dequantize(sums, op.multiply(reshaped(x.scale, ()), columns))


def _scaled_sums(value: Value) -> tuple[Value, Array] | None:
    """The sums of a product of bytes, perhaps with their bias, and the constant scale that makes them `value`."""
    for floats, scale in either_order(value, op.multiply):
        sums = operand_of(floats, op.convert)
        product = sums and (operand_of(sums, op.add) or sums)
        if sums and product and made_by(product, *_OF_BYTES.values()) and scale.constant is not None:
            return sums, scale.constant
    return None


@rules.on(op.add)
def bias_into_sums(node: Node, scene: Scene) -> Value | None:
    """Quantisers give a bias the scale of the sums, so it can be added exactly."""
    for value, bias in either_order(node.output, op.add):
        if bias.constant is None or not (found := _scaled_sums(value)) or made_by(found[0], op.add):
            continue
        sums, scale = found
        with np.errstate(all="ignore"):
            whole = np.rint(bias.constant.astype(np.float64) / scale)
            is_exact = (np.abs(whole) < _HALF_OF_INT32) & (whole.astype(scale.dtype) * scale == bias.constant)
        if is_exact.all():
            return op.dequantize(op.add(sums, constant(whole, dtypes.INT32)), constant(scale))
    return None


@rules.on(op.divide)
def one_scale_for_sums(node: Node, scene: Scene) -> Value | None:
    """Sums that are quantised again are scaled once, and so round as those of QLinearConv do."""
    value, divisor = node.inputs
    if divisor.constant is None or not (found := _scaled_sums(value)):
        return None
    with np.errstate(all="ignore"):
        ratio = found[1] / divisor.constant
    return op.dequantize(found[0], constant(ratio)) if np.isfinite(ratio).all() else None
