"""The CPU as a device whose arrays are NumPy's, with a NumPy kernel for every primitive operator."""

from __future__ import annotations

import numpy as np

from mindrt.backend import (
    Array,
    Declined,
    DeviceContext,
    DType,
    Kernel,
    Layout,
    Narrowing,
    Node,
    Options,
    ValueType,
    dtypes,
)
from mindrt_cpu.buffers import Recycler


class NumpyDevice(DeviceContext):
    """The complete, readable base of the backend."""

    direct = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._recycler = Recycler()

    def stores(self, dtype: DType) -> bool:
        return True

    def upload(self, array: Array) -> Array:
        return array

    def download(self, array: Array) -> Array:
        return np.asarray(array)

    def describe(self, array: Array) -> ValueType:
        return ValueType(array.dtype, array.shape)

    def copy(self, array: Array) -> Array:
        return np.array(array, order="C")

    def empty(self, type: ValueType, layout: Layout) -> Array:
        if layout.order:
            physical = self.empty(ValueType(type.dtype, layout.physical_shape(type.shape)), Layout())
            return physical.transpose(sorted(range(len(layout.order)), key=layout.order.__getitem__))
        return self._recycler.empty(type.shape, type.dtype)  # type: ignore[arg-type]  # the sizes are numbers by now

    def trim(self) -> None:
        self._recycler.trim()

    def kernel(self, node: Node) -> Kernel | Declined:
        return self.plain_kernel(node)

    def narrowing(self, node: Node, dtype: DType) -> Narrowing | Declined | None:
        if dtype == dtypes.BFLOAT16 and node.operator.factors:
            return Declined(f"{self.name} has no bfloat16 kernels, and converting would only cost time")
        return super().narrowing(node, dtype)

    def plain_kernel(self, node: Node) -> Kernel | Declined:
        # A saved program that is all machine code never imports these, nor the operators that they are for.
        from mindrt_cpu.numpy_kernels import kernel_for

        return kernel_for(node)
