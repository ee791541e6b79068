"""Looks over a whole model before anything is built, to report all that it lacks at once and to enforce the limits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from mindrt.errors import ModelError, UnsupportedError
from mindrt.frontends.onnx.library import Library
from mindrt.frontends.onnx.limits import MOST_NESTING, MOST_NODES, TOO_DEEP
from mindrt.frontends.onnx.registry import DEFAULT, Converter
from mindrt.frontends.onnx.syntax import OnnxFunction, OnnxGraph, OnnxModel, OnnxNode, Opsets
from mindrt.ir import printable

_BLOCKED_LAYOUT = "com.microsoft.nchwc"
_TIED = (
    f"the model has {_BLOCKED_LAYOUT} nodes: onnxruntime optimised and saved it, with weights that it rearranged for "
    "one kind of processor. Load the original .onnx file, which mindrt optimises by itself. If onnxruntime is to save "
    "it again, set graph_optimization_level to ORT_ENABLE_EXTENDED or lower."
)


def survey(model: OnnxModel, library: Library) -> bool:
    """Raise unless every operator is supported, and return whether the model has sequences or optionals in it."""
    walk = _Walk(library)
    if walk.graph(model.graph, model.opsets, 0) > MOST_NODES:
        raise ModelError(
            f"with its functions and nested loops expanded, the model is past the limit of {MOST_NODES:,} nodes."
        )
    if walk.is_tied_to_a_processor:
        raise UnsupportedError(_TIED)
    if walk.missing:
        raise UnsupportedError(_report(walk.missing))
    return walk.containers


class _Walk:
    """Its methods return the number of nodes that building would go through."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.missing: dict[str, dict[int, OnnxNode]] = defaultdict(dict)
        self.containers = False
        self.is_tied_to_a_processor = False
        self._calling: set[OnnxFunction] = set()
        self._counted: dict[tuple[OnnxFunction, int], int] = {}

    def graph(self, graph: OnnxGraph, opsets: Opsets, depth: int) -> int:
        if depth > MOST_NESTING:
            raise ModelError(f"cannot load the model: {TOO_DEEP}")
        return sum(self._node(node, opsets, depth) for node in graph.nodes)

    def _node(self, node: OnnxNode, opsets: Opsets, depth: int) -> int:
        if node.domain == DEFAULT and DEFAULT not in opsets:
            raise ModelError(f"{node} is of the default domain, but the model imports no opset for that.")
        count = 1 + sum(self.graph(body, opsets, depth + 1) * (2 if body.inputs else 1) for body in node.bodies)
        match self.library.find(node, opsets):
            case None if node.domain == _BLOCKED_LAYOUT:
                self.is_tied_to_a_processor = True
            case None:
                self.missing[f"{printable(node.operator)} (opset {opsets.get(node.domain, 1)})"][id(node)] = node
            case Converter(containers=True):
                self.containers = True
            case OnnxFunction() as function:
                count += self._call(node, function, opsets, depth + 1)
        return count

    def _call(self, node: OnnxNode, function: OnnxFunction, opsets: Opsets, depth: int) -> int:
        if function in self._calling:
            raise ModelError(f"the function {node.operator!r} is recursive: {node} calls it from within itself.")
        if any(isinstance(attribute, OnnxGraph) for attribute in (*node.bodies, *function.defaults.values())):
            raise UnsupportedError(f"{node} passes a graph to the function {node.operator!r}. Inline that function.")
        if (function, depth) not in self._counted:
            self._calling.add(function)
            self._counted[function, depth] = self.graph(function.body, {**opsets, **function.opsets}, depth)
            self._calling.remove(function)
        return self._counted[function, depth]


def _report(missing: Mapping[str, Mapping[int, OnnxNode]]) -> str:
    lines = [f"  {operator}: {_places(list(nodes.values()))}" for operator, nodes in sorted(missing.items())]
    remedy = "Export the model without them, or register them through the hook `mindrt_operators`."
    return "\n".join(["the model uses operators that mindrt does not support:", *lines, remedy])


def _places(nodes: Sequence[OnnxNode]) -> str:
    return f"{nodes[0]} and {len(nodes) - 1} more" if len(nodes) > 1 else str(nodes[0])
