"""The CPU as a device whose arrays are NumPy's, with a NumPy kernel for every operator."""

from __future__ import annotations

import numpy as np

from mindrt.backend import (
    Array,
    Declined,
    DeviceContext,
    FunctionKernel,
    Kernel,
    Layout,
    Node,
    Options,
    ValueType,
)
from mindrt_cpu.numpy_kernels import NUMPY_KERNELS


class NumpyDevice(DeviceContext):
    """The complete, readable base of the backend."""

    def upload(self, array: Array) -> Array:
        return array

    def download(self, array: Array) -> Array:
        return np.asarray(array)

    def copy(self, array: Array) -> Array:
        return np.array(array, order="C")

    def empty(self, type: ValueType, layout: Layout) -> Array:
        return allocate(type.shape, type.dtype, layout)

    def kernel(self, node: Node) -> Kernel | Declined:
        return self.plain_kernel(node)

    def plain_kernel(self, node: Node) -> Kernel | Declined:
        kernel = NUMPY_KERNELS.kernel(node)
        if isinstance(kernel, FunctionKernel):
            # Infinities and NaN are results like any other, and deserve no warning.
            kernel.function = np.errstate(all="ignore")(kernel.function)
        return kernel


def allocate(shape, dtype, layout):
    if not layout.order:
        return np.empty(shape, dtype)
    return np.empty(layout.physical_shape(shape), dtype).transpose(np.argsort(layout.order))


def open_device(options: Options) -> DeviceContext:
    return NumpyDevice(options)
