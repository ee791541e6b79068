"""How a node reads each of its inputs, seen through the free nodes on the way."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from mindrt.backend import Fusion, Node, Shape, Value
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.fusion.roles import Role, free_behind, is_view

_ONE_TO_ONE = frozenset({op.reshape, op.transpose, op.relayout, op.convert, op.subtract, op.multiply})
"""Among free nodes."""


@dataclass(frozen=True)
class Edge:
    source: Value
    in_step: bool = False
    """Each element is read once, so the reader's loops can be the producer's."""
    repeats: bool = False
    """Some elements may be read many times."""
    splits: bool = False
    """A reshape on the way divides an axis, which an anchor's loops cannot follow."""
    tangled: bool = False
    """A gather or a slice chooses among the elements of a reshape, and loops cannot trace that choice back."""


def edge_into(node: Node, index: int, roles: Mapping[Node, Role], callback: Callback) -> Edge:
    free = [step for step in free_behind(node.inputs[index], roles) if step.inputs]
    source = free[-1].inputs[0] if free else node.inputs[index]
    if roles[node] in (Role.ALONE, Role.ANCHOR) or source.producer is None:
        return Edge(source)
    operators = {step.operator for step in ([node, *free] if is_view(node) else free)}
    gathered = node.operator.fusion is Fusion.GATHER and index == 0
    broadcast = roles[node] is Role.MAP and not is_view(node) and _is_broadcast(node, index, callback)
    repeats = gathered or broadcast or op.broadcast_to in operators
    # What is only written can go to any shape, through the strides of its store.
    splits = not is_view(node) and any(step.operator is op.reshape and _splits(step, callback) for step in free)
    chooses = gathered or op.strided_slice in operators
    tangled = (gathered and op.reshape in operators) or (chooses and is_view(source.producer))
    return Edge(source, not repeats and operators <= _ONE_TO_ONE, repeats, splits, tangled)


def long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _is_broadcast(node: Node, index: int, callback: Callback) -> bool:
    return long_axes(callback.input_infer_shape(node, index)) != long_axes(callback.output_infer_shape(node))


def _splits(reshape: Node, callback: Callback) -> bool:
    """Whether a reshape does more than merge axes that are neighbours in memory."""
    before, after = callback.input_shape(reshape), callback.output_shape(reshape)
    return not {1, *accumulate(before, mul)} >= {*accumulate(after, mul)}
