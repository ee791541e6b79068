"""Convolution as a matrix product: a row for each result pixel, a column for each filter, the window as the depth."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from mindrt.backend import Dim
from mindrt_cpu.native.codegen import (
    BFLOAT16,
    FLOAT32,
    INT16,
    Pointer,
    Type,
    Value,
    ceil_divide,
    maximum,
    minimum,
    select,
)
from mindrt_cpu.native.products import pairs
from mindrt_cpu.native.products.blocks import (
    BLOCK_COLUMNS,
    BLOCK_DEPTH,
    BLOCK_ROWS,
    Block,
    PackedPanels,
    Panels,
    multiply_block,
)
from mindrt_cpu.native.products.depths import DepthSegment, DepthSplit
from mindrt_cpu.native.products.integers import CopiedPairs
from mindrt_cpu.native.products.tile import Rows, depths_per_step
from mindrt_cpu.native.program import ConstantBuffer, KernelCode, View, unravel
from mindrt_cpu.native.windows.geometry import Image, Numbers, Outlet, Records, list_positions, product
from mindrt_cpu.native.windows.patches import copy_patches, depths_in_a_word, runs
from mindrt_cpu.native.windows.shallow import multiply_shallow, split_shallow

_PANELS_FOR_A_COPY = 4
_CHUNKS_PER_THREAD = 4
_LEAST_ROWS = 32
"""In a block that is made smaller for the sake of balance. Each block reads all its weights anew."""
_LEAST_WORK = 100_000
"""Multiply-adds that are worth handing to another thread."""
_LEAST_STEPS = 16
"""The epilogue of a result takes about as long as so many."""


class Patches(enum.Enum):
    """How windows become rows."""

    IN_PLACE = enum.auto()
    """Each is one pixel of a dense image, which is the matrix already."""
    JOINED = enum.auto()
    """They are copied, and the taps along the last axis are one run in memory."""
    TAP_BY_TAP = enum.auto()


@dataclass(frozen=True)
class DirectConvolution:
    image: Image
    groups: Dim
    filters: Dim
    """In one group."""
    weights: ConstantBuffer | View
    """A packed matrix [*window * channels, filters] for each group, or a view [groups, filters, channels, *window]."""
    factors: Type
    """What the tile multiplies: float32, int16 or bfloat16."""
    patches: Patches
    shallow: bool
    ends_early: bool
    """Whether it is shallow, and the filters fill at most half of their last panel."""
    outlet: Outlet
    zeros: View | None = None
    """Those of each filter, for bytes that come at run time."""

    @property
    def note(self) -> str:
        method = "direct, in registers" if self.shallow else "direct"
        return f"{method}, {pairs.NOTE}" if self.factors == BFLOAT16 else method

    def emit(self, k: KernelCode) -> None:
        image = self.image
        spans = image.spans(k)
        width = k.target.panel_width
        batch, channels, filters = map(k.size, (image.batch, image.channels, self.filters))
        counts = [span.count for span in spans]
        window = [span.window for span in spans]
        depth = product(channels, window)
        paired = depths_in_a_word(self.factors)
        steps = ceil_divide(depth, paired)
        chunk, segment = self._split(k, product(batch, counts), filters, steps)
        (group,) = chunk.batch
        source = image.view.at(k) + group * channels * k.stride(image.view.strides[-1])
        right: Panels
        most_steps = BLOCK_DEPTH
        if isinstance(self.weights, ConstantBuffer):
            matrix_size = ceil_divide(filters, width) * width * steps * depths_per_step(self.weights.element)
            right = PackedPanels(k.memory(self.weights) + group * matrix_size, steps)
        elif self.zeros:
            right = CopiedPairs(k, depth, partial(self._centred, k, self.weights, self.zeros, group))
        else:
            right = _CopiedFilters(k, self.weights, group, channels, window)
            if self.factors == BFLOAT16:
                right = pairs.PairedPanels(k, right, depth)
                most_steps = pairs.COPIED_STEPS

        with k.blocks(chunk.first_row, chunk.first_row + chunk.rows, BLOCK_ROWS) as (first_row, rows):
            block = replace(chunk, first_row=first_row, rows=rows)
            positions = partial(list_positions, k, [batch, *counts], first_row, rows, BLOCK_ROWS)
            listed = None if self.patches is Patches.IN_PLACE else positions()
            pixels = Numbers(first_row) if self.outlet.counts_pixels else listed or positions()

            def left(start: Value, length: Value) -> Rows:
                if listed is None:
                    return Rows(source.cast(FLOAT32) + start, spans[-1].step / paired).after(first_row)
                depths = start * paired, minimum(length * paired, depth - start * paired)
                joined = self.patches is Patches.JOINED
                return copy_patches(k, image, source, listed, depths, joined=joined, copied=self.factors)

            if segment is None:
                whole = left(k.index(0), steps)
                multiply_shallow(
                    k,
                    block,
                    steps,
                    whole,
                    right,
                    outlet=self.outlet,
                    pixels=pixels,
                    channel=group * filters,
                    ends_early=self.ends_early,
                )
            else:
                results = segment.results(_Results(k, self.outlet, pixels, first_row, group * filters))
                multiply_block(k, block, segment.steps, segment.left(left), segment.right(right), results, most_steps)

    def _centred(
        self, k: KernelCode, weights: View, zeros: View, group: Value, depth: Value, column: Value, count: Value
    ) -> Value:
        """A panel's bytes at one depth, less their zeros."""
        width = k.target.panel_width
        tap, channel = divmod(depth, k.size(self.image.channels))
        place = unravel(tap, [span.window for span in self.image.spans(k)])
        numbers = weights.at(k, group, column, channel, *place).load(width, k.stride(weights.strides[1]), count)
        own = zeros.at(k, group * k.size(self.filters) + column).load(width, k.stride(zeros.strides[0]), count)
        return numbers.to(INT16) - own.to(INT16)

    def _split(self, k: KernelCode, rows: Value, columns: Value, steps: Value) -> tuple[Block, DepthSegment | None]:
        """A shallow product has no segments."""
        groups = k.size(self.groups)
        if self.shallow:
            return split_shallow(k, groups, rows, columns, steps), None
        depths = DepthSplit(k, [groups], rows, columns, steps)
        return depths.split() if self.patches is Patches.IN_PLACE else _split_copied(k, depths)


def _split_copied(k: KernelCode, depths: DepthSplit) -> tuple[Block, DepthSegment]:
    """Each chunk copies its rows, so it takes many columns. Chunks are then few, and must be equal to end together."""
    (groups,) = depths.batch
    tile_rows = k.target.tile_rows
    width = k.target.panel_width
    tiles = ceil_divide(depths.rows, tile_rows)
    panels = ceil_divide(depths.columns, width)
    work = depths.rows * panels * width * maximum(depths.segments.size, _LEAST_STEPS)
    wanted = minimum(ceil_divide(k.threads * _CHUNKS_PER_THREAD, groups), ceil_divide(work, _LEAST_WORK))

    row_blocks = ceil_divide(tiles, BLOCK_ROWS // tile_rows)
    for_each_thread = ceil_divide(row_blocks, k.threads) * k.threads
    row_blocks = select(depths.rows >= for_each_thread * _LEAST_ROWS, for_each_thread, row_blocks)
    # Fewer panels than repay a copy are still better than an idle thread.
    most_parts = maximum(panels // _PANELS_FOR_A_COPY, minimum(ceil_divide(k.threads, groups * row_blocks), panels))
    parts = maximum(minimum(ceil_divide(wanted, row_blocks), most_parts), ceil_divide(panels, BLOCK_COLUMNS // width))

    segment, group, row_block, part = k.split(depths.segments.chunks, groups, row_blocks, parts)
    top, bottom = (minimum(tiles * it // row_blocks * tile_rows, depths.rows) for it in (row_block, row_block + 1))
    left, right = (minimum(panels * it // parts * width, depths.columns) for it in (part, part + 1))
    return Block([group], top, bottom - top, left, right - left), DepthSegment(depths, [group], segment)


@dataclass(frozen=True, eq=False)
class _CopiedFilters:
    """Weights that come at run time, of which each panel is copied just before its use."""

    k: KernelCode
    weights: View
    group: Value
    channels: Value
    window: Sequence[Value]

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        k = self.k
        width = k.target.panel_width
        panel = k.scratch(FLOAT32, BLOCK_DEPTH * width)
        across, down = map(k.stride, self.weights.strides[1:3])
        with runs(start, length, self.channels) as (tap, first, size):
            corner = self.weights.at(k, self.group, column, first - tap * self.channels, *unravel(tap, self.window))
            with k.loop(0, size) as i:
                (panel + (first - start + i) * width).store((corner + i * down).load(width, across, count))
        return panel

    def origin(self, column: Value, start: Value) -> None:
        return None


@dataclass(frozen=True, eq=False)
class _Results:
    """Turns the product's rows and columns back into pixels and channels."""

    k: KernelCode
    outlet: Outlet
    pixels: Records | Numbers
    first_row: Value
    first_channel: Value

    def prefetch(self, row: Value, column: Value) -> None:
        self.outlet.prefetch(self.k, self.pixels[row - self.first_row], self.first_channel + column)

    def finish(self, row: Value, column: Value, sums: Value, count: Value) -> None:
        k = self.k
        pixel = self.pixels[row - self.first_row]
        channel = self.first_channel + column
        with k.when(count.equals(sums.type.lanes), likely=True):
            self.outlet.epilogue.finish(k, (*pixel, channel), sums, None)
        with k.otherwise():
            (stored := k.stack(sums.type.scalar, sums.type.lanes)).store(sums)
            self.outlet.deliver(k, pixel, channel, stored, count)
