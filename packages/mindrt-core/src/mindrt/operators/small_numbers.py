"""Conversions to and from the numbers of 8 bits or fewer, with which no operator computes."""

import numpy as np

from mindrt.ir import DType, Value, ValueType, dtypes, operator, require
from mindrt.operators.elementwise import (
    absolute,
    add,
    bitwise_and,
    cast,
    clip,
    is_nan,
    less_equal,
    logical_and,
    reinterpret,
    rint,
    shift_right,
    subtract,
    where,
)

_MANTISSA_BITS = 52
"""Of a float64."""
_BEFORE_ROUNDING_DOWN = {"down": 0, "nearest": 1 << (_MANTISSA_BITS - 1), "up": (1 << _MANTISSA_BITS) - 1}
_BIAS_DIFFERENCE = 1023 - 127
_NOT_A_NUMBER = 255


@operator()
def convert_small(x: Value, *, dtype: DType) -> ValueType:
    """`x` in `dtype`, where one of the two is among `dtypes.SMALL`, as ml_dtypes converts.

    Floats round to even, and past their range become infinite, NaN or the largest, whichever comes first in the type.
    Integers wrap around. Such numbers lie on the host, so a backend needs no kernel for this.
    """
    kinds = {x.dtype, dtype}
    require(kinds <= dtypes.ALL | dtypes.SMALL and len(kinds & dtypes.SMALL) == 1, "cannot convert {}", x.type)
    return ValueType(dtype, x.shape)


def from_small(x: Value) -> Value:
    """Small numbers in the first dtype to compute with that holds them all. Any others stay as they are."""
    if x.dtype not in dtypes.SMALL_INTEGERS:
        return convert_small(x, dtype=dtypes.FLOAT32) if x.dtype in dtypes.SMALL else x
    low = dtypes.lowest(x.dtype)
    dtype = dtypes.INT8 if low else dtypes.UINT8
    if x.producer and x.producer.operator is convert_small and x.producer.inputs[0].dtype in dtypes.INTEGERS:
        # There and back only wraps around, which needs no detour over the host.
        raised = subtract(cast(x.producer.inputs[0], dtype), low)
        return add(bitwise_and(raised, 2 ** dtypes.bit_width(x.dtype) - 1), low)
    return convert_small(x, dtype=dtype)


def to_small(x: Value, dtype: DType, *, saturate: bool = True, rounding: str = "up") -> Value:
    """Under `saturate`, floats stop at the largest finite ones. `rounding` is for powers of two only."""
    if dtype in dtypes.SMALL_INTEGERS:
        # Unlike the wider integers, these are rounded to.
        whole = cast(rint(x), dtypes.INT64) if x.dtype in dtypes.FLOATS else x
        return convert_small(cast(whole, dtypes.INT8), dtype=dtype)
    if dtype == dtypes.FLOAT8_E8M0:
        return _to_powers_of_two(absolute(cast(x, dtypes.FLOAT64)), saturate, rounding)
    x = x if x.dtype == dtypes.FLOAT64 else cast(x, dtypes.FLOAT32)
    largest = float(dtypes.limits(dtype).max)
    return convert_small(clip(x, -largest, largest) if saturate else x, dtype=dtype)


def _to_powers_of_two(x: Value, saturate: bool, rounding: str) -> Value:
    least, most = np.float64(2**-127), np.float64(2**127)
    bits = reinterpret(clip(x, least, most), dtype=dtypes.UINT64)
    exponents = shift_right(add(bits, _BEFORE_ROUNDING_DOWN[rounding]), _MANTISSA_BITS)
    codes = cast(subtract(exponents, _BIAS_DIFFERENCE), dtypes.UINT8)
    if saturate:
        codes = where(is_nan(x), _NOT_A_NUMBER, codes)
    else:
        codes = where(logical_and(less_equal(least, x), less_equal(x, most)), codes, _NOT_A_NUMBER)
    return reinterpret(codes, dtype=dtypes.FLOAT8_E8M0)
