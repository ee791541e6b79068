"""What rewrite rules are made of: a table of rules by operator, and ways of looking back from a value."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mindrt.backend import Fusion, Graph, Node, Operator, Rewriter, Shape, Value, dtypes, origins_of
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback

DEEPEST = 8
"""How many nodes a rule looks back along one path, which keeps every pass linear in the size of the graph."""
_MOST_ORIGINS = 32
_AS_WRITTEN = {dtypes.BFLOAT16: 4e-3, dtypes.FLOAT16: 1e-3, dtypes.FLOAT32: 2e-7, dtypes.FLOAT64: 1e-15}
"""The relative error of a constant that was rounded to its dtype, and perhaps inverted."""


@dataclass(frozen=True)
class MatchContext:
    """What a rule may know besides its node."""

    callback: Callback
    uses: Callable[[Value], int]

    def sole(self, value: Value, *operators: Operator) -> Node | None:
        """The node that gives `value`, if it is one of `operators` and nothing else needs its result."""
        return made_by(value, *operators) if self.uses(value) == 1 else None


Rule: TypeAlias = Callable[[Node, MatchContext], Value | None]
"""Builds what replaces a node's output, or returns None."""


class Rules:
    """Rules by the operator at the root of their pattern. The first that applies to a node wins."""

    def __init__(self, *others: Rules) -> None:
        self.table: defaultdict[Operator, list[Rule]] = defaultdict(list)
        for other in others:
            for operator, rules in other.table.items():
                self.table[operator] += rules

    def on(self, *operators: Operator) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for operator in operators:
                self.table[operator].append(rule)
            return rule

        return register

    def apply(self, graph: Graph, callback: Callback) -> Graph:
        rewriter = Rewriter(graph, callback.context.folder)
        context = MatchContext(callback, rewriter.uses)

        seen: set[Node] = set()

        def first_match(node: Node) -> Value | None:
            seen.add(node)
            # Strings and the smallest numbers are only moved about, and no rule is written for them.
            if any(value.known_type and value.dtype not in dtypes.ALL for value in node.outputs):
                return None
            result = next(filter(None, (rule(node, context) for rule in self.table.get(node.operator, ()))), None)
            if result:
                _pass_on_origins(node, _new_nodes(result, seen), rewriter.uses)
            return result

        return rewriter.apply(first_match)


def _new_nodes(result: Value, seen: set[Node]) -> list[Node]:
    """The nodes that a rule has built to give `result`, which now count as seen."""
    found, waiting = [], [result]
    while waiting:
        node = waiting.pop().producer
        if node and node not in seen:
            seen.add(node)
            found.append(node)
            waiting += node.inputs
    return found


def _pass_on_origins(root: Node, new: Sequence[Node], uses: Callable[[Value], int]) -> None:
    """Let the nodes that replace a pattern answer for all of it: the root, and the nodes that only it needed."""
    kept = {value for node in new for value in node.inputs}
    replaced, readings = [root] if new else [], Counter[Value]()
    for node in replaced:
        for value in node.inputs:
            readings[value] += 1
            if (
                value.producer
                and value not in kept
                and readings[value] == uses(value)
                and len(replaced) < _MOST_ORIGINS
            ):
                replaced.append(value.producer)
    origins = origins_of(reversed(replaced))[-_MOST_ORIGINS:]
    for node in new:
        if node.operator.fusion is not Fusion.VIEW:
            node.origins = origins


def made_by(value: Value, *operators: Operator) -> Node | None:
    return value.producer if value.producer and value.producer.operator in operators else None


def operand_of(value: Value, operator: Operator) -> Value | None:
    """`x`, where `value` is `operator(x)`."""
    node = made_by(value, operator)
    return node.inputs[0] if node else None


def either_order(value: Value, operator: Operator) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative operator, both ways round."""
    if node := made_by(value, operator):
        first, second = node.inputs
        yield first, second
        yield second, first


def number(value: Value) -> float | None:
    """The one number that a constant holds, or that a view repeats."""
    for _ in range(DEEPEST):
        if value.producer is None or value.producer.operator.fusion is not Fusion.VIEW:
            break
        value = value.producer.inputs[0]
    array = value.constant
    if array is None or array.size == 0:
        return None
    first = array.flat[0]
    # The last element rules out nearly every weight without reading all of it. Bytes tell the two zeros apart.
    if array.size > 1 and (array.flat[-1] != first or array.tobytes() != first.tobytes() * array.size):
        return None
    found: float = first.item()
    return found


def with_number(value: Value, operator: Operator) -> tuple[Value, float] | None:
    """`x` and `c`, where `value` is a commutative `operator` of them, and the number `c` leaves the shape alone."""
    for x, other in either_order(value, operator):
        if x.shape == value.shape and (found := number(other)) is not None:
            return x, found
    return None


def unscale(value: Value) -> tuple[Value, float]:
    """`x` and `c`, where the floats `value` are `x * c` by one node. Otherwise `value` itself, and 1."""
    found = with_number(value, op.multiply)
    node = made_by(value, op.divide)
    if node and node.inputs[0].shape == value.shape and (divisor := number(node.inputs[1])):
        found = node.inputs[0], 1 / divisor
    return found if found and value.dtype in dtypes.FLOATS and math.isfinite(found[1]) else (value, 1.0)


def factors(value: Value, depth: int = 3) -> tuple[list[Value], float]:
    """A product as its tensors and one number, however it was bracketed."""
    inner, scale = unscale(value)
    node = made_by(value, op.multiply)
    if depth == 0 or (inner is value and node is None):
        return [value], 1.0
    parts = [factors(part, depth - 1) for part in (node.inputs if node and inner is value else [inner])]
    return [tensor for tensors, _ in parts for tensor in tensors], scale * math.prod(times for _, times in parts)


def is_near(found: float, exact: float, value: Value) -> bool:
    """Whether `found` is `exact`, as closely as models write it in the dtype of `value`."""
    return math.isclose(found, exact, rel_tol=_AS_WRITTEN[value.dtype])


def unbroadcast(value: Value) -> Value:
    return operand_of(value, op.broadcast_to) or value


def fits_within(shape: Shape, target: Shape) -> bool:
    """Whether broadcasting the two certainly gives `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def varies_only_along(value: Value, axes: Sequence[int], target: Shape) -> bool:
    """Whether `value` broadcasts to `target`, and has size 1 along all other axes."""
    return fits_within(value.shape, tuple(size if axis in axes else 1 for axis, size in enumerate(target)))


def reshaped(value: Value, shape: Shape) -> Value:
    """A reshape that replaces any reshape before it."""
    return op.reshape(operand_of(value, op.reshape) or value, shape=shape)


def transposed(value: Value, order: Sequence[int]) -> Value:
    """A transposition that takes in any transposition before it."""
    if earlier := made_by(value, op.transpose):
        value, order = earlier.inputs[0], [earlier.integers("permutation")[axis] for axis in order]
    return op.transpose(value, permutation=tuple(order))
