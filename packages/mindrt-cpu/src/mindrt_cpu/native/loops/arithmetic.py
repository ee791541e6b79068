"""Each elementwise operator and reduction as instructions on generated values."""

from __future__ import annotations

import functools
import math
import operator as python
from collections.abc import Callable
from dataclasses import dataclass

from mindrt.backend import Operator, dtypes, operators
from mindrt_cpu.native.codegen import (
    INT32,
    INT64,
    UINT64,
    Kind,
    Type,
    Value,
    alike,
    elementary,
    intrinsic,
    maximum,
    minimum,
    multiply_add,
    select,
)
from mindrt_cpu.native.codegen.saturation import round_to_bytes
from mindrt_cpu.native.codegen.storage import decode, encode


def converted(value: Value, element: Type) -> Value:
    """`value` as an `element` would hold it."""
    if value.type.is_float and element.kind in (Kind.SIGNED, Kind.UNSIGNED) and element != UINT64:
        # As NumPy does: through a signed integer, with any result out of its range. Saturating has no vector form.
        wide = (INT32 if element.limits[1] < 2**31 else INT64).times(value.type.lanes)
        value = value.code.value(wide, f"freeze {value.code.value(wide, f'fptosi {value} to {wide}')}")
    value = value.to(element.computed)
    return value if element.computed == element else decode(encode(value, element), element)


def _safe_divisor(divisor: Value) -> Value:
    """1 in place of the divisors that can trap: 0, and -1 because of the least integer."""
    traps = divisor.equals(0) | divisor.equals(-1) if divisor.type.kind is Kind.SIGNED else divisor.equals(0)
    return select(traps, 1, divisor)


def _divide(a: Value, b: Value) -> Value:
    if a.type.is_float:
        return a / b
    divisor = _safe_divisor(b)
    return select(b.equals(divisor), a / divisor, a * b)


def _fmod(a: Value, b: Value) -> Value:
    return elementary.from_library("fmod", a, b) if a.type.is_float else a.remainder(_safe_divisor(b))


def _remainder(a: Value, b: Value) -> Value:
    rest = _fmod(a, b)
    rest = select(rest.differs(0) & (rest < 0).differs(b < 0), rest + b, rest)
    return intrinsic("copysign", rest, b) if a.type.is_float else rest


def _power(base: Value, exponent: Value) -> Value:
    if base.type.is_float:
        return elementary.from_library("pow", base, exponent)
    k, (base, exponent) = base.code, alike(base, exponent)
    result, square, bits = k.variable(base.like(1)), k.variable(base), k.variable(exponent)
    with k.loop(0, base.type.bits):
        result.set(select((bits & 1).equals(1), result * square, result))
        square.set(square * square)
        bits.set(bits >> 1)
    return select((exponent < 0) & abs(base).differs(1), 0, result)


def _shift_left(a: Value, count: Value) -> Value:
    return select(count.to(UINT64) < a.type.bits, a << count, 0)


def _shift_right(a: Value, count: Value) -> Value:
    return select(count.to(UINT64) < a.type.bits, a >> count, a >> (a.type.bits - 1) >> 1)


def _sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, x))


def _passing_nan(extreme: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: select(b.differs(b), b, extreme(a, b))


def _gelu(x: Value, *, approximate: bool, rough: bool = False) -> Value:
    if rough:
        return elementary.rough_gelu(x)
    if approximate:
        gate = elementary.tanh(x * multiply_add(x * x, 0.044715, 1) * math.sqrt(2 / math.pi))
    else:
        gate = elementary.erf(x * math.sqrt(0.5))
    return x * multiply_add(gate, 0.5, 0.5)


_IN_THE_C_LIBRARY = (
    *(operators.tan, operators.asin, operators.acos, operators.atan2),
    *(operators.sinh, operators.cosh, operators.asinh, operators.acosh, operators.atanh),
)

ELEMENTWISE: dict[Operator, Callable[..., Value]] = {
    **{it: functools.partial(elementary.from_library, it.name) for it in _IN_THE_C_LIBRARY},
    operators.negative: python.neg,
    operators.absolute: abs,
    operators.sign: _sign,
    operators.floor: functools.partial(intrinsic, "floor"),
    operators.ceil: functools.partial(intrinsic, "ceil"),
    operators.rint: functools.partial(intrinsic, "rint"),
    operators.sqrt: functools.partial(intrinsic, "sqrt"),
    operators.exp: elementary.exp,
    operators.expm1: elementary.expm1,
    operators.log: elementary.log,
    operators.log1p: elementary.log1p,
    operators.sin: elementary.sin,
    operators.cos: elementary.cos,
    operators.atan: elementary.atan,
    operators.erf: elementary.erf,
    operators.tanh: elementary.tanh,
    operators.sigmoid: elementary.sigmoid,
    operators.gelu: _gelu,
    operators.add: python.add,
    operators.subtract: python.sub,
    operators.multiply: python.mul,
    operators.divide: _divide,
    operators.remainder: _remainder,
    operators.fmod: _fmod,
    operators.power: _power,
    operators.maximum: _passing_nan(maximum),
    operators.minimum: _passing_nan(minimum),
    operators.equal: Value.equals,
    operators.less: python.lt,
    operators.less_equal: python.le,
    operators.logical_not: python.invert,
    operators.logical_and: python.and_,
    operators.logical_or: python.or_,
    operators.bitwise_and: python.and_,
    operators.bitwise_or: python.or_,
    operators.bitwise_xor: python.xor,
    operators.shift_left: _shift_left,
    operators.shift_right: _shift_right,
    operators.where: select,
    operators.round_to_bytes: round_to_bytes,
    operators.relayout: lambda x: x,
}

CHEAPER_BY_A_CONSTANT = {
    **dict.fromkeys((operators.power, operators.maximum, operators.minimum), dtypes.FLOATS),
    **dict.fromkeys((operators.divide, operators.remainder, operators.fmod), dtypes.INTEGERS),
    **dict.fromkeys((operators.shift_left, operators.shift_right), dtypes.INTEGERS),
}
"""The operators, with their dtypes, that take fewer instructions where the right operand is known."""

FIXED_POWERS: dict[float, Callable[[Value], Value]] = {
    -2: lambda x: (1 / x) * (1 / x),
    -1: lambda x: 1 / x,
    -0.5: lambda x: select(x.equals(-math.inf), 0, 1 / abs(intrinsic("sqrt", x))),
    0.5: lambda x: select(x.equals(-math.inf), math.inf, abs(intrinsic("sqrt", x))),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}
"""The floats' powers that need no call of the C library, by exponent. They keep its zeros and infinities."""


@dataclass(frozen=True)
class Reduction:
    combine: Callable[[Value, Value], Value]
    identity: Callable[[Type], float]


REDUCTIONS = {
    operators.reduce_sum: Reduction(python.add, lambda _: 0),
    operators.reduce_product: Reduction(python.mul, lambda _: 1),
    operators.reduce_max: Reduction(_passing_nan(maximum), lambda type: type.limits[0]),
    operators.reduce_min: Reduction(_passing_nan(minimum), lambda type: type.limits[1]),
}
