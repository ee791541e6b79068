"""Prepares every node's kernel and uploads the weights, letting go of each constant as soon as it can."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mindrt import operators as op
from mindrt.compiler.layouts import Adapter, Boundary
from mindrt.compiler.selection import Selector, kernel_for
from mindrt.compiler.stretches import GraphIndex
from mindrt.device.context import DeviceContext
from mindrt.device.kernel import Declined, Kernel
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import DeviceError, MindrtError, OutOfMemoryError
from mindrt.ir import Builder, Fusion, Graph, Narrowing, Node, Renaming, Sizes, Value, at, decompose, prune
from mindrt.program.launching import Launcher
from mindrt.program.rows import OpRuntimeInfo, Slot

SMALL_CONSTANT = 4096
"""Constants of up to this many elements stay readable on the built nodes."""


@dataclass(frozen=True, eq=False)
class BuiltGraph:
    """A graph whose kernels are prepared and whose weights are on their devices."""

    graph: Graph
    steps: Mapping[Node, Launcher]
    """For every node that is not structural, in the order of the kernels' keys."""
    weights: Mapping[Value, DeviceTensor]
    """For every constant. The array is None where all the kernels that read it have absorbed it."""
    input_devices: tuple[DeviceContext, ...]
    slots: Mapping[Value, Slot]
    index: GraphIndex


class KernelBuilder:
    """Walks a graph once. A fused group that does not compile is replaced on the way by its body."""

    def __init__(
        self, boundary: Boundary, devices: Mapping[str, DeviceContext], selector: Selector, *, plain: bool = False
    ) -> None:
        self._boundary = boundary
        self._main = boundary.device.name
        self._devices = devices
        self._selector = selector
        self._plain = plain
        self._adapter = Adapter(boundary, self._add_copy)
        self._nodes: list[Node] = []
        self._kernels: dict[Node, Kernel] = {}
        self._stand_ins: dict[tuple[Value, str], Value] = {}
        self._weights: dict[Value, DeviceTensor] = {}

    def build(self, graph: Graph, expendable: set[Value]) -> BuiltGraph:
        """The constants in `expendable` are emptied after their last reader, so that no weight is held twice."""
        readers = Counter(value for node in graph.nodes for value in node.inputs) + Counter(graph.outputs)
        renamed = Renaming()
        for node in graph.nodes:
            renamed.replace_outputs(node, self._add(node, renamed.of(node.inputs)))
            for value in node.inputs:
                readers[value] -= 1
                if value in expendable and not readers[value]:
                    value.constant = None
        results = self._adapter.outputs_for(renamed.of(graph.outputs))
        outputs = tuple(self._bind(value, self._main) for value in results)
        built = prune(replace(graph, outputs=outputs, nodes=tuple(self._nodes)))
        kernels = {node: self._kernels[node] for node in built.nodes if node in self._kernels}
        slots = OpRuntimeInfo.cache_graph(built, {node: kernel.workspaces for node, kernel in kernels.items()})
        rows = {node.runtime_info: node for node in built.nodes if node.runtime_info}
        steps = {
            node: Launcher(row, kernels[node], self._devices[row.device])
            for row, node in rows.items()
            if node in kernels
        }
        input_devices = tuple(self._devices[self._boundary.device_of(value)] for value in built.inputs)
        return BuiltGraph(built, steps, self._weights, input_devices, slots, GraphIndex(rows, list(slots)))

    def _add(self, original: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        node = original.clone(self._adapter.inputs_for(original, inputs))
        failure = self._keep(node)
        if failure is None:
            return node.outputs
        if node.operator is op.fused:
            return self._add_body(node.attribute("body", Graph), inputs, f"its fused group runs unfused: {failure}")
        with Builder() as builder, at(*node.origins):
            parameters = [value if value.constant is not None else builder.input(value.type) for value in inputs]
            results = decompose(original.clone(parameters))
        if results is None:
            raise DeviceError(f"{node.place}: the device selected a kernel, but then {failure}")
        body = replace(builder.finish(results), inputs=tuple(parameters))
        return self._add_body(body, inputs, f"its {node.operator.name} runs decomposed: {failure}")

    def _add_copy(self, node: Node) -> None:
        if failure := self._keep(node):
            raise DeviceError(f"{node.place}: the device chose a layout, but then {failure}")

    def _add_body(self, body: Graph, inputs: Sequence[Value], note: str) -> Sequence[Value]:
        copied = Renaming(zip(body.inputs, inputs, strict=True))
        fresh = []
        for old in body.nodes:
            if old.operator is op.relayout:
                copied.replace_outputs(old, copied.of(old.inputs))
            else:
                fresh.append(copied.clone(old))
                fresh[-1].info = None
        selected = self._selector.select(Graph(tuple(inputs), copied.of(body.outputs), tuple(fresh)))
        built = Renaming()
        for node in selected.nodes:
            node.info = node.info and replace(node.info, note="; ".join(filter(None, (note, node.info.note))))
            built.replace_outputs(node, self._add(node, built.of(node.inputs)))
        return built.of(selected.outputs)

    def _keep(self, node: Node) -> str | None:
        """Add a node with its kernel, or return what went wrong."""
        name = node.info.device if node.info else self._main
        absorbed: frozenset[int] = frozenset()
        if node.operator.fusion is not Fusion.STRUCTURAL:
            kernel = self._prepare(node, self._devices[name], self._plain)
            if isinstance(kernel, str) and node.info and node.operator is not op.fused:
                failure = kernel
                node.info = replace(node.info, note=f"a plain kernel stands in: {failure}")
                if node.info.narrowing is Narrowing.IN_KERNEL:
                    node.info = replace(node.info, compute_dtype=None, narrowing=None)
                kernel = self._prepare(node, self._devices[name], plain=True)
                kernel = failure if isinstance(kernel, str) else kernel
            if isinstance(kernel, str):
                return kernel
            self._kernels[node], absorbed = kernel, kernel.absorbed
        node.inputs = tuple(self._bind(value, name, index in absorbed) for index, value in enumerate(node.inputs))
        self._nodes.append(node)
        return None

    def _prepare(self, node: Node, device: DeviceContext, plain: bool) -> Kernel | str:
        try:
            kernel = kernel_for(node, device, plain=plain)
            if isinstance(kernel, Declined):
                return f"it declined: {kernel.reason}"
            kernel.prepare()
        except device.memory_errors as error:
            if node.operator is not op.fused:
                raise OutOfMemoryError(f"{node.place}: {device.name!r} has no room to prepare it: {error}") from error
            return f"preparing it ran out of memory: {error}"
        except MindrtError:
            raise
        except Exception as error:
            return f"preparing it failed with {type(error).__name__}: {error}"
        return kernel

    def _bind(self, value: Value, name: str, absorbed: bool = False) -> Value:
        """For a constant, the weight that stands for it on one device."""
        array = value.constant
        if array is None:
            return value
        device = self._devices[name].holder_of(value.dtype)
        name = device.name
        if (value, name) not in self._stand_ins:
            small = array if array.size <= SMALL_CONSTANT else None
            stand_in = self._stand_ins[value, name] = Value(value.type, value.name, constant=small)
            self._weights[stand_in] = DeviceTensor(None, value.dtype, Sizes().of(value.shape), device)
        stand_in = self._stand_ins[value, name]
        if not absorbed and self._weights[stand_in].array is None:
            try:
                self._weights[stand_in].array = device.upload(array)
            except device.memory_errors as error:
                raise OutOfMemoryError(f"{name!r} has no room for the weight {value!r}: {error}") from error
        return stand_in
