"""The part that each node can play in a fused kernel.

Most views need no kernel at all: each reader takes a copy of them, and reads their source through other strides. A view
is *written* only where some reader cannot do that.
"""

from __future__ import annotations

from enum import Enum, auto

from mindrt.backend import DEFAULT_LAYOUT, Fusion, FusionSupport, Graph, Layout, Node, Value, View, layout_of
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback

_LONGEST_CHAIN = 16
"""Views in a row that a reader copies."""


class Role(Enum):
    FREE = auto()
    """A view or a generator that is copied into the group of each reader."""
    MAP = auto()
    """Computes each element on its own: an elementwise operator, a gather, or a view that is written."""
    REDUCTION = auto()
    ANCHOR = auto()
    PLACEMENT = auto()
    """Only decides where its inputs' elements are written: a concatenation, or padding with a constant."""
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


def assign_roles(graph: Graph, callback: Callback, support: FusionSupport) -> dict[Node, Role]:
    roles = {node: _natural_role(node, callback, support) for node in graph.nodes}
    windows = _Windows(roles)
    for node in graph.nodes:
        if roles[node] is Role.FREE:
            windows.bound_chain(node)
    for value in graph.outputs:
        windows.require_in_memory(value)
    for node in reversed(graph.nodes):
        for index, value in enumerate(node.inputs):
            if roles[node] is Role.ANCHOR:
                windows.require_strided(value, callback.input_format(node, index))
            elif roles[node] is Role.ALONE:
                windows.require_in_memory(value)
    return roles


def _natural_role(node: Node, callback: Callback, support: FusionSupport) -> Role:
    operator = node.operator
    if operator.fusion is Fusion.STRUCTURAL or node.defines or operator.effects or operator.random:
        return Role.ALONE
    if len(node.outputs) != 1 or callback.processor(node) != callback.target():
        return Role.ALONE
    operand_types = (callback.input_type(node, index) for index in range(len(node.inputs)))
    if not support.dtypes >= {callback.output_type(node), *operand_types} or 0 in callback.output_shape(node):
        return Role.ALONE
    if operator in support.anchors:
        return Role.ANCHOR
    if operator in (op.relayout, op.iota, op.sizes):
        return Role.FREE
    if operator is op.concat or (operator is op.pad and node.attributes["mode"] == "constant"):
        return Role.PLACEMENT
    if operator.fusion is Fusion.GATHER:
        return Role.MAP if support.gathers else Role.ALONE
    compiles = operator in support.operators or operator.decomposition or operator.view_rule
    return _BY_KIND.get(operator.fusion, Role.ALONE) if compiles else Role.ALONE


class _Windows:
    """Follows strides along each chain of free views, and changes the role of those that must be written."""

    def __init__(self, roles: dict[Node, Role]) -> None:
        self._roles = roles
        self._lengths: dict[Value, int] = {}

    def bound_chain(self, node: Node) -> None:
        self._lengths[node.output] = 1 + max((self._lengths.get(value, 0) for value in node.inputs), default=0)
        if self._lengths[node.output] > _LONGEST_CHAIN:
            self._roles[node], self._lengths[node.output] = Role.MAP, 0

    def _free_producer(self, value: Value) -> Node | None:
        return value.producer if value.producer and self._roles.get(value.producer) is Role.FREE else None

    def _view(self, value: Value) -> View | None:
        """`value` as strides on the nearest tensor that is in memory."""
        node = self._free_producer(value)
        if node is None:
            return View.dense(value.shape, layout_of(value))
        source = self._view(node.inputs[0]) if is_view(node) else None
        rule = node.operator.view_rule
        return rule(source, **node.attributes) if source and rule else source

    def require_in_memory(self, value: Value) -> None:
        if node := self._free_producer(value):
            # A reshape of a tensor that is in memory anyway shares its bytes.
            shares = node.operator is op.reshape and not self._free_producer(node.inputs[0])
            self._roles[node] = Role.ALONE if shares or not is_view(node) else Role.MAP

    def require_strided(self, value: Value, layout: Layout) -> None:
        """An anchor reads any strides, except that it wants a layout of its own choice to be kept at the inner axis."""
        while self._free_producer(value):
            view = self._view(value)
            if view is None:
                self.require_in_memory(self._first_without_strides(value))
                continue
            inner = layout.axes(value.rank)[-1:]
            converted = layout != DEFAULT_LAYOUT or (value.producer and value.producer.operator is op.relayout)
            if converted and any(view.strides[axis] != 1 and view.shape[axis] != 1 for axis in inner):
                self.require_in_memory(value)
            return

    def _first_without_strides(self, value: Value) -> Value:
        while value.producer and value.producer.inputs and self._view(value.producer.inputs[0]) is None:
            value = value.producer.inputs[0]
        return value
