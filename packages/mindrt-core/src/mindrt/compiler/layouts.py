"""Chooses layouts along the graph, and puts a copy wherever a value is not where or how its reader wants it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mindrt import operators as op
from mindrt.device.context import DeviceContext
from mindrt.ir import DEFAULT_LAYOUT, Fusion, Graph, KernelInfo, Layout, Node, Operator, Renaming, Value, layout_of


@dataclass(frozen=True)
class Boundary:
    """Where a graph's inputs arrive and its outputs leave.

    Between graphs, as in control flow, a tensor is at *home*: on the Model's device, unless that cannot store it.
    """

    device: DeviceContext
    feeds: Mapping[Value, str] | None = None
    """For a Model's own graph, the inputs that go straight to a device. Its results then stay where they are made."""

    @staticmethod
    def of_model(graph: Graph, device: DeviceContext) -> Boundary:
        """Each feed goes to the device of the first kernel that reads it."""
        feeds = {}
        for value in graph.inputs:
            kernels = (node for node in graph.consumers.get(value, ()) if node.operator.fusion is not Fusion.STRUCTURAL)
            if (first := next(kernels, None)) and first.info:
                feeds[value] = first.info.device
        return Boundary(device, feeds)

    def home_of(self, value: Value) -> str:
        """A value without a type passes only between structural nodes, which find its home as they run."""
        return self.device.holder_of(value.dtype).name if value.known_type else self.device.name

    def device_of(self, value: Value) -> str:
        node = value.producer
        if node and node.info and (node.operator is op.transfer or node.operator.fusion is not Fusion.STRUCTURAL):
            return node.info.device
        return (self.feeds or {}).get(value) or self.home_of(value)


class Adapter:
    """Adds the `relayout` and `transfer` nodes that bring values to their readers, once for each value and form."""

    def __init__(self, boundary: Boundary, add: Callable[[Node], None]) -> None:
        self._boundary = boundary
        self._add = add
        self._forms: dict[tuple[Value, str, Layout], Value] = {}

    def inputs_for(self, node: Node, values: Sequence[Value]) -> list[Value]:
        info = node.info or KernelInfo.plain(node, self._boundary.device.name)
        if node.operator in (op.read_sizes, op.transfer):
            # Sizes are read on the host from wherever they lie, and a copy is where its source is.
            devices = list(map(self._boundary.device_of, values))
        elif node.operator.fusion is Fusion.STRUCTURAL:
            devices = list(map(self._boundary.home_of, values))
        else:
            devices = [info.device] * len(values)
        return [self.adapt(*wanted) for wanted in zip(values, devices, info.input_layouts, strict=True)]

    def outputs_for(self, values: Sequence[Value]) -> tuple[Value, ...]:
        destination = self._boundary.home_of if self._boundary.feeds is None else self._boundary.device_of
        return tuple(self.adapt(value, destination(value), DEFAULT_LAYOUT) for value in values)

    def adapt(self, value: Value, device: str, layout: Layout) -> Value:
        source = self._boundary.device_of(value)
        present = layout_of(value)
        if value.constant is not None or (source, present) == (device, layout):
            return value
        if (value, device, layout) not in self._forms:
            if source != device and layout == DEFAULT_LAYOUT:
                info = KernelInfo(device, (present,), (layout,))
                adapted = self._copy(op.transfer, value, info, source=source)
            else:
                moved = value if source == device else self.adapt(value, device, DEFAULT_LAYOUT)
                adapted = self._copy(op.relayout, moved, KernelInfo(device, (layout_of(moved),), (layout,)))
            self._forms[value, device, layout] = adapted
        return self._forms[value, device, layout]

    def _copy(self, operator: Operator, value: Value, info: KernelInfo, **attributes: object) -> Value:
        node = Node(operator, (value,), attributes, (), value.producer.origins if value.producer else (), info=info)
        node.outputs = (Value(value.known_type, value.name, node),)
        self._add(node)
        return node.output


def choose_layouts(graph: Graph, boundary: Boundary, devices: Mapping[str, DeviceContext]) -> Graph:
    """Ask each node's device in turn, offering what the producers chose, so that a layout spreads downstream."""
    nodes: list[Node] = []
    adapter = Adapter(boundary, nodes.append)
    renamed = Renaming()
    for old in graph.nodes:
        node = renamed.clone(old)
        if node.info and node.operator.fusion is not Fusion.STRUCTURAL:
            node.info = _with_layouts(node, node.info, devices[node.info.device], boundary)
        node.inputs = tuple(adapter.inputs_for(node, node.inputs))
        nodes.append(node)
    outputs = adapter.outputs_for(renamed.of(graph.outputs))
    return replace(graph, outputs=outputs, nodes=tuple(nodes))


def _with_layouts(node: Node, info: KernelInfo, device: DeviceContext, boundary: Boundary) -> KernelInfo:
    offered = [layout_of(x) if boundary.device_of(x) == device.name else DEFAULT_LAYOUT for x in node.inputs]
    chosen = device.layouts(node, offered)
    if chosen is None:
        return info
    wanted = zip(node.inputs, chosen[0], strict=True)
    inputs = tuple(layout if value.constant is None else DEFAULT_LAYOUT for value, layout in wanted)
    return replace(info, input_layouts=inputs, output_layouts=tuple(chosen[1]))
