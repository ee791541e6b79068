"""Chooses layouts along the graph, and puts a copy wherever a value is not where or how its reader wants it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from mindrt import operators as op
from mindrt.device.context import DeviceContext
from mindrt.device.kernel import KernelInfo, layout_of
from mindrt.ir import DEFAULT_LAYOUT, Fusion, Graph, Layout, Node, Operator, Value


class Adapter:
    """Adds the `relayout` and `transfer` nodes that bring values to their readers, once for each value and form."""

    def __init__(self, main: str, add: Callable[[Node], None]) -> None:
        self._main = main
        self._add = add
        self._forms: dict[tuple[Value, str, Layout], Value] = {}

    def device_of(self, value: Value) -> str:
        return value.producer.info.device if value.producer and value.producer.info else self._main

    def inputs_for(self, node: Node, values: Sequence[Value]) -> list[Value]:
        info = node.info or KernelInfo.plain(node, self._main)
        # Sizes are read on the host from wherever they lie, and a copy is where its source is.
        anywhere = node.operator in (op.read_sizes, op.transfer)
        return [
            self.adapt(value, self.device_of(value) if anywhere else info.device, layout)
            for value, layout in zip(values, info.input_layouts, strict=True)
        ]

    def outputs_for(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self.adapt(value, self._main, DEFAULT_LAYOUT) for value in values)

    def adapt(self, value: Value, device: str, layout: Layout) -> Value:
        source, present = self.device_of(value), layout_of(value)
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


def choose_layouts(graph: Graph, main: str, devices: Mapping[str, DeviceContext]) -> Graph:
    """Ask each node's device in turn, offering what the producers chose, so that a layout spreads downstream."""
    nodes: list[Node] = []
    adapter = Adapter(main, nodes.append)
    renamed: dict[Value, Value] = {}
    for old in graph.nodes:
        node = old.clone(renamed.get(value, value) for value in old.inputs)
        if node.info and node.operator.fusion is not Fusion.STRUCTURAL:
            node.info = _with_layouts(node, node.info, devices[node.info.device], adapter)
        node.inputs = tuple(adapter.inputs_for(node, node.inputs))
        nodes.append(node)
        renamed.update(zip(old.outputs, node.outputs, strict=True))
    outputs = adapter.outputs_for([renamed.get(value, value) for value in graph.outputs])
    return replace(graph, outputs=outputs, nodes=tuple(nodes))


def _with_layouts(node: Node, info: KernelInfo, device: DeviceContext, adapter: Adapter) -> KernelInfo:
    offered = [layout_of(value) if adapter.device_of(value) == device.name else DEFAULT_LAYOUT for value in node.inputs]
    chosen = device.layouts(node, offered)
    if chosen is None:
        return info
    wanted = zip(node.inputs, chosen[0], strict=True)
    inputs = tuple(layout if value.constant is None else DEFAULT_LAYOUT for value, layout in wanted)
    return replace(info, input_layouts=inputs, output_layouts=tuple(chosen[1]))
