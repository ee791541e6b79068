"""Keeps a statically quantised model in bytes, although its file writes each layer in floats.

Dequantising moves down the graph, past whatever only moves or chooses elements, until a product takes the bytes.
Quantising moves up, and its division joins the scales that it meets.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mindrt.backend import Array, Graph, Node, Operator, Value, constant, decompose, dims, dtypes, rewrite
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.rewrites.folding import padding_for_window
from mindrt_graphkernel.rewrites.matching import (
    DEEPEST,
    MatchContext,
    Rules,
    either_order,
    made_by,
    number,
    operand_of,
    reshaped,
    varies_only_along,
)

QUANTISATION = rules = Rules()

_OF_BYTES = {op.matmul: op.integer_matmul, op.convolution: op.integer_convolution}
_HALF_OF_INT32 = 2**30
"""A sum of products and a bias may each be this large."""
_MOST_ONES = 1 << 20
_LEAST_SCALE = 2.0**-100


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
def move_bytes(node: Node, context: MatchContext) -> Value | None:
    """So that a product finds the bytes behind a view, and a table of embeddings stays small."""
    if not (found := _with_one_scale(node.inputs[0])):
        return None
    moved = node.operator(found.numbers, *node.inputs[1:], **node.attributes)
    return op.dequantize_bytes(moved, found.scale, found.zero)


@rules.on(op.transpose)
def transpose_bytes(node: Node, context: MatchContext) -> Value | None:
    if not (source := made_by(node.inputs[0], op.dequantize_bytes)):
        return None
    full = (reshaped(it, (*[1] * (node.output.rank - it.rank), *it.shape)) for it in source.inputs)
    return op.dequantize_bytes(*(op.transpose(it, **node.attributes) for it in full))


def _with_one_scale(value: Value) -> _Bytes | None:
    found = _as_bytes(value, ())
    return found and _Bytes(found.numbers, reshaped(found.scale, ()), reshaped(found.zero, ()))


@rules.on(op.pad)
def pad_bytes(node: Node, context: MatchContext) -> Value | None:
    if not (found := _with_one_scale(node.inputs[0])) or number(node.inputs[1]) != 0:
        return None
    return op.dequantize_bytes(op.pad(found.numbers, found.zero, **node.attributes), found.scale, found.zero)


@rules.on(op.max_pool)
def greatest_byte(node: Node, context: MatchContext) -> Value | None:
    """A window of nothing but padding must give -inf, which no byte stands for."""
    found, window = _with_one_scale(node.inputs[0]), node.integers("window")
    padding = zip((*node.dims("before"), *node.dims("after")), window * 2, strict=True)
    holds_a_pixel = set(node.integers("dilations")) == {1} and all(dims.at_most(it, taps - 1) for it, taps in padding)
    if not found or not holds_a_pixel or not _is_ordinary(found.scale):
        return None
    return op.dequantize_bytes(op.max_pool(found.numbers, **node.attributes), found.scale, found.zero)


@rules.on(op.sum_pool)
def sum_of_bytes(node: Node, context: MatchContext) -> Value | None:
    """A depthwise convolution with ones."""
    found, channels, window = _with_one_scale(node.inputs[0]), node.output.shape[1], node.integers("window")
    if not found or not isinstance(channels, int) or not _has_kernel(op.integer_convolution, context):
        return None
    if not 0 < channels * math.prod(window) <= _MOST_ONES:
        return None
    geometry = {name: setting for name, setting in node.attributes.items() if name != "window"}
    ones = np.ones((channels, 1, *window), np.int8)
    sums = op.integer_convolution(
        found.numbers, ones, found.zero, constant(0, dtypes.INT8), groups=channels, **geometry
    )
    return op.dequantize(sums, found.scale)


def _has_kernel(anchor: Operator, context: MatchContext) -> bool:
    device = context.callback.context.device
    return bool(device and device.fusion and anchor in device.fusion.anchors)


def _is_ordinary(scale: Value) -> bool:
    """Whether it is one known number, by which no byte overflows or becomes subnormal."""
    return scale.scalar is not None and _LEAST_SCALE < scale.scalar < 1 / _LEAST_SCALE


@rules.on(*_OF_BYTES)
def product_of_bytes(node: Node, context: MatchContext) -> Value | None:
    is_matrix, shape, exact = node.operator is op.matmul, node.inputs[1].shape, _OF_BYTES[node.operator]
    if not _has_kernel(exact, context):
        return None
    x, weights = _as_bytes(node.inputs[0], ()), _as_bytes(node.inputs[1], (len(shape) - 1 if is_matrix else 0,))
    depth = shape[-2] if is_matrix else dims.product(shape[1:])
    if not x or not weights or weights.numbers.constant is None or not dims.at_most(depth * 255**2, _HALF_OF_INT32):
        return None
    numbers, attributes = (x.numbers, node.attributes) if is_matrix else _with_padding_in_window(x, node)
    sums = exact(numbers, weights.numbers, reshaped(x.zero, ()), weights.zero, **attributes)
    # A filter is the first axis of the weights, and the second of the result.
    columns = weights.scale if is_matrix else reshaped(weights.scale, weights.scale.shape[:-1])
    return op.dequantize(sums, op.multiply(reshaped(x.scale, ()), columns))


def _with_padding_in_window(x: _Bytes, convolution: Node) -> tuple[Value, Mapping[str, object]]:
    """The input and the attributes of a convolution that does its input's padding itself, if it can."""
    found = x.zero.scalar is not None and padding_for_window(x.numbers, x.zero.scalar, convolution)
    return found or (x.numbers, convolution.attributes)


def _scaled_sums(value: Value) -> tuple[Value, Array] | None:
    """The sums of a product of bytes, perhaps with their bias, and the constant scale that makes them `value`."""
    for floats, scale in either_order(value, op.multiply):
        sums = operand_of(floats, op.convert)
        product = sums and (operand_of(sums, op.add) or sums)
        if sums and product and made_by(product, *_OF_BYTES.values()) and scale.constant is not None:
            return sums, scale.constant
    return None


@rules.on(op.add)
def bias_into_sums(node: Node, context: MatchContext) -> Value | None:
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
def one_scale_for_sums(node: Node, context: MatchContext) -> Value | None:
    """Sums that are quantised again are scaled once, and so round as those of QLinearConv do."""
    value, divisor = node.inputs
    if divisor.constant is None or not (found := _scaled_sums(value)):
        return None
    ratio = _quotient(found[1], divisor.constant)
    return ratio and op.dequantize(found[0], ratio)


def _quotient(dividend: Array, divisor: Array) -> Value | None:
    with np.errstate(all="ignore"):
        quotient = dividend / divisor
    return constant(quotient) if np.isfinite(quotient).all() else None


@rules.on(op.round_to_bytes)
def quantise_without_dividing(node: Node, context: MatchContext) -> Value | None:
    division, zero = made_by(node.inputs[0], op.divide), node.inputs[1]
    if not division or not _is_ordinary(division.inputs[1]) or zero.scalar is None:
        return None
    value, scale = division.inputs
    return (
        _quantised(value, reshaped(scale, ()), reshaped(zero, ()), context)
        if value.shape == node.output.shape
        else None
    )


def _quantised(value: Value, scale: Value, zero: Value, context: MatchContext) -> Value | None:
    """`op.quantize` of these, if there is a cheaper way."""
    found = _with_one_scale(value)
    if found and (found.scale.scalar, found.zero.scalar, found.zero.dtype) == (scale.scalar, zero.scalar, zero.dtype):
        return found.numbers
    if joined := context.sole(value, op.concat):
        # Each part can then be written in its place by the kernel that computes it.
        parts = (_quantised(part, scale, zero, context) or op.quantize(part, scale, zero) for part in joined.inputs)
        return op.concat(*parts, **joined.attributes)
    quotient = _divided(value, np.asarray(scale.constant), context, is_alone=True)
    return quotient and op.round_to_bytes(quotient, zero)


def _divided(
    value: Value, divisor: Array, context: MatchContext, is_alone: bool, depth: int = DEEPEST // 2
) -> Value | None:
    """`value / divisor`, by other scales and constants. The divisor is positive.

    Sums and products then round as onnxruntime's QLinearAdd does, with one scale for each operand. Bytes that are
    `is_alone` are only given another scale, and keep their division unless every result is the same without it.
    """
    if value.constant is not None:
        return _quotient(value.constant, divisor)
    if sums := _scaled_sums(value):
        ratio = _quotient(sums[1], divisor)
        return ratio and op.dequantize(sums[0], ratio)
    if (found := _with_one_scale(value)) and found.scale.constant is not None:
        ratio = _quotient(found.scale.constant, divisor)
        if ratio is None or (is_alone and not _rounds_alike(found.scale.constant, divisor)):
            return None
        return op.dequantize_bytes(found.numbers, ratio, found.zero)
    node = context.sole(value, op.add, op.subtract, op.multiply, op.maximum, op.minimum)
    if node is None or depth == 0:
        return None
    is_alone &= node.operator in (op.maximum, op.minimum)
    first, second = (_divided(operand, divisor, context, is_alone, depth - 1) for operand in node.inputs)
    if node.operator is not op.multiply:
        return first and second and node.operator(first, second)
    return op.multiply(first, node.inputs[1]) if first else second and op.multiply(node.inputs[0], second)


def _rounds_alike(scale: Array, divisor: Array) -> bool:
    every = np.arange(256, dtype=np.float32)
    with np.errstate(all="ignore"):
        return np.array_equal(np.rint(every * scale / divisor), np.rint(every * (scale / divisor)))
