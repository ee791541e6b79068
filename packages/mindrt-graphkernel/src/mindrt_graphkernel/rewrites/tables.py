"""Looks up a costly function from bytes to bytes, such as a quantised activation, in a table of its 256 results."""

from __future__ import annotations

import numpy as np

from mindrt.backend import Fusion, Node, Value, constant, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.rewrites.matching import MatchContext, Rules, made_by

TABLES = rules = Rules()

_MOST_STEPS = 32
_COSTLY = frozenset({op.sigmoid, op.tanh, op.erf, op.gelu, op.exp, op.log, op.power, op.take})
"""Plain arithmetic takes less time than a look-up, which most processors do one element at a time."""


def _is_look_up(node: Node) -> bool:
    return node.operator is op.take and node.inputs[0].constant is not None and node.inputs[0].shape == (256,)


def _steps_from_bytes(root: Node) -> tuple[Value, set[Node]] | None:
    """The one tensor of bytes of whose elements `root` is a function, and the nodes in between."""
    sources, steps, waiting = set[Value](), {root}, list(root.inputs)
    while waiting:
        node = (value := waiting.pop()).producer
        if value.scalar is not None or node in steps:
            continue
        if node and _is_look_up(node) and _is_position(node.inputs[1]):
            steps.add(node)
            waiting.append(node.inputs[1])
        elif value.dtype in op.BYTES:
            sources.add(value)
        elif node and node.operator.fusion is Fusion.ELEMENTWISE and len(steps) < _MOST_STEPS:
            steps.add(node)
            waiting += node.inputs
        else:
            return None
    return (sources.pop(), steps) if len(sources) == 1 else None


def _is_position(index: Value) -> bool:
    widening = made_by(index, op.convert)
    return widening is not None and widening.inputs[0].dtype in op.BYTES


@rules.on(op.convert, op.round_to_bytes)
def table_of_results(node: Node, context: MatchContext) -> Value | None:
    """An earlier table is taken in, so SiLU's sigmoid and product need one between them.

    Bytes that are dequantised and quantised again alike need none.
    """
    found = node.output.dtype in op.BYTES and _steps_from_bytes(node)
    if not found or found[0].shape != node.output.shape:
        return None
    source, steps = found
    # A negative index counts from the end, which is where the negative bytes then lie.
    every = np.arange(256, dtype=np.uint8).view(source.dtype)
    results = {source: constant(every)}

    def evaluate(value: Value) -> Value:
        if value not in results and (step := value.producer) and step in steps:
            results[value] = step.operator(*map(evaluate, step.inputs), **step.attributes)
        return results.get(value, value)

    if (table := evaluate(node.output).constant) is None:
        return None
    if table.dtype == every.dtype and np.array_equal(table.ravel(), every):
        return source
    is_costly = any(step.operator in _COSTLY for step in steps)
    return op.take(table.ravel(), op.cast(source, dtypes.INT32), axis=0) if is_costly else None
