"""Puts a graph together again, in a new order, from nodes that are kept and nodes that replace others."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from mindrt.backend import Check, Graph, Node, Renaming, Value, extract, origins_of
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback


def uses_in(graph: Graph) -> Counter[Value]:
    """How often each value is read. Being an output counts once."""
    return Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])


class Assembly:
    """The new graph so far. Its methods take the old graph's nodes and values."""

    def __init__(self, graph: Graph, callback: Callback) -> None:
        self._graph, self._callback = graph, callback
        self._nodes: list[Node] = []
        self._checks = list(graph.checks)
        self._renamed = Renaming()

    def renamed(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return self._renamed.of(values)

    def keep(self, node: Node) -> None:
        changed = [index for index, value in enumerate(node.inputs) if value in self._renamed]
        kept = node.clone(self.renamed(node.inputs)) if changed else node
        if changed:
            self._callback.reset_input_kernel_info(kept, changed)
            self._renamed.replace_outputs(node, kept.outputs)
        self._nodes.append(kept)

    def add(self, nodes: Iterable[Node], results: Mapping[Value, Value], checks: Iterable[Check] = ()) -> None:
        """Add new nodes, among whose outputs are the `results` that stand for old values."""
        self._nodes += nodes
        self._checks += checks
        self._renamed.update(results)

    def fused(self, nodes: Sequence[Node], outputs: Sequence[Value], scalars: Sequence[Value] = ()) -> Node:
        """A node that stands for `nodes`, not yet added. `scalars` are inputs too, though the body has them."""
        body, inputs = extract(nodes, outputs)
        body = replace(body, inputs=(*body.inputs, *(Value(value.type) for value in scalars)))
        node = Node(op.fused, self.renamed((*inputs, *scalars)), {"body": body, "loops": ()}, (), origins_of(nodes))
        node.outputs = tuple(Value(value.type, value.name, node) for value in outputs)
        self._callback.set_fused_kernel_info(node)
        return node

    def finish(self) -> Graph:
        outputs = self.renamed(self._graph.outputs)
        return replace(self._graph, outputs=outputs, nodes=tuple(self._nodes), checks=tuple(self._checks))
