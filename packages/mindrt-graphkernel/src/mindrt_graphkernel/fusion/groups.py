"""Turns each cluster into a fused node with loops, splitting those that the lowering or the device declines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from mindrt.backend import (
    Declined,
    DeviceContext,
    Fusion,
    FusionSupport,
    Graph,
    KernelInfo,
    LoopNest,
    Node,
    Value,
    lower,
)
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.fusion.assembly import Assembly
from mindrt_graphkernel.fusion.costs import choose_clusters
from mindrt_graphkernel.fusion.roles import Role, assign_roles


def fuse_into_loops(graph: Graph, callback: Callback, device: DeviceContext, support: FusionSupport) -> Graph:
    grouper = _Grouper(graph, callback, device, support)
    for cluster in choose_clusters(graph, grouper.roles, callback, support):
        grouper.add(sorted(cluster.nodes, key=grouper.positions.__getitem__))
    return grouper.assembly.finish()


class _Grouper:
    def __init__(self, graph: Graph, callback: Callback, device: DeviceContext, support: FusionSupport) -> None:
        self.callback, self.device, self.support = callback, device, support
        self.assembly = Assembly(graph, callback)
        self.roles = assign_roles(graph, callback, support)
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self._written: set[Node] = set()
        """The free nodes that have had to become kernels after all."""
        self._lowered: dict[Hashable, tuple[LoopNest, ...] | Declined] = {}
        self._uses = Counter(graph.outputs)
        self._uses.update(value for node in graph.nodes if not self._is_free(node) for value in self._sources(node))

    def _is_free(self, node: Node | None) -> bool:
        return node is not None and self.roles[node] is Role.FREE

    def _free_behind(self, value: Value) -> Iterator[Node]:
        """The free nodes that lead to `value`, the last first."""
        node = value.producer
        while node and self._is_free(node):
            yield node
            node = node.inputs[0].producer if node.inputs else None

    def _source(self, value: Value) -> Value:
        """What `value` is a free view of."""
        return [value, *(node.inputs[0] for node in self._free_behind(value) if node.inputs)][-1]

    def _sources(self, node: Node) -> Iterator[Value]:
        return map(self._source, node.inputs)

    def add(self, nodes: Sequence[Node]) -> None:
        """Add as few kernels as will compute `nodes`: each takes the longest run from the front that fits."""
        while nodes:
            fitting, fused = len(nodes), self._fuse(nodes)
            if fused is None and len(nodes) > 1:
                fitting, fused = self._longest_fit(nodes)
            if fused is None:
                self._write_operands(nodes[0])
                self.assembly.keep(nodes[0])
            else:
                self.assembly.add([fused[0]], dict(zip(fused[1], fused[0].outputs, strict=True)))
            nodes = nodes[fitting:]

    def _longest_fit(self, nodes: Sequence[Node]) -> tuple[int, tuple[Node, Sequence[Value]] | None]:
        best, too_many = (1, self._fuse(nodes[:1])), len(nodes)
        if best[1] is None and self._write_operands(nodes[0]) and (whole := self._fuse(nodes)):
            return len(nodes), whole
        while too_many - best[0] > 1:
            count = (best[0] + too_many) // 2
            if fused := self._fuse(nodes[:count]):
                best = count, fused
            else:
                too_many = count
        return best

    def _write_operands(self, node: Node) -> bool:
        """Give the free nodes behind `node` kernels of their own, since it cannot take them in. True if there were any."""
        views = [value.producer for value in node.inputs if value.producer and self._is_free(value.producer)]
        for view in views:
            if view in self._written:
                continue
            self._written.add(view)
            # A reshape on its own shares its input's bytes.
            if fused := self._fuse([view], outputs=view.outputs):
                self.assembly.add([fused[0]], {view.output: fused[0].output})
            else:
                self._write_operands(view)
                self.assembly.keep(view)
        return bool(views)

    def _with_free_nodes(self, nodes: Sequence[Node]) -> list[Node]:
        members = set(nodes)
        for value in (value for node in nodes for value in node.inputs):
            for free in self._free_behind(value):
                if free in self._written and not self._is_computed_by(value, members):
                    break
                members.add(free)
        return sorted(members, key=self.positions.__getitem__)

    def _is_computed_by(self, value: Value, nodes: set[Node]) -> bool:
        return self._source(value).producer in nodes

    def _fuse(self, nodes: Sequence[Node], outputs: Sequence[Value] = ()) -> tuple[Node, Sequence[Value]] | None:
        """A fused node for `nodes` and their free nodes, and the values that it stands for. None if it is declined."""
        if self.roles[nodes[0]] is Role.ALONE or len(members := self._with_free_nodes(nodes)) == 1:
            return None
        inside = Counter(value for node in nodes for value in self._sources(node))
        outputs = outputs or [node.output for node in nodes if self._uses[node.output] > inside[node.output]]
        # An anchor reads each operand from memory, even one that is a single number.
        anchors = (node for node in nodes if self.roles[node] is Role.ANCHOR)
        scalars = list({value: None for node in anchors for value in self._sources(node) if value.scalar is not None})
        node = self.assembly.fused(members, outputs, scalars)
        if len(node.inputs) + len(outputs) > max(self.support.most_buffers, 1 + max(len(n.inputs) for n in nodes)):
            return None
        loops = self._lower(node, scalars)
        if isinstance(loops, Declined):
            return None
        node.attributes = {**node.attributes, "loops": loops}
        return None if isinstance(self.device.kernel(node), Declined) else (node, outputs)

    def _lower(self, node: Node, scalars: Sequence[Value]) -> tuple[LoopNest, ...] | Declined:
        """Identical groups, such as those of a model's layers, are lowered once."""
        body, info = node.bodies["body"], node.info or KernelInfo()
        inputs = (*body.inputs[: len(body.inputs) - len(scalars)], *scalars)
        key = (info, _structure(body, inputs))
        if key not in self._lowered:
            self._lowered[key] = lower(inputs, body.outputs, info, self.support)
        loops = self._lowered[key]
        return loops if isinstance(loops, Declined) else tuple(_with_origins(nest, body) for nest in loops)


def _structure(body: Graph, inputs: Sequence[Value]) -> Hashable:
    """All that the loops depend on. A gather's origins are part of that, since its errors name them."""
    numbers: dict[Value, int] = {value: index for index, value in enumerate(inputs)}
    steps = []
    for node in body.nodes:
        operands = tuple(numbers.get(value, value) for value in node.inputs)
        origins = node.origins if node.operator.fusion is Fusion.GATHER else ()
        steps.append((node.operator, operands, tuple(node.attributes.items()), node.output.type, origins))
        numbers[node.output] = len(numbers)
    signature = tuple(value if value.constant is not None else value.type for value in inputs)
    return signature, tuple(steps), tuple(numbers[value] for value in body.outputs)


def _with_origins(nest: LoopNest, body: Graph) -> LoopNest:
    if nest.anchor is None:
        return nest
    origins = next(node.origins for node in body.nodes if node.operator is nest.anchor.operator)
    return replace(nest, anchor=replace(nest.anchor, origins=origins))
