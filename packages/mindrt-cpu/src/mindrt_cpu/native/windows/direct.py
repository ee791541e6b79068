"""Convolution as a matrix product: a row for each result pixel, a column for each filter, the window as the depth."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mindrt.backend import Dim
from mindrt_cpu.native.codegen import BFLOAT16, FLOAT32, Pointer, Type, Value, ceil_divide, minimum
from mindrt_cpu.native.products import pairs
from mindrt_cpu.native.products.blocks import (
    BLOCK_DEPTH,
    BLOCK_ROWS,
    Block,
    PackedPanels,
    Panels,
    multiply_block,
)
from mindrt_cpu.native.products.depths import DepthSegment, DepthSplit
from mindrt_cpu.native.products.tile import Rows, depths_per_step
from mindrt_cpu.native.program import Held, KernelCode, View, unravel
from mindrt_cpu.native.windows.geometry import Image, Outlet, Records, list_positions, product
from mindrt_cpu.native.windows.patches import copy_patches, depths_in_a_word, runs
from mindrt_cpu.native.windows.shallow import multiply_shallow, split_shallow

_PANELS_FOR_A_COPY = 8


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
    weights: Held | View
    """A packed matrix [*window * channels, filters] for each group, or a view [groups, filters, channels, *window]."""
    factors: Type
    """What the tile multiplies: float32, int16 or bfloat16."""
    patches: Patches
    shallow: bool
    outlet: Outlet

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
        if isinstance(self.weights, Held):
            matrix_size = ceil_divide(filters, width) * width * steps * depths_per_step(self.weights.element)
            right = PackedPanels(k.memory(self.weights) + group * matrix_size, steps)
        else:
            right = _CopiedFilters(k, self.weights, group, channels, window)
            if self.factors == BFLOAT16:
                right = pairs.PairedPanels(k, right, depth)
                most_steps = pairs.COPIED_STEPS

        with k.blocks(chunk.first_row, chunk.first_row + chunk.rows, BLOCK_ROWS) as (first_row, rows):
            block = replace(chunk, first_row=first_row, rows=rows)
            pixels = list_positions(k, [batch, *counts], first_row, rows, BLOCK_ROWS)

            def left(start: Value, length: Value) -> Rows:
                if self.patches is Patches.IN_PLACE:
                    return Rows(source.cast(FLOAT32) + start, spans[-1].step / paired).after(first_row)
                depths = start * paired, minimum(length * paired, depth - start * paired)
                joined = self.patches is Patches.JOINED
                return copy_patches(k, image, source, pixels, depths, joined=joined, copied=self.factors)

            if segment is None:
                whole = left(k.index(0), steps)
                multiply_shallow(
                    k, block, steps, whole, right, outlet=self.outlet, pixels=pixels, channel=group * filters
                )
            else:
                results = segment.results(_Results(k, self.outlet, pixels, first_row, group * filters))
                multiply_block(k, block, segment.steps, segment.left(left), segment.right(right), results, most_steps)

    def _split(self, k: KernelCode, rows: Value, columns: Value, steps: Value) -> tuple[Block, DepthSegment | None]:
        """A shallow product has no segments."""
        groups = k.size(self.groups)
        if self.shallow:
            return split_shallow(k, groups, rows, columns, steps), None
        depths = DepthSplit(k, [groups], rows, columns, steps)
        if self.patches is Patches.IN_PLACE:
            return depths.split()
        # Each chunk copies its rows, so it takes many columns, as long as that leaves every thread a chunk.
        sharers = ceil_divide(k.threads, groups * ceil_divide(rows, BLOCK_ROWS))
        least_panels = minimum(ceil_divide(columns, sharers * k.target.panel_width), _PANELS_FOR_A_COPY)
        return depths.split(least_panels)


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
    pixels: Records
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
