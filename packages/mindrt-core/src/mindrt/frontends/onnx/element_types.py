"""ONNX's numbers for element types."""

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
}


def dtype_of(code: int, what: str = "a tensor") -> DType:
    if code in DTYPES:
        return DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{what} has the element type {code}, which ONNX does not define.")
    raise UnsupportedError(
        f"{what} has the element type {TensorProto.DataType.Name(code).lower()}. "
        "mindrt supports bool, integers of 8 to 64 bits, float16, bfloat16, float32 and float64."
    )
