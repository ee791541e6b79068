"""Core's one kernel, which computes nothing on a device."""

from __future__ import annotations

import numpy as np

from mindrt.device.context import DeviceContext
from mindrt.device.kernel import Kernel, Launch
from mindrt.ir import Shape, Sizes, ValueType


class SizesKernel(Kernel):
    """Uploads a small tensor whose elements are sizes, for a device that has no kernel for that."""

    name = "sizes"

    def __init__(self, device: DeviceContext, elements: Shape, type: ValueType) -> None:
        self.device = device
        self.elements = elements
        self.type = type

    def resize(self, sizes: Sizes) -> Launch:
        array = np.array(sizes.of(self.elements)).astype(self.type.dtype).reshape(sizes.of(self.type.shape))
        return lambda inputs, outputs, workspaces, control: (self.device.upload(array.copy()),)
