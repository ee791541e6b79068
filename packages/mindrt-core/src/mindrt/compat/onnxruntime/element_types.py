"""ONNX's numbers and names for element types. They are repeated here so that a compiled session needs no onnx."""

import ml_dtypes
import numpy as np
import numpy.typing as npt

from mindrt.errors import InputError, UnsupportedError
from mindrt.ir import DType

ElementType = int | npt.DTypeLike
"""One of ONNX's numbers, or a NumPy type."""

_TYPES = {
    1: ("float", "float32"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    8: ("string", "object"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("double", "float64"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    16: ("bfloat16", "bfloat16"),
    17: ("float8e4m3fn", "float8_e4m3fn"),
    18: ("float8e4m3fnuz", "float8_e4m3fnuz"),
    19: ("float8e5m2", "float8_e5m2"),
    20: ("float8e5m2fnuz", "float8_e5m2fnuz"),
    21: ("uint4", "uint4"),
    22: ("int4", "int4"),
    23: ("float4e2m1", "float4_e2m1fn"),
    24: ("float8e8m0", "float8_e8m0fnu"),
    25: ("uint2", "uint2"),
    26: ("int2", "int2"),
    27: ("float6e2m3", "float6_e2m3fn"),
    28: ("float6e3m2", "float6_e3m2fn"),
}
"""By ONNX's number: its name there, and in NumPy or ml_dtypes."""
_DTYPES = {code: np.dtype(getattr(ml_dtypes, name, name)) for code, (_, name) in _TYPES.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def code_of(dtype: DType) -> int:
    if dtype not in _CODES:
        raise UnsupportedError(f"mindrt has no tensors of {dtype}.")
    return _CODES[dtype]


def dtype_of(element_type: ElementType) -> DType:
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    if element_type not in _DTYPES:
        raise UnsupportedError(f"mindrt has no tensors of ONNX's element type {element_type}.")
    return _DTYPES[element_type]


def type_name(dtype: DType | None) -> str:
    return f"tensor({'undefined' if dtype is None else _TYPES[code_of(dtype)][0]})"


def dtype_named(name: str) -> DType:
    """The inverse of `type_name`."""
    for dtype in _CODES:
        if type_name(dtype) == name:
            return dtype
    raise InputError(f"{name!r} is no type of tensor that mindrt has.")
