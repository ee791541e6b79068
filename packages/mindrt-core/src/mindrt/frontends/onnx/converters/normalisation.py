"""The normalisations."""

from collections.abc import Sequence

from mindrt import operators as op
from mindrt.frontends.onnx.converters.windows import along_channels, spatial_axes
from mindrt.frontends.onnx.ranges import PositiveInt
from mindrt.frontends.onnx.registry import Ints, converter
from mindrt.ir import DType, Value, constant, dims, dtypes, require


def _last_axes(x: Value, axis: int) -> Ints:
    return tuple(range(op.positive_axis(axis, x.rank), x.rank))


def _moments(x: Value, axes: Ints) -> tuple[Value, Value]:
    """The mean and the variance, in float32 for 16-bit floats."""
    op.common_dtype(x, among=dtypes.FLOATS)
    mean = op.reduce_mean(op.widened(x), axes=axes)
    centred = op.subtract(op.widened(x), mean)
    return mean, op.reduce_mean(op.multiply(centred, centred), axes=axes)


@converter("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = dtypes.FLOAT32,
    outputs: int,
) -> Sequence[Value]:
    axes = _last_axes(x, axis)
    shift = op.cast(bias, x.dtype) if bias else op.full(scale.shape, 0, x.dtype)
    result = op.cast(op.layer_norm(x, op.cast(scale, x.dtype), shift, axes=axes, epsilon=epsilon), scale.dtype)
    if outputs < 2:
        return [result]
    mean, variance = _moments(x, axes)
    return result, op.cast(mean, stash_type), op.cast(op.rsqrt(op.add(variance, epsilon)), stash_type)


# onnxruntime's optimiser puts the second name in the default domain.
@converter("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = dtypes.FLOAT32, outputs: int
) -> Sequence[Value]:
    axes, wide = _last_axes(x, axis), op.widened(x)
    common = x if x.dtype == scale.dtype else wide
    result = op.cast(op.rms_norm(common, op.cast(scale, common.dtype), axes=axes, epsilon=epsilon), scale.dtype)
    if outputs < 2:
        return [result]
    return result, op.cast(op.rsqrt(op.add(op.reduce_mean(op.multiply(wide, wide), axes=axes), epsilon)), stash_type)


@converter("BatchNormalization", since=7)
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
    opset: int,
    outputs: int,
) -> Sequence[Value]:
    op.common_dtype(x, among=dtypes.FLOATS)
    wide = op.widened(op.expand_dims(x, 1) if x.rank == 1 else x)
    factor, shift, centre, spread = (
        op.cast(along_channels(each, wide) if spatial else each, wide.dtype) for each in (scale, bias, mean, variance)
    )
    statistics = []
    if training_mode or (opset < 14 and outputs > 1):
        seen = _moments(wide, (0, *range(2, wide.rank)) if spatial else (0,))
        pairs = zip((centre, spread), seen, strict=True)
        statistics = [
            *(op.add(op.multiply(old, momentum), op.multiply(new, 1 - momentum)) for old, new in pairs),
            *seen,
        ]
        centre, spread = seen
    # One product and one sum, which fold into the weights of a convolution that comes before.
    factor = op.multiply(factor, op.rsqrt(op.add(spread, epsilon)))
    result = op.add(op.multiply(wide, factor), op.subtract(shift, op.multiply(centre, factor)))
    shaped = (op.cast(op.reshape(each, shape=mean.shape), mean.dtype) for each in statistics)
    return op.cast(op.reshape(result, shape=x.shape), x.dtype), *shaped


@converter("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return op.layer_norm(x, along_channels(scale, x), along_channels(bias, x), axes=spatial_axes(x), epsilon=epsilon)


@converter("GroupNormalization")
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: PositiveInt,
    epsilon: float = 1e-5,
    stash_type: DType = dtypes.FLOAT32,
    opset: int = 21,
) -> Value:
    """Before opset 21, there is one scale and bias for each group, not for each channel."""
    facts = ("cannot divide the channels of {} into {} groups, as num_groups asks", x.type, num_groups)
    require(x.rank >= 2 and dims.equal(x.shape[1] % num_groups, 0), *facts)
    members = x.shape[1] // num_groups
    grouped = op.reshape(x, shape=(x.shape[0], num_groups, members, dims.product(x.shape[2:])))
    weights = (op.reshape(each, shape=(num_groups, members if opset >= 21 else 1, 1)) for each in (scale, bias))
    return op.reshape(op.layer_norm(grouped, *weights, axes=(2, 3), epsilon=epsilon), shape=x.shape)


@converter("MeanVarianceNormalization", since=9)
def standardise(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    mean, variance = _moments(x, op.positive_axes(axes or range(x.rank), x.rank))
    return op.cast(op.divide(op.subtract(op.widened(x), mean), op.add(op.sqrt(variance), epsilon)), x.dtype)


@converter("LpNormalization")
def unit_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    require(p in (1, 2), "p must be 1 or 2, not {}", p)
    op.common_dtype(x, among=dtypes.FLOATS)
    axes, wide = (op.positive_axis(axis, x.rank),), op.widened(x)
    # Dividing by the largest element first keeps the squares from overflowing or vanishing.
    largest = op.reduce_max(op.absolute(wide), axes=axes)
    scaled = op.divide(wide, op.where(op.less(largest, dtypes.highest(wide.dtype)), largest, constant(1, wide.dtype)))
    total = op.reduce_sum(op.absolute(scaled) if p == 1 else op.multiply(scaled, scaled), axes=axes)
    return op.cast(op.where(op.equal(largest, 0), 0, op.divide(scaled, total if p == 1 else op.sqrt(total))), x.dtype)


@converter("LRN")
def local_response_norm(
    x: Value, *, size: PositiveInt, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(x.rank >= 2, "cannot normalise {} over {} channels", x.type, size)
    op.common_dtype(x, among=dtypes.FLOATS)
    wide = op.widened(x)
    squares = op.reshape(op.multiply(wide, wide), shape=(x.shape[0], 1, x.shape[1], dims.product(x.shape[2:])))
    sums = op.sum_pool(
        squares, window=(size, 1), strides=(1, 1), dilations=(1, 1), before=((size - 1) // 2, 0), after=(size // 2, 0)
    )
    divisor = op.power(op.add(op.multiply(op.reshape(sums, shape=x.shape), alpha / size), bias), beta)
    return op.cast(op.divide(wide, divisor), x.dtype)
