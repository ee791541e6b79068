"""Activation functions that have parameters."""

from typing import Literal

from mindrt import operators as op
from mindrt.frontends.onnx.ranges import NonZeroFloat
from mindrt.frontends.onnx.registry import converter
from mindrt.ir import Value, constant, dtypes


def _floats(x: Value) -> Value:
    """`x`, which must hold floats, in a dtype that can also hold the parameters."""
    op.common_dtype(x, among=dtypes.FLOATS)
    return op.widened(x)


@converter("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return op.where(op.less(x, 0), op.cast(op.multiply(_floats(x), alpha), x.dtype), x)


@converter("PRelu", since=7)
def parametric_relu(x: Value, slope: Value) -> Value:
    op.require_broadcasts_to(slope.shape, x.shape)
    return op.where(op.less(x, 0), op.multiply(x, slope), x)


@converter("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return op.where(op.less(alpha, _floats(x)), x, 0)


@converter("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return op.where(op.less(x, 0), op.cast(op.multiply(op.expm1(_floats(x)), alpha), x.dtype), x)


@converter("Selu")
def selu(x: Value, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Value:
    return op.cast(op.multiply(elu(_floats(x), alpha=alpha), gamma), x.dtype)


@converter("Celu")
def celu(x: Value, *, alpha: NonZeroFloat = 1.0) -> Value:
    below = op.multiply(op.expm1(op.divide(_floats(x), alpha)), alpha)
    return op.where(op.less(x, 0), op.cast(below, x.dtype), x)


@converter("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return op.cast(op.clip(op.add(op.multiply(_floats(x), alpha), beta), 0, 1), x.dtype)


@converter("HardSwish")
def hard_swish(x: Value) -> Value:
    return op.multiply(x, hard_sigmoid(x, alpha=1 / 6))


@converter("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    wide = _floats(x)
    return op.cast(op.multiply(wide, op.sigmoid(wide if alpha == 1 else op.multiply(wide, alpha))), x.dtype)


@converter("Mish")
def mish(x: Value) -> Value:
    wide = _floats(x)
    return op.cast(op.multiply(wide, op.tanh(op.softplus(wide))), x.dtype)


@converter("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return op.gelu(x, approximate=approximate == "tanh")


@converter("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = op.widened(x) if x.dtype in dtypes.FLOATS else op.cast(x, dtypes.FLOAT64)
    above = op.where(op.less(lambd, wide), op.subtract(wide, bias), constant(0, wide.dtype))
    return op.cast(op.where(op.less(wide, -lambd), op.add(wide, bias), above), x.dtype)
