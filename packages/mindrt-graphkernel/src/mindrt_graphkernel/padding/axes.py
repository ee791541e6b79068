"""Follows an axis of a node's result back to its inputs, where the node treats each position along it on its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from mindrt.backend import Fusion, Node, Operator, dims
from mindrt.backend import operators as op

Sources: TypeAlias = tuple[int | None, ...]
"""For each input, the axis that stands for the result's. None is an input that is the same for all positions."""
Rule: TypeAlias = Callable[[Node, int], Sources | None]


def sources_of(node: Node, axis: int) -> Sources | None:
    """None where positions mix, or may: nothing is assumed of an operator that has no rule."""
    rule = rule_for(node)
    return rule(node, axis) if rule else None


def rule_for(node: Node) -> Rule | None:
    operator = node.operator
    if len(node.outputs) != 1 or node.defines or operator.effects or operator.random:
        return None
    return _BY_OPERATOR.get(operator) or _BY_KIND.get(operator.fusion)


def broadcasts(node: Node) -> bool:
    """Whether its inputs line up with its result from the last axis, and may be repeated along any."""
    return rule_for(node) in (_aligned, _reduced)


def _aligned(node: Node, axis: int) -> Sources:
    own = (axis - node.output.rank + value.rank for value in node.inputs)
    return tuple(it if it >= 0 and value.shape[it] != 1 else None for it, value in zip(own, node.inputs, strict=True))


def _reduced(node: Node, axis: int) -> Sources | None:
    return None if axis in node.attributes.get("axes", (axis,)) else _aligned(node, axis)  # type: ignore[operator]


def _along_another(node: Node, axis: int) -> Sources | None:
    if axis == node.attributes["axis"] or any(it.shape[axis] != node.output.shape[axis] for it in node.inputs):
        return None
    return (axis,) * len(node.inputs)


def _transposed(node: Node, axis: int) -> Sources:
    return (node.integers("permutation")[axis],)


def _reshaped(node: Node, axis: int) -> Sources | None:
    source, shape = node.inputs[0].shape, node.output.shape
    outer = dims.product(shape[:axis])
    alike = (it for it, size in enumerate(source) if size == shape[axis] and dims.product(source[:it]) == outer)
    return next(((it,) for it in alike), None)


def is_whole(cut: Node, axis: int) -> bool:
    """Whether a slice leaves an axis as it is."""
    bounds = (cut.dims("starts")[axis], cut.dims("steps")[axis], cut.output.shape[axis])
    return bounds == (0, 1, cut.inputs[0].shape[axis])


def _sliced(node: Node, axis: int) -> Sources | None:
    return (axis,) if is_whole(node, axis) else None


def _padded(node: Node, axis: int) -> Sources | None:
    return (axis, None) if (node.dims("before")[axis], node.dims("after")[axis]) == (0, 0) else None


def _taken(node: Node, axis: int) -> Sources:
    first, count = node.attribute("axis", int), node.inputs[1].rank
    if first <= axis < first + count:
        return None, axis - first
    return axis if axis < first else axis - count + 1, None


def _multiplied(node: Node, axis: int) -> Sources | None:
    """The operands are the left side and the right, and then the zeros of each."""
    sources, rows = _aligned(node, axis), node.output.rank - 2
    if axis > rows:
        return None
    return tuple(None if axis == rows and place % 2 else it for place, it in enumerate(sources))


def _multiplied_by_blocks(node: Node, axis: int) -> Sources | None:
    return (axis, *[None] * (len(node.inputs) - 1)) if axis < node.output.rank - 1 else None


def _attended(node: Node, axis: int) -> Sources | None:
    """Each query is on its own, unless its position says which keys it sees.

    A mask with a row for each query could be cut too. It would then no longer show that padded keys get no weight.
    """
    sources = (axis, None, None, *_aligned(node, axis)[3:])
    is_alike = node.attributes["causal_offset"] is None and set(sources[1:]) == {None}
    return sources if axis == 2 and is_alike else None


_BY_KIND: dict[Fusion, Rule] = {Fusion.ELEMENTWISE: _aligned, Fusion.REDUCTION: _reduced}
_BY_OPERATOR: dict[Operator, Rule] = {
    op.transpose: _transposed,
    op.reshape: _reshaped,
    op.strided_slice: _sliced,
    op.pad: _padded,
    op.take: _taken,
    op.attention: _attended,
    **dict.fromkeys((op.broadcast_to, op.dequantize_bytes), _aligned),
    **dict.fromkeys((op.matmul, op.integer_matmul), _multiplied),
    **dict.fromkeys((op.block_matmul, op.rounded_block_matmul), _multiplied_by_blocks),
    **dict.fromkeys(
        (op.concat, op.take_along_axis, op.argmax, op.argmin, op.cumulative_sum, op.cumulative_product), _along_another
    ),
}
