"""Edits to a model's graph, in control flow too, through which Python sees or replaces the values of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from mindrt import operators as op
from mindrt.hooks.records import ImportContext, Source
from mindrt.ir import Builder, Graph, Node, Value, inline
from mindrt.ir.scope import current
from mindrt.ir.signature import Signature

Edit = Callable[[Graph], Graph]

_DEFERRED_BODY = "build"


@dataclass(frozen=True)
class Edited:
    """A source whose graph keeps its inputs and outputs."""

    source: Source
    edit: Edit

    def build(self, context: ImportContext, /) -> tuple[Graph, Signature]:
        graph, signature = self.source.build(context)
        return self.edit(graph), signature


def body_names(node: Node) -> list[str]:
    """What a deferred node builds in a run counts as its body, since that may be a branch or a loop."""
    return [_DEFERRED_BODY] if node.operator is op.deferred else list(node.bodies)


def with_body_edited(node: Node, name: str, edit: Edit) -> Node:
    """A copy that has the same output values, so that it can take the node's place."""
    if node.operator is not op.deferred:
        return replace(node, attributes={**node.attributes, name: edit(node.bodies[name])})
    build = cast("Callable[..., Sequence[Value]]", node.attributes[name])

    def build_edited(*inputs: Value) -> Sequence[Value]:
        with Builder(parent=current()) as builder:
            body = builder.finish(build(*inputs))
        return inline(edit(body), *builder.captured)

    return replace(node, attributes={**node.attributes, name: build_edited, "effects": True})


def with_node(graph: Graph, position: int, *nodes: Node) -> Graph:
    return replace(graph, nodes=(*graph.nodes[:position], *nodes, *graph.nodes[position + 1 :]))


def watcher(values: Sequence[Value], function: Callable[..., object]) -> Node:
    """A node that shows `values` to `function` whenever its graph runs."""
    attributes = {**op.python_call.defaults, "function": function, "count": 0}
    return Node(op.python_call, tuple(values), attributes)


def passed_through(node: Node, function: Callable[..., object]) -> Value:
    """Add a node of one output to the graph that is being built, and give what `function` makes of its result."""
    (result,) = current().append(node)
    types = op.Results((op.Result(result.dtype, result.shape),))
    return op.python_call(result, function=function, count=1, results=types)
