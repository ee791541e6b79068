"""Convolution of bytes as a matrix product whose rows are the windows themselves, so nothing is copied for each tap.

Every window must lie within the image. One that has padding is first copied with it, by `byte_images`.
"""

from __future__ import annotations

from dataclasses import dataclass

from mindrt.backend import Dim
from mindrt_cpu.native.codegen import (
    CACHE_LINE,
    FLOAT32,
    INT32,
    INT64,
    UINT8,
    Pointer,
    Value,
    ceil_divide,
    maximum,
    minimum,
    select,
)
from mindrt_cpu.native.products.byte_dots import least_left_byte
from mindrt_cpu.native.products.tile import Lookahead
from mindrt_cpu.native.program import ConstantBuffer, KernelCode, View, unravel
from mindrt_cpu.native.windows.byte_filters import BYTES_IN_A_STEP, ByteFilters
from mindrt_cpu.native.windows.byte_images import lines
from mindrt_cpu.native.windows.byte_tile import Depths, Windows, add_extra_steps, multiply_windows, tile_rows
from mindrt_cpu.native.windows.geometry import ADDRESSES_AT_A_TIME, Image, Outlet, list_positions, product

MOST_RUNS = 4096
_MOST_ROWS = 256
"""In a chunk."""
_ROWS = 112
"""In a chunk, where the threads divide the image between them."""
_LEAST_ROWS = 24
_ROWS_FOR_A_FETCH = 64
"""A weight takes about as long to come from the last cache as to be multiplied by so many rows."""
_BLOCK_STEPS = 128
"""Of the depth at a time. A panel's weights for so many stay in the level-1 cache while all the rows pass."""
_STEPS_BETWEEN_CHECKPOINTS = 1 << 13
_LEAST_WORK, _MOST_WORK = 400_000, 100_000_000
"""Multiply-adds in a chunk."""
_CHUNKS_PER_THREAD = 4


@dataclass(frozen=True)
class Scales:
    """What makes floats of the sums, where the kernels before have rounded floats to bytes."""

    inputs: View
    filters: ConstantBuffer
    by_pixel: bool
    """Whether each window is one pixel, with a scale and a zero of its own. Otherwise each image has one."""


@dataclass(frozen=True)
class ByteConvolution:
    image: Image
    """If there are `scales`, it has as many zeros."""
    groups: Dim
    filters: Dim
    """In one group."""
    weights: ByteFilters
    joined: bool
    """Whether the taps along the last axis are one run in memory."""
    outlet: Outlet
    """If its positions have two axes, the first counts all the pixels."""
    scales: Scales | None = None

    note = "direct, four bytes at a time"

    def emit(self, k: KernelCode) -> None:
        _Chunk(k, self).emit()


@dataclass(frozen=True, eq=False)
class _Bounds:
    image: Value
    """0 unless images have scales."""
    group: Value
    first_row: Value
    rows: Value
    first_panel: Value
    end_panel: Value


class _Chunk:
    """Some consecutive pixels, which are the rows, times some of a group's panels."""

    def __init__(self, k: KernelCode, kernel: ByteConvolution) -> None:
        self.k, self.kernel = k, kernel
        self.spans = kernel.image.spans(k)
        self.extents = [k.size(kernel.image.batch), *(span.count for span in self.spans)]
        self.filters = k.size(kernel.filters)
        self.width = kernel.weights.width
        self.panels = ceil_divide(self.filters, self.width)

        self.run_grid = [span.window for span in self.spans]
        run_bytes = k.size(kernel.image.channels)
        if kernel.joined:
            run_bytes *= self.run_grid[-1]
            self.run_grid[-1] = k.index(1)
        self.run_steps = ceil_divide(run_bytes, BYTES_IN_A_STEP)
        self.steps = product(self.run_steps, self.run_grid)

        self.part = self._choose_part()
        self.corners = self._list_corners()
        self.run_offsets = self._list_runs()
        self.by_pixel = bool(kernel.scales and kernel.scales.by_pixel)
        self.pixels = None
        if not kernel.outlet.counts_pixels:
            self.pixels = list_positions(k, self.extents, self.part.first_row, self.part.rows, _MOST_ROWS)
        self.tiles = ceil_divide(self.part.rows, tile_rows(k, self.width))
        self.low_height, self.high_tiles = divmod(self.part.rows, self.tiles)

    def _choose_part(self) -> _Bounds:
        """A thread takes neighbouring chunks, which share their pixels, or their filters if pixels are few."""
        k, kernel = self.k, self.kernel
        # Images that have zeros and scales of their own share no chunk.
        by_image = kernel.scales and not kernel.scales.by_pixel
        images = self.extents[0] if by_image else k.index(1)
        rows = product(k.index(1), self.extents[1:] if by_image else self.extents)
        groups, depth = k.size(kernel.groups), self.steps * BYTES_IN_A_STEP

        work = rows * self.panels * self.width * maximum(depth, 32)
        wanted = minimum(ceil_divide(k.threads * _CHUNKS_PER_THREAD, images * groups), ceil_divide(work, _LEAST_WORK))
        wanted = maximum(wanted, ceil_divide(work, _MOST_WORK))
        by_filters = rows < _ROWS_FOR_A_FETCH * k.threads
        for_each_thread = ceil_divide(rows, _ROWS * k.threads) * k.threads
        least_blocks = select(by_filters, ceil_divide(rows, _MOST_ROWS), for_each_thread)
        row_blocks = minimum(maximum(least_blocks, ceil_divide(wanted, self.panels)), ceil_divide(rows, _LEAST_ROWS))
        column_blocks = minimum(ceil_divide(wanted, row_blocks), self.panels)

        image, group, block = k.split(images, groups, row_blocks * column_blocks)
        major, minor = divmod(block, select(by_filters, row_blocks, column_blocks))
        row_block, column_block = select(by_filters, minor, major), select(by_filters, major, minor)
        first, end = (rows * it // row_blocks for it in (row_block, row_block + 1))
        panels = (self.panels * it // column_blocks for it in (column_block, column_block + 1))
        return _Bounds(image, group, image * rows + first, end - first, *panels)

    def _list_corners(self) -> Pointer:
        """The address of each row's window."""
        k, image, last, part = self.k, self.kernel.image, self.spans[-1], self.part
        corners, numbers = k.scratch(INT64, _MOST_ROWS + ADDRESSES_AT_A_TIME), k.lane_numbers(ADDRESSES_AT_A_TIME)
        with lines(self.extents, part.first_row, part.first_row + part.rows) as (row, (batch, *position), count):
            corner = (index * span.stride for index, span in zip(position, self.spans, strict=True))
            start = image.view.at(k, batch, *corner, part.group * k.size(image.channels)).address
            apart = last.stride * last.step
            addresses = k.variable(numbers * apart + start)
            with k.loop(row - part.first_row, row - part.first_row + count, ADDRESSES_AT_A_TIME) as place:
                (corners + place).store(addresses)
                addresses += apart * ADDRESSES_AT_A_TIME
        return corners

    def _list_runs(self) -> Pointer:
        k = self.k
        offsets = k.scratch(INT64, MOST_RUNS)
        with k.loop(0, product(k.index(1), self.run_grid)) as run:
            taps = zip(unravel(run, self.run_grid), self.spans, strict=True)
            offsets[run] = sum((tap * span.dilation * span.step for tap, span in taps), k.index(0))
        return offsets

    def _zero(self, place: Value) -> Value:
        """The byte that stands for 0, as the instruction sees it."""
        zero = self.kernel.image.zero
        assert zero is not None
        moved_by = least_left_byte(self.k.target) - int(zero.element.limits[0])
        return zero.at(self.k, place).load().to(INT32) + moved_by

    def emit(self) -> None:
        k, width, weights = self.k, self.width, self.kernel.weights
        tile_sums = tile_rows(k, width) * width
        room, initial = k.scratch(INT32, _MOST_ROWS * width + tile_sums), k.scratch(INT32, width)
        window_sums = self._window_sums(initial) if weights.shifts else None
        block_steps = ceil_divide(self.steps, ceil_divide(self.steps, _BLOCK_STEPS))
        # Each tile fetches an equal share of the weights that come next.
        share = ceil_divide(k.index(width * BYTES_IN_A_STEP), self.tiles)
        with k.loop(self.part.first_panel, self.part.end_panel) as panel:
            self._start_sums(initial, panel)
            with k.blocks(0, self.steps, block_steps) as (start, length):
                depths, is_last = Depths(*divmod(start, self.run_steps), length), (start + length).equals(self.steps)
                block = self._panel(panel) + start * width
                k.checkpoint_every(_STEPS_BETWEEN_CHECKPOINTS, start, block_steps)
                with k.loop(0, self.tiles) as tile:
                    row, windows = self._tile(tile)
                    # Sums wait for the next depths in a place of their own; others reuse one that is in the cache.
                    sums = room + select(self.steps > block_steps, tile * tile_sums, 0)
                    before = k.pointer(select(start.equals(0), initial.address, sums.address), INT32)
                    ahead = Lookahead((block + length * width).cast(UINT8) + tile * share * length, share)
                    with k.when(is_last):
                        self._prefetch(row, windows.count, panel)
                    multiply_windows(sums, before, windows, depths, block, width, ahead)
                    with k.when(is_last):
                        add_extra_steps(k, sums, windows, weights, self._panel_number(panel))
                        self._finish(sums, window_sums, row, windows.count, panel)

    def _tile(self, tile: Value) -> tuple[Value, Windows]:
        """Its first row, and its windows. The tiles are equally high, since a low one would wait for its own sums."""
        row = tile * self.low_height + minimum(tile, self.high_tiles)
        height = self.low_height + (tile < self.high_tiles).to(INT64)
        return row, Windows(self.corners + row, height, self.run_offsets, self.run_steps)

    def _panel_number(self, panel: Value) -> Value:
        """Among those of all groups."""
        return self.part.group * (self.panels + int(self.kernel.weights.shifts is not None)) + panel

    def _panel(self, panel: Value) -> Pointer:
        return self.k.memory(self.kernel.weights.panels) + self._panel_number(panel) * self.steps * self.width

    def _start_sums(self, initial: Pointer, panel: Value) -> None:
        """Sums start from what takes off the input's zero, if all rows have the same."""
        initial.store(self._column_sums(panel) * (0 if self.by_pixel else -self._zero(self.part.image)))

    def _column_sums(self, panel: Value) -> Value:
        return (self.k.memory(self.kernel.weights.column_sums) + self._panel_number(panel) * self.width).load(
            self.width
        )

    def _window_sums(self, initial: Pointer) -> Pointer:
        """A panel of sums in which each row has that of its window, less the zeros."""
        k, ones = self.k, self._panel(self.panels)
        sums, depths = k.scratch(INT32, _MOST_ROWS * self.width), Depths(0, 0, self.steps)
        self._start_sums(initial, self.panels)
        with k.loop(0, self.tiles) as tile:
            row, windows = self._tile(tile)
            multiply_windows(sums + row * self.width, initial, windows, depths, ones, self.width, Lookahead(ones))
        return sums

    def _position(self, row: Value) -> list[Value]:
        return self.pixels[row] if self.pixels else [self.part.first_row + row]

    def _first_filter(self, panel: Value) -> Value:
        return self.part.group * self.filters + panel * self.width

    def _for_columns(self, numbers: ConstantBuffer, panel: Value) -> Value:
        return (self.k.memory(numbers) + (self.part.group * self.panels + panel) * self.width).load(self.width)

    def _prefetch(self, first_row: Value, rows: Value, panel: Value) -> None:
        outlet = self.kernel.outlet
        widest = max(output.element.itemsize for output in outlet.epilogue.body.outputs)
        with self.k.loop(first_row, first_row + rows) as row:
            for offset in range(0, self.width, CACHE_LINE // widest):
                outlet.prefetch(self.k, self._position(row), self._first_filter(panel) + offset)

    def _finish(self, sums: Pointer, window_sums: Pointer | None, first_row: Value, rows: Value, panel: Value) -> None:
        k, kernel, width = self.k, self.kernel, self.width
        count = minimum(self.filters - panel * width, width) if kernel.outlet.ragged else None
        finish = kernel.outlet.epilogue.for_columns(k, self._first_filter(panel), width, count)
        with k.loop(first_row, first_row + rows) as row:
            results = (sums + (row - first_row) * width).load(width)
            if window_sums and kernel.weights.shifts:
                results += self._for_columns(kernel.weights.shifts, panel) * window_sums[row * width]
            if kernel.scales:
                results = self._as_floats(results, kernel.scales, row, panel)
            finish(self._position(row), results)

    def _as_floats(self, sums: Value, scales: Scales, row: Value, panel: Value) -> Value:
        place = self.part.first_row + row if self.by_pixel else self.part.image
        if self.by_pixel:
            sums -= self._column_sums(panel) * self._zero(place)
        return sums.to(FLOAT32) * self._for_columns(scales.filters, panel) * scales.inputs.at(self.k, place).load()
