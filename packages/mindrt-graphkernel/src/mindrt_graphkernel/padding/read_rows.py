"""Computes only the row that a slice reads, as far back as rows stay apart: a classifier's last layer."""

from __future__ import annotations

from typing import NamedTuple

from mindrt.backend import Dim, Fusion, Graph, Node, Rewriter, Value, dims
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.padding.axes import is_whole, sources_of
from mindrt_graphkernel.padding.regions import resized, stretched, worthwhile


class _Row(NamedTuple):
    axis: int
    start: Dim
    size: Dim
    """1, or 0 where the axis turns out to be too short."""


def compute_read_rows(graph: Graph, callback: Callback) -> Graph:
    reads = {node: row for node in graph.nodes if node.operator is op.strided_slice and (row := _row_read_by(node))}
    # A size that comes from the data may not be known yet where the row would be computed.
    late = {size for node in graph.nodes for size in node.defines}
    reads = {node: row for node, row in reads.items() if late.isdisjoint(dims.symbols_of([row.start, row.size]))}
    wanted = _rows_wanted(graph, reads) if reads else {}
    # A slice takes the row from whichever form its input has, so it may follow a node without being chosen itself.
    chosen = worthwhile(graph, {it.producer for it in wanted if it.producer}) if wanted else set()
    if not chosen:
        return graph
    narrowed: dict[Value, Value] = {}
    originals = iter(graph.nodes)

    def operand(old: Value, new: Value, row: _Row, size: Dim) -> Value:
        return narrowed.get(old) or op.narrow(stretched(new, {row.axis: size}), *row)

    def rule(node: Node) -> Value | None:
        old = next(originals)
        if old in chosen:
            row = wanted[old.output]
            size = old.output.shape[row.axis]
            inputs = zip(old.inputs, node.inputs, sources_of(old, row.axis) or (), strict=True)
            rows = [
                new if axis is None else operand(it, new, row._replace(axis=axis), size) for it, new, axis in inputs
            ]
            narrowed[old.output] = resized(old, rows, {row.axis: row.size})
        elif old in reads and old.inputs[0] in narrowed:
            starts = op.with_size(old.dims("starts"), reads[old].axis, 0)
            return op.strided_slice(narrowed[old.inputs[0]], **{**old.attributes, "starts": starts})
        return None

    return Rewriter(graph, callback.context.folder).apply(rule)


def _row_read_by(cut: Node) -> _Row | None:
    for axis, count in enumerate(cut.output.shape[:-1]):
        if count != 0 and dims.at_most(count, 1) and not is_whole(cut, axis):
            return _Row(axis, cut.dims("starts")[axis], count)
    return None


def _rows_wanted(graph: Graph, reads: dict[Node, _Row]) -> dict[Value, _Row]:
    """The values of which all readers want the same one row, and whose nodes can give just that."""
    asked: dict[Value, _Row | None] = dict.fromkeys(graph.outputs)
    wanted = {}
    for node in reversed(graph.nodes):
        rows: list[_Row | None] = [reads.get(node)] * len(node.inputs)
        # A gather stays whole, since it must still find an index that is out of range in another row.
        row = asked.get(node.outputs[0]) if node.outputs and node.operator.fusion is not Fusion.GATHER else None
        if row and node not in reads and (sources := sources_of(node, row.axis)) is not None:
            wanted[node.output] = row
            rows = [None if axis is None else row._replace(axis=axis) for axis in sources]
        for value, row in zip(node.inputs, rows, strict=True):
            fits = row and (node in reads or value.shape[row.axis] == node.output.shape[wanted[node.output].axis])
            asked[value] = row if fits and asked.get(value, row) == row else None
    return wanted
