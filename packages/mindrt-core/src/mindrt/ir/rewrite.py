"""The tools of a pass: rebuild a graph under a rule, inline a body, drop what is unused."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias, cast

from mindrt.ir import dims, intrinsics
from mindrt.ir.builder import Builder, Folder, at
from mindrt.ir.deferral import defer
from mindrt.ir.graph import Graph, Node, Renaming, Value
from mindrt.ir.scope import current

Rule: TypeAlias = Callable[[Node], Value | Sequence[Value] | None]
"""Builds what replaces a node's outputs, or returns None to keep the node."""


class Rewriter:
    """Rebuilds a graph in order. The rule sees each node with its inputs already rewritten, so it can match backwards
    through `value.producer`; nodes that a replacement leaves unused are dropped at the end.
    """

    def __init__(self, graph: Graph, folder: Folder | None = None) -> None:
        self.graph = graph
        self.folder = folder
        self.renamed = Renaming()
        """What each value of the old graph has become so far."""
        self._uses = {value: len(readers) for value, readers in graph.consumers.items()}
        for output in graph.outputs:
            self._uses[output] = self._uses.get(output, 0) + 1

    def uses(self, value: Value) -> int:
        """How often the old graph read what is now `value`; being an output counts once."""
        return self._uses.get(value, 1)

    def apply(self, rule: Rule) -> Graph:
        graph = self.graph
        with Builder(self.folder) as builder:
            for check in graph.checks:
                builder.require(check)
            for old in graph.nodes:
                inputs = self.renamed.of(old.inputs)
                node = old if inputs == old.inputs else old.clone(inputs)
                builder.origins = node.origins
                for before, after in zip(old.outputs, _replace(node, rule), strict=True):
                    if after is not before:
                        self.renamed[before] = after
                        self._uses[after] = self._uses.get(after, 0) + self._uses.get(before, 0)
        outputs = self.renamed.of(graph.outputs)
        return prune(replace(graph, outputs=outputs, nodes=tuple(builder.nodes), checks=tuple(builder.checks.values())))


def _replace(node: Node, rule: Rule) -> Sequence[Value]:
    builder, result = current(), rule(node)
    if result is None:
        return builder.append(node)
    results = [result] if isinstance(result, Value) else list(result)
    # Later nodes speak of the symbols that the old node defined, so bind them again from the new values.
    unbound = set(node.defines).difference(*(value.producer.defines for value in results if value.producer))
    for index, old in enumerate(node.outputs):
        defines = tuple(
            symbol for symbol in node.defines if symbol in unbound and old.known_type and symbol in old.shape
        )
        if defines:
            unbound.difference_update(defines)
            binder = Node(intrinsics.read_shape, (results[index],), {"result": old.type}, (), node.origins, defines)
            binder.outputs = (Value(old.type, old.name, binder),)
            (results[index],) = builder.append(binder)
    return results


def rewrite(graph: Graph, rule: Rule, folder: Folder | None = None) -> Graph:
    return Rewriter(graph, folder).apply(rule)


def decompose(node: Node) -> Sequence[Value] | None:
    """Add a composite's decomposition to the current graph, one level deep."""
    result = node.operator.decomposition(*node.inputs, **node.attributes) if node.operator.decomposition else None
    return [result] if isinstance(result, Value) else result


def inline(body: Graph, *inputs: Value) -> Sequence[Value]:
    """Add a copy of `body` to the current graph, and build those of its deferred nodes that now can be."""
    builder = current()
    renamed = Renaming(zip(body.inputs, inputs, strict=True))
    for check in body.checks:
        builder.require(check)
    for node in body.nodes:
        operands = list(map(builder.local, renamed.of(node.inputs)))
        with at(*node.origins):
            if node.operator is intrinsics.deferred:
                build = cast("Callable[..., Sequence[Value]]", node.attributes["build"])
                results = defer(build, operands, len(node.outputs), effects=node.has_effects)
            else:
                results = builder.append(node.clone(operands))
        renamed.replace_outputs(node, results)
    return list(renamed.of(body.outputs))


def extract(nodes: Iterable[Node], outputs: Sequence[Value]) -> tuple[Graph, tuple[Value, ...]]:
    """A copy of `nodes` as a graph of its own, and the outer values that its inputs stand for.

    Constants of one element stay inside; larger ones become inputs.
    """
    renamed = Renaming()
    parameters: dict[Value, Value] = {}
    copies = []
    for node in nodes:
        for value in node.inputs:
            if value not in renamed and value.scalar is None:
                renamed[value] = parameters[value] = Value(value.known_type, value.name)
        copies.append(renamed.clone(node))
    body = Graph(tuple(parameters.values()), tuple(renamed[value] for value in outputs), tuple(copies))
    return body, tuple(parameters)


def prune(graph: Graph) -> Graph:
    """Drop the nodes that no output, check or effect depends on."""
    values = set(graph.outputs)
    defines_symbols = any(node.defines for node in graph.nodes)
    symbols = set(dims.symbols_of([*graph.checks, *(value.known_type for value in graph.outputs)]))
    kept = []
    for node in reversed(graph.nodes):
        if not values.isdisjoint(node.outputs) or not symbols.isdisjoint(node.defines) or node.has_effects:
            kept.append(node)
            values.update(node.inputs)
            if defines_symbols:
                symbols |= node.symbols
    return graph if len(kept) == len(graph.nodes) else replace(graph, nodes=tuple(reversed(kept)))
