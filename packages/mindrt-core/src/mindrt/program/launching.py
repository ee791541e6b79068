"""The one way to run a row: infer, resize, launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from mindrt.device.blame import raise_blamed
from mindrt.device.context import DeviceContext
from mindrt.device.control import RunControl
from mindrt.device.kernel import Arrays, DeviceArray, Kernel, Launch
from mindrt.device.memory import Lease
from mindrt.device.tensor import DeviceTensor, resolved_shape
from mindrt.errors import OutOfMemoryError
from mindrt.ir import Sizes, ValueType
from mindrt.ir.expressions import LARGEST_SIZE
from mindrt.program.rows import OpRuntimeInfo, RunKernel


class Resized(NamedTuple):
    """A row at one shape. It never changes, so any number of runs may share it."""

    launch: Launch
    output_types: tuple[ValueType, ...]
    """Empty where the shapes depend on the data."""
    output_sizes: tuple[int, ...]
    workspace_sizes: tuple[int, ...]
    sizes: Sizes


class Launcher:
    """A row, with the kernel and the device that it names."""

    __slots__ = ("_in_place", "_is_view", "device", "info", "kernel", "kernel_count")

    def __init__(self, info: OpRuntimeInfo, kernel: Kernel, device: DeviceContext) -> None:
        self.info = info
        self.kernel = kernel
        self.device = device
        self.kernel_count = len(info.members) or 1
        self._is_view = not kernel.fills and isinstance(info.action, RunKernel) and info.action.is_view
        self._in_place = {
            info.outputs.index(row.outputs[0]): info.inputs.index(row.inputs[0])
            for row in info.members or (info,)
            if isinstance(row.action, RunKernel) and row.action.overwrites
            if row.inputs[0] in info.inputs and row.outputs[0] in info.outputs
        }
        """For each result that is to be an input's own memory, that input."""

    def resize(self, sizes: Sizes) -> Resized:
        """Infer the shapes, and resize the kernel to them."""
        info = self.info
        types = () if info.defines else tuple([type.resolve(sizes) for type in info.output_types])
        output_sizes = () if info.defines else sizes.of(info.output_sizes)
        workspace_sizes = sizes.of(info.workspace_sizes)
        if (total := sum(output_sizes) + sum(workspace_sizes)) > LARGEST_SIZE:
            raise self._out_of_memory(total, sizes, "no device has that much")
        try:
            return Resized(self.kernel.resize(sizes), types, output_sizes, workspace_sizes, sizes)
        except Exception as error:
            raise_blamed(error, info.place, "resizing its kernel")

    def launch(
        self, resized: Resized, inputs: Sequence[DeviceTensor], lease: Lease, control: RunControl
    ) -> list[DeviceTensor]:
        """Allocate and launch."""
        device, kernel = self.device, self.kernel
        borrowed = []
        try:
            if self._in_place:
                owners, buffers = self._allocate_around(inputs, resized, lease)
            else:
                owners = [inputs[0].owner] if self._is_view else list(map(lease.claim, resized.output_sizes))
                buffers = [*map(device.empty, resized.output_types, self.info.output_formats)] if kernel.fills else []
            for size in resized.workspace_sizes:
                borrowed.append(lease.borrow(device, size))
            arrays = [tensor.array for tensor in inputs]
            for index in kernel.absorbed:
                arrays[index] = None
            results = resized.launch(arrays, buffers, [workspace.array for workspace in borrowed], control)
            if not kernel.fills:
                return self._adopt(results, resized, owners, lease)
            return self._tensors(buffers, resized.output_types, owners)
        except Exception as error:
            self.blame(error, resized)
        finally:
            for workspace in borrowed:
                lease.give_back(workspace)

    def _allocate_around(
        self, inputs: Sequence[DeviceTensor], resized: Resized, lease: Lease
    ) -> tuple[list[object], list[DeviceArray]]:
        """The results' owners and buffers, where some of them are the inputs'."""
        owners = []
        buffers = []
        for index, type in enumerate(resized.output_types):
            reused = inputs[self._in_place[index]] if index in self._in_place else None
            owners.append(reused.owner if reused else lease.claim(resized.output_sizes[index]))
            if self.kernel.fills:
                buffers.append(reused.array if reused else self.device.empty(type, self.info.output_formats[index]))
        return owners, buffers

    def blame(self, error: Exception, resized: Resized) -> NoReturn:
        """Raise what went wrong in allocating or launching again, in the user's terms."""
        if isinstance(error, (MemoryError, *self.device.memory_errors)):
            total = sum(resized.output_sizes) + sum(resized.workspace_sizes)
            raise self._out_of_memory(total, resized.sizes, str(error) or "the device has too little left") from error
        raise_blamed(error, self.info.place, f"the kernel {self.kernel.name!r}", self.info.origins)

    def _adopt(self, arrays: Arrays, resized: Resized, owners: list[object], lease: Lease) -> list[DeviceTensor]:
        """Take over the arrays that a kernel made. Native code may read them next, so their types are checked."""
        types = tuple(map(self.device.describe, arrays))
        if self.info.defines:
            owners = [lease.claim(resized.sizes[type.byte_size]) for type in types]
        elif types != resized.output_types:
            raise TypeError(f"it gave {', '.join(map(str, types))}, not {', '.join(map(str, resized.output_types))}")
        return self._tensors(arrays, types, owners)

    def _tensors(self, arrays: Arrays, types: Sequence[ValueType], owners: Sequence[object]) -> list[DeviceTensor]:
        return [
            DeviceTensor(array, type.dtype, resolved_shape(type), self.device, owner)
            for array, type, owner in zip(arrays, types, owners, strict=True)
        ]

    def _out_of_memory(self, total: int, sizes: Sizes, reason: str) -> OutOfMemoryError:
        rows = self.info.members or (self.info,)
        largest = max(rows, key=lambda row: 0 if row.defines else sizes[row.output_sizes[0]])
        others = f", as one of {len(rows)} kernels that are launched together," if len(rows) > 1 else ""
        return OutOfMemoryError(
            f"{largest.place}{others} needs {total:,} bytes on {self.device.name!r}, but {reason.rstrip('.')}."
        )
