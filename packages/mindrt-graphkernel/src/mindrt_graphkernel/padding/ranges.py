"""Works out what a tensor holds at the tokens where a mask is 0, or is 1, through any arithmetic on that mask."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple, cast

from mindrt.backend import Array, Builder, Fusion, Node, Value, constant, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.padding.axes import sources_of
from mindrt_graphkernel.padding.places import Place, Places
from mindrt_graphkernel.rewrites.matching import made_by
from mindrt_graphkernel.rewrites.positions import linear, slack_of

_DEEPEST = 32
_LARGEST_CONSTANT = 1 << 20
"""Elements. A larger one is a weight, and is not read."""
_COUNTS = (dtypes.INT32, dtypes.INT64)
_MONOTONE = (op.add, op.subtract, op.multiply, op.negative, op.maximum, op.minimum, op.convert)
"""In each operand, and where the result is a float. So they are least and greatest at the operands' bounds."""


class Range(NamedTuple):
    """All the elements lie within it, and none is NaN."""

    low: float
    high: float

    @property
    def point(self) -> float | None:
        return self.low if self.low == self.high else None


class Facts(NamedTuple):
    """Which elements of a tensor are in question."""

    numbers: tuple[tuple[Place, int], ...] = ()
    """Their token along each of these places has that number in the mask."""
    diagonal: tuple[int, int] | None = None
    """They have the same position along these two axes, as a query's own key has."""

    @staticmethod
    def padded(place: Place) -> Facts:
        return Facts(((place, 0),))


def hull(ranges: Sequence[Range | None]) -> Range | None:
    known = [it for it in ranges if it]
    return Range(min(it.low for it in known), max(it.high for it in known)) if len(known) == len(ranges) else None


class Ranges:
    def __init__(self, places: Places, folder: Callable[[Node], Sequence[Array] | None] | None) -> None:
        self._places = places
        self._folder = folder
        self.counts_tokens = False
        """Whether an answer rests on a sentence's count of real tokens, and so holds only if its padding comes last."""
        self._known: dict[tuple[Value, Facts], Range | None] = {}

    def of(self, value: Value, facts: Facts, depth: int = _DEEPEST) -> Range | None:
        """None where nothing is known."""
        if (value, facts) not in self._known:
            found = self._work_out(value, facts, depth) if depth else None
            self._known[value, facts] = found or (Range(False, True) if value.dtype == dtypes.BOOL else None)
        return self._known[value, facts]

    def of_input(self, node: Node, index: int, facts: Facts, depth: int = _DEEPEST) -> Range | None:
        """For `facts` about the node's result."""
        followed = ((self._places.follow(node, place), number) for place, number in facts.numbers)
        own = tuple((place, number) for sources, number in followed if sources and (place := sources[index].place))
        first, second = (sources_of(node, axis) for axis in facts.diagonal) if facts.diagonal else (None, None)
        axes = tuple(it[index] for it in (first, second) if it and it[index] is not None)
        return self.of(node.inputs[index], Facts(own, cast("tuple[int, int]", axes) if len(axes) == 2 else None), depth)

    def _work_out(self, value: Value, facts: Facts, depth: int) -> Range | None:
        node = value.producer
        if value is self._places.mask:
            return next((Range(it, it) for place, it in facts.numbers if place == self._places.of_mask), None)
        is_square = facts.diagonal and all(value.shape[axis] == self._places.length for axis in facts.diagonal)
        if facts.diagonal and is_square and (found := _on_diagonal(value, facts.diagonal)):
            return found
        if node is None:
            return _of_constant(value.constant)
        if node.operator is op.iota:
            return Range(0, 2**62)
        if node.operator.fusion is Fusion.VIEW:
            return self.of_input(node, 0, facts, depth - 1)
        if node.operator.fusion is Fusion.GATHER:
            return self.of(node.inputs[0], Facts(), depth - 1)
        if node.operator.fusion is not Fusion.ELEMENTWISE:
            return None
        for place, number in facts.numbers if node.operator is op.less else ():
            if self._compares_with_count(node, place, depth - 1):
                self.counts_tokens = True
                return Range(bool(number), bool(number))
        return self._of_elements(node, [self.of_input(node, it, facts, depth - 1) for it in range(len(node.inputs))])

    def _compares_with_count(self, less: Node, place: Place, depth: int) -> bool:
        """Whether it is `position < sum(mask)`, as in the files that onnxruntime has optimised."""
        places, (positions, count) = self._places, less.inputs
        sources = places.follow(less, place)
        if not sources or sources[1].length is not None or not places.fits(less.output.shape, place):
            return False
        line, along = linear(positions), sources[0].length
        if not line or line.offset != 0 or along is None or positions.shape[along] != places.length:
            return False
        if any(
            size != 1 and stride != (axis == along)
            for axis, (size, stride) in enumerate(zip(line.shape, line.strides, strict=True))
        ):
            return False
        batch = sources[1].batch
        while (step := made_by(count, op.reshape, op.convert)) and count.dtype in _COUNTS:
            (count,), (batch,) = step.inputs, (batch is not None and sources_of(step, batch)) or (None,)
        total = made_by(count, op.reduce_sum)
        if not total or count.dtype not in _COUNTS or total.inputs[0].shape != places.mask.shape:
            return False
        if total.integers("axes") != (1,) or batch != places.of_mask.batch:
            return False
        return all(self.of(total.inputs[0], Facts(((places.of_mask, it),)), depth) == Range(it, it) for it in (0, 1))

    def _of_elements(self, node: Node, operands: list[Range | None]) -> Range | None:
        operator = node.operator
        if operator is op.where:
            condition = operands[0] and operands[0].point
            return hull(operands[1:]) if condition is None else operands[1 if condition else 2]
        known = [it for it in operands if it]
        if operator is op.multiply and node.output.dtype in dtypes.INTEGERS and Range(0, 0) in known:
            return Range(0, 0)
        if len(known) < len(operands):
            return None
        are_few = all(it.point is not None or x.dtype == dtypes.BOOL for it, x in zip(known, node.inputs, strict=True))
        is_monotone = operator in _MONOTONE and node.output.dtype in dtypes.FLOATS
        # An infinity times a zero between the bounds would be NaN.
        may_be_nan = operator is op.multiply and any(math.isinf(bound) for it in known for bound in it)
        if not (are_few or (is_monotone and not may_be_nan)):
            return None
        return hull([self._fold(node, corner) for corner in product(*map(set, known))])

    def _fold(self, node: Node, numbers: Sequence[float]) -> Range | None:
        with Builder(self._folder):
            operands = (constant(number, value.dtype) for number, value in zip(numbers, node.inputs, strict=True))
            return _of_constant(node.operator(*operands, **node.attributes).constant)


def _on_diagonal(value: Value, axes: tuple[int, int]) -> Range | None:
    """Of a constant, or of a distance between two positions, or of a comparison of that."""
    if value.constant is not None:
        return _of_constant(value.constant.diagonal(0, *axes))
    line = slack_of(value) if value.dtype == dtypes.BOOL else linear(value)
    if not line or not isinstance(line.offset, int) or sum(line.strides[axis] for axis in axes) != 0:
        return None
    if any(size != 1 and line.strides[axis] != 0 for axis, size in enumerate(line.shape) if axis not in axes):
        return None
    number = line.offset >= 0 if value.dtype == dtypes.BOOL else line.offset
    return Range(number, number)


def _of_constant(array: Array | None) -> Range | None:
    if array is None or array.dtype not in dtypes.ALL or not 0 < array.size <= _LARGEST_CONSTANT:
        return None
    found = Range(array.min().item(), array.max().item())
    return None if math.isnan(found.low) or math.isnan(found.high) else found
