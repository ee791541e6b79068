"""The element types. A dtype is NumPy's own, or for bfloat16 and the types of 8 bits or fewer that of ml_dtypes."""

from typing import Any, TypeAlias, cast

import ml_dtypes
import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

SIGNED = frozenset({INT8, INT16, INT32, INT64})
UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
INTEGERS = SIGNED | UNSIGNED
HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
NUMBERS = INTEGERS | FLOATS
BITS = INTEGERS | {BOOL}
ALL = NUMBERS | {BOOL}
"""All that operators compute with. The dtypes below are only moved about, or converted to these."""

STRING: DType = np.dtype(object)
"""Each element is a `str`."""
SMALL_INTEGERS: frozenset[DType] = frozenset(map(np.dtype, ("int4", "uint4", "int2", "uint2")))
FLOAT8_E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
"""A power of two, with no sign and no zero."""
_EIGHT_BITS = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
SMALL_FLOATS: frozenset[DType] = frozenset(
    map(np.dtype, (*_EIGHT_BITS, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"))
)
SMALL = SMALL_INTEGERS | SMALL_FLOATS
"""An element takes a byte in memory, of which it uses the low `bit_width` bits."""
STORABLE = ALL | SMALL | {STRING}
"""All that the elements of a model's tensors may be."""
BOX: DType = np.dtype([("box", object)])
"""A scalar of it takes a sequence, a map or an optional through a graph, as one Python object."""


def name(dtype: object) -> str:
    return "string" if dtype is STRING else "box" if dtype is BOX else str(dtype)


def limits(dtype: DType) -> "np.iinfo[Any] | np.finfo[Any]":
    """NumPy's `iinfo` or `finfo`, for the types of ml_dtypes too."""
    describe = ml_dtypes.finfo if dtype in FLOATS or dtype in SMALL_FLOATS else ml_dtypes.iinfo
    return cast("np.iinfo[Any] | np.finfo[Any]", describe(dtype))


def bit_width(dtype: DType) -> int:
    return limits(dtype).bits if dtype in SMALL else 8 * dtype.itemsize


def boxed(content: object) -> Array:
    box = np.empty((), BOX)
    # In a list, since NumPy would store an array without axes as its element.
    box["box"][()] = [content]
    return box


def content_of(box: Array) -> Any:
    return box["box"].item()[0]


def zero(dtype: DType) -> Array:
    """What fills the gaps in a tensor, as a scalar."""
    return np.array("", dtype) if dtype == STRING else np.zeros((), dtype)


def accumulator(dtype: DType) -> DType:
    """The dtype in which sums of `dtype` are kept: 16 bits lose too much."""
    return FLOAT32 if dtype in HALVES else dtype


def lowest(dtype: DType) -> float:
    """The identity of a maximum."""
    if dtype in FLOATS:
        return -np.inf
    return False if dtype == BOOL else int(limits(dtype).min)


def highest(dtype: DType) -> float:
    """The identity of a minimum."""
    if dtype in FLOATS:
        return np.inf
    return True if dtype == BOOL else int(limits(dtype).max)
