"""Works out what a tensor holds at the tokens where a mask is 0, or is 1, through any arithmetic on that mask."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

from mindrt.backend import Array, Builder, Fusion, Node, Value, constant, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.padding.places import Place, Places

_DEEPEST = 32
_LARGEST_CONSTANT = 1 << 20
"""Elements. A larger one is a weight, and is not read."""
_MONOTONE = (op.add, op.subtract, op.multiply, op.negative, op.maximum, op.minimum, op.convert)
"""In each operand, and where the result is a float. So they are least and greatest at the operands' bounds."""


class Range(NamedTuple):
    """All the elements lie within it, and none is NaN."""

    low: float
    high: float

    @property
    def point(self) -> float | None:
        return self.low if self.low == self.high else None


Facts: TypeAlias = tuple[tuple[Place, int], ...]
"""The elements in question are those whose token along each place has that number in the mask."""


def hull(ranges: Sequence[Range | None]) -> Range | None:
    known = [it for it in ranges if it]
    return Range(min(it.low for it in known), max(it.high for it in known)) if len(known) == len(ranges) else None


class Ranges:
    def __init__(self, places: Places, folder: Callable[[Node], Sequence[Array] | None] | None) -> None:
        self._places = places
        self._folder = folder
        self._known: dict[tuple[Value, Facts], Range | None] = {}

    def of(self, value: Value, facts: Facts, depth: int = _DEEPEST) -> Range | None:
        """None where nothing is known."""
        if (value, facts) not in self._known:
            found = self._work_out(value, facts, depth) if depth else None
            self._known[value, facts] = found or (Range(False, True) if value.dtype == dtypes.BOOL else None)
        return self._known[value, facts]

    def of_input(self, node: Node, index: int, facts: Facts, depth: int = _DEEPEST) -> Range | None:
        """For `facts` about the node's result."""
        followed = ((self._places.follow(node, place), number) for place, number in facts)
        own = tuple((place, number) for sources, number in followed if sources and (place := sources[index].place))
        return self.of(node.inputs[index], own, depth)

    def _work_out(self, value: Value, facts: Facts, depth: int) -> Range | None:
        node = value.producer
        if value is self._places.mask:
            return next((Range(number, number) for place, number in facts if place == self._places.of_mask), None)
        if node is None:
            return _of_constant(value)
        if node.operator is op.iota:
            return Range(0, 2**62)
        if node.operator.fusion is Fusion.VIEW:
            return self.of_input(node, 0, facts, depth - 1)
        if node.operator.fusion is Fusion.GATHER:
            return self.of(node.inputs[0], (), depth - 1)
        if node.operator.fusion is not Fusion.ELEMENTWISE:
            return None
        return self._of_elements(node, [self.of_input(node, it, facts, depth - 1) for it in range(len(node.inputs))])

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
            return _of_constant(node.operator(*operands, **node.attributes))


def _of_constant(value: Value) -> Range | None:
    array = value.constant
    if array is None or value.dtype not in dtypes.ALL or not 0 < array.size <= _LARGEST_CONSTANT:
        return None
    found = Range(array.min().item(), array.max().item())
    return None if math.isnan(found.low) or math.isnan(found.high) else found
