"""A value on its way through a run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindrt.device.context import DeviceContext
from mindrt.device.kernel import DeviceArray
from mindrt.errors import UnsupportedError
from mindrt.ir import Array, DType, ValueType


def resolved_shape(type: ValueType) -> tuple[int, ...]:
    """The shape of a type that a run's sizes have resolved, or that describes an array."""
    return type.shape  # type: ignore[return-value]  # looking at each size would cost every launch


@dataclass(slots=True, eq=False)
class DeviceTensor:
    """A backend's array, with what core needs to know of it. Nothing writes to it once it has been produced."""

    array: DeviceArray
    dtype: DType
    shape: tuple[int, ...]
    device: DeviceContext
    owner: object = None
    """Stands for the allocation, which views share. None where the memory is not the run's: a feed's or a weight's."""

    @staticmethod
    def upload(array: Array, device: DeviceContext) -> DeviceTensor:
        """On `device`, or on the host if it cannot store the dtype."""
        holder = device.holder_of(array.dtype)
        try:
            return DeviceTensor(holder.upload(array), array.dtype, array.shape, holder)
        except TypeError as error:
            raise UnsupportedError(
                f"the device {holder.name!r} could not upload {array.dtype}: {error}. If it cannot store that dtype, "
                "its `stores` must say so, and such tensors then stay on the host."
            ) from error

    @staticmethod
    def wrap(array: DeviceArray, device: DeviceContext, owner: object = None) -> DeviceTensor:
        type = device.describe(array)
        return DeviceTensor(array, type.dtype, resolved_shape(type), device, owner)

    @property
    def type(self) -> ValueType:
        return ValueType(self.dtype, self.shape)

    def download(self) -> Array:
        """The elements on the host, perhaps in shared memory. The device must have been synchronised."""
        return np.asarray(self.device.download(self.array))
