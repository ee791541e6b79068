"""Writes one loop nest, by asking of each output which steps give its element at the loops' position."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mindrt import operators as op
from mindrt.ir import Dim, DType, Fusion, Node, Operator, Origin, Shape, Value, dims, dtypes
from mindrt.loops.description import (
    Anchor,
    AnchorResult,
    CheckedIndex,
    Compute,
    Load,
    LoopNest,
    Position,
    Reduce,
    Scalar,
    Step,
    Store,
)
from mindrt.loops.lowering.coordinates import (
    ZERO,
    Coordinates,
    Linear,
    Split,
    Unfit,
    before_broadcast,
    before_view,
    combine,
    flatten,
    reshaped,
)
from mindrt.loops.lowering.group import Group, Piece

_MOST_STEPS = 1024
"""A value that is read through many different views is computed once for each, which can multiply without end."""
_MOST_SPLITS = 16
_LARGEST_PLAIN_TERM = 4


@dataclass(frozen=True)
class Domain:
    """The shape that a nest runs over: that of an anchor's result, of a reduction's input, or else of an output."""

    shape: Shape
    reduced: tuple[int, ...] | None = None
    anchor: Node | None = None
    alone: Piece | None = None
    """One that shares its nest with no other."""


def write_nest(group: Group, domain: Domain, pieces: Sequence[Piece], pivot: Node | None) -> LoopNest:
    """A nest with at least one loop for each axis of the domain: the reduced ones last, and otherwise in order."""
    order = sorted(range(len(domain.shape)), key=lambda axis: axis in (domain.reduced or ()))
    loops = [(axis, domain.shape[axis]) for axis in order]
    for _ in range(_MOST_SPLITS):
        try:
            return _Writer(group, domain, loops, pivot).write(pieces)
        except Split as split:
            if domain.anchor:
                break
            axis, extent = loops[split.axis]
            loops[split.axis : split.axis + 1] = [(axis, extent // split.inner), (axis, split.inner)]
    raise Unfit("a reshape divides an axis that the loops must keep whole")


class _Writer:
    def __init__(self, group: Group, domain: Domain, loops: Sequence[tuple[int, Dim]], pivot: Node | None) -> None:
        """Each of `loops` is an axis of the domain and an extent."""
        self.group, self.domain, self.pivot = group, domain, pivot
        self.loops = tuple(extent for _, extent in loops)
        self.outer = sum(axis not in (domain.reduced or ()) for axis, _ in loops)
        self.extents = dict(enumerate(self.loops))
        self.origin = tuple(self._coordinate(axis, loops) for axis in range(len(domain.shape)))
        self.steps: dict[Step, int] = {}
        self._elements: dict[tuple[Value, Coordinates], int] = {}
        self._places: dict[Value, Coordinates | None] = {}

    @staticmethod
    def _coordinate(axis: int, loops: Sequence[tuple[int, Dim]]) -> Linear:
        own = {index: extent for index, (along, extent) in enumerate(loops) if along == axis and extent != 1}
        return flatten(tuple(Linear(((index, 1),)) for index in own), tuple(own.values()))

    def write(self, pieces: Sequence[Piece]) -> LoopNest:
        stores = tuple(map(self._store, pieces))
        anchor = self._describe_anchor(self.domain.anchor) if self.domain.anchor else None
        return LoopNest(self.loops, tuple(self.steps), stores, len(self.loops) - self.outer, anchor)

    def _store(self, piece: Piece) -> Store:
        region, value = piece.region, piece.value
        at = self._place(value) if self.pivot and value.shape == region.shape else self.origin
        if at is None:
            raise Unfit("an output does not have one element for each point, or for each row, of the loops")
        step = self.element(value, before_broadcast(at, region.shape, value.shape))
        access = combine(at, region.strides, region.offset).access(len(self.loops))
        per_row = self.domain.reduced is not None and all(stride == 0 for stride in access.strides[self.outer :])
        return Store(piece.output, access, step, per_row)

    def _describe_anchor(self, node: Node) -> Anchor:
        windows = tuple(filter(None, map(self.group.window, node.inputs)))
        if len(windows) < len(node.inputs):
            raise Unfit(f"an operand of {node.operator.name} is not an input under other strides")
        compute_dtype = node.info.compute_dtype if node.info else None
        return Anchor(node.operator, windows, tuple(node.attributes.items()), compute_dtype)

    def _place(self, value: Value) -> Coordinates | None:
        """The element of `value` that belongs to the loops' position, found by following the pivot forwards."""
        if value not in self._places:
            self._places[value] = self._follow(value) if self.group.pivot(value) else None
        if self._places[value] is None and value.shape == self.domain.shape:
            return self.origin
        return self._places[value]

    def _follow(self, value: Value) -> Coordinates | None:
        value, node = self.group.resolve(value)
        if node is None or node is self.domain.anchor:
            return self.origin
        if node.operator.fusion is Fusion.ELEMENTWISE:
            places = (self._place(x) for x in node.inputs if x.shape == value.shape and self.group.pivot(x))
            return next((at for at in places if at is not None), None)
        at = self.origin if node is self.pivot else self._place(node.inputs[0])
        if at is None:
            return None
        if node.operator.fusion is Fusion.REDUCTION:
            return tuple(ZERO if axis in node.integers("axes") else part for axis, part in enumerate(at))
        if node.operator is op.transpose:
            return tuple(at[axis] for axis in node.integers("permutation"))
        return reshaped(at, node.inputs[0].shape, value.shape, self.extents) if node.operator is op.reshape else None

    def element(self, value: Value, at: Coordinates) -> int:
        """The step that gives the element of `value` at a position."""
        if (found := self._elements.get((value, at))) is not None:
            return found
        if len(self._elements) > _MOST_STEPS:
            raise Unfit(f"the loops would have more than {_MOST_STEPS} steps")
        resolved, node = self.group.resolve(value)
        self.group.require_dtype(value)
        if 0 in value.shape:
            raise Unfit("a tensor is always empty")
        if resolved.constant is not None and resolved.constant.size == 1:
            found = self._add(Scalar(value.dtype, resolved.constant.tobytes()))
        elif (window := self.group.window(value)) and not (node and node.inputs[0].scalar is not None):
            access = combine(at, window.view.strides, window.view.offset).access(len(self.loops))
            found = self._add(Load(value.dtype, window.input, access))
        elif node is None:
            raise Unfit("a constant is not among the inputs")
        elif node.operator in self.group.support.anchors:
            found = self._anchor_result(node, at)
        elif rule := _BY_OPERATOR.get(node.operator) or _BY_KIND.get(node.operator.fusion):
            found = rule(self, node, at)
        else:
            raise Unfit(f"{node.operator.name} cannot be computed one element at a time")
        self._elements[value, at] = found
        return found

    def _add(self, step: Step) -> int:
        if isinstance(step, Compute | Reduce) and step.operator not in self.group.support.operators:
            raise Unfit(f"generated loops have no {step.operator.name}")
        return self.steps.setdefault(step, len(self.steps))

    def _convert(self, step: int, source: DType, dtype: DType) -> int:
        return step if source == dtype else self._add(Compute(dtype, op.convert, (step,), (("dtype", dtype),)))

    def _position(self, count: Linear) -> int:
        if not count.terms and isinstance(count.offset, int):
            with suppress(OverflowError):
                return self._add(Scalar(dtypes.INT64, np.int64(count.offset).tobytes()))
        return self._add(Position(count.access(len(self.loops))))

    def _anchor_result(self, node: Node, at: Coordinates) -> int:
        if node is not self.domain.anchor or at != self.origin:
            raise Unfit(f"the result of {node.operator.name} is needed at another position than it is produced")
        return self._add(AnchorResult(node.output.dtype))

    def elementwise(self, node: Node, at: Coordinates) -> int:
        shape = node.output.shape
        operands = [self.element(value, before_broadcast(at, shape, value.shape)) for value in node.inputs]
        if _has_jumps(node):
            operands = list(map(self._rounded, operands, node.inputs))
        step = self._add(Compute(node.output.dtype, node.operator, tuple(operands), tuple(node.attributes.items())))
        return self._rounded(step, node.output) if _adds_large_number(node) else step

    def _rounded(self, step: int, value: Value) -> int:
        """A 16-bit float, which a backend may have kept in float32, as its own dtype holds it."""
        if value.dtype not in dtypes.HALVES or self.group.window(value) or value.constant is not None:
            return step
        return self._add(Compute(value.dtype, op.convert, (step,), (("dtype", value.dtype),)))

    def view(self, node: Node, at: Coordinates) -> int:
        try:
            before = before_view(at, node, self.extents)
        except Split as split:
            if not self._can_divide(split):
                raise
            return self.view(node, tuple(self._divided(part, split) for part in at))
        return self.element(node.inputs[0], before)

    def _can_divide(self, split: Split) -> bool:
        """A window's loops cannot be split, as an upsampled operand would need. Its pixels can afford a division."""
        anchor = self.domain.anchor
        is_window = anchor is not None and "dilations" in anchor.attributes
        return is_window and split.axis >= 2 and isinstance(split.inner, int) and self.group.support.gathers

    def _divided(self, position: Linear, split: Split) -> Linear:
        """The same position, with the quotient and the remainder of a loop's index in place of that index."""
        if (times := dict(position.terms).get(split.axis)) is None:
            return position
        operands = (self._position(Linear(((split.axis, 1),))), self._position(Linear((), split.inner)))
        quotient = self._index(
            self._add(Compute(dtypes.INT64, op.divide, operands)), self.loops[split.axis] // split.inner
        )
        remainder = self._index(self._add(Compute(dtypes.INT64, op.fmod, operands)), split.inner)
        others = Linear(tuple(term for term in position.terms if term[0] != split.axis), position.offset)
        return combine((others, quotient, remainder), (1, times * split.inner, times))

    def reduction(self, node: Node, at: Coordinates) -> int:
        (source,), axes, reduced = node.inputs, node.integers("axes"), self.domain.reduced or ()
        row, own = tuple(self.domain.shape[axis] for axis in reduced), tuple(source.shape[axis] for axis in axes)
        indices = [index for part in at for index, _ in part.terms]
        if self.domain.reduced is None or not all(0 <= index < self.outer for index in indices):
            raise Unfit(f"{node.operator.name} would run again for each element")
        if dims.product(row) != dims.product(own):
            raise Unfit("the reductions have rows of different lengths")
        along = dict(
            zip(axes, reshaped(tuple(self.origin[axis] for axis in reduced), row, own, self.extents), strict=True)
        )
        step = self.element(source, tuple(along.get(axis, part) for axis, part in enumerate(at)))
        wide = dtypes.accumulator(source.dtype)
        total = self._add(Reduce(wide, node.operator, self._convert(step, source.dtype, wide)))
        return self._convert(total, wide, source.dtype)

    def take(self, node: Node, at: Coordinates) -> int:
        axis = node.attribute("axis", int)
        end = axis + node.inputs[1].rank
        return self.element(node.inputs[0], (*at[:axis], self._checked(node, at[axis:end]), *at[end:]))

    def take_along_axis(self, node: Node, at: Coordinates) -> int:
        axis = node.attribute("axis", int)
        return self.element(node.inputs[0], (*at[:axis], self._checked(node, at), *at[axis + 1 :]))

    def _checked(self, node: Node, at: Coordinates) -> Linear:
        if not self.group.support.gathers:
            raise Unfit("generated loops have no gathers")
        source, indices = node.inputs
        size = source.shape[node.attribute("axis", int)]
        return self._index(self.element(indices, at), size, node.origins)

    def _index(self, number: int, size: Dim, origins: tuple[Origin, ...] = ()) -> Linear:
        step = self._add(CheckedIndex(number, size, origins))
        self.extents[~step] = size
        return Linear(((~step, 1),))

    def iota(self, node: Node, at: Coordinates) -> int:
        return self._position(at[0])

    def sizes(self, node: Node, at: Coordinates) -> int:
        first, *others = node.dims("elements")
        found = self._position(Linear((), first))
        for index, size in enumerate(others, 1):
            if size != first:
                rank = self._position(flatten(at, node.output.shape))
                here = self._add(Compute(dtypes.BOOL, op.equal, (rank, self._position(Linear((), index)))))
                found = self._add(Compute(dtypes.INT64, op.where, (here, self._position(Linear((), size)), found)))
        return self._convert(found, dtypes.INT64, node.output.dtype)


def _has_jumps(node: Node) -> bool:
    """Whether the last bit of an operand can change the result by a whole step."""
    if node.operator is op.convert:
        return node.output.dtype not in dtypes.FLOATS
    return (
        node.operator in (op.floor, op.ceil, op.rint, op.sign, op.remainder, op.fmod)
        or node.output.dtype == dtypes.BOOL
    )


def _adds_large_number(node: Node) -> bool:
    """Adding one and taking it away again is a way of rounding."""
    return node.operator in (op.add, op.subtract) and any(abs(x.scalar or 0) > _LARGEST_PLAIN_TERM for x in node.inputs)


_Rule = Callable[[_Writer, Node, Coordinates], int]
_BY_KIND: dict[Fusion, _Rule] = {
    Fusion.ELEMENTWISE: _Writer.elementwise,
    Fusion.VIEW: _Writer.view,
    Fusion.REDUCTION: _Writer.reduction,
}
_BY_OPERATOR: dict[Operator, _Rule] = {
    op.take: _Writer.take,
    op.take_along_axis: _Writer.take_along_axis,
    op.iota: _Writer.iota,
    op.sizes: _Writer.sizes,
}
