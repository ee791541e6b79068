"""Quantisation, and the products and convolutions of quantised tensors."""

from collections.abc import Sequence
from typing import Unpack

from onnx import TensorProto

from mindrt import operators as op
from mindrt.frontends.onnx.converters.blocks import as_blocks
from mindrt.frontends.onnx.converters.operands import as_scalar
from mindrt.frontends.onnx.converters.windows import Convolving, convolution_geometry, with_bias
from mindrt.frontends.onnx.element_types import dtype_of
from mindrt.frontends.onnx.ranges import Natural
from mindrt.frontends.onnx.registry import MICROSOFT, converter
from mindrt.ir import DType, Value, constant, dims, dtypes, require


def spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero, which is given for all of `x`, along one axis, or for blocks, shaped to broadcast to `x`."""
    if parameter.type.size == 1 or (parameter.rank == 1 and block_size == 0 and not -x.rank <= axis < x.rank):
        return as_scalar(parameter)
    axis = op.positive_axis(axis, x.rank)
    if block_size > 0:
        blocks = op.with_size(x.shape, axis, dims.ceil_divide(x.shape[axis], block_size))
        op.require_exact_shape(parameter, blocks, "the scales and zero points of the blocks")
        return op.take(parameter, op.divide(op.iota(size=x.shape[axis]), block_size), axis=axis)
    require(parameter.rank == 1, "{} needs a block size to scale {}", parameter.type, x.type)
    op.require_broadcasts_to(parameter.shape, (x.shape[axis],))
    return op.expand_dims(parameter, *range(1, x.rank - axis))


def zero_or_default(zero: Value | None, dtype: DType) -> Value:
    return zero or constant(dtypes.zero(dtype))


@converter("QuantizeLinear", since=10)
@converter("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: Natural = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Value:
    """`saturate` matters only to 8-bit floats."""
    zero = zero_or_default(
        zero, dtype_of(output_dtype, "the result, by output_dtype,") if output_dtype else dtypes.UINT8
    )
    dtype = op.common_dtype(zero, among=dtypes.INTEGERS | dtypes.SMALL)
    scale, zero = op.from_small(scale), op.from_small(zero)
    exact = (
        dtype_of(precision, "precision")
        if precision
        else scale.dtype
        if scale.dtype in dtypes.FLOATS
        else dtypes.FLOAT64
    )
    scale, zero = (spread(each, x, axis, block_size) for each in (op.cast(scale, exact), zero))
    if dtype in dtypes.SMALL_FLOATS:
        quotient = op.widened(op.divide(op.cast(x, exact), scale))
        return op.to_small(op.add(quotient, op.cast(zero, quotient.dtype)), dtype, saturate=saturate)
    whole = op.quantize(op.cast(x, exact), scale, zero)
    if dtype in dtypes.SMALL_INTEGERS:
        return op.to_small(op.clip(whole, dtypes.lowest(dtype), dtypes.highest(dtype)), dtype)
    return whole


@converter("DequantizeLinear", since=10)
@converter("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: Natural = 0, output_dtype: int = 0
) -> Value:
    scale = op.from_small(scale)
    dtype = dtype_of(output_dtype, "the result, by output_dtype,") if output_dtype else scale.dtype
    op.common_dtype(scale, among=dtypes.FLOATS)
    if dtype in (scale.dtype, dtypes.FLOAT32) and (
        whole := as_blocks(x, op.cast(scale, dtype), zero, axis, block_size)
    ):
        return whole
    x, zero = op.from_small(x), zero and op.from_small(zero)
    scale = spread(op.cast(scale, dtypes.accumulator(dtype)), x, axis, block_size)
    zero = spread(zero_or_default(zero, x.dtype), x, axis, block_size)
    return op.cast((dequantized if dtype == dtypes.FLOAT32 else op.dequantize)(x, scale, zero), dtype)


def dequantized(x: Value, scale: Value, zero: Value) -> Value:
    """`op.dequantize`, as the one node in which rewrites look for bytes."""
    # Constants of fewer axes are no product's weights, and may be what another converter must know now.
    stays_whole = x.rank >= 2 and x.dtype in op.BYTES and zero.dtype == x.dtype and scale.dtype == dtypes.FLOAT32
    return (op.dequantize_bytes if stays_whole else op.dequantize)(x, scale, zero)


@converter("DynamicQuantizeLinear", since=11)
def dynamic_quantize(x: Value) -> Sequence[Value]:
    return op.dynamic_quantize.many(x)


def for_rows(parameter: Value) -> Value:
    """A scale or a zero of a product's left side, where a vector has one for each row."""
    if parameter.type.size == 1:
        return as_scalar(parameter)
    return op.expand_dims(parameter, 1) if parameter.rank == 1 else parameter


def for_columns(parameter: Value) -> Value:
    return as_scalar(parameter) if parameter.type.size == 1 else parameter


@converter("MatMulInteger", since=10)
def integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    zeros = for_rows(zero_or_default(a_zero, a.dtype)), for_columns(zero_or_default(b_zero, b.dtype))
    return op.dot(a, b, lambda left, right: op.integer_matmul(left, right, *zeros))


def requantize(sums: Value, input_scale: Value, weight_scale: Value, scale: Value, zero: Value) -> Value:
    """Sums of products of two quantised tensors, as a third."""
    first, second, third = (op.cast(each, dtypes.FLOAT32) for each in (input_scale, weight_scale, scale))
    op.common_dtype(zero, among=dtypes.INTEGERS)
    return op.round_to_integers(op.dequantize(sums, op.divide(op.multiply(first, second), third)), zero)


@converter("QLinearMatMul", since=10)
def quantised_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    if {a.dtype, b.dtype, zero.dtype} & dtypes.SMALL_FLOATS:
        left = dequantize(a, a_scale, a_zero, axis=-2, output_dtype=TensorProto.FLOAT)
        right = dequantize(b, b_scale, b_zero, axis=-1, output_dtype=TensorProto.FLOAT)
        return quantize(op.dot(left, right), op.cast(scale, dtypes.FLOAT32), zero, axis=-2)
    sums = integer_matmul(a, b, a_zero, b_zero)
    return requantize(sums, for_rows(a_scale), for_columns(b_scale), for_rows(scale), for_rows(zero))


@converter("ConvInteger", since=10)
def integer_convolution(
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    **sliding: Unpack[Convolving],
) -> Value:
    geometry = convolution_geometry(x, weight, sliding)
    x_zero = as_scalar(zero_or_default(x_zero, x.dtype))
    weight_zero = spread(zero_or_default(weight_zero, weight.dtype), weight, 0)
    return op.integer_convolution(x, weight, x_zero, weight_zero, groups=sliding.get("group", 1), **geometry)


@converter("QLinearConv", since=10)
def quantised_convolution(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **sliding: Unpack[Convolving],
) -> Value:
    sums = integer_convolution(x, weight, x_zero, weight_zero, **sliding)
    x_scale, scale, zero = (as_scalar(each) for each in (x_scale, scale, zero))
    return requantize(with_bias(sums, bias), x_scale, spread(weight_scale, sums, 1), scale, zero)
