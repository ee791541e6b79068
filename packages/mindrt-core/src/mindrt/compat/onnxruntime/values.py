"""`OrtValue`: a tensor on the host or on a device, or a sequence, a map or an absent optional that a run gave."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from copy import deepcopy
from typing import NoReturn, cast

import numpy as np

import mindrt
from mindrt.compat.onnxruntime.element_types import ElementType, code_of, dtype_of, type_name
from mindrt.device.foreign import as_array
from mindrt.errors import InputError, UnsupportedError
from mindrt.ir import Array, DType, dtypes


class OrtValue:
    """On the host it shares the memory of the array that it was made from."""

    def __init__(self, data: Array | mindrt.Tensor) -> None:
        self._code = code_of(data.dtype)
        self._data = data

    @classmethod
    def ortvalue_from_numpy(cls, array: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        on_host = device_type.lower() == "cpu"
        return cls(array if on_host else mindrt.tensor(array, device=f"{device_type.lower()}:{device_id}"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, array: Array, /, onnx_element_type: int) -> OrtValue:
        return cls(array.view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: ElementType, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype_of(element_type)), device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Array, /) -> OrtValue:
        return cls(as_array(data, among=dtypes.STORABLE))

    @classmethod
    def _at(cls, address: int, shape: Sequence[int], element_type: ElementType, device_type: str) -> OrtValue:
        """Over memory that the caller owns, and must keep alive."""
        if device_type.lower() != "cpu":
            raise UnsupportedError(f"mindrt takes no raw pointers to {device_type} memory: bind an OrtValue instead.")
        dtype = dtype_of(element_type)
        if dtype.hasobject:
            raise UnsupportedError("mindrt takes no raw pointers to strings: bind an OrtValue instead.")
        size = math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or (size and not address):
            raise InputError(f"there can be no buffer of shape {list(shape)} at the address {address}.")
        return cls(np.ndarray(shape, dtype, memoryview((ctypes.c_byte * size).from_address(address)) if size else None))

    def _content(self) -> object:
        return self._data

    def _copy_to_host(self) -> Array:
        return self.numpy().copy()

    def numpy(self) -> Array:
        return np.asarray(self._data)

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def data_type(self) -> str:
        return type_name(self._data.dtype)

    def element_type(self) -> int:
        return self._code

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._data.shape) * self._data.dtype.itemsize

    def device_name(self) -> str:
        return "cpu" if isinstance(self._data, np.ndarray) else self._data.device.partition(":")[0]

    def data_ptr(self) -> int:
        if not isinstance(self._data, np.ndarray) or not self._data.flags.c_contiguous:
            raise UnsupportedError("only a contiguous value on the host has an address: use DLPack for the others.")
        return self._data.ctypes.data

    def update_inplace(self, data: Array | OrtValue) -> None:
        source = data._data if isinstance(data, OrtValue) else data
        if (source.dtype, source.shape) != (self._data.dtype, self._data.shape):
            raise InputError(
                f"cannot write {source.dtype}{list(source.shape)} into a value of {self._data.dtype}{self.shape()}."
            )
        if isinstance(self._data, np.ndarray):
            self._data[...] = as_array(source, among=dtypes.STORABLE)
        else:  # Tensors are immutable, so this value takes a new one.
            self._data = mindrt.tensor(source, device=self._data.device)

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self._data, dtype, copy=copy)

    def __dlpack__(self, **keywords: None) -> object:
        return self._data.__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()


class _Container(OrtValue):
    """It can be fed to another run, and `IOBinding.copy_outputs_to_cpu` gives what is in it."""

    def __init__(self, content: object) -> None:
        self._held = content

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError("this OrtValue holds no tensor. `run` gives a sequence as a list, and a map as a dict.")

    def _content(self) -> object:
        return self._held

    def _copy_to_host(self) -> Array:
        return cast("Array", deepcopy(self._held))

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._held is not None

    def is_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._held, list) and all(isinstance(each, np.ndarray) for each in self._held)


def value_of(result: object) -> OrtValue:
    return OrtValue(result) if isinstance(result, np.ndarray | mindrt.Tensor) else _Container(result)
