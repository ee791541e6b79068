"""Turns each cluster into a fused node with loops, splitting those that the lowering or the device declines."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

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
from mindrt_graphkernel.fusion.roles import Role, assign_roles, free_behind

_LOG = logging.getLogger("mindrt.fusion")


def fuse_into_loops(graph: Graph, callback: Callback, device: DeviceContext, support: FusionSupport) -> Graph:
    grouper = _Grouper(graph, callback, device, support)
    for cluster in choose_clusters(graph, grouper.roles, callback, support):
        grouper.add(sorted(cluster.nodes, key=grouper.positions.__getitem__))
    return grouper.assembly.finish()


class _Group(NamedTuple):
    node: Node
    outputs: Sequence[Value]
    """The old values that the fused node's outputs stand for."""
    size: int
    """How many nodes of its cluster it holds."""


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
        readers = (node for node in graph.nodes if self.roles[node] is not Role.FREE)
        self._uses.update(value for node in readers for value in self._sources(node))

    def _free_behind(self, value: Value) -> Iterator[Node]:
        return takewhile(lambda node: node not in self._written, free_behind(value, self.roles))

    def _sources(self, node: Node) -> Iterator[Value]:
        """What `node` reads through its free nodes."""
        for value in node.inputs:
            yield [value, *(source for free in free_behind(value, self.roles) for source in free.inputs[:1])][-1]

    def add(self, nodes: Sequence[Node]) -> None:
        """Add as few kernels as will compute `nodes`: each takes the longest run from the front that fits."""
        while nodes:
            group = self._longest_fit(nodes)
            if group is None and self._write_operands(nodes[0]):
                group = self._longest_fit(nodes)
            self._emit(group, nodes[0])
            nodes = nodes[group.size if group else 1 :]

    def _longest_fit(self, nodes: Sequence[Node]) -> _Group | None:
        best, fitting, too_many = self._fuse(nodes), 0, len(nodes)
        while too_many - fitting > 1 and not (best and best.size == len(nodes)):
            count = (fitting + too_many + 1) // 2
            if group := self._fuse(nodes[:count]):
                best, fitting = group, count
            else:
                too_many = count
        return best

    def _emit(self, group: _Group | None, alone: Node) -> None:
        if group:
            self.assembly.add([group.node], dict(zip(group.outputs, group.node.outputs, strict=True)))
        else:
            self._write_operands(alone)
            self.assembly.keep(alone)

    def _write_operands(self, node: Node) -> bool:
        """Give kernels to the free nodes that `node` reads, since it cannot take them in. True if there were any."""
        views = [view for value in node.inputs for view in islice(self._free_behind(value), 1)]
        for view in views:
            if view not in self._written:
                self._written.add(view)
                self._emit(self._fuse([view]), view)
        return bool(views)

    def _fuse(self, nodes: Sequence[Node]) -> _Group | None:
        """One kernel for `nodes` and their free nodes. None if it is declined, or if there is only one node in all."""
        members = {*nodes, *(free for node in nodes for value in node.inputs for free in self._free_behind(value))}
        if len(members) == 1 or self.roles[nodes[0]] is Role.ALONE:
            return None
        inside = Counter(value for node in nodes for value in self._sources(node))
        outputs = [n.output for n in nodes if n in self._written or self._uses[n.output] > inside[n.output]]
        # An anchor reads each operand from memory, even one that is a single number.
        anchors = (node for node in nodes if self.roles[node] is Role.ANCHOR)
        scalars = list({value: None for node in anchors for value in self._sources(node) if value.scalar is not None})
        node = self.assembly.fused(sorted(members, key=self.positions.__getitem__), outputs, scalars)
        if len(node.inputs) + len(outputs) > max(self.support.most_buffers, 1 + max(len(n.inputs) for n in nodes)):
            return None
        loops = self._lower(node, scalars)
        if not isinstance(loops, Declined):
            node.attributes = {**node.attributes, "loops": loops}
        answer = loops if isinstance(loops, Declined) else self.device.declines(node)
        if answer:
            _LOG.debug("%s cannot fuse %s: %s", self.callback.target(detailed=True), node.place, answer.reason)
            return None
        return _Group(node, outputs, len(nodes))

    def _lower(self, node: Node, scalars: Sequence[Value]) -> tuple[LoopNest, ...] | Declined:
        """Identical groups, such as those of a model's layers, are lowered once."""
        body, info = node.bodies["body"], node.info or KernelInfo()
        inputs = (*body.inputs[: len(body.inputs) - len(scalars)], *scalars)
        key = (info, _structure(body, inputs))
        if key not in self._lowered:
            self._lowered[key] = lower(inputs, body.outputs, info, self.support)
        return self._lowered[key]


def _structure(body: Graph, inputs: Sequence[Value]) -> Hashable:
    """All that the loops depend on. A gather's origins are part of that, since its errors name them."""
    numbers: dict[Value, int] = {value: index for index, value in enumerate(inputs)}
    steps = []
    for node in body.nodes:
        operands = tuple(numbers.get(value, value) for value in node.inputs)
        origins = node.origins if node.operator.fusion is Fusion.GATHER else ()
        narrowing = node.info and node.info.narrowing
        steps.append((node.operator, operands, tuple(node.attributes.items()), node.output.type, narrowing, origins))
        numbers[node.output] = len(numbers)
    signature = tuple(value if value.constant is not None else value.type for value in inputs)
    return signature, tuple(steps), tuple(numbers[value] for value in body.outputs)
