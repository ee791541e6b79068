"""Activation functions, in the forms that the ONNX front end gives them too, so that they fuse alike."""

from mindrt import operators as op
from mindrt.frontends.torch.converters.elementwise import several_steps, single_step
from mindrt.frontends.torch.registry import converter
from mindrt.ir import Value, ValueType

single_step("relu", op.relu)


@converter("gelu")
def gelu(out: ValueType, x: Value, *, approximate: str) -> Value:
    return op.gelu(x, approximate=approximate == "tanh")


@several_steps("silu")
def silu(x: Value) -> Value:
    return op.multiply(x, op.sigmoid(x))


@several_steps("leaky_relu", "_prelu_kernel")
def leaky_relu(x: Value, slope: Value) -> Value:
    return op.where(op.less(x, 0), op.multiply(x, slope), x)


@several_steps("elu")
def elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    below = op.multiply(op.expm1(op.multiply(x, input_scale)), alpha)
    return op.multiply(op.where(op.greater(x, 0), x, below), scale)


@several_steps("hardsigmoid")
def hard_sigmoid(x: Value) -> Value:
    return op.divide(op.clip(op.add(x, 3), 0, 6), 6)


@several_steps("hardswish")
def hard_swish(x: Value) -> Value:
    return op.multiply(x, hard_sigmoid(x))


@several_steps("mish")
def mish(x: Value) -> Value:
    return op.multiply(x, op.tanh(op.softplus(x)))
