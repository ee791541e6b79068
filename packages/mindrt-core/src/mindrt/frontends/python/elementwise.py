"""The functions that work element by element, with broadcasting."""

import math
from collections.abc import Callable

from mindrt import operators as op
from mindrt.frontends.python.definition import ArrayFunction, array_function
from mindrt.frontends.python.promotion import Operand, converted, dtype_of, lifted, promoted
from mindrt.ir import Value, dtypes

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "astype", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "copysign", "cos", "cosh",
    "divide", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "gelu", "greater", "greater_equal", "hypot",
    "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative", "not_equal", "positive",
    "pow", "reciprocal", "relu", "remainder", "round", "sigmoid", "sign", "signbit", "sin", "sinh", "sqrt", "square",
    "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip

Rule = Callable[..., Value]


def _unary(name: str, rule: Rule, *, floating: bool = False) -> ArrayFunction:
    def definition(x: Operand, /) -> Value:
        return rule(*promoted(x, floating=floating))

    return array_function(definition, name)


def _binary(name: str, rule: Rule, *, floating: bool = False) -> ArrayFunction:
    def definition(x1: Operand, x2: Operand, /) -> Value:
        return rule(*promoted(x1, x2, floating=floating))

    return array_function(definition, name, promotes=True)


def _on_floats(rule: Rule, otherwise: Rule = lambda x: x) -> Rule:
    return lambda x: rule(x) if x.dtype in dtypes.FLOATS else otherwise(x)


def _on_bools(rule: Rule, otherwise: Rule) -> Rule:
    return lambda *operands: (rule if operands[0].dtype == dtypes.BOOL else otherwise)(*operands)


def _as_bools(rule: Rule) -> Rule:
    return lambda *operands: rule(*(op.cast(x, dtypes.BOOL) for x in operands))


def _is_infinite(x: Value) -> Value:
    return op.equal(op.absolute(x), math.inf)


def _has_sign(x: Value) -> Value:
    # The reciprocal tells -0.0 from 0.0.
    return op.logical_or(op.less(x, 0), op.less(op.divide(1, x), 0))


def _floor_divide(a: Value, b: Value) -> Value:
    if a.dtype in dtypes.FLOATS:
        # `floor(a / b)` is one too large where the quotient rounds up to a whole number, as in 1 // 0.1.
        exact = op.rint(op.divide(op.subtract(a, op.remainder(a, b)), b))
        unbounded = op.logical_or(op.equal(b, 0), _is_infinite(b))
        past_zero = op.logical_and(_is_infinite(b), _is_infinite(op.remainder(a, b)))
        return op.where(past_zero, -1, op.where(unbounded, op.divide(a, b), exact))
    truncated = op.divide(a, b)
    return op.subtract(truncated, op.cast(op.not_equal(op.fmod(a, b), op.remainder(a, b)), a.dtype))


def _hypot(a: Value, b: Value) -> Value:
    # Scaled by the larger side, so that the squares neither overflow nor vanish.
    large, small = op.maximum(op.absolute(a), op.absolute(b)), op.minimum(op.absolute(a), op.absolute(b))
    ratio = op.where(op.equal(large, 0), 0, op.divide(small, large))
    length = op.multiply(large, op.sqrt(op.add(op.multiply(ratio, ratio), 1)))
    return op.where(op.logical_or(_is_infinite(a), _is_infinite(b)), math.inf, length)


def _log_add_exp(a: Value, b: Value) -> Value:
    # Two equal infinities have no difference.
    gap = op.where(op.equal(a, b), 0, op.absolute(op.subtract(a, b)))
    return op.add(op.maximum(a, b), op.log1p(op.exp(op.negative(gap))))


def _invert(x: Value) -> Value:
    return op.bitwise_xor(x, dtypes.highest(x.dtype) if x.dtype in dtypes.UNSIGNED else -1)


def _logarithm(base: int) -> Rule:
    # In float64, so that a power of the base gives a whole number.
    return lambda x: op.cast(op.divide(op.log(op.cast(x, dtypes.FLOAT64)), math.log(base)), x.dtype)


abs = _unary("abs", _on_bools(lambda x: x, op.absolute))
negative = _unary("negative", op.negative)
positive = _unary("positive", lambda x: x)
sign = _unary("sign", op.sign)
square = _unary("square", lambda x: op.multiply(x, x))
ceil = _unary("ceil", _on_floats(op.ceil))
floor = _unary("floor", _on_floats(op.floor))
round = _unary("round", _on_floats(op.rint))
trunc = _unary("trunc", _on_floats(lambda x: op.where(op.less(x, 0), op.ceil(x), op.floor(x))))
relu = _unary("relu", op.relu)

acos = _unary("acos", op.acos, floating=True)
acosh = _unary("acosh", op.acosh, floating=True)
asin = _unary("asin", op.asin, floating=True)
asinh = _unary("asinh", op.asinh, floating=True)
atan = _unary("atan", op.atan, floating=True)
atanh = _unary("atanh", op.atanh, floating=True)
cos = _unary("cos", op.cos, floating=True)
cosh = _unary("cosh", op.cosh, floating=True)
erf = _unary("erf", op.erf, floating=True)
exp = _unary("exp", op.exp, floating=True)
expm1 = _unary("expm1", op.expm1, floating=True)
gelu = _unary("gelu", op.gelu, floating=True)
log = _unary("log", op.log, floating=True)
log1p = _unary("log1p", op.log1p, floating=True)
log2 = _unary("log2", _logarithm(2), floating=True)
log10 = _unary("log10", _logarithm(10), floating=True)
reciprocal = _unary("reciprocal", lambda x: op.divide(1, x), floating=True)
sigmoid = _unary("sigmoid", op.sigmoid, floating=True)
sin = _unary("sin", op.sin, floating=True)
sinh = _unary("sinh", op.sinh, floating=True)
sqrt = _unary("sqrt", op.sqrt, floating=True)
tan = _unary("tan", op.tan, floating=True)
tanh = _unary("tanh", op.tanh, floating=True)

isfinite = _unary("isfinite", lambda x: op.less(op.absolute(x), math.inf), floating=True)
isinf = _unary("isinf", _is_infinite, floating=True)
isnan = _unary("isnan", op.is_nan)
signbit = _unary("signbit", _has_sign, floating=True)
logical_not = _unary("logical_not", _as_bools(op.logical_not))
bitwise_invert = _unary("bitwise_invert", _on_bools(op.logical_not, _invert))

add = _binary("add", _on_bools(op.logical_or, op.add))
subtract = _binary("subtract", op.subtract)
multiply = _binary("multiply", _on_bools(op.logical_and, op.multiply))
divide = _binary("divide", op.divide, floating=True)
floor_divide = _binary("floor_divide", _floor_divide)
remainder = _binary("remainder", op.remainder)
pow = _binary("pow", op.power)
maximum = _binary("maximum", op.maximum)
minimum = _binary("minimum", op.minimum)
atan2 = _binary("atan2", op.atan2, floating=True)
hypot = _binary("hypot", _hypot, floating=True)
logaddexp = _binary("logaddexp", _log_add_exp, floating=True)
copysign = _binary(
    "copysign", lambda a, b: op.where(_has_sign(b), op.negative(op.absolute(a)), op.absolute(a)), floating=True
)

equal = _binary("equal", op.equal)
not_equal = _binary("not_equal", op.not_equal)
less = _binary("less", op.less)
less_equal = _binary("less_equal", op.less_equal)
greater = _binary("greater", op.greater)
greater_equal = _binary("greater_equal", op.greater_equal)

logical_and = _binary("logical_and", _as_bools(op.logical_and))
logical_or = _binary("logical_or", _as_bools(op.logical_or))
logical_xor = _binary("logical_xor", _as_bools(op.not_equal))
bitwise_and = _binary("bitwise_and", op.bitwise_and)
bitwise_or = _binary("bitwise_or", op.bitwise_or)
bitwise_xor = _binary("bitwise_xor", op.bitwise_xor)
bitwise_left_shift = _binary("bitwise_left_shift", op.shift_left)
bitwise_right_shift = _binary("bitwise_right_shift", op.shift_right)


@array_function
def where(condition: Operand, x1: Operand, x2: Operand, /) -> Value:
    return op.where(converted(condition, dtypes.BOOL), *promoted(x1, x2))


@array_function
def clip(x: Operand, /, min: Operand = None, max: Operand = None) -> Value:
    clipped = lifted(x) if min is None else op.maximum(*promoted(x, min))
    return clipped if max is None else op.minimum(*promoted(clipped, max))


@array_function
def astype(x: Operand, dtype: object, /, *, copy: bool = True) -> Value:
    """`copy` has no effect, since a Tensor never changes."""
    return op.cast(lifted(x), dtype_of(dtype))
