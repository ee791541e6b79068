"""Elementary functions on vectors: float32 to a few ulp and right for NaN and infinities, the rest by the C library.

The coefficients are minimax fits of the relative error, lowest power first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mindrt_cpu.native.codegen.types import FLOAT32, FLOAT64, INT32
from mindrt_cpu.native.codegen.values import Value, alike, clamp, intrinsic, maximum, multiply_add, select

# log(2) and pi in two parts. The first has few bits, so that its product with a count is exact.
_LOG2_HIGH = 0.693359375
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_PI_HIGH = round(math.pi * 2**31) / 2**31
_PI_LOW = math.pi - _PI_HIGH + 1.2246467991473532e-16  # the last term is what math.pi lacks
_LARGEST_ANGLE = 2.0**17
# Adding this rounds a small float32 to an integer, which is then in the sum's low bits.
_ROUNDER = 1.5 * 2**23

_EXP = (1.0, 1.0, 0.499999934, 0.166665205, 0.0416683899, 0.00836873597, 0.00138145594)
_ROUGH_EXP = (1.0, 0.999999708, 0.499991496, 0.166676362, 0.04189793, 0.00829031472)
_SIN = (-0.166666594, 0.00833306294, -0.000198093447, 2.60517766e-06)
_ATAN = (
    -0.333331527, 0.199937728, -0.142110551, 0.106660039, -0.0755221241, 0.0432118364, -0.0163679116, 0.00292068779
)  # fmt: skip
_ERF_NUMERATOR = (1.12837915, 0.19040656, 0.052748739, 0.00376562169, 0.000284882954, 2.05008826e-06)
_ERF_DENOMINATOR = (1.0, 0.502076161, 0.114109153, 0.0149692263, 0.00116253687, 3.80917369e-05)
_ROUGH_NORMAL = (
    0.397988883, -0.0647259555, 0.00884444441, -0.000829367515, 4.95871257e-05, -1.68298831e-06, 2.4472897e-08
)  # fmt: skip
_TANH_NUMERATOR = (1.0, 0.133797216, 0.00349403874, 2.05835447e-05, 1.33191499e-08)
_TANH_DENOMINATOR = (1.0, 0.467130368, 0.0258710894, 0.000328309944, 7.76205343e-07)


def from_library(name: str, *operands: Value) -> Value:
    """The C library's function `name`, called for each lane."""
    operands = tuple(alike(*operands))
    k, type = operands[0].code, operands[0].type
    symbol = name + "f" if type.bits == 32 else name
    staged = [k.stack(type.scalar, type.lanes) for _ in operands]
    for memory, operand in zip(staged, operands, strict=True):
        memory.store(operand)
    with k.loop(0, type.lanes) as lane:
        staged[0][lane] = k.call_symbol(symbol, type.scalar, *(memory[lane] for memory in staged))
    return staged[0].load(type.lanes)


def exp(x: Value) -> Value:
    if x.type.scalar != FLOAT32:
        return from_library("exp", x)
    mantissa, exponent = _split_exp(clamp(x, -104.0, 89.0))
    # Two factors reach the subnormals and infinity, which one power of two cannot.
    half = exponent >> 1
    return mantissa * _power_of_two(half) * _power_of_two(exponent - half)


def exp_of_negative(x: Value) -> Value:
    """A cheaper `exp` for softmax: `x` is float32 and not positive, and results below 1e-37 become 0."""
    rest, biased = _reduce_exponent(maximum(x, -88.0), _ROUNDER + 127)
    return _polynomial(rest, _ROUGH_EXP) * (biased << 23).view(FLOAT32)


def expm1(x: Value) -> Value:
    if x.type.scalar != FLOAT32:
        return from_library("expm1", x)
    rest, rounded = _reduce_exponent(clamp(x, -20.0, 89.0), _ROUNDER)
    # Half the power of two, since the whole may overflow where the result does not.
    half = _power_of_two(rounded - x.like(_ROUNDER).view(INT32) - 1)
    result = multiply_add(half, rest * _polynomial(rest, _EXP[1:]), half - 0.5) * 2
    return select(abs(x) < 2.0**-25, x, result)


def log(x: Value) -> Value:
    if x.type.scalar != FLOAT32:
        return from_library("log", x)
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**23, x).view(INT32)
    # x is m * 2**exponent with m between sqrt(1/2), whose bits these are, and sqrt(2).
    exponent = (bits - 0x3F3504F3) >> 23
    m = (bits - (exponent << 23)).view(FLOAT32)
    ratio = (m - 1) / (m + 1)
    log_m = ratio * _polynomial(ratio * ratio, (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9))
    count = exponent.to(FLOAT32) - subnormal.to(FLOAT32) * 23
    result = multiply_add(count, _LOG2_HIGH, multiply_add(count, _LOG2_LOW, log_m))
    exceptional = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, exceptional)


def log1p(x: Value) -> Value:
    if x.type.scalar != FLOAT32:
        return from_library("log1p", x)
    # The quotient makes up for the bits of x that the sum lost.
    total = x + 1
    return select(total.equals(1) | x.equals(math.inf), x, log(total) * (x / (total - 1)))


def erf(x: Value) -> Value:
    if x.type.scalar != FLOAT32:
        return from_library("erf", x)
    return _saturating(x, 3.92, _ERF_NUMERATOR, _ERF_DENOMINATOR)


def rough_gelu(x: Value) -> Value:
    """Within 2e-4 for float32, in half the instructions. The polynomial grows for ever, so the gate ends at 0 and 1."""
    return x * clamp(multiply_add(x, _polynomial(x * x, _ROUGH_NORMAL), 0.5), 0.0, 1.0)


def tanh(x: Value) -> Value:
    if x.type.scalar != FLOAT32:
        return from_library("tanh", x)
    return _saturating(x, 9.02, _TANH_NUMERATOR, _TANH_DENOMINATOR)


def sigmoid(x: Value) -> Value:
    if x.type.scalar != FLOAT32:
        return 1 / (exp(-x) + 1)
    # One power of two will do. At the bound it is infinite, and only results below 1e-38 become 0 too soon.
    mantissa, exponent = _split_exp(clamp(-x, -80.0, 89.0))
    return 1 / multiply_add(mantissa, _power_of_two(exponent), 1)


def sin(x: Value) -> Value:
    return _sinusoid(x, "sin", 0)


def cos(x: Value) -> Value:
    return _sinusoid(x, "cos", 0.5)


def atan(x: Value) -> Value:
    if x.type.scalar != FLOAT32:
        return from_library("atan", x)
    is_steep = abs(x) > 1
    slope = select(is_steep, 1 / abs(x), abs(x))
    square = slope * slope
    angle = multiply_add(slope * square, _polynomial(square, _ATAN), slope)
    return intrinsic("copysign", select(is_steep, math.pi / 2 - angle, angle), x)


def _sinusoid(x: Value, name: str, phase: float) -> Value:
    """`sin(x + phase * pi)`. Whole half turns are taken off in float64, and huge angles are left to the library."""
    if x.type.scalar != FLOAT32:
        return from_library(name, x)
    k, wide = x.code, x.to(FLOAT64)
    rounded = multiply_add(x, 1 / math.pi, phase) + _ROUNDER
    half_turns = (rounded - _ROUNDER).to(FLOAT64) - phase
    rest = multiply_add(half_turns, -_PI_LOW, multiply_add(half_turns, -_PI_HIGH, wide)).to(FLOAT32)
    square = rest * rest
    magnitude = rest * multiply_add(square, _polynomial(square, _SIN), 1)
    result = k.variable((magnitude.view(INT32) ^ (rounded.view(INT32) << 31)).view(FLOAT32))
    with k.when((abs(x) > _LARGEST_ANGLE).any(), likely=False):
        result.set(select(abs(x) > _LARGEST_ANGLE, from_library(name, x), result))
    return result.get()


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _saturating(x: Value, reach: float, numerator: Sequence[float], denominator: Sequence[float]) -> Value:
    """An odd rational function that is exactly 1 from `reach` on, and never more."""
    square = x * x
    ratio = x * _polynomial(square, numerator) / _polynomial(square, denominator)
    return clamp(select(square >= reach * reach, x, ratio), -1.0, 1.0)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """`exp(x)` as a mantissa near 1 and an exponent of two."""
    rest, rounded = _reduce_exponent(x, _ROUNDER)
    return _polynomial(rest, _EXP), rounded - x.like(_ROUNDER).view(INT32)


def _reduce_exponent(x: Value, rounder: float) -> tuple[Value, Value]:
    """`x` as `rest + count * log(2)`. Gives `rest`, and the bits of `count + rounder`."""
    rounded = multiply_add(x, 1 / math.log(2), rounder)
    count = rounded - rounder
    return multiply_add(count, -_LOG2_LOW, multiply_add(count, -_LOG2_HIGH, x)), rounded.view(INT32)


def _power_of_two(exponent: Value) -> Value:
    """For an exponent from -126 to 127. That of -127 gives 0, and that of 128 infinity."""
    return ((exponent + 127) << 23).view(FLOAT32)
