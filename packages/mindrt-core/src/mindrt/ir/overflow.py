"""Sizes as the elements of integer tensors, whose arithmetic wraps around.

A size cast to int32 is not that size for a tensor of 2**31 elements. Yet a shape that is made of such casts must be
seen to be the shape that it came from, or nothing would simplify. So an element that may overflow has two forms:

- the *exact* one wraps at every step. It is the element's value, wherever a kernel or the caller reads it.
- the *assumed* one never wraps, and comes with the conditions under which it is right. It is used where the element
  becomes a size again, and the conditions then become checks.

Arithmetic that looks meant to overflow, such as a hash, keeps the exact form only.
"""

from collections.abc import Callable, Iterable, Sequence

from mindrt.ir import dims, dtypes
from mindrt.ir.dtypes import DType
from mindrt.ir.expressions import REMAINDER, Call, Dim, Expression, SizeFunction, bounds_of, call, define

_ORDINARY_ELEMENTS = 2**16
"""Arithmetic that overflows when its sizes multiply to no more than this is taken to be meant so."""
_MOST_CONDITIONS = 32
RANGES = {dtype: (int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))) for dtype in dtypes.BITS}


def _define_wrap(dtype: DType) -> SizeFunction:
    half = 2 ** (8 * dtype.itemsize - 1)
    return define(dtype.name, lambda number: (number + half) % (2 * half) - half, lambda _: (-half, half - 1))


def _define_fits(dtype: DType) -> SizeFunction:
    half = 2 ** (8 * dtype.itemsize - 1)
    return define(f"fits_{dtype}", lambda number: int(-half <= number < half), lambda _: (0, 1))


WRAPPING = (dtypes.INT32, dtypes.INT64)
"""The dtypes of exporters' shapes. In any other, what may overflow is left to kernels."""
_WRAP = {dtype: _define_wrap(dtype) for dtype in WRAPPING}
_FITS = {dtype: _define_fits(dtype) for dtype in WRAPPING}
_BOTH_FORMS = define("assuming", lambda exact, *_: exact, lambda exact, *_: exact)


def surely_fits(size: Dim, dtype: DType) -> bool:
    low, high = bounds_of(size)
    lowest, highest = RANGES[dtype]
    return lowest <= low and high <= highest


def fits(size: Dim, dtype: DType) -> Dim:
    """The condition that an integer dtype holds `size`."""
    if surely_fits(size, dtype):
        return 1
    if dtype in WRAPPING:
        return call(_FITS[dtype], size)
    lowest, highest = RANGES[dtype]
    return dims.less_equal(lowest, size) * dims.less_equal(size, highest)


def assuming(exact: Dim, assumed: Dim, conditions: Iterable[Dim] = ()) -> Dim:
    """One element of both forms."""
    return exact if exact == assumed else call(_BOTH_FORMS, exact, assumed, *conditions)


def forms_of(element: Dim) -> Sequence[Dim]:
    """The exact form, the assumed form, and then the conditions."""
    return element.arguments if isinstance(element, Call) and element.function is _BOTH_FORMS else (element, element)


def subject_of(condition: Dim) -> tuple[Dim, DType]:
    """The size that one of an element's conditions is about, and the dtype that must hold it."""
    assert isinstance(condition, Call)
    return condition.arguments[0], next(dtype for dtype in WRAPPING if _FITS[dtype] is condition.function)


def follow(function: Callable[..., Dim], dtype: DType, *operands: Dim) -> Dim:
    """`function` of some elements, as an element of `dtype`. Only one of `WRAPPING` is sure to hold the result."""
    forms = list(map(forms_of, operands))
    conditions = dict.fromkeys(condition for form in forms for condition in form[2:])
    exact, assumed = forms_of(function(*(form[0] for form in forms)))[:2]
    if any(form[0] != form[1] for form in forms):
        assumed = forms_of(function(*(form[1] for form in forms)))[1]
    if dtype in WRAPPING:
        exact = exact if surely_fits(exact, dtype) else call(_WRAP[dtype], exact)
        if not surely_fits(assumed, dtype):
            if not isinstance(assumed, Expression) or _overflows_early(assumed, dtype):
                return exact
            conditions[fits(assumed, dtype)] = None
    # A remainder is small whatever went before, so it is a likely size even after an overflow.
    is_remainder = isinstance(assumed, Call) and assumed.function is REMAINDER
    return exact if is_remainder or len(conditions) > _MOST_CONDITIONS else assuming(exact, assumed, conditions)


def _overflows_early(size: Expression, dtype: DType) -> bool:
    ordinary = round(_ORDINARY_ELEMENTS ** (1 / len(size.symbols)))
    return not surely_fits(dims.typical(size, ordinary), dtype)
