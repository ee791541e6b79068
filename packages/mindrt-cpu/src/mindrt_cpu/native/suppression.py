"""Non-maximum suppression. Nothing is sorted: each sweep drops what the best box overlaps, and finds the next best."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mindrt.backend import Dim, Shape, dims, dtypes
from mindrt_cpu.native.codegen import FLOAT32, INT64, Pointer, Value, maximum, minimum, select
from mindrt_cpu.native.program import Description, KernelCode, View
from mindrt_cpu.native.site import Recipe, Site

_MOST_CHUNKS = 16
"""Each chunk has room for all the boxes, and takes several classes in turn."""
_PLANES = 5
"""Of a chunk's room: the candidates' scores, their two low sides, and their two high sides."""


@dataclass(frozen=True)
class Suppression:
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
        (chunk,) = k.split(minimum(images * classes, _MOST_CHUNKS))
        scores, *sides = (self.planes.at(k, chunk, plane) for plane in range(_PLANES))
        numbers, most_overlap = self.numbers.at(k, chunk), self.most_overlap.at(k).load()
        with k.loop(chunk, images * classes, _MOST_CHUNKS) as group:
            image, category = divmod(group, classes)
            count, first_peak = self._list_candidates(k, image, category, scores, sides, numbers)
            peak, results = k.variable(first_peak), self.result.at(k, image, category)
            with k.loop(0, limit) as rank:
                results[rank] = -1
                with k.when(peak > -math.inf):
                    best = _position_of(scores, peak.get())
                    results[rank], scores[best] = numbers[best], -math.inf
                    peak.set(_drop_overlapping(scores, sides, count, best, most_overlap))

    def _list_candidates(
        self, k: KernelCode, image: Value, category: Value, scores: Pointer, sides: list[Pointer], numbers: Pointer
    ) -> tuple[Value, Value]:
        """Copy the boxes that score enough, and give their count and best score. A score of -inf marks a free place."""
        lanes, given, least = k.target.lanes, self.scores.at(k, image, category), self.least_score.at(k).load()
        count, peak = k.variable(0), k.variable(k.constant(-math.inf, FLOAT32))
        with (
            k.blocks(0, k.size(self.count), lanes) as (first, some),
            k.when(((given + first).load(lanes, count=some) > least).any()),
            k.loop(first, first + some) as box,
            k.when(given[box] > least),
        ):
            corners, place = self.boxes.at(k, image, box), count.get()
            for axis in (0, 1):
                sides[axis][place] = minimum(corners[axis], corners[axis + 2])
                sides[axis + 2][place] = maximum(corners[axis], corners[axis + 2])
            scores[place], numbers[place] = given[box], box
            peak.set(maximum(peak, given[box]))
            count += 1
        (scores + count).store(k.constant(-math.inf, FLOAT32.times(lanes)))
        return count.get(), peak.get()


def _position_of(scores: Pointer, peak: Value) -> Value:
    """The first place that holds `peak`."""
    k = scores.code
    place = k.variable(0)
    with k.loop_while(lambda: ~(scores + place).load(k.target.lanes).equals(peak).any()):
        place += k.target.lanes
    with k.loop_while(lambda: scores[place].differs(peak)):
        place += 1
    return place.get()


def _drop_overlapping(scores: Pointer, sides: list[Pointer], count: Value, best: Value, most_overlap: Value) -> Value:
    """Free the places of the candidates that overlap the `best` too much, and give the best score that is left."""
    k, lanes, kept = scores.code, scores.code.target.lanes, [side[best] for side in sides]
    peak = k.variable(k.constant(-math.inf, FLOAT32.times(lanes)))
    with k.loop(0, count, lanes) as first:
        others = [(side + first).load(lanes) for side in sides]
        height, width = (
            maximum(minimum(others[axis + 2], kept[axis + 2]) - maximum(others[axis], kept[axis]), 0) for axis in (0, 1)
        )
        shared = height * width
        overlap = shared / (_area(others) + _area(kept) - shared)
        left = select(overlap > most_overlap, -math.inf, (scores + first).load(lanes))
        (scores + first).store(left)
        peak.set(maximum(peak, left))
    return peak.get().folded(maximum)


def _area(sides: list[Value]) -> Value:
    return (sides[2] - sides[0]) * (sides[3] - sides[1])


def _describe(site: Site) -> list[Description]:
    boxes, scores, most_overlap, least_score = (operand.view for operand in site.operands)
    count, chunks = site.operands[0].shape[1], dims.minimum(dims.product(site.shape[:2]), _MOST_CHUNKS)
    planes = site.workspace(FLOAT32, (chunks, _PLANES, count + site.target.lanes))
    numbers = site.workspace(INT64, (chunks, count))
    return [Suppression(site.shape, count, boxes, scores, most_overlap, least_score, site.output(0), planes, numbers)]


def _objection(site: Site) -> str | None:
    return site.not_row_major() if site.operands[0].dtype == dtypes.FLOAT32 else "native suppression works in float32"


RECIPE = Recipe(_describe, _objection, is_anchor=False)
