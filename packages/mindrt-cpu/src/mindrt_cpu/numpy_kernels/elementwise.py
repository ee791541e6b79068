"""Kernels that work element by element."""

import math
from functools import cache

import numpy as np

from mindrt.backend import Array, DType, Operator, dtypes
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.table import kernel

_UFUNCS: dict[Operator, np.ufunc] = {
    op.negative: np.negative,
    op.absolute: np.absolute,
    op.sign: np.sign,
    op.floor: np.floor,
    op.ceil: np.ceil,
    op.rint: np.rint,
    op.sqrt: np.sqrt,
    op.exp: np.exp,
    op.expm1: np.expm1,
    op.log: np.log,
    op.log1p: np.log1p,
    op.sin: np.sin,
    op.cos: np.cos,
    op.tan: np.tan,
    op.asin: np.arcsin,
    op.acos: np.arccos,
    op.atan: np.arctan,
    op.sinh: np.sinh,
    op.cosh: np.cosh,
    op.tanh: np.tanh,
    op.asinh: np.arcsinh,
    op.acosh: np.arccosh,
    op.atanh: np.arctanh,
    op.add: np.add,
    op.subtract: np.subtract,
    op.multiply: np.multiply,
    op.remainder: np.remainder,
    op.fmod: np.fmod,
    op.atan2: np.arctan2,
    op.maximum: np.maximum,
    op.minimum: np.minimum,
    op.equal: np.equal,
    op.less: np.less,
    op.less_equal: np.less_equal,
    op.logical_not: np.logical_not,
    op.logical_and: np.logical_and,
    op.logical_or: np.logical_or,
    op.bitwise_and: np.bitwise_and,
    op.bitwise_or: np.bitwise_or,
    op.bitwise_xor: np.bitwise_xor,
    op.shift_left: np.left_shift,
    op.shift_right: np.right_shift,
}
for _operator, _ufunc in _UFUNCS.items():
    kernel(_operator, widen=True)(_ufunc)

kernel(op.where)(np.where)


@kernel(op.convert)
def convert(x: Array, *, dtype: DType) -> Array:
    return x.astype(dtype)


@kernel(op.reinterpret)
def reinterpret(x: Array, *, dtype: DType) -> Array:
    if (bits := dtypes.bit_width(dtype)) < 8:
        return np.asarray(x.view(np.uint8) & (2**bits - 1)).view(dtype)
    return x.copy().view(dtype)


@kernel(op.divide, widen=True)
def divide(a: Array, b: Array) -> Array:
    # Without its remainder the dividend divides exactly, so rounding down is rounding towards zero.
    quotient: Array = a / b if a.dtype in dtypes.FLOATS else (a - np.fmod(a, b)) // b
    return quotient


@kernel(op.power, widen=True)
def power(base: Array, exponent: Array) -> Array:
    if base.dtype in dtypes.FLOATS and (halves := exponent == 0.5).any():
        # NumPy may take the square root instead, which differs for these two.
        base = np.where(halves & ((base == -np.inf) | (base == 0)), np.abs(base), base)
    if base.dtype not in dtypes.SIGNED:
        return np.asarray(np.power(base, exponent))
    # NumPy refuses negative exponents. They leave nothing of any base but 1 and -1, for which only their parity counts.
    negative = exponent < 0
    return np.where(negative & (np.abs(base) != 1), 0, np.power(base, np.where(negative, exponent & 1, exponent)))


_ERF_STEPS = 128
"""Grid points for each unit of the argument."""
_ERF_REACH = 6
"""From here on, erf is 1 to the last bit of a float64."""


@cache
def _erf_series(dtype: DType) -> Array:
    """The Taylor coefficients of erf around each grid point, highest power first, enough for `dtype`."""
    grid = np.arange(_ERF_REACH * _ERF_STEPS + 1) / _ERF_STEPS
    series = [np.vectorize(math.erf)(grid), 2 / math.sqrt(math.pi) * np.exp(-grid * grid)]
    for n in range(2, 8 if dtype == dtypes.FLOAT64 else 4):
        # From erf'' = -2 x erf'.
        series.append(-2 * (grid * (n - 1) * series[-1] + (n - 2) * series[-2]) / (n * (n - 1)))
    return np.array(series[::-1], dtype)


@kernel(op.erf, widen=True)
def erf(x: Array) -> Array:
    """NumPy has no erf, so this sums the Taylor series around the nearest grid point."""
    magnitude = np.minimum(np.abs(x), _ERF_REACH)
    nearest = np.rint(magnitude * _ERF_STEPS)
    points, distance = nearest.astype(np.intp), magnitude - nearest / _ERF_STEPS
    total = np.zeros_like(distance)
    for coefficients in _erf_series(x.dtype):
        total *= distance
        total += coefficients.take(points, mode="clip")  # NaN has no grid point, and stays NaN through `distance`.
    return np.asarray(np.copysign(total, x))
