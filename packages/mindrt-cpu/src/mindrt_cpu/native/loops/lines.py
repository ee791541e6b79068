"""Kernels that walk along one axis in order: running totals, the positions of extremes, and the first few of a sort."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from mindrt.backend import Dim, Operator, dims
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import (
    INT32,
    INT64,
    Index,
    Pointer,
    Value,
    ceil_divide,
    first_lanes,
    maximum,
    minimum,
    select,
)
from mindrt_cpu.native.loops.arithmetic import REDUCTIONS
from mindrt_cpu.native.program import Description, KernelCode, Memory
from mindrt_cpu.native.site import Recipe, Site

_CHUNK_ELEMENTS = 8192
_MOST_KEPT = 128
"""The longest `top_k` that is done by insertion, whose worst case grows with it."""
_TOTALS = {op.cumulative_sum: op.reduce_sum, op.cumulative_product: op.reduce_product}


@dataclass(frozen=True)
class _Lines:
    """A dense tensor as `[outer, length, inner]`, where the axis is the middle one."""

    source: Memory
    outer: Dim
    length: Dim
    inner: Dim

    @contextmanager
    def bundles(self, k: KernelCode, width: int) -> Iterator[_Bundle]:
        """Split the work, and loop over this chunk's lines, up to `width` neighbours at a time."""
        outer, length, inner = map(k.size, (self.outer, self.length, self.inner))
        lanes = 1 if self.inner == 1 else width
        across = ceil_divide(inner, lanes)
        per_chunk = maximum(_CHUNK_ELEMENTS // (length * lanes), 1)
        (chunk,) = k.split(ceil_divide(select(length > 0, outer * across, 0), per_chunk))
        with k.loop(chunk * per_chunk, minimum((chunk + 1) * per_chunk, outer * across)) as number:
            row, part = (number, k.index(0)) if self.inner == 1 else divmod(number, across)
            count = None if self.inner % lanes == 0 else minimum(inner - part * lanes, lanes)
            yield _Bundle(k, row, part * lanes, k.stride(self.inner), lanes, count)


@dataclass(frozen=True, eq=False)
class _Bundle:
    """Neighbouring lines, one in each of `lanes`, whose elements are `step` apart."""

    k: KernelCode
    row: Value
    column: Value
    step: Index
    lanes: int
    count: Value | None

    def start(self, memory: Memory, length: Index) -> Pointer:
        """Where they begin in a tensor whose axis has that length."""
        return self.k.memory(memory) + (self.row * length * self.step + self.column)

    def load(self, start: Pointer, place: Index) -> Value:
        return (start + place * self.step).load(self.lanes, count=self.count)


@dataclass(frozen=True)
class RunningTotal:
    lines: _Lines
    reduction: Operator
    result: Memory

    def emit(self, k: KernelCode) -> None:
        length = k.size(self.lines.length)
        with self.lines.bundles(k, 2 * k.target.lanes) as bundle:
            source, result = bundle.start(self.lines.source, length), bundle.start(self.result, length)
            total = k.variable(bundle.load(source, 0))
            result.store(total, count=bundle.count)
            with k.loop(1, length) as place:
                total.set(REDUCTIONS[self.reduction].combine(total.get(), bundle.load(source, place)))
                (result + place * bundle.step).store(total, count=bundle.count)


@dataclass(frozen=True)
class PositionOfExtreme:
    """The first position of the greatest or least element, or of NaN."""

    lines: _Lines
    greatest: bool
    result: Memory

    def emit(self, k: KernelCode) -> None:
        length = k.size(self.lines.length)
        with self.lines.bundles(k, k.target.lanes) as bundle:
            source = bundle.start(self.lines.source, length)
            position = self._along(source, length) if self.lines.inner == 1 else self._across(bundle, source, length)
            bundle.start(self.result, 1).store(position, count=bundle.count)

    def _beats(self, element: Value, best: Value) -> Value:
        return ~(element <= best if self.greatest else element >= best) & best.equals(best)

    def _across(self, bundle: _Bundle, source: Pointer, length: Value) -> Value:
        k = bundle.k
        best, position = k.variable(bundle.load(source, 0)), k.variable(k.index(0).broadcast(bundle.lanes))
        with k.loop(1, length) as place:
            element = bundle.load(source, place)
            wins = self._beats(element, best)
            best.set(select(wins, element, best))
            position.set(select(wins, place, position))
        return position.get()

    def _along(self, line: Pointer, length: Value) -> Value:
        """Find the vector of a dense line that holds the answer, and then its lane."""
        k, width = line.code, 2 * line.code.target.lanes
        combine = REDUCTIONS[op.reduce_max if self.greatest else op.reduce_min].combine
        count = minimum(length, width)
        winners = k.variable(select(first_lanes(count, width), line.load(width, count=count), line.load()))
        found, best = k.variable(0), k.variable(winners.folded(combine))
        with k.loop(width, length, width) as start:
            # The last vector overlaps the one before it, whose elements cannot win again.
            first = minimum(start, length - width)
            elements = (line + first).load(width)
            with k.when(self._beats(elements, best).any(), likely=False):
                found.set(first)
                winners.set(elements)
                best.set(elements.folded(combine))
        lanes = select(self._beats(best, winners), width, k.lane_numbers(width, INT32))
        return found + lanes.folded(minimum).to(INT64)


@dataclass(frozen=True)
class FirstFew:
    """`top_k`. The results stay sorted while elements are inserted, and few elements get past the last of them."""

    lines: _Lines
    count: Dim
    descending: bool
    elements: Memory
    positions: Memory

    def emit(self, k: KernelCode) -> None:
        length, count = k.size(self.lines.length), k.size(self.count)
        with self.lines.bundles(k, 1) as line, k.when(count > 0):
            source, step, width = line.start(self.lines.source, length), line.step, 2 * k.target.lanes
            kept, positions = line.start(self.elements, count), line.start(self.positions, count)
            last = kept + (count - 1) * step
            with k.blocks(0, length, width) as (first, some):
                may_enter = k.variable(first < count)
                with k.when(~may_enter):
                    may_enter.set(self._precedes((source + first * step).load(width, step, some), last.load()).any())
                with k.when(may_enter), k.loop(first, first + some) as place:
                    element = source[place * step]
                    with k.when((place < count) | self._precedes(element, last.load())):
                        slot = self._make_room(kept, positions, step, minimum(place, count - 1), element)
                        kept[slot * step], positions[slot * step] = element, place

    def _precedes(self, element: Value, other: Value) -> Value:
        """Strictly, in an order in which NaN is the greatest."""
        high, low = (element, other) if self.descending else (other, element)
        return ~(high <= low) & low.equals(low)

    def _make_room(self, kept: Pointer, positions: Pointer, step: Index, end: Value, element: Value) -> Value:
        """Move back those before `end` that `element` precedes, and give the slot that they leave."""
        k = kept.code
        slot = k.variable(end)
        with k.loop_while(lambda: (slot > 0) & self._precedes(element, kept[maximum(slot - 1, 0) * step])):
            for results in (kept, positions):
                results[slot * step] = results[(slot - 1) * step]
            slot += -1
        return slot.get()


def _describe(site: Site) -> list[Description]:
    (source,), axis = site.operands, cast("int", site.attributes["axis"])
    outer, inner = dims.product(source.shape[:axis]), dims.product(source.shape[axis + 1 :])
    lines, result = _Lines(source.view.memory, outer, source.shape[axis], inner), site.output(0).memory
    if site.operator in _TOTALS:
        return [RunningTotal(lines, _TOTALS[site.operator], result)]
    if site.operator is op.top_k:
        return [FirstFew(lines, site.shape[axis], bool(site.attributes["descending"]), result, site.output(1).memory)]
    return [PositionOfExtreme(lines, site.operator is op.argmax, result)]


def _objection(site: Site) -> str | None:
    if site.operator is op.top_k and not dims.at_most(cast("Dim", site.attributes["count"]), _MOST_KEPT):
        return f"native code keeps at most {_MOST_KEPT} elements"
    return site.not_row_major()


OPERATORS = (*_TOTALS, op.argmax, op.argmin, op.top_k)
RECIPE = Recipe(_describe, _objection, is_anchor=False)
