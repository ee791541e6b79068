"""Converters for the operators that work element by element."""

from collections.abc import Callable
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.converters.float_sizes import truncated_sizes
from mindrt.frontends.onnx.converters.operands import as_scalar
from mindrt.frontends.onnx.registry import converter
from mindrt.ir import DType, Node, Operator, Value, constant, dtypes

RoundMode: TypeAlias = Literal["up", "down", "nearest"]

_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": op.absolute,
    "Acos": op.acos,
    "Acosh": op.acosh,
    "Asin": op.asin,
    "Asinh": op.asinh,
    "Atan": op.atan,
    "Atanh": op.atanh,
    "BitwiseNot": lambda x: op.bitwise_xor(x, ~np.zeros((), x.dtype)),
    "Ceil": op.ceil,
    "Cos": op.cos,
    "Cosh": op.cosh,
    "Erf": lambda x: op.cast(op.erf(op.cast(x, dtypes.FLOAT64) if x.dtype in dtypes.INTEGERS else x), x.dtype),
    "Exp": op.exp,
    "Expm1": op.expm1,
    "Floor": op.floor,
    "IsNaN": lambda x: op.is_nan(op.from_small(x)),
    "Log": op.log,
    "Log1p": op.log1p,
    "Neg": op.negative,
    "Not": op.logical_not,
    "Reciprocal": lambda x: op.divide(1, x),
    "Relu": op.relu,
    "Round": op.rint,
    "Sigmoid": op.sigmoid,
    "Sign": op.sign,
    "Sin": op.sin,
    "Sinh": op.sinh,
    "Softplus": lambda x: op.cast(op.softplus(op.widened(x)), x.dtype),
    "Softsign": lambda x: op.divide(x, op.add(op.absolute(x), 1)),
    "Sqrt": op.sqrt,
    "Tan": op.tan,
    "Tanh": op.tanh,
}

_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": op.add,
    "And": op.logical_and,
    "BitwiseAnd": op.bitwise_and,
    "BitwiseOr": op.bitwise_or,
    "BitwiseXor": op.bitwise_xor,
    "Div": op.divide,
    "Equal": lambda x, y: op.equal_strings(x, y) if x.dtype == dtypes.STRING else op.equal(x, y),
    "Greater": op.greater,
    "GreaterOrEqual": op.greater_equal,
    "Less": op.less,
    "LessOrEqual": op.less_equal,
    "Mul": op.multiply,
    "Or": op.logical_or,
    "Xor": op.not_equal,
}


def _unary(build: Callable[[Value], Value]) -> Callable[[Value], Value]:
    def convert(x: Value) -> Value:
        return build(x)

    return convert


def _binary(build: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def convert(a: Value, b: Value) -> Value:
        return build(a, b)

    return convert


for _name, _of_one in _UNARY.items():
    converter(_name)(_unary(_of_one))
for _name, _of_two in _BINARY.items():
    converter(_name)(_binary(_of_two))


@converter("Sub")
def subtract(a: Value, b: Value) -> Value:
    return _log_softmax(a, b) or op.subtract(a, b)


def _log_softmax(shifted: Value, logarithm: Value) -> Value | None:
    """`shifted - log(sum(exp(shifted)))` as one operator, where it is that: step by step, it loses small results."""
    total = _made_by(logarithm, op.log)
    summing = total and _made_by(total.inputs[0], op.reduce_sum)
    raising = summing and _made_by(summing.inputs[0], op.exp)
    shifting = _made_by(shifted, op.subtract)
    if summing and raising and shifting and raising.inputs[0] is shifted:
        x, shift = shifting.inputs
        finding = _made_by(shift, op.reduce_max)
        if finding and finding.inputs[0] is x and finding.attributes == summing.attributes:
            return op.log_softmax(x, **summing.attributes)
    return None


def _made_by(x: Value, operator: Operator) -> Node | None:
    return x.producer if x.producer and x.producer.operator is operator else None


@converter("Max")
def greatest(first: Value, *others: Value) -> Value:
    return reduce(op.maximum, others, first)


@converter("Min")
def least(first: Value, *others: Value) -> Value:
    return reduce(op.minimum, others, first)


@converter("Sum")
def total(first: Value, *others: Value) -> Value:
    return reduce(op.add, others, first)


@converter("Mean")
def mean(first: Value, *others: Value) -> Value:
    op.common_dtype(first, *others, among=dtypes.FLOATS)
    return op.cast(op.divide(total(*map(op.widened, (first, *others))), 1 + len(others)), first.dtype)


@converter("Mod")
def modulo(a: Value, b: Value, *, fmod: bool = False) -> Value:
    return op.fmod(a, b) if fmod else op.remainder(a, b)


@converter("BitShift")
def bit_shift(x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return op.shift_left(x, count) if direction == "LEFT" else op.shift_right(x, count)


@converter("Pow")
def power(base: Value, exponent: Value) -> Value:
    if exponent.scalar in (2, 3) and exponent.rank <= base.rank:
        wide = base if exponent.scalar == 2 else op.widened(base)
        square = op.multiply(wide, wide)
        return square if exponent.scalar == 2 else op.cast(op.multiply(square, wide), base.dtype)
    if base.dtype == exponent.dtype or _is_exact_in(exponent, base.dtype):
        common = base.dtype
    else:
        common = dtypes.INT64 if {base.dtype, exponent.dtype} <= dtypes.INTEGERS else dtypes.FLOAT64
    return op.cast(op.power(op.cast(base, common), op.cast(exponent, common)), base.dtype)


def _is_exact_in(x: Value, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        return x.constant is not None and x.scalar is not None and x.constant.astype(dtype).item() == x.scalar


@converter("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return op.where(condition, x, y)


@converter("IsInf")
def is_infinite(x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    x = op.from_small(x)
    op.common_dtype(x, among=dtypes.FLOATS)
    if detect_negative and detect_positive:
        return op.equal(op.absolute(x), np.inf)
    if detect_negative or detect_positive:
        return op.equal(x, np.inf if detect_positive else -np.inf)
    return op.full(x.shape, False, dtypes.BOOL)


_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@converter("Clip")
def clip_to_attributes(x: Value, *, min: float = -_LARGEST_FLOAT32, max: float = _LARGEST_FLOAT32) -> Value:
    return op.clip(x, constant(min, x.dtype), constant(max, x.dtype))


@converter("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    raised = x if low is None else op.maximum(x, as_scalar(low))
    return raised if high is None else op.minimum(raised, as_scalar(high))


@converter("Cast")
def cast(x: Value, *, to: DType, saturate: bool = True, round_mode: RoundMode = "up") -> Value:
    """`saturate` and `round_mode` apply to 8-bit floats only."""
    if x.dtype == to:
        return x
    if x.dtype == dtypes.STRING:
        is_whole = to in dtypes.INTEGERS | dtypes.SMALL_INTEGERS
        x = op.parse_numbers(x, dtype=to if to == dtypes.UINT64 else dtypes.INT64 if is_whole else dtypes.FLOAT64)
    x = op.from_small(x)
    if to == dtypes.STRING:
        return op.format_numbers(x)
    if to in dtypes.SMALL:
        return op.to_small(x, to, saturate=saturate, rounding=round_mode)
    return truncated_sizes(x, to) or op.cast(x, to)


@converter("CastLike")
def cast_like(x: Value, target: Value, *, saturate: bool = True, round_mode: RoundMode = "up") -> Value:
    return cast(x, to=target.dtype, saturate=saturate, round_mode=round_mode)


@converter("BitCast")
def bit_cast(x: Value, *, to: DType) -> Value:
    if dtypes.BOOL in (x.dtype, to):
        # A bool's byte must be 0 or 1, so bools go by value.
        unsigned = op.cast(x, dtypes.UINT8) if x.dtype == dtypes.BOOL else x
        return op.cast(op.reinterpret(unsigned, dtype=dtypes.UINT8 if to == dtypes.BOOL else to), to)
    return op.reinterpret(x, dtype=to)
