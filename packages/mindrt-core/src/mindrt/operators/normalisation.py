"""Softmax and the normalisations. Each works in float32 when it is given 16-bit floats."""

from mindrt.ir import Fusion, Operator, Value, ValueType, dtypes, operator
from mindrt.operators.elementwise import add, cast, divide, equal, exp, log1p, multiply, rsqrt, subtract, where, widened
from mindrt.operators.reductions import reduce_max, reduce_mean, reduce_sum
from mindrt.operators.rules import common_dtype, require_axes, require_broadcasts_to


def _along_axes(x: Value, *, axes: tuple[int, ...]) -> ValueType:
    """It takes floats, keeps the dtype and the shape, and works in float32 on 16 bits. Large elements must not
    overflow, so subtract the maximum first. A row that holds NaN or inf, or nothing but -inf, gives NaN.
    """
    require_axes(x, *axes)
    return ValueType(common_dtype(x, among=dtypes.FLOATS), x.shape)


softmax = Operator("softmax", _along_axes, Fusion.REDUCTION, summary="`exp(x) / sum(exp(x))`, over `axes`.")
log_softmax = Operator("log_softmax", _along_axes, Fusion.REDUCTION, summary="`x - log(sum(exp(x)))`, over `axes`.")


def _below_zero(x: Value, axes: tuple[int, ...]) -> Value:
    """`x` less its maximum, so that `exp` cannot overflow."""
    return subtract(widened(x), reduce_max(widened(x), axes=axes))


@softmax.decomposes
def _(x: Value, *, axes: tuple[int, ...]) -> Value:
    weights = exp(_below_zero(x, axes))
    return cast(divide(weights, reduce_sum(weights, axes=axes)), x.dtype)


@log_softmax.decomposes
def _(x: Value, *, axes: tuple[int, ...]) -> Value:
    shifted = _below_zero(x, axes)
    # The maximum's own term is 1. Summing the others apart from it keeps their digits, however small they are.
    top = equal(shifted, 0)
    ties = subtract(reduce_sum(cast(top, shifted.dtype), axes=axes), 1)
    others = add(reduce_sum(where(top, 0, exp(shifted)), axes=axes), ties)
    return cast(subtract(shifted, log1p(others)), x.dtype)


def _scaled(x: Value, axes: tuple[int, ...], *weights: Value) -> ValueType:
    common_dtype(x, *weights)
    for weight in weights:
        require_broadcasts_to(weight.shape, x.shape)
    return _along_axes(x, axes=axes)


def _unit_scaled(x: Value, scale: Value, axes: tuple[int, ...], epsilon: float) -> Value:
    return multiply(multiply(x, rsqrt(add(reduce_mean(multiply(x, x), axes=axes), epsilon))), widened(scale))


@operator(Fusion.REDUCTION)
def layer_norm(x: Value, scale: Value, bias: Value, *, axes: tuple[int, ...], epsilon: float) -> ValueType:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, where `scale` and `bias` broadcast to `x`.

    The mean and the variance are over `axes`, and the variance divides by the count. All inputs have one float dtype,
    and 16 bits are computed in float32. A row far from zero must keep its digits, so centre it before squaring.
    """
    return _scaled(x, axes, scale, bias)


@layer_norm.decomposes
def _(x: Value, scale: Value, bias: Value, *, axes: tuple[int, ...], epsilon: float) -> Value:
    # Centre first: the mean of squares less the squared mean cancels badly.
    centred = subtract(widened(x), reduce_mean(widened(x), axes=axes))
    return cast(add(_unit_scaled(centred, scale, axes, epsilon), widened(bias)), x.dtype)


@operator(Fusion.REDUCTION)
def rms_norm(x: Value, scale: Value, *, axes: tuple[int, ...], epsilon: float) -> ValueType:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, where `scale` broadcasts to `x`.

    The mean is over `axes`. Both inputs have one float dtype, and 16 bits are computed in float32.
    """
    return _scaled(x, axes, scale)


@rms_norm.decomposes
def _(x: Value, scale: Value, *, axes: tuple[int, ...], epsilon: float) -> Value:
    return cast(_unit_scaled(widened(x), scale, axes, epsilon), x.dtype)
