"""Shares the depth of a product among threads, where it is huge and the results are too few to share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mindrt_cpu.native.codegen import FLOAT64, Index, Pointer, Value, ceil_divide
from mindrt_cpu.native.products.blocks import BLOCK_DEPTH, BLOCK_ROWS, Block, Panels, Results, split_product
from mindrt_cpu.native.products.tile import Rows
from mindrt_cpu.native.program import KernelCode
from mindrt_cpu.native.segments import MOST_SEGMENTS, merged_segments

_LEAST_STEPS = 1 << 14


class DepthSplit:
    """The segments of a product's depth, of which there is nearly always one.

    A kernel multiplies a segment as if it were the whole depth. The stage that merges multiplies an empty one, so its
    sums are zeros on their way to the epilogue, and the segments' are added to them there.
    """

    def __init__(self, k: KernelCode, batch: Sequence[Value], rows: Value, columns: Value, steps: Value) -> None:
        self.k = k
        self.batch = batch
        self.rows = rows
        self.columns = columns
        panels = ceil_divide(columns, k.target.panel_width)
        self.pitch = panels * k.target.panel_width
        tiles = math.prod(batch, start=ceil_divide(rows, BLOCK_ROWS) * panels)
        self.segments = merged_segments(k, tiles, steps, _LEAST_STEPS, multiple=BLOCK_DEPTH)
        self.partials = k.shared(FLOAT64, MOST_SEGMENTS * BLOCK_ROWS * k.target.panel_width)

    def split(self, least_panels: Index = 1, most_rows: int = BLOCK_ROWS) -> tuple[Block, DepthSegment]:
        """`split_product`, with each chunk's segment."""
        grid = [self.segments.chunks, *self.batch]
        block = split_product(self.k, grid, self.rows, self.columns, self.segments.size, least_panels, most_rows)
        number, *position = block.batch
        return replace(block, batch=position), DepthSegment(self, position, number)


class DepthSegment:
    def __init__(self, split: DepthSplit, position: Sequence[Value], number: Value) -> None:
        self._split = split
        self._number = number
        self._matrix = split.k.index(0)
        for index, extent in zip(position, split.batch, strict=True):
            self._matrix = self._matrix * extent + index
        self.start, stop = split.segments.bounds(number)
        self.steps = stop - self.start

    def left(self, whole: Callable[[Value, Value], Rows]) -> Callable[[Value, Value], Rows]:
        return lambda start, length: whole(self.start + start, length)

    def right(self, whole: Panels) -> Panels:
        return _LaterPanels(whole, self.start)

    def results(self, whole: Results) -> Results:
        return _PartialResults(whole, self)

    def finish(self, row: Value, column: Value, sums: Value, deliver: Callable[[Value], None]) -> None:
        """Keep a vector of sums for the next stage, or `deliver` those of the whole depth."""
        split = self._split
        k = split.k

        def place(number: Value) -> Pointer:
            first_row = split.segments.slot(self._matrix, number) * split.rows
            return split.partials.cast(sums.type.scalar) + (first_row + row) * split.pitch + column

        with k.when(split.segments.is_partial, likely=False):
            place(self._number).store(sums)
        with k.otherwise():
            total = k.variable(sums)
            with k.when(split.segments.is_merging, likely=False), k.loop(0, split.segments.count) as number:
                total += place(number).load(sums.type.lanes)
            deliver(total.get())


@dataclass(frozen=True, eq=False)
class _LaterPanels:
    whole: Panels
    skipped: Value

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        return self.whole.panel(column, count, self.skipped + start, length)

    def origin(self, column: Value, start: Value) -> Pointer | None:
        return self.whole.origin(column, self.skipped + start)


@dataclass(frozen=True, eq=False)
class _PartialResults:
    whole: Results
    segment: DepthSegment

    def prefetch(self, row: Value, column: Value) -> None:
        self.whole.prefetch(row, column)

    def finish(self, row: Value, column: Value, sums: Value, count: Value) -> None:
        self.segment.finish(row, column, sums, lambda total: self.whole.finish(row, column, total, count))
