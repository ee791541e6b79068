"""Kernels that walk along one axis in order: running totals, the positions of extremes, and the first few of a sort."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast

from mindrt.backend import Dim, Operator, dims
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import (
    INT32,
    INT64,
    Index,
    Pointer,
    Value,
    Variable,
    ceil_divide,
    first_lanes,
    maximum,
    minimum,
    select,
)
from mindrt_cpu.native.loops.arithmetic import REDUCTIONS
from mindrt_cpu.native.loops.sorting import FirstMany
from mindrt_cpu.native.program import Description, KernelCode, Memory
from mindrt_cpu.native.segments import (
    MOST_SEGMENTS,
    Segments,
    merged_segments,
    one_segment,
    swept_segments,
)
from mindrt_cpu.native.site import Recipe, Site

_CHUNK_ELEMENTS = 8192
_LEAST_SEGMENT = 1 << 16
_LONG = 2 * _LEAST_SEGMENT
_MOST_SHARED_BUNDLES = 64
_CHECKPOINT_STEPS = 1 << 16
_CHECKPOINT_INSERTIONS = 1 << 14
"""Each may move all that is kept."""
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

    def by_length(self, k: KernelCode) -> Iterator[bool]:
        """Has the caller write its code for long lines, and again for short ones, which segments would slow down."""
        if not dims.at_most(self.length, _LONG - 1):
            with k.when(k.size(self.length) >= _LONG):
                yield True
                k.give()
        if not dims.at_most(_LONG, self.length):
            yield False

    def lanes(self, width: int) -> int:
        """How many neighbouring lines a bundle has, if there is room for `width`."""
        return 1 if self.inner == 1 else width

    def bundle_count(self, k: KernelCode, width: int) -> Value:
        count = k.size(self.outer) * ceil_divide(k.size(self.inner), self.lanes(width))
        return select(k.size(self.length) > 0, count, 0)

    @contextmanager
    def bundles(self, k: KernelCode, width: int, segments: Segments, is_long: bool) -> Iterator[_Bundle]:
        """Split the work, and loop over this chunk's lines, up to `width` neighbours at a time."""
        inner = k.size(self.inner)
        lanes = self.lanes(width)
        bundles = self.bundle_count(k, width)
        per_chunk = maximum(_CHUNK_ELEMENTS // (segments.length * lanes), 1)
        chunk, segment = k.split(ceil_divide(bundles, per_chunk), segments.chunks)
        across = ceil_divide(inner, lanes)
        with k.loop(chunk * per_chunk, minimum((chunk + 1) * per_chunk, bundles)) as number:
            row, part = (number, k.index(0)) if self.inner == 1 else divmod(number, across)
            count = None if self.inner % lanes == 0 else minimum(inner - part * lanes, lanes)
            yield _Bundle(k, number, segment, row, part * lanes, k.stride(self.inner), lanes, count, is_long)


@dataclass(frozen=True, eq=False)
class _Bundle:
    """Neighbouring lines, one in each of `lanes`, whose elements are `step` apart."""

    k: KernelCode
    number: Value
    segment: Value
    row: Value
    column: Value
    step: Index
    lanes: int
    count: Value | None
    is_long: bool

    def checkpoint_every(self, period: int, done: Value, step: int = 1) -> None:
        if self.is_long:
            self.k.checkpoint_every(period, done, step)

    def start(self, memory: Memory, length: Index) -> Pointer:
        """Where they begin in a tensor whose axis has that length."""
        return self.k.memory(memory) + (self.row * length * self.step + self.column)

    def load(self, start: Pointer, place: Index) -> Value:
        return (start + place * self.step).load(self.lanes, count=self.count)

    def store(self, start: Pointer, place: Index, value: Value) -> None:
        (start + place * self.step).store(value, count=self.count)


@dataclass(frozen=True)
class RunningTotal:
    """A result is the running total within its segment, combined with the total of the segments before."""

    lines: _Lines
    reduction: Operator
    result: Memory

    def emit(self, k: KernelCode) -> None:
        width = 2 * k.target.lanes
        length = k.size(self.lines.length)
        element = self.result.element
        # Segments would round 16 bits twice, and a product could overflow within one after a zero in another.
        stays_whole = element.is_float and (element.bits < 32 or self.reduction is op.reduce_product)
        for is_long in self.lines.by_length(k):
            if stays_whole or not is_long:
                with self.lines.bundles(k, width, one_segment(k, length), is_long) as bundle:
                    self._scan(bundle, k.index(0), length, None)
            else:
                bundles = self.lines.bundle_count(k, width)
                segments = swept_segments(k, bundles, length, _LEAST_SEGMENT, stages=2, most_rows=_MOST_SHARED_BUNDLES)
                totals = k.shared(element.computed, _MOST_SHARED_BUNDLES * MOST_SEGMENTS * width)
                with self.lines.bundles(k, width, segments, is_long) as bundle:
                    self._scan_segments(bundle, segments, totals + bundle.number * (MOST_SEGMENTS * width))

    def _combine(self, first: Value, second: Value) -> Value:
        return REDUCTIONS[self.reduction].combine(first, second)

    def _scan(self, bundle: _Bundle, start: Value, stop: Value, before: Value | None) -> Value:
        """Store a segment's results, and give its own total."""
        k = bundle.k
        source, result = (bundle.start(it, k.size(self.lines.length)) for it in (self.lines.source, self.result))
        total = k.variable(bundle.load(source, start))

        def store(place: Value) -> None:
            bundle.store(result, place, total.get() if before is None else self._combine(before, total.get()))

        store(start)
        with k.loop(start + 1, stop) as place:
            total.set(self._combine(total.get(), bundle.load(source, place)))
            store(place)
            bundle.checkpoint_every(_CHECKPOINT_STEPS, place)
        return total.get()

    def _scan_segments(self, bundle: _Bundle, segments: Segments, totals: Pointer) -> None:
        """Shared segments start from nothing, and have what lies before them added in a second stage."""
        k = bundle.k
        # For a sum of floats, only the negative zero changes no number.
        identity = -0.0 if totals.element.is_float else REDUCTIONS[self.reduction].identity(totals.element)
        before = k.variable(k.constant(identity, totals.element.times(bundle.lanes)))
        with k.when(segments.stage.equals(0)):
            last = select(segments.is_shared, bundle.segment + 1, segments.count)
            with k.loop(bundle.segment, last) as segment:
                total = self._scan(bundle, *segments.bounds(segment), before.get())
                before.set(self._combine(before.get(), total))
                with k.when(segments.is_shared):
                    (totals + segment * bundle.lanes).store(total)
        with k.otherwise():
            with k.loop(0, bundle.segment) as segment:
                before.set(self._combine(before.get(), (totals + segment * bundle.lanes).load(bundle.lanes)))
            result = bundle.start(self.result, segments.length)
            along = 2 * k.target.lanes if self.lines.inner == 1 else 1
            with k.blocks(*segments.bounds(bundle.segment), along) as (place, count):
                some = replace(bundle, lanes=along, count=count) if self.lines.inner == 1 else bundle
                some.store(result, place, self._combine(before.get(), some.load(result, place)))
                bundle.checkpoint_every(_CHECKPOINT_STEPS, place, along)


@dataclass(frozen=True)
class PositionOfExtreme:
    """The first position of the greatest or least element, or of NaN."""

    lines: _Lines
    greatest: bool
    result: Memory

    def emit(self, k: KernelCode) -> None:
        for is_long in self.lines.by_length(k):
            self._emit(k, is_long)

    def _emit(self, k: KernelCode, is_long: bool) -> None:
        width = k.target.lanes
        length = k.size(self.lines.length)
        bundles = self.lines.bundle_count(k, width)
        segments = merged_segments(k, bundles, length, _LEAST_SEGMENT) if is_long else one_segment(k, length)
        extremes = k.shared(self.lines.source.element.computed, MOST_SEGMENTS * width)
        positions = k.shared(INT64, MOST_SEGMENTS * width)
        with self.lines.bundles(k, width, segments, is_long) as bundle:
            result = bundle.start(self.result, 1)
            with k.when(segments.is_merging, likely=False):
                first = segments.slot(bundle.number, k.index(0)) * bundle.lanes
                bundle.store(result, 0, self._merge(extremes + first, positions + first, segments.count, bundle.lanes))
            with k.otherwise():
                start, stop = segments.bounds(bundle.segment)
                source = bundle.start(self.lines.source, length) + start * bundle.step
                search = self._along if self.lines.inner == 1 else self._across
                extreme, position = search(bundle, source, stop - start)
                with k.when(segments.is_shared, likely=False):
                    slot = segments.slot(bundle.number, bundle.segment) * bundle.lanes
                    (extremes + slot).store(extreme)
                    (positions + slot).store(position + start)
                with k.otherwise():
                    bundle.store(result, 0, position)

    def _beats(self, element: Value, best: Value) -> Value:
        return ~(element <= best if self.greatest else element >= best) & best.equals(best)

    def _challenge(self, best: Variable, position: Variable, element: Value, place: Value) -> None:
        wins = self._beats(element, best)
        best.set(select(wins, element, best))
        position.set(select(wins, place, position))

    def _merge(self, extremes: Pointer, positions: Pointer, count: Value, lanes: int) -> Value:
        k = extremes.code
        best = k.variable(extremes.load(lanes))
        position = k.variable(positions.load(lanes))
        with k.loop(lanes, count * lanes, lanes) as slot:
            self._challenge(best, position, (extremes + slot).load(lanes), (positions + slot).load(lanes))
        return position.get()

    def _across(self, bundle: _Bundle, source: Pointer, length: Value) -> tuple[Value, Value]:
        k = bundle.k
        best = k.variable(bundle.load(source, 0))
        position = k.variable(k.index(0).broadcast(bundle.lanes))
        with k.loop(1, length) as place:
            self._challenge(best, position, bundle.load(source, place), place)
            bundle.checkpoint_every(_CHECKPOINT_STEPS, place)
        return best.get(), position.get()

    def _along(self, bundle: _Bundle, line: Pointer, length: Value) -> tuple[Value, Value]:
        """Find the vector of a dense line that holds the answer, and then its lane."""
        k = bundle.k
        width = 2 * k.target.lanes
        combine = REDUCTIONS[op.reduce_max if self.greatest else op.reduce_min].combine
        count = minimum(length, width)
        winners = k.variable(select(first_lanes(count, width), line.load(width, count=count), line.load()))
        found = k.variable(0)
        best = k.variable(winners.folded(combine))
        with k.loop(width, length, width) as start:
            # The last vector overlaps the one before it, whose elements cannot win again.
            first = minimum(start, length - width)
            elements = (line + first).load(width)
            with k.when(self._beats(elements, best).any(), likely=False):
                found.set(first)
                winners.set(elements)
                best.set(elements.folded(combine))
            bundle.checkpoint_every(_CHECKPOINT_STEPS * width, start, width)
        lanes = select(self._beats(best, winners), width, k.lane_numbers(width, INT32))
        return best.get(), found + lanes.folded(minimum).to(INT64)


@dataclass(frozen=True)
class FirstFew:
    """`top_k`. The results stay sorted while elements are inserted, and few elements get past the last of them.

    The first few of each segment make a short line of their own, whose first few are those of the whole.
    """

    lines: _Lines
    count: Dim
    descending: bool
    elements: Memory
    positions: Memory

    def emit(self, k: KernelCode) -> None:
        for is_long in self.lines.by_length(k):
            self._emit(k, is_long)

    def _emit(self, k: KernelCode, is_long: bool) -> None:
        length = k.size(self.lines.length)
        count = k.size(self.count)
        # Every segment starts with many insertions. Nothing is rounded here, so there need be only one for each thread.
        lines = self.lines.bundle_count(k, 1)
        most = ceil_divide(k.threads, lines)
        segments = merged_segments(k, lines, length, _LEAST_SEGMENT, most=most) if is_long else one_segment(k, length)
        finalists = k.shared(self.elements.element, MOST_SEGMENTS * _MOST_KEPT)
        their_positions = k.shared(INT64, MOST_SEGMENTS * _MOST_KEPT)
        with self.lines.bundles(k, 1, segments, is_long) as line, k.when(count > 0):
            slot = segments.slot(line.number, line.segment) * count
            start, stop = segments.bounds(line.segment)

            def choose(is_shared: Value, shared: Pointer, memory: Memory, length: Value) -> _Line:
                address = select(is_shared, (shared + slot).address, line.start(memory, length).address)
                step = 1 if self.lines.inner == 1 else select(is_shared, 1, line.step)
                return _Line(k.pointer(address, memory.element), step)

            source = choose(segments.is_merging, finalists, self.lines.source, length)
            kept = choose(segments.is_partial, finalists, self.elements, count)
            positions = choose(segments.is_partial, their_positions, self.positions, count)
            stop = select(segments.is_merging, segments.count * count, stop)
            self._insert_all(line, source, (start, stop), kept, positions)
            with k.when(segments.is_merging, likely=False), k.loop(0, count) as rank:
                positions[rank] = their_positions[slot + positions[rank]]

    def _insert_all(
        self, line: _Bundle, source: _Line, bounds: tuple[Value, Value], kept: _Line, positions: _Line
    ) -> None:
        k = line.k
        start, stop = bounds
        count = k.size(self.count)
        width = 2 * k.target.lanes
        with k.blocks(start, stop, width) as (first, some):
            may_enter = k.variable(first - start < count)
            with k.when(~may_enter):
                elements = (source.start + first * source.step).load(width, source.step, some)
                may_enter.set(self._precedes(elements, kept[count - 1]).any())
            with k.when(may_enter), k.loop(first, first + some) as place:
                element = source[place]
                with k.when((place - start < count) | self._precedes(element, kept[count - 1])):
                    slot = self._make_room(kept, positions, minimum(place - start, count - 1), element)
                    kept[slot] = element
                    positions[slot] = place
            line.checkpoint_every(_CHECKPOINT_INSERTIONS, first, width)

    def _precedes(self, element: Value, other: Value) -> Value:
        """Strictly, in an order in which NaN is the greatest."""
        high, low = (element, other) if self.descending else (other, element)
        return ~(high <= low) & low.equals(low)

    def _make_room(self, kept: _Line, positions: _Line, end: Value, element: Value) -> Value:
        """Move back those before `end` that `element` precedes, and give the slot that they leave."""
        k = end.code
        slot = k.variable(end)
        with k.loop_while(lambda: (slot > 0) & self._precedes(element, kept[maximum(slot - 1, 0)])):
            for results in (kept, positions):
                results[slot] = results[slot - 1]
            slot += -1
        return slot.get()


@dataclass(frozen=True, eq=False)
class _Line:
    start: Pointer
    step: Index

    def __getitem__(self, place: Value) -> Value:
        return self.start[place * self.step]

    def __setitem__(self, place: Value, value: Value) -> None:
        self.start[place * self.step] = value


def _describe(site: Site) -> list[Description]:
    (source,) = site.operands
    axis = cast("int", site.attributes["axis"])
    outer = dims.product(source.shape[:axis])
    inner = dims.product(source.shape[axis + 1 :])
    lines = _Lines(source.view.memory, outer, source.shape[axis], inner)
    result = site.output(0).memory
    if site.operator in _TOTALS:
        return [RunningTotal(lines, _TOTALS[site.operator], result)]
    if site.operator in (op.top_k, op.sort):
        if not dims.at_most(site.shape[axis], _MOST_KEPT):
            return [FirstMany.of(site)]
        return [FirstFew(lines, site.shape[axis], bool(site.attributes["descending"]), result, site.output(1).memory)]
    return [PositionOfExtreme(lines, site.operator is op.argmax, result)]


RECIPE = Recipe(_describe, Site.not_row_major)
