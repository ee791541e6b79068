"""Reads tensors, wherever their data lies. No declared size is believed before the data bears it out."""

import math

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper

from mindrt.errors import ModelError
from mindrt.frontends.onnx.bits import byte_count, is_packed, pack, unpack
from mindrt.frontends.onnx.element_types import dtype_of
from mindrt.frontends.onnx.external import ExternalData
from mindrt.frontends.onnx.limits import MOST_SPARSE_BYTES
from mindrt.frontends.onnx.weights import SMALL, Span, Stored, WeightStore, array_of
from mindrt.ir import Array, DType, dtypes
from mindrt.ir.builder import MOST_AXES
from mindrt.ir.expressions import LARGEST_SIZE
from mindrt.ir.types import format_type

STORE_LOCATION = "weights"
"""What a message calls the store, as if it were a file of external data."""


def text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not valid UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


class TensorReader:
    """Reads the tensors of one model, and leaves each message pointing to where its data is now kept."""

    def __init__(self, external: ExternalData) -> None:
        self.store = WeightStore()
        self._external = external
        self._shared: dict[object, Array | Stored] = {}
        self._sparse_bytes = 0

    def dense(self, tensor: TensorProto, data: Span | None = None) -> Array | Stored:
        """`data` is the tensor's `raw_data`, where that was left in the file."""
        what = f"the tensor {text(tensor.name)!r}" if tensor.name else "a tensor"
        dtype, shape = dtype_of(tensor.data_type, what), _checked_shape(tuple(tensor.dims), what)
        if dtype == dtypes.STRING:
            return _strings(tensor, shape, what)
        if tensor.data_location == TensorProto.EXTERNAL:
            entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
            key = (dtype, shape, *entries.items())
            if key not in self._shared:
                span = self._external.span(what, entries, byte_count(dtype, shape))
                self._shared[key] = self._keep(span, dtype, shape, what)
            return _point(tensor, self._shared[key])
        kept = self._keep(data or Span.of(tensor.raw_data or _listed_bytes(tensor, dtype)), dtype, shape, what)
        return _point(tensor, kept) if isinstance(kept, Stored) else kept

    def sparse(self, tensor: SparseTensorProto) -> Array:
        what = f"the sparse tensor {text(tensor.values.name)!r}"
        values, indices = array_of(self.dense(tensor.values)), np.atleast_1d(array_of(self.dense(tensor.indices)))
        shape = _checked_shape(tuple(tensor.dims), what)
        self._sparse_bytes += math.prod(shape) * values.itemsize
        if self._sparse_bytes > MOST_SPARSE_BYTES:
            raise ModelError(f"{what} takes the sparse tensors past their limit of {MOST_SPARSE_BYTES:,} bytes.")
        dense = np.full(shape, dtypes.zero(values.dtype))
        try:
            np.put(dense, np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices, values)
        except (IndexError, TypeError, ValueError) as error:
            raise ModelError(f"{what} has indices that do not fit its shape {shape}.") from error
        if len(indices) != values.size:
            raise ModelError(f"{what} has {values.size} values for {len(indices)} indices.")
        return dense

    def _keep(self, data: Span, dtype: DType, shape: tuple[int, ...], what: str) -> Array | Stored:
        expected = byte_count(dtype, shape)
        if data.length != expected:
            raise ModelError(
                f"{what} is declared as {format_type(dtype, shape)}, which takes {expected} bytes, "
                f"but its data has {data.length}."
            )
        if dtype == dtypes.BOOL:
            # Kernels rely on a bool's byte being 0 or 1.
            data = Span.of((np.frombuffer(data.read(0, expected), np.uint8) != 0).tobytes())
        if expected < SMALL:
            return unpack(np.frombuffer(data.read(0, expected), np.uint8), dtype, shape)
        return Stored(self.store, self.store.add(data), dtype, shape)


def _point(tensor: TensorProto, kept: Array | Stored) -> Array | Stored:
    for field in ("raw_data", "external_data", "data_location", helper.tensor_dtype_to_field(tensor.data_type)):
        tensor.ClearField(field)
    if isinstance(kept, Stored):
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=STORE_LOCATION)
        tensor.external_data.add(key="offset", value=str(kept.offset))
    elif is_packed(kept.dtype):
        tensor.raw_data = pack(kept.reshape(-1).view(np.uint8), dtypes.bit_width(kept.dtype)).tobytes()
    else:
        tensor.raw_data = kept.tobytes()
    return kept


def _strings(tensor: TensorProto, shape: tuple[int, ...], what: str) -> Array:
    if len(tensor.string_data) != math.prod(shape):
        declared = format_type(dtypes.STRING, shape)
        raise ModelError(f"{what} is declared as {declared}, but it lists {len(tensor.string_data)} strings.")
    return np.array(list(map(text, tensor.string_data)), dtypes.STRING).reshape(shape)


def _checked_shape(shape: tuple[int, ...], what: str) -> tuple[int, ...]:
    if len(shape) > MOST_AXES:
        raise ModelError(f"{what} has {len(shape)} axes, and the limit is {MOST_AXES}.")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > LARGEST_SIZE:
        raise ModelError(f"{what} is declared with the impossible size {shape}.")
    return shape


def _listed_bytes(tensor: TensorProto, dtype: DType) -> bytes:
    """The elements of a tensor that lists them as numbers. A short float is listed as the integer with its bits."""
    listed = getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))
    if dtype in dtypes.SMALL:
        # Elements that share a byte are listed by the byte, and the others one by one.
        codes, bits = np.array(listed, dtypes.INT32).astype(dtypes.UINT8), dtypes.bit_width(dtype)
        return (pack(codes, bits) if 8 % bits else codes).tobytes()
    storage = helper.tensor_dtype_to_np_dtype(helper.tensor_dtype_to_storage_tensor_dtype(tensor.data_type))
    elements = np.array(listed, dtypes.UINT64 if dtype == dtypes.UINT32 else storage)
    return elements.astype(dtypes.UINT16 if dtype in dtypes.HALVES else dtype).tobytes()
