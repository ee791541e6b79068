"""Looks over a whole model before anything is built, to report all that it lacks at once and to enforce the limits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from mindrt.errors import ModelError, UnsupportedError
from mindrt.frontends.onnx.library import Library
from mindrt.frontends.onnx.limits import MOST_NESTING, MOST_NODES
from mindrt.frontends.onnx.registry import DEFAULT, Converter
from mindrt.frontends.onnx.syntax import OnnxFunction, OnnxGraph, OnnxModel, OnnxNode, Opsets
from mindrt.ir import printable


def survey(model: OnnxModel, library: Library) -> bool:
    """Raise unless every operator is supported, and return whether the model has sequences or optionals in it."""
    walk = _Walk(library)
    walk.graph(model.graph, model.opsets, (), 0, 1)
    if walk.missing:
        raise UnsupportedError(_report(walk.missing))
    return walk.containers


class _Walk:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.missing: dict[str, dict[int, OnnxNode]] = defaultdict(dict)
        self.containers = False
        self.nodes = 0

    def graph(self, graph: OnnxGraph, opsets: Opsets, calls: tuple[OnnxFunction, ...], depth: int, times: int) -> None:
        if depth > MOST_NESTING:
            raise ModelError(
                f"the model nests control flow and functions over {MOST_NESTING} deep, which is the limit."
            )
        self.nodes += times * len(graph.nodes)
        if self.nodes > MOST_NODES:
            raise ModelError(
                f"with its functions and nested loops expanded, the model is past the limit of {MOST_NODES:,} nodes."
            )
        for node in graph.nodes:
            definition = self.library.find(node, opsets)
            if node.domain == DEFAULT and DEFAULT not in opsets:
                raise ModelError(f"{node} is of the default domain, but the model imports no opset for that.")
            if definition is None:
                self.missing[f"{printable(node.operator)} (opset {opsets.get(node.domain, 1)})"][id(node)] = node
            elif isinstance(definition, Converter):
                self.containers |= definition.containers
            elif isinstance(definition, OnnxFunction):
                if any(definition is call for call in calls):
                    raise ModelError(
                        f"the function {node.operator!r} is recursive: {node} calls it from within itself."
                    )
                self.graph(definition.body, {**opsets, **definition.opsets}, (*calls, definition), depth + 1, times)
            for body in node.bodies:
                self.graph(body, opsets, calls, depth + 1, times * 2 if body.inputs else times)


def _report(missing: Mapping[str, Mapping[int, OnnxNode]]) -> str:
    lines = [f"  {operator}: {_places(list(nodes.values()))}" for operator, nodes in sorted(missing.items())]
    remedy = "Export the model without them, or register them through the hook `mindrt_operators`."
    return "\n".join(["the model uses operators that mindrt does not support:", *lines, remedy])


def _places(nodes: Sequence[OnnxNode]) -> str:
    return f"{nodes[0]} and {len(nodes) - 1} more" if len(nodes) > 1 else str(nodes[0])
