"""ONNX's numbers for element types."""

import numpy as np
from onnx import TensorProto

from mindrt.errors import ModelError, UnsupportedError
from mindrt.ir import DType, dtypes

DTYPES: dict[int, DType] = {
    TensorProto.BOOL: dtypes.BOOL,
    TensorProto.INT8: dtypes.INT8,
    TensorProto.INT16: dtypes.INT16,
    TensorProto.INT32: dtypes.INT32,
    TensorProto.INT64: dtypes.INT64,
    TensorProto.UINT8: dtypes.UINT8,
    TensorProto.UINT16: dtypes.UINT16,
    TensorProto.UINT32: dtypes.UINT32,
    TensorProto.UINT64: dtypes.UINT64,
    TensorProto.FLOAT16: dtypes.FLOAT16,
    TensorProto.BFLOAT16: dtypes.BFLOAT16,
    TensorProto.FLOAT: dtypes.FLOAT32,
    TensorProto.DOUBLE: dtypes.FLOAT64,
    TensorProto.STRING: dtypes.STRING,
    TensorProto.INT4: np.dtype("int4"),
    TensorProto.UINT4: np.dtype("uint4"),
    TensorProto.INT2: np.dtype("int2"),
    TensorProto.UINT2: np.dtype("uint2"),
    TensorProto.FLOAT8E4M3FN: np.dtype("float8_e4m3fn"),
    TensorProto.FLOAT8E4M3FNUZ: np.dtype("float8_e4m3fnuz"),
    TensorProto.FLOAT8E5M2: np.dtype("float8_e5m2"),
    TensorProto.FLOAT8E5M2FNUZ: np.dtype("float8_e5m2fnuz"),
    TensorProto.FLOAT8E8M0: dtypes.FLOAT8_E8M0,
    TensorProto.FLOAT4E2M1: np.dtype("float4_e2m1fn"),
    TensorProto.FLOAT6E2M3: np.dtype("float6_e2m3fn"),
    TensorProto.FLOAT6E3M2: np.dtype("float6_e3m2fn"),
}


def dtype_of(code: int, what: str = "a tensor") -> DType:
    if code in DTYPES:
        return DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{what} has the element type {code}, which ONNX does not define.")
    name = TensorProto.DataType.Name(code).lower()
    raise UnsupportedError(f"{what} has the element type {name}, which mindrt does not support.")
