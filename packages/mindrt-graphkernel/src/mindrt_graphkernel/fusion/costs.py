"""Decides which nodes share a kernel: those whose merging saves memory traffic and repeats no real work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from mindrt.backend import Fusion, FusionSupport, Graph, Node, Operator, Shape, Value, dims
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.fusion.clusters import Cluster, Clustering
from mindrt_graphkernel.fusion.roles import Role, free_behind, is_view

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
class Edge:
    """How a node reads a value, through free views."""

    source: Value
    in_step: bool
    """Each element is read once, and the reader's loops can be the producer's."""
    repeats: bool
    """Some elements may be read many times."""
    splits: bool
    """A reshape on the way divides an axis, which an anchor's loops cannot follow."""
    tangled: bool = False
    """A gather or a slice chooses among the elements of a reshape, and loops cannot trace that choice back."""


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
        self.edges = {node: tuple(self._edges_of(node)) for node in graph.nodes if roles[node] is not Role.FREE}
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
                    cluster = self._try_merge(edge, node, cluster)
        return self.clustering.in_order()

    def _edges_of(self, node: Node) -> Iterator[Edge]:
        role = self.roles[node]
        for index, value in enumerate(node.inputs):
            if role is Role.ALONE:
                yield Edge(value, False, False, False)
                continue
            if node.operator.fusion is Fusion.GATHER:
                repeats = index == 0 or self._is_broadcast(node, index)
            else:
                repeats = role is Role.MAP and not is_view(node) and self._is_broadcast(node, index)
            free = [view for view in free_behind(value, self.roles) if view.inputs]
            views, value = [node, *free] if is_view(node) else free, free[-1].inputs[0] if free else value
            operators = {view.operator for view in views}
            repeats = repeats or op.broadcast_to in operators
            in_step = not repeats and operators <= {op.reshape, op.transpose, op.relayout, op.convert}
            # What is only written can go to any shape through the strides of its store.
            splits = not is_view(node) and any(self._splits(view) for view in views if view.operator is op.reshape)
            written = value.producer is not None and is_view(value.producer)
            chosen = node.operator.fusion is Fusion.GATHER and index == 0
            tangled = (chosen and op.reshape in operators) or (written and (chosen or op.strided_slice in operators))
            yield Edge(value, in_step, repeats, splits, tangled)

    def _is_broadcast(self, node: Node, index: int) -> bool:
        return _long_axes(self.callback.input_infer_shape(node, index)) != _long_axes(
            self.callback.output_infer_shape(node)
        )

    def _splits(self, reshape: Node) -> bool:
        """Whether a reshape does more than merge axes."""
        before, after = self.callback.input_shape(reshape), self.callback.output_shape(reshape)
        return not {1, *accumulate(before, mul)} >= {*accumulate(after, mul)}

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

    def _try_merge(self, edge: Edge, node: Node, reader: Cluster) -> Cluster:
        source = self.clustering.of(edge.source)
        if source is None or source is reader or source not in self.traits:
            return reader
        merged = self.traits[source] | self.traits[reader]
        # A concatenation of many parts has that many buffers with or without company.
        most_inputs = max(self.support.most_buffers // 2, len(reader.inputs) + 1)
        if merged.weight > self.support.most_nodes or len(source.inputs | reader.inputs) > most_inputs:
            return reader
        position = self.clustering.meeting_point(source, reader)
        if position is None or not self._pays(edge, node, source, reader):
            return reader
        del self.traits[reader]
        cluster = self.clustering.merge(source, reader, position)
        self.traits[cluster] = merged
        return cluster

    def _pays(self, edge: Edge, node: Node, source: Cluster, reader: Cluster) -> bool:
        before, after = self.traits[source], self.traits[reader]
        others = [other for other in self.edges[node] if self.clustering.of(other.source) is source]
        in_step = all(other.in_step for other in others)
        if before.anchor:
            plain = not (after.anchor or after.rows or after.places or after.gathers)
            fits = plain and in_step and not any(other.splits for other in others)
            return fits and self._is_epilogue(before.anchor, reader, source)
        if before.places:
            # Nothing can be computed from a placement, but it can be placed again.
            return not after.computes and self._only_places(node) and in_step and self._serves_only(source, reader)
        if before.rows:
            return self._joins_rows(before.rows, after, node, in_step)
        if after.anchor and (before.gathers or not self._is_epilogue(after.anchor, source, reader)):
            return False
        if in_step and not (after.anchor or after.places):
            return after.rows is None or not _has_few_long_rows(*after.rows) or self._serves_only(source, reader)
        if any(other.tangled for other in others):
            return False
        repeated = any(other.repeats for other in others)
        return (not repeated or (before.cheap and before.weight <= _MOST_REPEATED)) and self._serves_only(
            source, reader
        )

    def _only_places(self, node: Node) -> bool:
        return self.roles[node] is Role.PLACEMENT or node.operator in (op.reshape, op.transpose, op.relayout)

    def _is_epilogue(self, anchor: Node, cluster: Cluster, anchored: Cluster) -> bool:
        """Whether the backend can run `cluster` within the kernel of an anchor."""
        if anchor.operator in self.support.bias_anchors:
            row, (node, *others) = self.callback.output_infer_shape(anchor)[-1:], cluster.nodes
            adds_row = node.operator is op.add and any(_long_axes(value.shape) == row for value in node.inputs)
            return (
                adds_row and not others and anchored.nodes == [anchor] and self.readers[anchor.output] == [node.output]
            )
        return not (anchor.operator in self.support.bare_anchors and self.traits[cluster].computes)

    def _joins_rows(self, rows: tuple[Shape, tuple[int, ...]], after: Traits, node: Node, in_step: bool) -> bool:
        """What follows a reduction joins it if it has one element for each row, or for each element of the rows."""
        if after.anchor or after.places or after.rows not in (None, rows) or node.operator.fusion is Fusion.GATHER:
            return False
        shape = self.callback.output_infer_shape(node)
        return in_step or (shape == rows[0] and not is_view(node) and not _has_few_long_rows(*rows))

    def _serves_only(self, source: Cluster, reader: Cluster) -> bool:
        """Whether merging the two would leave none of the source's values to be written."""
        readers = (value for node in source.nodes for value in self.readers[node.output])
        return all(value is not None and self.clustering.of(value) in (source, reader) for value in readers)


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _has_few_long_rows(shape: Shape, axes: tuple[int, ...]) -> bool:
    rows = dims.typical(dims.product(size for axis, size in enumerate(shape) if axis not in axes))
    return rows < _FEW_ROWS and dims.typical(dims.product(shape[axis] for axis in axes)) > _LONG_ROW
