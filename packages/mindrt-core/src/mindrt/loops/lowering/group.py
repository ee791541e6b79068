"""The nodes that are being lowered: where their inputs and outputs lie in memory, and what composites stand for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from mindrt import operators as op
from mindrt.errors import UnsupportedError
from mindrt.ir import Builder, Dim, Fusion, Layout, Node, Value, View, decompose
from mindrt.loops.description import FusionSupport, Window
from mindrt.loops.lowering.coordinates import Unfit


@dataclass(frozen=True)
class Piece:
    """A region of an output, and the value that fills it, by broadcasting if need be."""

    output: int
    region: View
    value: Value


class Group:
    """Nodes between some inputs and some outputs. It finds them from the outputs, through `Value.producer`."""

    def __init__(self, inputs: Sequence[Value], layouts: Sequence[Layout], support: FusionSupport) -> None:
        self.support = support
        self._inputs = {value: (index, layouts[index]) for index, value in reversed(list(enumerate(inputs)))}
        self._windows: dict[Value, Window | None] = {}
        self._expanded: dict[Value, Value] = {}
        self._whole: set[Node] = set()
        """The composites whose decomposition cannot express them."""
        self._pivots: dict[Value, Node | None] = {}

    def resolve(self, value: Value) -> tuple[Value, Node | None]:
        """What `value` is once composites are expanded, and the node that computes it, if that is in the group."""
        while value not in self._inputs and (node := value.producer):
            if node.operator is op.relayout:
                value = node.inputs[0]
            elif value in self._expanded or self._expand(node):
                value = self._expanded[value]
            else:
                return value, node
        return value, None

    def _expand(self, node: Node) -> bool:
        operator = node.operator
        if operator.decomposition is None or operator in self.support.operators or operator in self.support.anchors:
            return False
        if node in self._whole or operator is op.leave_room:
            return False
        with Builder() as builder:
            builder.origins = node.origins
            results = None
            with suppress(UnsupportedError):
                results = decompose(node)
        # Arithmetic on a tensor of sizes is worked out from their symbols, which this node's launch is not given.
        if any(it.operator is op.sizes and not it.symbols <= node.symbols for it in builder.nodes):
            results = None
        if results is None:
            self._whole.add(node)
        else:
            self._expanded.update(zip(node.outputs, results, strict=True))
        return results is not None

    def window(self, value: Value) -> Window | None:
        """`value` as an input under other strides, if it is one."""
        if value not in self._windows:
            self._windows[value] = self._find_window(*self.resolve(value))
        return self._windows[value]

    def _find_window(self, value: Value, node: Node | None) -> Window | None:
        if value in self._inputs:
            index, layout = self._inputs[value]
            return Window(value.dtype, index, View.dense(value.shape, layout))
        if node is None or node.operator.view_rule is None or (source := self.window(node.inputs[0])) is None:
            return None
        view = node.operator.view_rule(source.view, **node.attributes)
        return None if view is None else replace(source, view=view)

    def pivot(self, value: Value) -> Node | None:
        """The anchor or the last reduction that `value` depends on, which dictates the loops."""
        if value not in self._pivots:
            _, node = self.resolve(value)
            if node and node.operator not in self.support.anchors and node.operator.fusion is not Fusion.REDUCTION:
                node = next(filter(None, map(self.pivot, node.inputs)), None)
            self._pivots[value] = node
        return self._pivots[value]

    def pieces(self, output: int, region: View, value: Value) -> Iterator[Piece]:
        """Follow an output back through the nodes that only decide where elements are written."""
        if 0 in region.shape:
            return
        value, node = self.resolve(value)
        parts = _PLACEMENTS[node.operator](node, region) if node and node.operator in _PLACEMENTS else None
        if parts is None:
            yield Piece(output, region, value)
            return
        for part, source in parts:
            if part.shape == source.shape:
                yield from self.pieces(output, part, source)
            elif 0 not in part.shape:
                yield Piece(output, part, source)

    def require_dtype(self, value: Value) -> None:
        if value.dtype not in self.support.dtypes:
            raise Unfit(f"generated loops do not handle {value.dtype}")


Parts = Sequence[tuple[View, Value]]


def _reshaped(node: Node, region: View) -> Parts | None:
    inner = region.reshape(node.inputs[0].shape)
    return None if inner is None else [(inner, node.inputs[0])]


def _transposed(node: Node, region: View) -> Parts:
    order = node.integers("permutation")
    strides = tuple(region.strides[order.index(axis)] for axis in range(len(order)))
    return [(View(node.inputs[0].shape, strides, region.offset), node.inputs[0])]


def _concatenated(node: Node, region: View) -> Parts:
    axis, parts, offset = node.attribute("axis", int), [], region.offset
    for part in node.inputs:
        parts.append((View(part.shape, region.strides, offset), part))
        offset += part.shape[axis] * region.strides[axis]
    return parts


def _padded(node: Node, region: View) -> Parts | None:
    if node.attributes["mode"] != "constant":
        return None
    (source, fill), parts = node.inputs, []

    def slab(axis: int, start: Dim, size: Dim) -> View:
        shape = op.with_size(region.shape, axis, size)
        return View(shape, region.strides, region.offset + start * region.strides[axis])

    for axis, (before, size, after) in enumerate(
        zip(node.dims("before"), source.shape, node.dims("after"), strict=True)
    ):
        parts += [(slab(axis, 0, before), fill), (slab(axis, before + size, after), fill)]
        region = slab(axis, before, size)
    return [(region, source), *parts]


def _within_room(node: Node, region: View) -> Parts:
    offset = sum(start * stride for start, stride in zip(node.dims("starts"), region.strides, strict=True))
    return [(View(node.inputs[0].shape, region.strides, region.offset + offset), node.inputs[0])]


_PLACEMENTS = {
    op.reshape: _reshaped,
    op.transpose: _transposed,
    op.concat: _concatenated,
    op.pad: _padded,
    op.leave_room: _within_room,
}
"""For each operator that only places its inputs' elements: where each input goes, given where the output goes."""
