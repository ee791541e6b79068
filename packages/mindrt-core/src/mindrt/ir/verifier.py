"""Checks that a graph is well formed. Tests run it after every pass."""

from mindrt.ir.builder import Builder
from mindrt.ir.graph import Graph, Node
from mindrt.ir.operator import Fusion
from mindrt.ir.types import ValueType


def verify(graph: Graph) -> None:
    """Raise AssertionError unless values and symbols are defined before use, once, and with the types of the rules."""
    defined = set(graph.inputs)
    later = {symbol for node in graph.nodes for symbol in node.defines}
    for node in graph.nodes:
        for value in node.inputs:
            if value not in defined and value.constant is None:
                raise AssertionError(f"{node!r} reads {value!r} before it is defined")
        if early := node.symbols & later:
            raise AssertionError(f"{node!r} uses the sizes {set(early)} before they are bound")
        if any(value in defined or value.producer is not node for value in node.outputs):
            raise AssertionError(f"{node!r} does not own its outputs")
        _verify_types(node)
        for body in node.bodies.values():
            verify(body)
        defined.update(node.outputs)
        later.difference_update(node.defines)
    for value in graph.outputs:
        if value not in defined and value.constant is None:
            raise AssertionError(f"the output {value!r} is not defined")


def _verify_types(node: Node) -> None:
    if node.operator.fusion is Fusion.STRUCTURAL:
        return
    with Builder():
        result = node.operator.type_rule(*node.inputs, **node.attributes)
    for value, expected in zip(node.outputs, [result] if isinstance(result, ValueType) else result, strict=True):
        # Two expressions can be equal under the graph's checks and still look different, so only numbers are compared.
        if expected and (
            (value.dtype, value.rank) != (expected.dtype, len(expected.shape))
            or any(
                isinstance(a, int) and isinstance(b, int) and a != b
                for a, b in zip(value.shape, expected.shape, strict=True)
            )
        ):
            raise AssertionError(f"{node!r} gives {value.type}, but its rule says {expected}")
