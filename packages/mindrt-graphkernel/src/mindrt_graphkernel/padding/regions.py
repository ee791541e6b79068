"""Chooses among the nodes that could run on fewer rows, and rebuilds them so."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace

from mindrt.backend import Builder, Dim, Fusion, Graph, Node, Value, prune
from mindrt.backend import operators as op

ATTENTIONS = (op.attention, op.banded_attention)


def is_product(node: Node) -> bool:
    return node.operator.fusion is Fusion.ANCHOR and node.operator not in ATTENTIONS


def worthwhile(graph: Graph, candidates: Set[Node]) -> set[Node]:
    """The products among `candidates`, those that follow them, and those that only lead to these.

    For any other, choosing its rows would cost as much as computing them all.
    """
    chosen: set[Node] = set()
    for node in graph.nodes:
        if node in candidates and (is_product(node) or any(it.producer in chosen for it in node.inputs)):
            chosen.add(node)
    outputs = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node in candidates and node.output not in outputs and chosen.issuperset(graph.consumers[node.output]):
            chosen.add(node)
    return chosen


def resized(node: Node, inputs: Sequence[Value], sizes: Mapping[int, Dim]) -> Value:
    """The node on other inputs, which give some axes of its result other `sizes`."""
    attributes = dict(node.attributes)
    if node.operator.fusion is Fusion.VIEW and "shape" in attributes:
        attributes["shape"] = tuple(sizes.get(axis, size) for axis, size in enumerate(node.output.shape))
    return node.operator(*inputs, **attributes)


def stretched(value: Value, sizes: Mapping[int, Dim]) -> Value:
    """`value` with exactly these sizes along some axes, where only a run would show whether it is repeated to them."""
    return op.broadcast_to(value, shape=tuple(sizes.get(axis, size) for axis, size in enumerate(value.shape)))


def rebuilt(graph: Graph, builder: Builder, outputs: Iterable[Value]) -> Graph:
    """`graph` with the nodes of `builder` in place of its own."""
    for check in graph.checks:
        builder.require(check)
    nodes, checks = tuple(builder.nodes), tuple(builder.checks.values())
    return prune(replace(graph, outputs=tuple(outputs), nodes=nodes, checks=checks))
