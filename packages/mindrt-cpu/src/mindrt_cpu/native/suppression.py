"""Non-maximum suppression. Nothing is sorted: each sweep drops what the best box overlaps, and finds the next best."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mindrt.backend import Dim, Shape, dims, dtypes
from mindrt_cpu.native.codegen import (
    BOOL,
    FLOAT32,
    INT64,
    Pointer,
    Value,
    Variable,
    ceil_divide,
    maximum,
    minimum,
    select,
)
from mindrt_cpu.native.program import Description, KernelCode, View
from mindrt_cpu.native.site import Recipe, Site

_MOST_CHUNKS = 16
"""Each chunk has room for all the boxes, and takes several classes in turn."""
_MOST_PARTS = 64
_LEAST_PART = 8192
"""Candidates. A sweep over fewer takes less time than a stage does to begin and end."""
_CHECKPOINT_BOXES = 1 << 20
_PLANES = 5
"""Of a chunk's room: the candidates' scores, their two low sides, and their two high sides."""


@dataclass(frozen=True)
class Suppression:
    """A class is one thread's work. If there are few, with many candidates, threads share each sweep as a stage."""

    shape: Shape
    count: Dim
    boxes: View
    scores: View
    most_overlap: View
    least_score: View
    result: View
    planes: View
    numbers: View
    """Which of the boxes each candidate is."""

    def emit(self, k: KernelCode) -> None:
        images, classes, limit = map(k.size, self.shape)
        groups = images * classes
        may_share = (groups < k.threads) & (groups <= _MOST_CHUNKS) & (k.size(self.count) >= 2 * _LEAST_PART)
        parts = select(may_share, minimum(ceil_divide(k.threads, groups), _MOST_PARTS), 1)
        leaders = _Leaders(k, parts)
        with k.when(may_share):
            with k.when(k.stage > 0):
                self._shared_sweep(k, leaders, groups, rank=k.stage - 1)
                k.give()
            k.plan_stages(2)
        (chunk,) = k.split(minimum(groups, _MOST_CHUNKS))
        candidates = self._candidates(k, chunk)
        done = k.variable(0)
        with k.loop(chunk, groups, _MOST_CHUNKS) as group:
            image, category = divmod(group, classes)
            count, first_peak = self._list_candidates(k, image, category, candidates, done)
            peak = k.variable(first_peak)
            results = self.result.at(k, image, category)
            with k.when(may_share):
                leaders.begin(group, count)
                with k.when(count >= 2 * _LEAST_PART):
                    leaders.note(k.index(0), group, k.index(0), first_peak, _position_of(candidates.scores, first_peak))
                    peak.set(-math.inf)
            with k.loop(0, limit) as rank:
                results[rank] = -1
                with k.when(peak > -math.inf):
                    best = _position_of(candidates.scores, peak.get())
                    results[rank] = candidates.numbers[best]
                    candidates.scores[best] = -math.inf
                    peak.set(self._drop_overlapping(k, candidates, best, k.index(0), count))
                    k.checkpoint_every(_CHECKPOINT_BOXES, done, count)
                    done += count

    def _shared_sweep(self, k: KernelCode, leaders: _Leaders, groups: Value, rank: Value) -> None:
        """A stage that keeps one box of each class. Each chunk sweeps a part of the candidates."""
        goes_on = k.variable(k.constant(False, BOOL))
        with k.when(rank < k.size(self.shape[2])), k.loop(0, groups) as group:
            goes_on.set(goes_on | (leaders.best(rank, group) >= 0))
        k.plan_stages(select(goes_on, rank + 3, 0))
        group, part = k.split(select(goes_on, groups, 0), leaders.parts)
        candidates = self._candidates(k, group)
        best = leaders.best(rank, group)
        size = ceil_divide(leaders.counts[group], leaders.parts * k.target.lanes) * k.target.lanes
        start = part * size
        stop = minimum(start + size, leaders.counts[group])
        peak = k.variable(k.constant(-math.inf, FLOAT32))
        place = k.variable(0)
        with k.when(best >= 0):
            with k.when((best >= start) & (best < stop)):
                self.result.at(k, *divmod(group, k.size(self.shape[1])))[rank] = candidates.numbers[best]
                candidates.scores[best] = -math.inf
            peak.set(self._drop_overlapping(k, candidates, best, start, stop))
            with k.when(peak > -math.inf):
                place.set(start + _position_of(candidates.scores + start, peak.get()))
        leaders.note(rank + 1, group, part, peak.get(), place.get())

    def _candidates(self, k: KernelCode, chunk: Value) -> _Candidates:
        scores, *sides = (self.planes.at(k, chunk, plane) for plane in range(_PLANES))
        return _Candidates(scores, sides, self.numbers.at(k, chunk))

    def _list_candidates(
        self, k: KernelCode, image: Value, category: Value, candidates: _Candidates, done: Variable
    ) -> tuple[Value, Value]:
        """Copy the boxes that score enough, and give their count and best score."""
        lanes = k.target.lanes
        given = self.scores.at(k, image, category)
        least = self.least_score.at(k).load()
        count = k.variable(0)
        peak = k.variable(k.constant(-math.inf, FLOAT32))
        with k.blocks(0, k.size(self.count), _CHECKPOINT_BOXES) as (start, length):
            k.checkpoint_every(_CHECKPOINT_BOXES, done, length)
            done += length
            with (
                k.blocks(start, start + length, lanes) as (first, some),
                k.when(((given + first).load(lanes, count=some) > least).any()),
                k.loop(first, first + some) as box,
                k.when(given[box] > least),
            ):
                corners = self.boxes.at(k, image, box)
                place = count.get()
                for axis in (0, 1):
                    candidates.sides[axis][place] = minimum(corners[axis], corners[axis + 2])
                    candidates.sides[axis + 2][place] = maximum(corners[axis], corners[axis + 2])
                candidates.scores[place] = given[box]
                candidates.numbers[place] = box
                peak.set(maximum(peak, given[box]))
                count += 1
        (candidates.scores + count).store(k.constant(-math.inf, FLOAT32.times(lanes)))
        return count.get(), peak.get()

    def _drop_overlapping(
        self, k: KernelCode, candidates: _Candidates, best: Value, start: Value, stop: Value
    ) -> Value:
        """Free the places of some candidates that overlap the `best` too much, and give the best score left there."""
        lanes = k.target.lanes
        most_overlap = self.most_overlap.at(k).load()
        kept = [side[best] for side in candidates.sides]
        peak = k.variable(k.constant(-math.inf, FLOAT32.times(lanes)))
        with k.loop(start, stop, lanes) as first:
            others = [(side + first).load(lanes) for side in candidates.sides]
            height, width = (
                maximum(minimum(others[axis + 2], kept[axis + 2]) - maximum(others[axis], kept[axis]), 0)
                for axis in (0, 1)
            )
            shared = height * width
            overlap = shared / (_area(others) + _area(kept) - shared)
            left = select(overlap > most_overlap, -math.inf, (candidates.scores + first).load(lanes))
            (candidates.scores + first).store(left)
            peak.set(maximum(peak, left))
        return peak.get().folded(maximum)


@dataclass(frozen=True, eq=False)
class _Candidates:
    scores: Pointer
    """A score of -inf marks a free place."""
    sides: list[Pointer]
    numbers: Pointer


class _Leaders:
    """The best candidate in each part of each class. A stage reads one set of them while it writes the other."""

    def __init__(self, k: KernelCode, parts: Value) -> None:
        self._k = k
        self.parts = parts
        self.counts = k.shared(INT64, _MOST_CHUNKS)
        """Of each class's candidates."""
        self._peaks = k.shared(FLOAT32, 2 * _MOST_CHUNKS * _MOST_PARTS)
        self._places = k.shared(INT64, 2 * _MOST_CHUNKS * _MOST_PARTS)

    def begin(self, group: Value, count: Value) -> None:
        self.counts[group] = count
        with self._k.loop(0, self.parts) as part:
            self._peaks[self._first(self._k.index(0), group) + part] = -math.inf

    def note(self, rank: Value, group: Value, part: Value, peak: Value, place: Value) -> None:
        self._peaks[self._first(rank, group) + part] = peak
        self._places[self._first(rank, group) + part] = place

    def best(self, rank: Value, group: Value) -> Value:
        """The place of the first candidate with the best score, or -1 if none is left."""
        k = self._k
        peak = k.variable(k.constant(-math.inf, FLOAT32))
        place = k.variable(-1)
        first = self._first(rank, group)
        with k.loop(first, first + self.parts) as slot, k.when(self._peaks[slot] > peak):
            peak.set(self._peaks[slot])
            place.set(self._places[slot])
        return place.get()

    def _first(self, rank: Value, group: Value) -> Value:
        return ((rank & 1) * _MOST_CHUNKS + group) * _MOST_PARTS


def _position_of(scores: Pointer, peak: Value) -> Value:
    """The first place that holds `peak`."""
    k = scores.code
    place = k.variable(0)
    with k.loop_while(lambda: ~(scores + place).load(k.target.lanes).equals(peak).any()):
        place += k.target.lanes
    with k.loop_while(lambda: scores[place].differs(peak)):
        place += 1
    return place.get()


def _area(sides: list[Value]) -> Value:
    return (sides[2] - sides[0]) * (sides[3] - sides[1])


def _describe(site: Site) -> list[Description]:
    boxes, scores, most_overlap, least_score = (operand.view for operand in site.operands)
    count = site.operands[0].shape[1]
    chunks = dims.minimum(dims.product(site.shape[:2]), _MOST_CHUNKS)
    planes = site.workspace(FLOAT32, (chunks, _PLANES, count + site.target.lanes))
    numbers = site.workspace(INT64, (chunks, count))
    return [Suppression(site.shape, count, boxes, scores, most_overlap, least_score, site.output(0), planes, numbers)]


def _objection(site: Site) -> str | None:
    return site.not_row_major() if site.operands[0].dtype == dtypes.FLOAT32 else "native suppression works in float32"


RECIPE = Recipe(_describe, _objection)
