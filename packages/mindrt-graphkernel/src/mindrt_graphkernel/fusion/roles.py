"""The part that each node can play in a fused kernel.

Most views need no kernel at all: each reader takes a copy of them, and reads their source through other strides. A view
is *written* only where some reader cannot do that.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import Enum, auto

from mindrt.backend import DEFAULT_LAYOUT, Fusion, FusionSupport, Graph, Layout, Node, Value, View, layout_of
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.fusion.assembly import uses_in

_LONGEST_CHAIN = 16
"""Views in a row that a reader copies."""


class Role(Enum):
    FREE = auto()
    """Copied into the group of each reader: a view, a generator, a conversion to a wider dtype, or dequantising."""
    MAP = auto()
    """Computes each element on its own: an elementwise operator, a gather, or a view that is written."""
    REDUCTION = auto()
    ANCHOR = auto()
    PLACEMENT = auto()
    """Only decides where its inputs' elements are written: a concatenation, its room, or constant padding."""
    ALONE = auto()
    """Keeps a kernel or an actor of its own."""


_BY_KIND = {
    Fusion.ELEMENTWISE: Role.MAP,
    Fusion.GATHER: Role.MAP,
    Fusion.REDUCTION: Role.REDUCTION,
    Fusion.VIEW: Role.FREE,
}


def is_view(node: Node) -> bool:
    """A change of layout counts: it leaves each element at its position, and strides can read any layout."""
    return node.operator.fusion is Fusion.VIEW or node.operator is op.relayout


def handles_dtypes(node: Node, callback: Callback, support: FusionSupport) -> bool:
    """Whether the loops can read and write a node's tensors. What a kernel narrows them to is its own affair."""
    stored = {value.dtype for value in (*node.inputs, *node.outputs)}
    device = callback.context.device
    return support.dtypes >= stored and (device is None or all(map(device.stores, stored)))


def free_behind(value: Value, roles: Mapping[Node, Role]) -> Iterator[Node]:
    """The free nodes that lead to `value`, the last first."""
    node = value.producer
    while node and roles[node] is Role.FREE:
        yield node
        node = node.inputs[0].producer if node.inputs else None


def assign_roles(graph: Graph, callback: Callback, support: FusionSupport) -> dict[Node, Role]:
    roles = {node: _natural_role(node, callback, support) for node in graph.nodes}
    windows = _Windows(graph, roles)
    for node in graph.nodes:
        if roles[node] is Role.MAP and _dequantises(node, roles):
            roles[node] = Role.FREE
        if roles[node] is Role.FREE:
            windows.bound_chain(node)
    for value in graph.outputs:
        windows.require_in_memory(value)
    for node in reversed(graph.nodes):
        for index, value in enumerate(node.inputs):
            if roles[node] is Role.ANCHOR:
                windows.require_for_anchor(value, callback.input_format(node, index))
            elif roles[node] is Role.MAP and node.operator.fusion is Fusion.GATHER and index == 0:
                windows.require_strides(value)
            elif roles[node] is Role.ALONE:
                windows.require_in_memory(value)
            elif roles[node] is not Role.FREE:
                windows.require_for_loops(value)
    return roles


def _natural_role(node: Node, callback: Callback, support: FusionSupport) -> Role:
    operator = node.operator
    if operator.fusion is Fusion.STRUCTURAL or node.defines or operator.effects or operator.random:
        return Role.ALONE
    if len(node.outputs) != 1 or callback.processor(node) != callback.target():
        return Role.ALONE
    if not handles_dtypes(node, callback, support) or 0 in callback.output_infer_shape(node):
        return Role.ALONE
    if operator in support.anchors:
        return Role.ANCHOR
    if operator in (op.relayout, op.iota, op.sizes):
        return Role.FREE
    if operator is op.convert and callback.input_type(node).itemsize < callback.output_type(node).itemsize:
        return Role.FREE if operator in support.operators else Role.ALONE
    if operator in (op.concat, op.leave_room) or (operator is op.pad and node.attributes["mode"] == "constant"):
        return Role.PLACEMENT
    if operator.fusion is Fusion.GATHER:
        return Role.MAP if support.gathers else Role.ALONE
    compiles = operator in support.operators or operator.decomposition or operator.view_rule
    return _BY_KIND.get(operator.fusion, Role.ALONE) if compiles else Role.ALONE


def _dequantises(node: Node, roles: Mapping[Node, Role]) -> bool:
    """Whether it takes the zero off widened bytes, or scales them. Bytes are better written than their floats."""
    if node.operator not in (op.subtract, op.multiply) or node.inputs[1].scalar is None:
        return False
    behind = list(free_behind(node.inputs[0], roles))
    is_whole = [step.operator for step in behind[:2]] == [op.subtract, op.convert] and node.operator is op.multiply
    widening = next(iter(behind[is_whole:]), None)
    widens_bytes = widening is not None and widening.operator is op.convert and widening.inputs[0].dtype in op.BYTES
    return widens_bytes and node.output.shape == node.inputs[0].shape


class _Windows:
    """Follows strides along each chain of free nodes, and changes the role of those that must be written."""

    def __init__(self, graph: Graph, roles: dict[Node, Role]) -> None:
        self._roles = roles
        self._uses = uses_in(graph)

    def _chain(self, value: Value) -> list[Node]:
        return list(free_behind(value, self._roles))

    def bound_chain(self, node: Node) -> None:
        if len(self._chain(node.output)) > _LONGEST_CHAIN:
            self._write(node)

    def _write(self, node: Node) -> None:
        # A reshape of a tensor that is written for other readers anyway shares its bytes.
        shares = node.operator is op.reshape and self._uses[node.inputs[0]] > 1 and not self._chain(node.inputs[0])
        self._roles[node] = Role.ALONE if shares or not node.inputs else Role.MAP

    def require_in_memory(self, value: Value) -> None:
        for node in self._chain(value)[:1]:
            self._write(node)

    def require_strides(self, value: Value) -> View:
        """`value` as strides on a stored or generated tensor, once the reshapes that have none are written."""
        chain = [node for node in self._chain(value) if node.inputs]
        source = chain[-1].inputs[0] if chain else value
        view = View.dense(source.shape, layout_of(source))
        for node in reversed(chain):
            seen = node.operator.view_rule(view, **node.attributes) if node.operator.view_rule else view
            if seen is None:
                self._write(node)
            view = seen or View.dense(node.output.shape, layout_of(node.output))
        return view

    def require_for_anchor(self, value: Value, layout: Layout) -> None:
        """An anchor reads memory through any strides, except that a layout of its own choice keeps its inner axis."""
        for node in self._chain(value):
            if not is_view(node):
                self._write(node)
                break
        if not (chain := self._chain(value)):
            return
        view = self.require_strides(value)
        if layout != DEFAULT_LAYOUT or chain[0].operator is op.relayout:
            inner = layout.axes(value.rank)[-1]
            if view.strides[inner] != 1 and view.shape[inner] != 1:
                self.require_in_memory(value)

    def require_for_loops(self, value: Value) -> None:
        """Loops follow a reshape that strides cannot by dividing themselves, but not if a slice then cuts across it."""
        for node in self._chain(value):
            if node.operator is op.strided_slice:
                self.require_strides(node.inputs[0])
                break
