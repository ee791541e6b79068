"""onnxruntime's quantised operators. Products work on the integers; the rest compute in floats and quantise again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, Unpack

from mindrt import operators as op
from mindrt.errors import OperandError
from mindrt.frontends.onnx.converters import activations, recurrent, windows
from mindrt.frontends.onnx.converters.microsoft.fused import embed_layer_norm, total
from mindrt.frontends.onnx.converters.operands import as_scalar
from mindrt.frontends.onnx.converters.quantised import (
    dequantized,
    for_columns,
    for_rows,
    integer_matmul,
    quantised_convolution,
    requantize,
    zero_or_default,
)
from mindrt.frontends.onnx.ranges import Natural, PositiveInt
from mindrt.frontends.onnx.registry import MICROSOFT, converter
from mindrt.ir import DType, Value, constant, dims, dtypes, require
from mindrt.ir.scope import current


@converter("MatMulNBits", domain=MICROSOFT)
def block_matmul(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    block_of_row: Value | None = None,
    bias: Value | None = None,
    *,
    K: Natural,
    N: Natural,
    block_size: PositiveInt,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """`accuracy_level` permits rounding `a`. mindrt makes use only of level 4, which is int8."""
    require(block_size % 8 == 0, "the block size {} is no multiple of 8", block_size)
    op.require_exact_shape(a, (*a.shape[:-1], K), "the input")
    if packed.type.size == 0:
        return total(op.full((*a.shape[:-1], N), 0, a.dtype), bias)
    blocks = dims.ceil_divide(K, block_size)
    packed = op.reshape(packed, shape=(N, blocks, block_size * bits // 8))
    if zeros and zeros.dtype == dtypes.UINT8:
        zeros = op.unpack_bits(op.reshape(zeros, shape=(N, dims.ceil_divide(blocks * bits, 8))), bits, blocks)
    parameters = [op.cast(op.reshape(each, shape=(N, blocks)), a.dtype) for each in (scales, zeros) if each]
    if block_of_row:
        numbers = op.unpack_bits(op.reshape(packed, shape=(N, blocks * block_size * bits // 8)), bits, K)
        scale, *zero = (op.take(each, op.slice_axis(block_of_row, 0, 0, K), axis=1) for each in parameters)
        weights = op.dequantize(numbers, scale, zero[0] if zero else constant(2 ** (bits - 1)))
        return total(op.dot(a, op.matrix_transpose(weights)), bias)
    product = op.rounded_block_matmul if accuracy_level == 4 else op.block_matmul
    return total(op.dot(a, packed, lambda rows, _: product(rows, packed, *parameters, bits=bits)), bias)


@converter("MatMulIntegerToFloat", domain=MICROSOFT)
def integer_matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    scale = op.multiply(for_columns(a_scale), for_columns(b_scale))
    return total(op.dequantize(integer_matmul(a, b, a_zero, b_zero), scale), bias)


@converter("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None) -> Value:
    numbers, scale, zero = op.dynamic_quantize.many(a)
    return integer_matmul_to_float(numbers, b, scale, b_scale, zero, b_zero, bias)


@converter("QGemm", domain=MICROSOFT)
def quantised_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = op.matrix_transpose(a) if transA else a, op.matrix_transpose(b) if transB else b
    sums, a_scale = total(integer_matmul(a, b, a_zero, b_zero), bias), op.multiply(for_rows(a_scale), alpha)
    if scale and zero:
        return requantize(sums, a_scale, for_columns(b_scale), for_rows(scale), for_rows(zero))
    factor = op.multiply(a_scale, for_columns(b_scale))
    return op.dequantize(sums, op.divide(factor, for_rows(scale)) if scale else factor)


@converter("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantised_lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    cell: Value | None,
    peepholes: Value | None,
    weight_scale: Value,
    weight_zero: Value,
    recurrence_scale: Value,
    recurrence_zero: Value,
    *,
    input_forget: bool = False,
    **settings: Unpack[recurrent.Recurring],
) -> Sequence[Value]:
    """Only the weights are quantised here. onnxruntime also rounds the inputs and the states, at every step."""

    def real(numbers: Value, scale: Value, zero: Value) -> Value:
        scale, zero = (op.expand_dims(each, *range(1, 4 - each.rank)) for each in (scale, zero))
        return op.matrix_transpose(op.dequantize(numbers, scale, zero))

    weights, recurrence = real(weights, weight_scale, weight_zero), real(recurrence, recurrence_scale, recurrence_zero)
    return recurrent.lstm(
        x, weights, recurrence, bias, lengths, hidden, cell, peepholes, input_forget=input_forget, **settings
    )


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return dequantized(x, as_scalar(scale), as_scalar(zero_or_default(zero, x.dtype)))


def _stored(x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    require(dtype in dtypes.INTEGERS, "expected quantised integers, not {}", dtype)
    return op.quantize(x, as_scalar(scale), as_scalar(zero) if zero else constant(0, dtype))


@converter("QEmbedLayerNormalization", domain=MICROSOFT)
def quantised_embeddings(
    tokens: Value, segments: Value | None, *others: Value | None, epsilon: float = 1e-12
) -> Sequence[Value]:
    """`others` are three tables, the scale and the shift, then the mask, then the five scales and the five zeros."""
    require(len(others) == 16, "expected 18 inputs, not {}", len(others) + 2)
    triples = zip(others[:5], others[6:11], others[11:], strict=True)
    words, places, kinds, gain, shift = (x and scale and _real(x, scale, zero) for x, scale, zero in triples)
    if not (words and places and gain and shift):
        raise OperandError(f"{current().place}: a table, a weight or one of their scales is missing.")
    return embed_layer_norm(tokens, segments, words, places, kinds, gain, shift, others[5], epsilon=epsilon)


def _register_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @converter(name, domain=MICROSOFT)
    def binary(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Value:
        return _stored(function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a.dtype)


_register_binary("QLinearAdd", op.add)
_register_binary("QLinearMul", op.multiply)


@converter("QLinearSigmoid", domain=MICROSOFT)
def sigmoid(x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None) -> Value:
    return _stored(op.sigmoid(_real(x, x_scale, x_zero)), scale, zero, x.dtype)


@converter("QLinearLeakyRelu", domain=MICROSOFT)
def leaky_relu(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None, *, alpha: float = 0.01
) -> Value:
    return _stored(activations.leaky_relu(_real(x, x_scale, x_zero), alpha=alpha), scale, zero, x.dtype)


@converter("QLinearWhere", domain=MICROSOFT)
def where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    return _stored(op.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a.dtype)


@converter("QLinearConcat", domain=MICROSOFT)
def concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    require(len(triples) > 0 and len(triples) % 3 == 0, "each part needs a tensor, a scale and a zero point")
    parts = [_stored(_real(*triples[at : at + 3]), scale, zero, zero.dtype) for at in range(0, len(triples), 3)]
    return op.concat(*parts, axis=op.positive_axis(axis, parts[0].rank))


@converter("QLinearSoftmax", domain=MICROSOFT)
def softmax(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value, *, axis: int = -1, **version: object
) -> Value:
    """Its attribute `opset` is that of the Softmax which it replaced. Before 13, that covered `axis` and later ones."""
    first, opset = op.positive_axis(axis, x.rank), version.get("opset", 13)
    axes = tuple(range(first, x.rank)) if isinstance(opset, int) and opset < 13 else (first,)
    return _stored(op.softmax(_real(x, x_scale, x_zero), axes=axes), scale, zero, x.dtype)


def _on_image(layer: Callable[[Value], Value], x: Value, channels_last: bool) -> Value:
    """`layer` takes and gives images whose channels come first."""
    windows.spatial_axes(x)
    return op.move_axis(layer(op.move_axis(x, -1, 1)), 1, -1) if channels_last else layer(x)


@converter("QLinearConv", domain=MICROSOFT)
def convolution(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    channels_last: bool = False,
    **sliding: Unpack[windows.Convolving],
) -> Value:
    """The weights keep ONNX's order of axes under `channels_last`."""
    others = x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias
    return _on_image(lambda image: quantised_convolution(image, *others, **sliding), x, channels_last)


@converter("NhwcMaxPool", domain=MICROSOFT)
def max_pool(x: Value, **sliding: Unpack[windows.Pooling]) -> Value:
    return _on_image(lambda image: windows.max_pool(image, outputs=1, **sliding)[0], x, channels_last=True)


@converter("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: bool = False
) -> Value:
    mean = _on_image(windows.global_average_pool, _real(x, x_scale, x_zero), channels_last)
    return _stored(mean, scale, zero, x.dtype)


@converter("QLinearAveragePool", domain=MICROSOFT)
def average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    channels_last: bool = False,
    count_include_pad: bool = False,
    **sliding: Unpack[windows.Pooling],
) -> Value:
    pool = partial(windows.average_pool, count_include_pad=count_include_pad, **sliding)
    return _stored(_on_image(pool, _real(x, x_scale, x_zero), channels_last), scale, zero, x.dtype)
