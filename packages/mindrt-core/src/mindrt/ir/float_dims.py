"""Floating-point arithmetic within sizes, as in `ceil(height / 2)`.

A float is a dimension that holds its ordinal: its place among the float64 numbers, which keeps their order and so their
bounds. Each step rounds to its own dtype, so the result is the one that kernels would give.
"""

import itertools
from collections.abc import Callable

import numpy as np

from mindrt.ir import dtypes, overflow
from mindrt.ir.dtypes import DType
from mindrt.ir.expressions import Bounds, Dim, SizeFunction, call, define

_MONOTONIC: tuple[np.ufunc, ...] = (
    np.add, np.subtract, np.multiply, np.divide, np.negative, np.positive,
    np.floor, np.ceil, np.rint, np.sqrt, np.maximum, np.minimum,
)  # fmt: skip
"""Correctly rounded on every device, and with their extremes at the corners of their operands' bounds."""
_MAGNITUDE = 2**63 - 1


class NotFinite(ArithmeticError):
    """A float may be infinite or NaN at some sizes, so no dimension can stand for it."""


def ordinal(number: float) -> int:
    if not np.isfinite(number):
        raise NotFinite
    bits = int(np.float64(number).view(np.int64))
    return bits if bits >= 0 else bits ^ _MAGNITUDE


def from_integer(size: Dim, dtype: DType) -> Dim:
    return call(_FROM_INTEGER[dtype], size)


def apply(ufunc: np.ufunc, dtype: DType, *operands: Dim) -> Dim:
    return call(_LIFTED[ufunc, dtype], *operands)


def truncate(operand: Dim) -> Dim:
    """The integer that a float becomes when it is rounded towards zero."""
    return call(_TRUNCATE, operand)


def to_integer(operand: Dim, dtype: DType) -> Dim:
    """An element of int32 or int64: `truncate`, or what the host makes of one that does not fit."""
    whole = truncate(operand)
    if overflow.surely_fits(whole, dtype):
        return whole
    return overflow.assuming(call(_TO_INTEGER[dtype], operand), whole)


def _number(ordinal: int) -> np.float64:
    return np.int64(ordinal if ordinal >= 0 else ordinal ^ _MAGNITUDE).view(np.float64)


def _function(name: str, compute: Callable[..., int], *, divides: bool = False) -> SizeFunction:
    def quietly(*operands: int) -> int:
        with np.errstate(all="ignore"):
            return compute(*operands)

    def bounds(*operands: Bounds) -> Bounds:
        if divides and _number(operands[1][0]) <= 0 <= _number(operands[1][1]):
            raise NotFinite
        corners = [quietly(*corner) for corner in itertools.product(*operands)]
        return min(corners), max(corners)

    return define(name, quietly, bounds)


def _lift(ufunc: np.ufunc, dtype: DType) -> SizeFunction:
    def compute(*operands: int) -> int:
        return ordinal(ufunc(*(dtype.type(_number(operand)) for operand in operands)))

    return _function(f"{ufunc.__name__}_{dtype.type.__name__}", compute, divides=ufunc is np.divide)


def _from_integer(dtype: DType) -> SizeFunction:
    def compute(size: int) -> int:
        # The size is an element of a tensor, whatever its bounds say.
        return ordinal(np.int64(min(max(size, -_MAGNITUDE - 1), _MAGNITUDE)).astype(dtype))

    return _function(dtype.type.__name__, compute)


def _to_integer(dtype: DType) -> SizeFunction:
    def compute(operand: int) -> int:
        with np.errstate(all="ignore"):
            return int(_number(operand).astype(dtype))

    return define(f"cast_{dtype}", compute, lambda _: overflow.RANGES[dtype])


_LIFTED = {(ufunc, dtype): _lift(ufunc, dtype) for ufunc in _MONOTONIC for dtype in dtypes.FLOATS}
_FROM_INTEGER = {dtype: _from_integer(dtype) for dtype in dtypes.FLOATS}
_TO_INTEGER = {dtype: _to_integer(dtype) for dtype in overflow.WRAPPING}
_TRUNCATE = _function("int", lambda operand: int(_number(operand)))
