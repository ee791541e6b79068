"""One row of a nest: a sweep along it for each group of reductions, and a last one that stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

from mindrt.backend import LoopNest, dims, loops
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import CACHE_LINE, FLOAT32, FLOAT64, Type, Value, ceil_divide, minimum, select
from mindrt_cpu.native.loops.arithmetic import REDUCTIONS
from mindrt_cpu.native.loops.steps import Point, element_of, needed_for
from mindrt_cpu.native.loops.traversal import WIDEST_VECTOR, Visit, for_rows, for_vectors, vector_widths
from mindrt_cpu.native.program import KernelCode
from mindrt_cpu.native.segments import MOST_SEGMENTS, swept_segments
from mindrt_cpu.runtime.words import SHARED_BYTES

Reductions: TypeAlias = dict[int, loops.Reduce]
"""By their steps' numbers."""

_LONGEST_FLOAT32_SUM = 1 << 14
"""Rows that may be longer are summed in float64, since the rounding errors of a running sum grow with its length."""
_LEAST_FETCHED = 2048
"""In shorter rows, the processor's own prefetcher is far enough ahead."""
_WORTH_PARKING = 3
"""So many steps cost more than a store and a load."""
_PIECE_ELEMENTS = 1 << 15
"""Of a long row, or of all the rows in its vectors. A piece is the least that is worth a chunk."""
_PIECES_PER_CHECKPOINT = 4


class ShortRows:
    """Rows that one thread finishes in a moment."""

    def __init__(self, k: KernelCode, nest: LoopNest, lanes_reduced: bool) -> None:
        self.k = k
        self.nest = nest
        self.lanes_reduced = lanes_reduced
        self.axes = range(len(nest.extents) - nest.reduced, len(nest.extents))
        self.row_stores = [store for store in nest.stores if store.per_row]
        self.element_stores = [store for store in nest.stores if not store.per_row]

    def finish(self, row: Point) -> None:
        parking = _Parking(self.nest)
        sweeps = _sweeps(self.nest)
        for reductions in sweeps:
            sweep = self._sweep_and_fetch if len(sweeps) > 1 and reductions is sweeps[-1] else self._sweep
            for number, total in self._accumulate(row, reductions, parking, partial(sweep, row)).items():
                row.known[number] = total.to(self._result_type(reductions[number]))
        row.store(self.row_stores)
        self._store_elements(row, parking, partial(self._sweep, row))

    def _sweep(self, row: Point, visit: Visit) -> None:
        k = self.k
        with ExitStack() as nesting:
            for axis in self.axes[:-1] if self.lanes_reduced else self.axes:
                row = row.at(axis, nesting.enter_context(k.loop(0, k.size(self.nest.extents[axis]))))
            if self.lanes_reduced:
                for_vectors(row, self.axes[-1], 0, k.size(self.nest.extents[-1]), visit)
            else:
                visit(row)

    def _sweep_and_fetch(self, row: Point, visit: Visit) -> None:
        """A second sweep finds its row in the cache, so memory is free to bring the next one meanwhile."""
        is_worth_it = self.lanes_reduced and dims.typical(self.nest.extents[-1]) >= _LEAST_FETCHED
        loads = [it for it in self.nest.steps if isinstance(it, loops.Load) and is_worth_it]
        streams = [(row.body.inputs[it.input], it.access) for it in loads]
        streams += [(row.body.outputs[it.output], it.access) for it in self.element_stores if is_worth_it]
        axis = self.axes[0] - 1

        def visit_and_fetch(point: Point) -> None:
            below = point.at(axis, point.position[axis] + 1)
            for memory, access in streams:
                if access.strides[-1] == 1 and access.strides[axis] != 0 and not access.indirect:
                    for offset in range(0, point.lanes, CACHE_LINE // memory.element.itemsize):
                        (below.address(memory, access) + offset).prefetch(level=2)
            visit(point)

        self._sweep(row, visit_and_fetch if streams else visit)

    def _accumulate(
        self, row: Point, reductions: Reductions, parking: _Parking, sweep: Callable[[Visit], None]
    ) -> dict[int, Value]:
        """The totals of what `sweep` visits, each in its `_total_type`."""
        widths = vector_widths(self.k, self.nest, self.axes[-1]) if self.lanes_reduced else (row.lanes,)
        totals = {number: _Total(self.k, it, self._total_type(it), widths) for number, it in reductions.items()}
        operands = [step.operand for step in reductions.values()]
        row.hoist(operands)
        parked = parking.choose(operands, known={*row.known, *reductions})

        def visit(point: Point) -> None:
            parking.fetch(point)
            for number, step in reductions.items():
                totals[number].add(point.value(step.operand).broadcast(point.lanes), point.existing())
            parking.park(point, parked)

        sweep(visit)
        parking.step = parked
        return {number: total.result(across_lanes=self.lanes_reduced) for number, total in totals.items()}

    def _store_elements(self, row: Point, parking: _Parking, sweep: Callable[[Visit], None]) -> None:
        if self.element_stores:
            row.hoist(store.step for store in self.element_stores)
            sweep(lambda point: parking.fetch(point).store(self.element_stores))

    def _result_type(self, step: loops.Reduce) -> Type:
        return element_of(step.dtype).computed

    def _total_type(self, step: loops.Reduce) -> Type:
        length = dims.product([self.nest.extents[axis] for axis in self.axes])
        is_long_sum = step.operator is op.reduce_sum and not dims.at_most(length, _LONGEST_FLOAT32_SUM)
        return FLOAT64 if is_long_sum and self._result_type(step) == FLOAT32 else self._result_type(step)


class LongRows(ShortRows):
    """Rows in segments, which can be stopped within and, where rows are few, are shared: each sweep is then a stage.

    A row is seen as lines along its last axis. A piece is some whole lines or a part of one, and a segment some pieces.
    Where the vectors lie across rows, `WIDEST_VECTOR` neighbours count as one row, and each element is a line.
    """

    def __init__(self, k: KernelCode, nest: LoopNest, lanes_reduced: bool, rows: Value) -> None:
        super().__init__(k, nest, lanes_reduced)
        self._line_axes = self.axes[:-1] if lanes_reduced else self.axes
        self._lines = math.prod((k.size(nest.extents[axis]) for axis in self._line_axes), start=k.index(1))
        self._line_length = k.size(nest.extents[-1] if lanes_reduced else 1)
        self._slot_size = 1 if lanes_reduced else WIDEST_VECTOR
        self._piece_lines = ceil_divide(k.index(_PIECE_ELEMENTS // self._slot_size), self._line_length)
        self._line_pieces = ceil_divide(self._line_length, _PIECE_ELEMENTS)
        pieces = ceil_divide(self._lines, self._piece_lines) * self._line_pieces

        self._sweeps = _sweeps(nest)
        reductions = {number: step for sweep in self._sweeps for number, step in sweep.items()}
        row_slots = MOST_SEGMENTS * self._slot_size
        most_rows = SHARED_BYTES // (row_slots * FLOAT64.itemsize * max(len(reductions), 1))
        self.segments = swept_segments(k, rows, pieces, least=1, stages=len(self._sweeps) + 1, most_rows=most_rows)
        self._partials = {n: k.shared(self._total_type(it), most_rows * row_slots) for n, it in reductions.items()}

    @property
    def chunks(self) -> Value:
        """For each row."""
        is_last = self.segments.stage.equals(len(self._sweeps))
        return self.segments.chunks if self.element_stores else select(is_last, 1, self.segments.chunks)

    def finish_segment(self, row: Point, row_number: Value, segment: Value) -> None:
        """One stage of a segment if they are shared, and else the whole row."""
        k = self.k
        segments = self.segments
        parking = _Parking(self.nest)
        slots = row_number * (MOST_SEGMENTS * self._slot_size)
        if row.lane_axis is not None:
            slots += k.index(row.position[row.lane_axis]) & (WIDEST_VECTOR - 1)
        with ExitStack() as later_stages:
            for stage, reductions in enumerate(self._sweeps):
                is_due = segments.is_shared & segments.stage.equals(stage)
                self._reduce(row, reductions, parking, slots, only=select(is_due, segment, -1))
                later_stages.enter_context(k.when(~is_due))
            with k.when(segment.equals(0)):
                replace(row, known=dict(row.known)).store(self.row_stores)
            start, stop = segments.bounds(segment)
            stop = select(segments.is_shared, stop, segments.length)
            self._store_elements(row, parking, partial(self._sweep_pieces, row, start, stop))

    def _reduce(self, row: Point, reductions: Reductions, parking: _Parking, slots: Value, only: Value) -> None:
        """Leave the totals of `only` one segment in shared memory, or if that is -1 learn those of the whole row."""
        k = self.k
        segments = self.segments
        row.hoist(step.operand for step in reductions.values())
        totals = {n: _Total(k, it, self._total_type(it), [row.lanes]) for n, it in reductions.items()}
        parts = {n: k.variable(total.result(across_lanes=False)) for n, total in totals.items()}
        with k.loop(select(only < 0, 0, only), select(only < 0, segments.count, only + 1)) as segment:
            places = {number: self._partials[number] + slots + segment * self._slot_size for number in reductions}
            with k.when(segments.is_shared & (only < 0)):
                for number, place in places.items():
                    parts[number].set(place.load(row.lanes))
            with k.otherwise():
                sweep = partial(self._sweep_pieces, row, *segments.bounds(segment))
                for number, part in self._accumulate(row, reductions, parking, sweep).items():
                    parts[number].set(part)
                    with k.when(segments.is_shared):
                        places[number].store(part)
            for number, total in totals.items():
                total.merge(parts[number].get())
        for number, total in totals.items():
            row.known[number] = total.result(across_lanes=False).to(self._result_type(reductions[number]))

    def _sweep_pieces(self, row: Point, start: Value, stop: Value, visit: Visit) -> None:
        k = self.k
        with k.loop(start, stop) as piece:
            k.checkpoint_every(_PIECES_PER_CHECKPOINT, piece)
            band, part = divmod(piece, self._line_pieces)
            first = part * _PIECE_ELEMENTS
            end = minimum(first + _PIECE_ELEMENTS, self._line_length)
            along = partial(for_vectors, axis=self.axes[-1], start=first, stop=end, visit=visit)
            last_line = minimum((band + 1) * self._piece_lines, self._lines)
            for_rows(row, self._line_axes, band * self._piece_lines, last_line, along if self.lanes_reduced else visit)


def _sweeps(nest: LoopNest) -> list[Reductions]:
    """The reductions in groups, each of which needs only those of earlier groups."""
    depths: list[int] = []
    groups: dict[int, Reductions] = {}
    for number, step in enumerate(nest.steps):
        depths.append(max((depths[operand] for operand in loops.operands_of(step)), default=0))
        if isinstance(step, loops.Reduce):
            depths[-1] += 1
            groups.setdefault(depths[-1], {})[number] = step
    return [groups[depth] for depth in sorted(groups)]


class _Total:
    """A reduction under way, with one running total for each width of vector."""

    def __init__(self, k: KernelCode, step: loops.Reduce, type: Type, widths: Iterable[int]) -> None:
        self._rule = REDUCTIONS[step.operator]
        self._type = type
        identity = self._rule.identity(type)
        self._totals = {width: k.variable(k.constant(identity, type.times(width))) for width in widths}

    def add(self, value: Value, existing: Value) -> None:
        self.merge(select(existing, value, self._rule.identity(value.type.scalar)).to(self._type))

    def merge(self, part: Value) -> None:
        total = self._totals[part.type.lanes]
        total.set(self._rule.combine(total.get(), part))

    def result(self, across_lanes: bool) -> Value:
        parts = [it.get().folded(self._rule.combine) if across_lanes else it.get() for it in self._totals.values()]
        return reduce(self._rule.combine, parts)


class _Parking:
    """Keeps one costly step in an output between sweeps, as softmax's exponentials, so that it is computed once."""

    def __init__(self, nest: LoopNest) -> None:
        self._nest = nest
        self._place = next((store for store in nest.stores if not store.per_row), None)
        self.step: int | None = None

    def choose(self, operands: Sequence[int], known: set[int]) -> int | None:
        """What to leave parked after a sweep that computes `operands`."""
        nest = self._nest
        if self._place is None or element_of(dtype := nest.steps[self._place.step].dtype).bits < 32:
            return None
        at_hand = known if self.step is None else {*known, self.step}
        computed = needed_for(nest, operands, at_hand)
        later = needed_for(nest, [store.step for store in nest.stores], {*known, *computed})
        reused = {operand for number in later for operand in loops.operands_of(nest.steps[number])}
        reused.update(store.step for store in nest.stores)
        for number in reversed(computed):
            costly = len(needed_for(nest, [number], at_hand)) >= _WORTH_PARKING
            if number in reused and costly and nest.steps[number].dtype == dtype:
                return number
        return self.step

    def park(self, point: Point, step: int | None) -> None:
        if self._place and step is not None and step != self.step:
            point.write(self._place, point.value(step))

    def fetch(self, point: Point) -> Point:
        if self._place and self.step is not None:
            point.known[self.step] = point.read_back(self._place)
        return point
