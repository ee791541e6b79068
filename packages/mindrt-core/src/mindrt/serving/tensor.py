"""An array on a device."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import Any, Protocol, TypeGuard

import numpy as np
import numpy.typing as npt

from mindrt.device.context import DeviceContext
from mindrt.device.kernel import DeviceArray
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError
from mindrt.ir import Array, DType, dtypes
from mindrt.ir.types import format_type
from mindrt.serving.methods import ArrayMethods


@dataclass(frozen=True, eq=False, slots=True)
class Kind:
    """A device and a type. Equal kinds are nearly always one object, so that a cache key hashes in no time."""

    device: str
    dtype: DType
    shape: tuple[int, ...]


kind_of = lru_cache(4096)(Kind)


class Tensor(ArrayMethods):
    """An immutable array on a device. Make one with `mindrt.tensor`."""

    __slots__ = ("_array", "_context", "_kind")

    def __init__(self, array: DeviceArray, kind: Kind, context: DeviceContext) -> None:
        self._array = array
        self._kind = kind
        self._context = context

    @staticmethod
    def _of(array: DeviceArray, dtype: DType, shape: tuple[int, ...], device: DeviceContext) -> Tensor:
        return Tensor(array, kind_of(device.name, dtype, shape), device)

    def _as_device_tensor(self, device: DeviceContext) -> DeviceTensor:
        """For a run on `device`, which is another Model's context for this tensor's own device."""
        return DeviceTensor(self._array, self.dtype, self.shape, device)

    @property
    def dtype(self) -> DType:
        return self._kind.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._kind.shape

    @property
    def device(self) -> str:
        return self._kind.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return operator.index(self.shape[0])

    def numpy(self) -> Array:
        """A copy on the host."""
        return np.array(self._on_host(), order="C")

    def _on_host(self) -> Array:
        return self._context.download(self._array)

    def item(self) -> bool | int | float:
        array = self.numpy()
        if array.size != 1:
            raise InputError(f"only a tensor of one element is a number, not {format_type(self.dtype, self.shape)}.")
        number: bool | int | float = array.item()
        return number

    def tolist(self) -> object:
        return self.numpy().tolist()

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is not False:
            return np.asarray(self.numpy(), dtype)
        shared = np.asarray(self._on_host(), dtype, copy=False).view()
        shared.flags.writeable = False
        return shared

    def __dlpack__(self, **keywords: object) -> object:
        """Shares the memory."""
        return self._exportable().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return tuple(self._exportable().__dlpack_device__())

    def _exportable(self) -> DeviceArray:
        array = self._array
        if isinstance(array, np.ndarray):
            # Consumers refuse read-only memory, and Torch aborts on a negative stride.
            return array if array.flags.writeable and min(array.strides, default=0) >= 0 else array.copy()
        return array if hasattr(array, "__dlpack__") else self.numpy()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __round__(self, digits: int | None = None) -> float:
        return round(self.item(), digits)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __index__(self) -> int:
        if self.dtype not in dtypes.INTEGERS or self.shape:
            raise TypeError(f"only an integer scalar is an index, not {format_type(self.dtype, self.shape)}")
        return int(self)

    def __reduce__(self) -> tuple[object, ...]:
        return import_module("mindrt.eager.dispatch").upload, (self.numpy(), self.device)

    def __repr__(self) -> str:
        elements = np.array2string(self.numpy(), separator=", ", prefix="tensor(")
        return f"tensor({elements}, dtype={self.dtype}, device={self.device!r})"


class Foreign(Protocol):
    def __dlpack__(self, /, *, stream: None = None) -> Any: ...


def is_foreign(data: object) -> TypeGuard[Foreign]:
    """Whether it is another library's DLPack object."""
    return hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray | Tensor)
