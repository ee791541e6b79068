"""Softmax and the normalisations. The statistics that they also return are dropped unless the graph reads them."""

import math

import numpy as np

from mindrt import operators as op
from mindrt.frontends.torch.converters.reductions import axes_of, moments
from mindrt.frontends.torch.registry import Number, converter, fixed, operand, reshaped
from mindrt.ir import Dim, Shape, Value, ValueType, dims, dtypes


@converter("_softmax")
def softmax(out: ValueType, x: Value, dim: int, *dtype: object) -> Value:
    return op.softmax(op.cast(x, out.dtype), axes=axes_of(x, dim))


@converter("_log_softmax")
def log_softmax(out: ValueType, x: Value, dim: int, *dtype: object) -> Value:
    return op.log_softmax(op.cast(x, out.dtype), axes=axes_of(x, dim))


@converter("_safe_softmax")
def safe_softmax(out: ValueType, x: Value, dim: int, *dtype: object) -> Value:
    hidden = op.equal(op.reduce_max(op.cast(x, out.dtype), axes=axes_of(x, dim)), -math.inf)
    return op.where(hidden, 0, softmax(out, x, dim))


def _in_one_dtype(x: Value, *weights: Number) -> list[Value]:
    """A 16-bit input may come with float32 weights."""
    mixed = any(isinstance(weight, Value) and weight.dtype != x.dtype for weight in weights)
    return [operand(part, dtypes.accumulator(x.dtype) if mixed else x.dtype) for part in (x, *weights)]


def _statistics(x: Value, axes: tuple[int, ...], epsilon: Number) -> list[Value]:
    mean, variance = moments(x, axes)
    return [mean, op.rsqrt(op.add(variance, operand(epsilon, variance.dtype)))]


@converter("native_layer_norm")
def layer_norm(
    out: ValueType, x: Value, shape: Shape, scale: Value | None, bias: Value | None, epsilon: Number
) -> list[Value]:
    axes = tuple(range(x.rank - len(shape), x.rank))
    result = op.layer_norm(*_in_one_dtype(x, scale or 1, bias or 0), axes=axes, epsilon=fixed(epsilon, "epsilon"))
    return [result, *_statistics(x, axes, epsilon)]


@converter("_fused_rms_norm")
def rms_norm(out: ValueType, x: Value, shape: Shape, scale: Value | None, epsilon: Number | None) -> list[Value]:
    axes, wide = tuple(range(x.rank - len(shape), x.rank)), op.widened(x)
    small = float(np.finfo(wide.dtype).eps) if epsilon is None else fixed(epsilon, "epsilon")
    factor = op.rsqrt(op.add(op.reduce_mean(op.multiply(wide, wide), axes=axes), small))
    return [op.rms_norm(*_in_one_dtype(x, scale or 1), axes=axes, epsilon=small), factor]


def by_channel(vector: Value, like: Value) -> Value:
    """One number for each channel, in the dtype of `like` and shaped to broadcast over it."""
    return reshaped(op.cast(vector, like.dtype), (vector.type.size, *[1] * (like.rank - 2)))


@converter("native_group_norm")
def group_norm(
    out: ValueType,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    batch: Dim,
    channels: Dim,
    area: Dim,
    groups: int,
    epsilon: Number,
) -> list[Value]:
    grouped = reshaped(op.widened(x), (batch, groups, channels // groups * dims.product(x.shape[2:])))
    result = reshaped(op.layer_norm(grouped, 1, 0, axes=(2,), epsilon=fixed(epsilon, "epsilon")), x.shape)
    result = op.multiply(result, by_channel(scale, result)) if scale else result
    return [op.add(result, by_channel(bias, result)) if bias else result, *_statistics(grouped, (2,), epsilon)]


@converter("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def batch_norm(
    out: ValueType,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: Number,
    epsilon: Number,
) -> list[Value]:
    """With running statistics it is one product and one sum, which fold into a convolution whose weights are frozen."""
    x = op.widened(x)
    factor = op.rsqrt(op.add(op.cast(variance, x.dtype), operand(epsilon, x.dtype)))
    gain = op.multiply(factor, op.cast(scale, x.dtype)) if scale else factor
    shift = op.subtract(operand(bias or 0, x.dtype), op.multiply(op.cast(mean, x.dtype), gain))
    return [op.add(op.multiply(x, by_channel(gain, x)), by_channel(shift, x))]
