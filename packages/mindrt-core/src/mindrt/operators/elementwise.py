"""Operators that work element by element, with NumPy's broadcasting.

Floating-point results follow IEEE 754 and `maximum` and `minimum` pass NaN on. Integers wrap around, and dividing one
by zero gives zero. A front end casts operands to one dtype first.
"""

import math
from collections.abc import Callable, Set

import numpy as np

from mindrt.ir import Array, Dim, DType, Fusion, Operand, Operator, Value, ValueType, dims, dtypes, operator, require
from mindrt.ir.dtypes import ALL, BITS, BOOL, FLOATS, INTEGERS, NUMBERS
from mindrt.operators.rules import broadcast_shapes, common_dtype


def _elementwise(
    name: str, arity: int, among: Set[DType], result: DType | None = None, on_dims: Callable[..., Dim] | None = None
) -> Operator:
    def rule(*operands: Value) -> ValueType:
        require(len(operands) == arity, "expected {} inputs, not {}", arity, len(operands))
        dtype = common_dtype(*operands, among=among)
        return ValueType(dtype if result is None else result, broadcast_shapes(*(x.shape for x in operands)))

    return Operator(name, rule, Fusion.ELEMENTWISE, element_rule=on_dims and np.frompyfunc(on_dims, arity, 1))


def _truncate_divide(a: Dim, b: Dim) -> Dim:
    magnitude = 0 if b == 0 else dims.maximum(a, -a) // dims.maximum(b, -b)
    return dims.select(dims.equal(dims.less(a, 0), dims.less(b, 0)), magnitude, -magnitude)


negative = _elementwise("negative", 1, NUMBERS, on_dims=lambda a: -a)
absolute = _elementwise("absolute", 1, NUMBERS, on_dims=lambda a: dims.maximum(a, -a))
sign = _elementwise("sign", 1, NUMBERS)
floor = _elementwise("floor", 1, FLOATS)
ceil = _elementwise("ceil", 1, FLOATS)
rint = _elementwise("rint", 1, FLOATS)
"""Rounds halves to even."""
sqrt = _elementwise("sqrt", 1, FLOATS)
exp = _elementwise("exp", 1, FLOATS)
expm1 = _elementwise("expm1", 1, FLOATS)
log = _elementwise("log", 1, FLOATS)
log1p = _elementwise("log1p", 1, FLOATS)
erf = _elementwise("erf", 1, FLOATS)
sin = _elementwise("sin", 1, FLOATS)
cos = _elementwise("cos", 1, FLOATS)
tan = _elementwise("tan", 1, FLOATS)
asin = _elementwise("asin", 1, FLOATS)
acos = _elementwise("acos", 1, FLOATS)
atan = _elementwise("atan", 1, FLOATS)
sinh = _elementwise("sinh", 1, FLOATS)
cosh = _elementwise("cosh", 1, FLOATS)
tanh = _elementwise("tanh", 1, FLOATS)
asinh = _elementwise("asinh", 1, FLOATS)
acosh = _elementwise("acosh", 1, FLOATS)
atanh = _elementwise("atanh", 1, FLOATS)

add = _elementwise("add", 2, NUMBERS, on_dims=lambda a, b: a + b)
subtract = _elementwise("subtract", 2, NUMBERS, on_dims=lambda a, b: a - b)
multiply = _elementwise("multiply", 2, NUMBERS, on_dims=lambda a, b: a * b)
divide = _elementwise("divide", 2, NUMBERS, on_dims=_truncate_divide)
"""Integers round towards zero."""
remainder = _elementwise("remainder", 2, NUMBERS, on_dims=lambda a, b: a % b if b != 0 else 0)
"""Has the sign of the divisor, like Python's `%`."""
fmod = _elementwise("fmod", 2, NUMBERS)
"""Has the sign of the dividend, like C's `%`."""
power = _elementwise("power", 2, NUMBERS)
"""An integer to a negative power is rounded towards zero."""
atan2 = _elementwise("atan2", 2, FLOATS)
maximum = _elementwise("maximum", 2, ALL, on_dims=dims.maximum)
minimum = _elementwise("minimum", 2, ALL, on_dims=dims.minimum)

equal = _elementwise("equal", 2, ALL, BOOL, dims.equal)
less = _elementwise("less", 2, ALL, BOOL, dims.less)
less_equal = _elementwise("less_equal", 2, ALL, BOOL, dims.less_equal)

logical_not = _elementwise("logical_not", 1, {BOOL}, on_dims=lambda a: 1 - a)
logical_and = _elementwise("logical_and", 2, {BOOL}, on_dims=dims.both)
logical_or = _elementwise("logical_or", 2, {BOOL}, on_dims=dims.either)
bitwise_and = _elementwise("bitwise_and", 2, BITS)
bitwise_or = _elementwise("bitwise_or", 2, BITS)
bitwise_xor = _elementwise("bitwise_xor", 2, BITS)
shift_left = _elementwise("shift_left", 2, INTEGERS)
shift_right = _elementwise("shift_right", 2, INTEGERS)
"""Signed integers keep their sign. A negative count, or one past the width, shifts every bit out, in both shifts."""


@operator(Fusion.ELEMENTWISE)
def where(condition: Value, x: Value, y: Value) -> ValueType:
    common_dtype(condition, among={BOOL})
    return ValueType(common_dtype(x, y), broadcast_shapes(condition.shape, x.shape, y.shape))


where.on_elements(np.frompyfunc(dims.select, 3, 1))


@operator(Fusion.ELEMENTWISE)
def convert(x: Value, *, dtype: DType) -> ValueType:
    """Floats become integers by rounding towards zero, and anything but zero becomes True."""
    require(dtype in ALL, "cannot convert to {}", dtype)
    return ValueType(dtype, x.shape)


@convert.on_elements
def _(x: Array, *, dtype: DType) -> Array:
    return np.asarray(np.frompyfunc(lambda a: 1 - dims.equal(a, 0), 1, 1)(x), object) if dtype == BOOL else x


@operator()
def reinterpret(x: Value, *, dtype: DType) -> ValueType:
    """The bits of each element, read as another type of number of the same width."""
    common_dtype(x, among=NUMBERS)
    require(dtype in NUMBERS and dtype.itemsize == x.dtype.itemsize, "cannot read the bits of {} as {}", x.type, dtype)
    return ValueType(dtype, x.shape)


@operator(Fusion.ELEMENTWISE)
def relayout(x: Value) -> ValueType:
    """`x` in the layout that was selected for the output. Only the compiler adds it, for a device that has layouts."""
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


sigmoid = _elementwise("sigmoid", 1, FLOATS)


@sigmoid.decomposes
def _(x: Value) -> Value:
    return cast(divide(1, add(1, exp(negative(widened(x))))), x.dtype)


@operator(Fusion.ELEMENTWISE)
def gelu(x: Value, *, approximate: bool = False) -> ValueType:
    """`approximate` takes the tanh form."""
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
