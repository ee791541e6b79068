"""Operators that work element by element, with NumPy's broadcasting.

Floating-point results follow IEEE 754 and `maximum` and `minimum` pass NaN on. Integers wrap around, and dividing one
by zero gives zero. A front end casts operands to one dtype first.
"""

import math
from collections.abc import Callable, Set
from inspect import Parameter, Signature

import numpy as np

from mindrt.ir import Array, Dim, DType, Fusion, Operand, Operator, Value, ValueType, dims, dtypes, operator, require
from mindrt.ir.dtypes import ALL, BITS, BOOL, FLOATS, INTEGERS, NUMBERS, STORABLE
from mindrt.ir.overflow import assuming
from mindrt.operators.rules import broadcast_shapes, common_dtype, name_dtypes


def _elementwise(
    name: str,
    arity: int,
    among: Set[DType],
    summary: str,
    result: DType | None = None,
    on_dims: Callable[..., Dim] | None = None,
) -> Operator:
    def rule(*operands: Value) -> ValueType:
        require(len(operands) == arity, "expected {} inputs, not {}", arity, len(operands))
        dtype = common_dtype(*operands, among=among)
        return ValueType(dtype if result is None else result, broadcast_shapes(*(x.shape for x in operands)))

    gives = "the same" if result is None else result
    shapes = "The shapes broadcast as in NumPy." if arity > 1 else "The shape stays."
    rule.__doc__ = f"It takes one dtype among {name_dtypes(among)}, and gives {gives}. {shapes}"
    inputs = [Parameter(each, Parameter.POSITIONAL_OR_KEYWORD) for each in ("x", "y")[:arity]]
    rule.__signature__ = Signature(inputs)  # type: ignore[attr-defined]  # `inspect` reads it
    element_rule = on_dims and np.frompyfunc(on_dims, arity, 1)
    return Operator(name, rule, Fusion.ELEMENTWISE, element_rule=element_rule, summary=summary)


def _truncate_divide(a: Dim, b: Dim) -> Dim:
    magnitude = 0 if b == 0 else dims.maximum(a, -a) // dims.maximum(b, -b)
    quotient = dims.select(dims.equal(dims.less(a, 0), dims.less(b, 0)), magnitude, -magnitude)
    # Common factors have cancelled. That is what a shape means even for an empty batch, but a kernel gives 0 there.
    return assuming(dims.select(dims.equal(b, 0), 0, quotient), quotient)


negative = _elementwise("negative", 1, NUMBERS, "`-x`. Integers wrap around.", on_dims=lambda a: -a)
absolute = _elementwise(
    "absolute", 1, NUMBERS, "`|x|`. The lowest integer stays.", on_dims=lambda a: dims.maximum(a, -a)
)
sign = _elementwise("sign", 1, NUMBERS, "-1, 0 or 1. NaN stays NaN.")
floor = _elementwise("floor", 1, FLOATS, "Rounds down.")
ceil = _elementwise("ceil", 1, FLOATS, "Rounds up.")
rint = _elementwise("rint", 1, FLOATS, "Rounds to the nearest whole number, and halves to the even one.")
sqrt = _elementwise("sqrt", 1, FLOATS, "The square root. It is NaN below zero.")
exp = _elementwise("exp", 1, FLOATS, "`e ** x`, which is 0 at -inf.")
expm1 = _elementwise("expm1", 1, FLOATS, "`exp(x) - 1`, without losing digits near zero.")
log = _elementwise("log", 1, FLOATS, "The natural logarithm. It is -inf at zero, and NaN below.")
log1p = _elementwise("log1p", 1, FLOATS, "`log(1 + x)`, without losing digits near zero.")
erf = _elementwise("erf", 1, FLOATS, "The error function, from -1 at -inf to 1 at inf.")
sin = _elementwise("sin", 1, FLOATS, "The sine, of radians. It is NaN at an infinity.")
cos = _elementwise("cos", 1, FLOATS, "The cosine, of radians. It is NaN at an infinity.")
tan = _elementwise("tan", 1, FLOATS, "The tangent, of radians. It is NaN at an infinity.")
asin = _elementwise("asin", 1, FLOATS, "The inverse sine. It is NaN outside [-1, 1].")
acos = _elementwise("acos", 1, FLOATS, "The inverse cosine. It is NaN outside [-1, 1].")
atan = _elementwise("atan", 1, FLOATS, "The inverse tangent, from -pi / 2 to pi / 2.")
sinh = _elementwise("sinh", 1, FLOATS, "The hyperbolic sine.")
cosh = _elementwise("cosh", 1, FLOATS, "The hyperbolic cosine.")
tanh = _elementwise("tanh", 1, FLOATS, "The hyperbolic tangent, which is -1 or 1 far from zero.")
asinh = _elementwise("asinh", 1, FLOATS, "The inverse hyperbolic sine.")
acosh = _elementwise("acosh", 1, FLOATS, "The inverse hyperbolic cosine. It is NaN below 1.")
atanh = _elementwise("atanh", 1, FLOATS, "The inverse hyperbolic tangent: infinite at -1 and 1, NaN beyond.")

add = _elementwise("add", 2, NUMBERS, "`x + y`. Integers wrap around.", on_dims=lambda a, b: a + b)
subtract = _elementwise("subtract", 2, NUMBERS, "`x - y`. Integers wrap around.", on_dims=lambda a, b: a - b)
multiply = _elementwise("multiply", 2, NUMBERS, "`x * y`. Integers wrap around.", on_dims=lambda a, b: a * b)
divide = _elementwise(
    "divide",
    2,
    NUMBERS,
    "`x / y`. Integers round towards zero, give 0 where `y` is 0, and never trap.",
    on_dims=_truncate_divide,
)
remainder = _elementwise(
    "remainder",
    2,
    NUMBERS,
    "Has the sign of `y`, like Python's `%`. Integers give 0 where `y` is 0, and never trap.",
    on_dims=lambda a, b: a % b if b != 0 else 0,
)
fmod = _elementwise("fmod", 2, NUMBERS, "Has the sign of `x`, like C's `%`. Integers give 0 where `y` is 0.")
power = _elementwise("power", 2, NUMBERS, "`x ** y`. Integers wrap, and a negative power of any but 1 and -1 is 0.")
atan2 = _elementwise("atan2", 2, FLOATS, "The angle whose tangent is `x / y`, from -pi to pi.")
maximum = _elementwise("maximum", 2, ALL, "The greater, or NaN if either is NaN.", on_dims=dims.maximum)
minimum = _elementwise("minimum", 2, ALL, "The lesser, or NaN if either is NaN.", on_dims=dims.minimum)

equal = _elementwise("equal", 2, ALL, "`x == y`. NaN equals nothing, and -0 equals 0.", BOOL, dims.equal)
less = _elementwise("less", 2, ALL, "`x < y`. It is False if either is NaN.", BOOL, dims.less)
less_equal = _elementwise("less_equal", 2, ALL, "`x <= y`. It is False if either is NaN.", BOOL, dims.less_equal)

logical_not = _elementwise("logical_not", 1, {BOOL}, "`not x`.", on_dims=lambda a: 1 - a)
logical_and = _elementwise("logical_and", 2, {BOOL}, "`x and y`.", on_dims=dims.both)
logical_or = _elementwise("logical_or", 2, {BOOL}, "`x or y`.", on_dims=dims.either)
bitwise_and = _elementwise("bitwise_and", 2, BITS, "`x & y`.")
bitwise_or = _elementwise("bitwise_or", 2, BITS, "`x | y`.")
bitwise_xor = _elementwise("bitwise_xor", 2, BITS, "`x ^ y`.")
shift_left = _elementwise("shift_left", 2, INTEGERS, "`x << y`. A count below 0, or of the width or more, gives 0.")
shift_right = _elementwise(
    "shift_right",
    2,
    INTEGERS,
    "`x >> y`, keeping a sign. A count below 0, or of the width or more, shifts every bit out.",
)


@operator(Fusion.ELEMENTWISE)
def where(condition: Value, x: Value, y: Value) -> ValueType:
    """`x` where the bool `condition` holds, and else `y`. All three broadcast.

    `x` and `y` have one dtype, of any kind. A NaN on the side that is not chosen has no effect.
    """
    common_dtype(condition, among={BOOL})
    return ValueType(common_dtype(x, y, among=STORABLE), broadcast_shapes(condition.shape, x.shape, y.shape))


where.on_elements(np.frompyfunc(dims.select, 3, 1))


@operator(Fusion.ELEMENTWISE)
def convert(x: Value, *, dtype: DType) -> ValueType:
    """`x` in `dtype`, with the same shape.

    Floats become integers by rounding towards zero, and the result for NaN or a number out of range is the device's
    choice. Integers wrap around in a narrower integer. Anything but zero becomes True, NaN too.
    """
    common_dtype(x)
    require(dtype in ALL, "cannot convert to {}", dtypes.name(dtype))
    return ValueType(dtype, x.shape)


@convert.on_elements
def _(x: Array, *, dtype: DType) -> Array:
    return np.asarray(np.frompyfunc(lambda a: 1 - dims.equal(a, 0), 1, 1)(x), object) if dtype == BOOL else x


@operator()
def reinterpret(x: Value, *, dtype: DType) -> ValueType:
    """The bits of each element, read as another type of number of the same width."""
    fits = {x.dtype, dtype} <= NUMBERS | dtypes.SMALL and dtypes.bit_width(dtype) == dtypes.bit_width(x.dtype)
    require(fits, "cannot read the bits of {} as {}", x.type, dtypes.name(dtype))
    return ValueType(dtype, x.shape)


@operator(Fusion.ELEMENTWISE)
def relayout(x: Value) -> ValueType:
    """`x` in the layout that was selected for the output. Only the compiler adds it, for a device that has layouts.

    The shape and the dtype stay. `node.info` has both layouts.
    """
    return x.type


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else convert(x, dtype=dtype)


def widened(x: Value) -> Value:
    """A 16-bit float as float32, for steps in which 16 bits would overflow or lose too much."""
    return cast(x, dtypes.accumulator(x.dtype))


def greater(x: Operand, y: Operand) -> Value:
    return less(y, x)


def greater_equal(x: Operand, y: Operand) -> Value:
    return less_equal(y, x)


def not_equal(x: Operand, y: Operand) -> Value:
    return logical_not(equal(x, y))


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def relu(x: Value) -> Value:
    return maximum(x, 0)


def rsqrt(x: Value) -> Value:
    return divide(1, sqrt(x))


def softplus(x: Value) -> Value:
    # log(1 + exp(x)), in a form in which exp cannot overflow.
    return add(relu(x), log1p(exp(negative(absolute(x)))))


sigmoid = _elementwise("sigmoid", 1, FLOATS, "`1 / (1 + exp(-x))`, which is 0 or 1 far from zero.")


@sigmoid.decomposes
def _(x: Value) -> Value:
    return cast(divide(1, add(1, exp(negative(widened(x))))), x.dtype)


@operator(Fusion.ELEMENTWISE)
def gelu(x: Value, *, approximate: bool = False) -> ValueType:
    """`x * (1 + erf(x / sqrt(2))) / 2`, on floats.

    `approximate` puts `tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))` in the place of the `erf`.
    """
    return ValueType(common_dtype(x, among=FLOATS), x.shape)


@gelu.decomposes
def _(x: Value, *, approximate: bool) -> Value:
    wide = widened(x)
    if approximate:
        cubic = multiply(wide, add(1, multiply(0.044715, multiply(wide, wide))))
        gate = tanh(multiply(cubic, math.sqrt(2 / math.pi)))
    else:
        gate = erf(multiply(wide, math.sqrt(0.5)))
    return cast(multiply(multiply(wide, 0.5), add(gate, 1)), x.dtype)
