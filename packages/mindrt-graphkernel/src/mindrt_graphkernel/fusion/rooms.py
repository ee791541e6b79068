"""Has the parts of a concatenation written where it will want them, even if other kernels read them first.

A part that only the concatenation reads is simply computed in its kernel. Any other is written into a tensor of the
result's shape, from which all its readers slice it. The device then gives those tensors and the result one memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from mindrt.backend import Builder, Fusion, FusionSupport, Graph, Node, Shape, Value, at, dims, layout_of
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.fusion.assembly import Assembly
from mindrt_graphkernel.fusion.clusters import Cluster
from mindrt_graphkernel.fusion.costs import choose_clusters
from mindrt_graphkernel.fusion.roles import Role, assign_roles

_LEAST_RUN = 64
"""Bytes of a part that lie side by side in the result. Its other readers would waste most of each cache line."""
_MOST_PARTS = 8
"""A run that is observed kernel by kernel joins nothing, and holds a whole room for each."""


class _Room(NamedTuple):
    starts: Shape
    shape: Shape


def leave_room_for_parts(graph: Graph, callback: Callback, support: FusionSupport) -> Graph:
    parts = (part for node in graph.nodes if node.operator is op.concat for part in node.inputs if part.producer)
    is_recorded = support.joins_in_place and callback.context.options.strategy == "merged"
    if not (is_recorded and any(len(graph.consumers[part]) > 1 for part in parts)):
        return graph
    roles = assign_roles(graph, callback, support)
    rooms = _Planner(graph, roles, choose_clusters(graph, roles, callback, support)).rooms()
    if not rooms:
        return graph
    assembly = Assembly(graph, callback)
    for node in graph.nodes:
        assembly.keep(node)
        for part in (value for value in node.outputs if value in rooms):
            starts, shape = rooms[part]
            with Builder() as builder, at(*node.origins):
                room = op.leave_room(*assembly.renamed([part]), starts=starts, shape=shape)
                sliced = op.strided_slice(room, starts=starts, shape=part.shape, steps=(1,) * part.rank)
            for new in builder.nodes:
                callback.set_basic_kernel_info(new, [layout_of(part)])
            assembly.add(builder.nodes, {part: sliced})
    return assembly.finish()


class _Planner:
    """Goes by the clusters that would form without any rooms, and keeps them as they are."""

    def __init__(self, graph: Graph, roles: Mapping[Node, Role], clusters: Sequence[Cluster]) -> None:
        self._graph = graph
        self._roles = roles
        self._clusters = {node: cluster for cluster in clusters for node in cluster.nodes}
        self._written = {*graph.outputs, *(value for cluster in clusters for value in cluster.inputs)}
        # A recording may end at any node that is not fused, and only within one can tensors share their memory.
        ends = (any(roles[it] is Role.ALONE and it.operator is not op.reshape for it in one.nodes) for one in clusters)
        self._recordings = dict(zip(clusters, accumulate(ends), strict=True))

    def rooms(self) -> dict[Value, _Room]:
        """From the last concatenation back, since one may be part of the next."""
        rooms: dict[Value, _Room] = {}
        for node in reversed(self._graph.nodes):
            if node.operator is not op.concat or self._roles[node] is not Role.PLACEMENT:
                continue
            if len(node.inputs) > _MOST_PARTS or node.output not in self._written:
                continue
            starts, shape = rooms.get(node.output) or _Room((0,) * node.output.rank, node.output.shape)
            axis = node.attribute("axis", int)
            for part in node.inputs:
                if part not in rooms and self._can_lie_within(part, node):
                    rooms[part] = _Room(starts, shape)
                starts = op.with_size(starts, axis, starts[axis] + part.shape[axis])
        return rooms

    def _can_lie_within(self, part: Value, concat: Node) -> bool:
        cluster = self._clusters.get(part.producer) if part.producer else None
        if cluster is None or cluster is self._clusters[concat] or layout_of(part) != layout_of(concat.output):
            return False
        order = layout_of(part).axes(part.rank)
        run = dims.product(part.shape[axis] for axis in order[order.index(concat.attribute("axis", int)) :])
        is_far = self._recordings[cluster] != self._recordings[self._clusters[concat]]
        if is_far or dims.typical(run) * part.dtype.itemsize < _LEAST_RUN:
            return False
        can_place = all(self._roles[node] not in (Role.ALONE, Role.REDUCTION) for node in cluster.nodes)
        results = [value for node in cluster.nodes for value in node.outputs if value in self._written]
        return can_place and results == [part] and all(self._readers_take_strides(part))

    def _readers_take_strides(self, value: Value) -> Iterator[bool]:
        yield value not in self._graph.outputs
        for reader in self._graph.consumers.get(value, ()):
            if self._roles[reader] is Role.FREE and reader.operator is not op.reshape:
                yield from self._readers_take_strides(reader.output)
            else:
                yield self._roles[reader] not in (Role.FREE, Role.ALONE) and reader.operator.fusion is not Fusion.GATHER
