"""One kernel's infer, resize and launch, as both the actors and eager mode perform them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mindrt.device.blame import raise_blamed
from mindrt.device.context import DeviceContext
from mindrt.device.control import RunControl
from mindrt.device.kernel import Arrays, Kernel, Launch
from mindrt.device.memory import Lease
from mindrt.device.runtime_info import OpRuntimeInfo
from mindrt.device.tensor import DeviceTensor, resolved_shape
from mindrt.errors import OutOfMemoryError
from mindrt.ir import Fusion, Node, Origin, Sizes, ValueType, origins_of
from mindrt.ir.expressions import LARGEST_SIZE
from mindrt.ir.graph import name_origins


@dataclass(frozen=True, slots=True)
class StepPlan:
    """A step at one shape. It never changes, so any number of runs may share it."""

    launch: Launch
    output_types: tuple[ValueType, ...]
    """Empty where the shapes depend on the data."""
    output_sizes: tuple[int, ...]
    workspace_sizes: tuple[int, ...]
    sizes: Sizes


class Step:
    """A prepared kernel on its device. It stands for one node, or for all those of a recording."""

    def __init__(self, nodes: Sequence[Node], kernel: Kernel, info: OpRuntimeInfo, device: DeviceContext) -> None:
        self.nodes = tuple(nodes)
        self.kernel = kernel
        self.info = info
        self.device = device
        self._memory_errors: tuple[type[Exception], ...] = (MemoryError, *device.memory_errors)
        self._is_view = not kernel.fills and len(nodes) == 1 and nodes[0].operator.fusion is Fusion.VIEW

    @property
    def origins(self) -> tuple[Origin, ...]:
        return origins_of(self.nodes)

    @property
    def place(self) -> str:
        return name_origins(self.origins) if self.origins else self.nodes[0].place

    def plan(self, sizes: Sizes) -> StepPlan:
        """Infer the shapes, and resize the kernel to them."""
        info, known = self.info, not self.info.defines
        types = tuple(type.resolve(sizes) for type in info.output_types) if known else ()
        needs = (sizes.of(info.output_sizes) if known else (), sizes.of(info.workspace_sizes))
        if (total := sum(needs[0]) + sum(needs[1])) > LARGEST_SIZE:
            raise self._out_of_memory(total, sizes, "no device has that much")
        try:
            return StepPlan(self.kernel.resize(sizes), types, *needs, sizes)
        except Exception as error:
            raise_blamed(error, self.place, "resizing its kernel")

    def launch(
        self, plan: StepPlan, inputs: Sequence[DeviceTensor], lease: Lease, control: RunControl
    ) -> list[DeviceTensor]:
        """Allocate and launch."""
        device, kernel = self.device, self.kernel
        borrowed = []
        try:
            owners = [inputs[0].owner] if self._is_view else [lease.claim(size) for size in plan.output_sizes]
            for size in plan.workspace_sizes:
                borrowed.append(lease.borrow(device, size))
            arrays = [tensor.array for tensor in inputs]
            for index in kernel.absorbed:
                arrays[index] = None
            buffers = list(map(device.empty, plan.output_types, self.info.output_formats)) if kernel.fills else []
            results = plan.launch(arrays, buffers, [workspace.array for workspace in borrowed], control)
            if not kernel.fills:
                return self._adopt(results, plan, owners, lease)
            return self._tensors(buffers, plan.output_types, owners)
        except self._memory_errors as error:
            total = sum(plan.output_sizes) + sum(plan.workspace_sizes)
            raise self._out_of_memory(total, plan.sizes, str(error) or "the device has too little left") from error
        except Exception as error:
            raise_blamed(error, self.place, f"the kernel {kernel.name!r}", self.origins)
        finally:
            for workspace in borrowed:
                lease.give_back(workspace)

    def _adopt(self, arrays: Arrays, plan: StepPlan, owners: list[object], lease: Lease) -> list[DeviceTensor]:
        """Take over the arrays that a kernel made. Native code may read them next, so their types are checked."""
        types = tuple(map(self.device.describe, arrays))
        if self.info.defines:
            owners = [lease.claim(plan.sizes[type.byte_size]) for type in types]
        elif types != plan.output_types:
            raise TypeError(f"it gave {', '.join(map(str, types))}, not {', '.join(map(str, plan.output_types))}")
        return self._tensors(arrays, types, owners)

    def _tensors(self, arrays: Arrays, types: Sequence[ValueType], owners: Sequence[object]) -> list[DeviceTensor]:
        return [
            DeviceTensor(array, type.dtype, resolved_shape(type), self.device, owner)
            for array, type, owner in zip(arrays, types, owners, strict=True)
        ]

    def _out_of_memory(self, total: int, sizes: Sizes, reason: str) -> OutOfMemoryError:
        largest = max(self.nodes, key=lambda node: 0 if node.defines else sizes[node.outputs[0].type.byte_size])
        others = f", as one of {len(self.nodes)} kernels that are launched together," if len(self.nodes) > 1 else ""
        return OutOfMemoryError(
            f"{largest.place}{others} needs {total:,} bytes on {self.device.name!r}, but {reason.rstrip('.')}."
        )
