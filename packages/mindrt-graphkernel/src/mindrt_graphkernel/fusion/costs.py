"""Decides which nodes share a kernel: those whose merging saves memory traffic and repeats no real work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mindrt.backend import Fusion, FusionSupport, Graph, Node, Operator, Shape, Value, dims
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.fusion.clusters import Cluster, Clustering
from mindrt_graphkernel.fusion.edges import Edge, edge_into, long_axes
from mindrt_graphkernel.fusion.roles import Role, is_view

_COMPOSITE = 6
"""About how many nodes a composite expands to."""
_MOST_REPEATED = 4
"""The cheap nodes that may be computed again for each element that their result is broadcast to."""
_CHEAP: frozenset[Operator] = frozenset({
    op.add, op.subtract, op.multiply, op.negative, op.absolute, op.maximum, op.minimum, op.convert, op.where,
    op.equal, op.less, op.less_equal, op.logical_and, op.logical_or, op.logical_not,
})  # fmt: skip
"""One instruction each, on any processor."""
_FEW_ROWS, _LONG_ROW = 8, 1 << 15
"""Threads share a reduction by rows, so work that joins a few long ones would lose its threads."""


@dataclass(frozen=True)
class Traits:
    """What decides the cost of a cluster."""

    weight: int
    anchor: Node | None = None
    rows: tuple[Shape, tuple[int, ...]] | None = None
    """The shape that it reduces, and the axes."""
    places: bool = False
    gathers: bool = False
    computes: bool = False
    cheap: bool = True

    def __or__(self, other: Traits) -> Traits:
        return Traits(
            self.weight + other.weight,
            self.anchor or other.anchor,
            self.rows or other.rows,
            self.places or other.places,
            self.gathers or other.gathers,
            self.computes or other.computes,
            self.cheap and other.cheap,
        )


def choose_clusters(
    graph: Graph, roles: Mapping[Node, Role], callback: Callback, support: FusionSupport
) -> list[Cluster]:
    """The clusters of all nodes but the free ones, in an order in which they can run."""
    return _Chooser(graph, roles, callback, support).run()


class _Chooser:
    def __init__(self, graph: Graph, roles: Mapping[Node, Role], callback: Callback, support: FusionSupport) -> None:
        self.roles, self.callback, self.support = roles, callback, support
        self.clustering = Clustering()
        self.traits: dict[Cluster, Traits] = {}
        self.twins: dict[tuple[Value, tuple[int, ...]], Value] = {}
        """The result of the first reduction of each value over each set of axes."""
        self.edges = {
            node: [edge_into(node, index, roles, callback) for index in range(len(node.inputs))]
            for node in graph.nodes
            if roles[node] is not Role.FREE
        }
        self.readers: defaultdict[Value, list[Value | None]] = defaultdict(list)
        """For each value, an output of each node that reads it. None stands for the world outside."""
        for value in graph.outputs:
            self.readers[value].append(None)
        for node, edges in self.edges.items():
            for edge in edges:
                self.readers[edge.source].append(next(iter(node.outputs), None))

    def run(self) -> list[Cluster]:
        for node, edges in self.edges.items():
            cluster = self.clustering.add(node, (edge.source for edge in edges if edge.source.constant is None))
            if self.roles[node] is Role.ALONE:
                continue
            self.traits[cluster] = self._traits_of(node)
            if self.roles[node] is not Role.ANCHOR:
                for edge in sorted(edges, key=self._preference, reverse=True):
                    source = self.clustering.of(edge.source)
                    if source and self._can_merge(source, cluster) and self._pays(node, source, cluster):
                        cluster = self._merge(source, cluster)
            if self.roles[node] is Role.REDUCTION:
                self._join_twin(node, cluster)
        return self.clustering.in_order()

    def _traits_of(self, node: Node) -> Traits:
        role, operator = self.roles[node], node.operator
        if role is Role.ANCHOR:
            return Traits(1, anchor=node, cheap=False)
        weight = _COMPOSITE if operator.decomposition and operator not in self.support.operators else 1
        if role is Role.REDUCTION:
            rows = self.callback.input_infer_shape(node), node.integers("axes")
            return Traits(weight, rows=rows, computes=True, cheap=False)
        if role is Role.PLACEMENT or is_view(node):
            return Traits(1, places=role is Role.PLACEMENT)
        return Traits(weight, gathers=operator.fusion is Fusion.GATHER, computes=True, cheap=operator in _CHEAP)

    def _preference(self, edge: Edge) -> tuple[bool, int]:
        """An epilogue is worth most, and the latest producer is the likeliest to be within reach."""
        source = self.clustering.of(edge.source)
        if source is None or source not in self.traits:
            return False, -1
        return self.traits[source].anchor is not None, source.position

    def _can_merge(self, source: Cluster, reader: Cluster) -> bool:
        if source not in self.traits:
            return False
        # A concatenation of many parts has that many buffers with or without company.
        most_inputs = max(self.support.most_buffers // 2, len(reader.inputs) + 1)
        return (
            self.traits[source].weight + self.traits[reader].weight <= self.support.most_nodes
            and len(source.inputs | reader.inputs) <= most_inputs
            and self.clustering.meeting_point(source, reader) is not None
        )

    def _merge(self, source: Cluster, reader: Cluster) -> Cluster:
        self.traits[source] |= self.traits.pop(reader)
        return self.clustering.merge(source, reader)

    def _join_twin(self, node: Node, cluster: Cluster) -> None:
        """Reductions over the same rows of one tensor, such as its least and greatest, read it once together."""
        key = node.inputs[0], node.integers("axes")
        twin = self.clustering.of(self.twins.setdefault(key, node.output))
        # What reads the twin's results already is joined to it, or kept from it, by the rules for edges.
        if twin and twin not in cluster.sources and self._can_merge(twin, cluster):
            self._merge(twin, cluster)

    def _pays(self, node: Node, source: Cluster, reader: Cluster) -> bool:
        """Whether `reader`, which `node` has just joined, should take in `source`."""
        before, after = self.traits[source], self.traits[reader]
        edges = [edge for edge in self.edges[node] if self.clustering.of(edge.source) is source]
        in_step = all(edge.in_step for edge in edges)
        if any(self._dequantises_shared(node, edge) for edge in edges):
            return False
        if before.places:
            # Nothing can be computed from a placement, but it can be placed again.
            moves = self.roles[node] is Role.PLACEMENT or is_view(node)
            return moves and in_step and self._serves_only(source, reader)
        if before.anchor:
            fits = in_step and not any(edge.splits for edge in edges) and self._follows(before.anchor, source, reader)
            return fits and not self._belongs_with_reduction(node, edges)
        if before.rows:
            return self._joins_rows(before.rows, after, node, in_step)
        if after.anchor and not after.places and not self._is_epilogue(after.anchor, reader, source):
            return False
        if in_step and not (after.anchor or after.places):
            return after.rows is None or not _has_few_long_rows(*after.rows) or self._serves_only(source, reader)
        # The source's loops will be others than its own, so it cannot also write its values.
        repeats_real_work = any(edge.repeats for edge in edges) and (not before.cheap or before.weight > _MOST_REPEATED)
        return not repeats_real_work and not any(edge.tangled for edge in edges) and self._serves_only(source, reader)

    def _dequantises_shared(self, node: Node, edge: Edge) -> bool:
        """Bytes that are written anyway are better read again than written once more as floats."""
        widens = edge.source.dtype in op.BYTES and self.callback.output_type(node) not in op.BYTES
        return widens and self.roles[node] is Role.MAP and len(self.readers[edge.source]) > 1

    def _belongs_with_reduction(self, node: Node, edges: Sequence[Edge]) -> bool:
        """A node that is only reduced, such as the square of a residual sum, would be one more tensor to write."""
        readers = (value and value.producer for value in self.readers[node.output])
        if not all(reader and self.roles[reader] is Role.REDUCTION for reader in readers):
            return False
        return any(value is not node.output for edge in edges for value in self.readers[edge.source])

    def _follows(self, anchor: Node, anchored: Cluster, reader: Cluster) -> bool:
        after = self.traits[reader]
        if after.places:
            # Each part of a concatenation has loops of its own, so each can be written by another anchor.
            limited = anchor.operator in self.support.bias_anchors or anchor.operator in self.support.bare_anchors
            return not limited and self._serves_only(anchored, reader)
        return not (after.anchor or after.rows) and self._is_epilogue(anchor, anchored, reader)

    def _is_epilogue(self, anchor: Node, anchored: Cluster, cluster: Cluster) -> bool:
        """Whether the backend can run `cluster` within the kernel of an anchor."""
        if anchor.operator in self.support.bias_anchors:
            row, (node, *others) = self.callback.output_infer_shape(anchor)[-1:], cluster.nodes
            adds_row = node.operator is op.add and any(long_axes(value.shape) == row for value in node.inputs)
            is_all = not others and anchored.nodes == [anchor] and self.readers[anchor.output] == [node.output]
            return adds_row and is_all and anchor.output in node.inputs
        traits = self.traits[cluster]
        return not traits.gathers and not (anchor.operator in self.support.bare_anchors and traits.computes)

    def _joins_rows(self, rows: tuple[Shape, tuple[int, ...]], after: Traits, node: Node, in_step: bool) -> bool:
        """What follows a reduction joins it if it has one element for each row, or for each element of the rows."""
        if after.anchor or after.places or after.rows not in (None, rows) or node.operator.fusion is Fusion.GATHER:
            return False
        shape = self.callback.output_infer_shape(node)
        return in_step or (shape == rows[0] and not is_view(node) and not _has_few_long_rows(*rows))

    def _serves_only(self, source: Cluster, reader: Cluster) -> bool:
        """Whether merging the two would leave none of the source's values to be written. An anchor reads memory."""
        return all(
            value and value.producer and self.roles[value.producer] is not Role.ANCHOR
            and self.clustering.of(value) in (source, reader)
            for node in source.nodes
            for value in self.readers[node.output]
        )  # fmt: skip


def _has_few_long_rows(shape: Shape, axes: tuple[int, ...]) -> bool:
    rows = dims.typical(dims.product(size for axis, size in enumerate(shape) if axis not in axes))
    return rows < _FEW_ROWS and dims.typical(dims.product(shape[axis] for axis in axes)) > _LONG_ROW
