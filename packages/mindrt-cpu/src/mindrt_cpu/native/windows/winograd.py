"""Convolution of stride 1 by Winograd's method: one matrix product for each point of a transformed tile.

A chunk transforms a block of tiles into its scratch, multiplies, and transforms back, so that nothing in between leaves
the cache. Under a dilation, a tile's inputs and results simply lie that far apart.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from mindrt.backend import Array, Dim
from mindrt_cpu.native.codegen import (
    FLOAT32,
    INT64,
    UINT8,
    Code,
    Pointer,
    Type,
    Value,
    ceil_divide,
    clamp,
    minimum,
    select,
)
from mindrt_cpu.native.panels import allocate_weights
from mindrt_cpu.native.program import Held, KernelCode
from mindrt_cpu.native.target import Target
from mindrt_cpu.native.tile import Lookahead, Rows, multiply_panel
from mindrt_cpu.native.windows.geometry import ADDRESSES_AT_A_TIME, Image, Outlet, Positions, Span, list_addresses
from mindrt_cpu.native.windows.toom_cook import Tiling

MOST_CHANNELS = 1024
MOST_POINTS = 36
_TRANSFORMED_ELEMENTS = 300_000
"""The room for a block's transformed inputs."""
_PREFERRED_ELEMENTS = 40_000
_MOST_TILES = 48
_LEAST_TILES = 24
"""A block has so many tiles if it can, since each block reads all the weights."""
_GROUP_COLUMNS = 32
"""Filters whose results are transformed back together."""
_LINE = 16
"""Elements in a cache line. Pitches are an odd number of lines, which spreads rows over the cache's sets."""


@dataclass(frozen=True)
class WinogradConvolution:
    image: Image
    """Its channels are adjacent, and fill at least one vector."""
    filters: Dim
    tilings: tuple[Tiling, ...]
    weights: Held
    """What `transform_filters` gave."""
    outlet: Outlet

    def emit(self, k: KernelCode) -> None:
        spans, channels, filters = self.image.spans(k), k.size(self.image.channels), k.size(self.filters)
        points, width = _points(self.tilings), k.target.panel_width
        extents = [k.size(self.image.batch), *map(_tile_count, spans, self.tilings)]
        pitch = (ceil_divide(channels, _LINE) | 1) * _LINE
        first_tile, count, first_column, end = self._split(k, functools.reduce(operator.mul, extents), pitch, filters)
        tiles = Positions.count_out(k, extents, first_tile, count, _MOST_TILES)

        inputs, inputs_step = k.scratch(FLOAT32, _TRANSFORMED_ELEMENTS), (count | 1) * pitch
        zeros = k.scratch(self.image.view.element, MOST_CHANNELS)
        with k.loop(0, channels, k.target.lanes) as i:
            (zeros + i).store(k.constant(0, FLOAT32.times(k.target.lanes)))
        with k.loop(0, count) as tile:
            addresses = self._list_inputs(k, spans, self._corner(spans, tiles[tile]), zeros)
            k.call(_ToPoints(zeros.element, self.tilings), inputs + tile * pitch, inputs_step, addresses, channels)

        products, products_step = k.scratch(FLOAT32, points * (_MOST_TILES + 1) * _GROUP_COLUMNS), (count | 1) * width
        results = k.scratch(FLOAT32, math.prod(it.results for it in self.tilings) * _GROUP_COLUMNS)
        ahead_step = ceil_divide(k.index(width * FLOAT32.itemsize), ceil_divide(count, k.target.tile_rows))
        with k.blocks(first_column, end, _GROUP_COLUMNS) as (column, columns):
            panel = k.variable(column * channels * points)
            with k.loop(0, points) as point, k.loop(0, ceil_divide(columns, width)) as number:
                weights = k.memory(self.weights) + panel
                panel += channels * width
                sums, left = products + (number * points + point) * products_step, inputs + point * inputs_step
                lookahead = Lookahead((k.memory(self.weights) + panel).cast(UINT8), ahead_step)
                multiply_panel(sums, Rows(left, pitch), weights, count, channels, lookahead=lookahead)
            with k.loop(0, count) as tile:
                k.call(_FromPoints(self.tilings), results, products + tile * width, products_step, columns)
                self._deliver(k, spans, self._corner(spans, tiles[tile]), results, column, columns)

    def _split(self, k: KernelCode, tiles: Value, pitch: Value, filters: Value) -> tuple[Value, Value, Value, Value]:
        """This chunk's first tile, its number of tiles, and the range of its filters.

        Chunks that share tiles transform them again, so the filters are split only to give every thread a chunk.
        """
        each, rows = pitch * _points(self.tilings), k.target.tile_rows
        preferred = clamp(_PREFERRED_ELEMENTS // each // rows * rows, _LEAST_TILES, _MOST_TILES)
        height = minimum(preferred, _TRANSFORMED_ELEMENTS // each - 1)
        # A few tiles over do not deserve a block of their own.
        height = minimum(
            minimum(height + select(tiles < height * k.threads * 2, rows, 0), _MOST_TILES),
            _TRANSFORMED_ELEMENTS // each - 1,
        )
        blocks, groups = ceil_divide(tiles, height), ceil_divide(filters, _GROUP_COLUMNS)
        blocks = select(blocks > k.threads, minimum(ceil_divide(blocks, k.threads) * k.threads, tiles), blocks)
        parts = minimum(ceil_divide(k.threads, blocks), groups)
        block, part = k.split(blocks, parts)
        first, last = (tiles * it // blocks for it in (block, block + 1))
        low, high = (groups * it // parts * _GROUP_COLUMNS for it in (part, part + 1))
        return first, last - first, low, minimum(high, filters)

    def _corner(self, spans: Sequence[Span], tile: Sequence[Value]) -> list[Value]:
        """The position of a tile's first result."""
        corner = [tile[0]]
        for span, tiling, index in zip(spans, self.tilings, tile[1:], strict=True):
            block, residue = divmod(index, span.dilation)
            corner.append(block * tiling.results * span.dilation + residue)
        return corner

    def _list_inputs(self, k: KernelCode, spans: Sequence[Span], corner: Sequence[Value], zeros: Pointer) -> Pointer:
        *outer, last = (it.points for it in self.tilings)
        table, image = k.stack(INT64, _points(self.tilings) + ADDRESSES_AT_A_TIME), self.image.view.at(k, corner[0])
        with ExitStack() as loops:
            line, start = k.index(0), [index - span.before for index, span in zip(corner[1:], spans, strict=True)]
            for axis, points in enumerate(outer):
                index = loops.enter_context(k.loop(0, points))
                line, start[axis] = line * points + index, start[axis] + index * spans[axis].dilation
            list_addresses(table + line * last, image, spans, start, spans[-1].dilation, last, zeros)
        return table

    def _deliver(
        self, k: KernelCode, spans: Sequence[Span], corner: list[Value], results: Pointer, column: Value, count: Value
    ) -> None:
        with ExitStack() as loops:
            place, pixel = k.index(0), corner[:1]
            for span, tiling, first in zip(spans, self.tilings, corner[1:], strict=True):
                index = loops.enter_context(k.loop(0, tiling.results))
                place, pixel = place * tiling.results + index, [*pixel, first + index * span.dilation]
                loops.enter_context(k.when(pixel[-1] < span.count, likely=True))
            self.outlet.deliver(k, pixel, column, results + place * _GROUP_COLUMNS, count)


def transform_filters(filters: Array, tilings: Sequence[Tiling], target: Target) -> Held:
    """Filters [filters, channels, *window] at the points, as panels in the order in which the kernel reads them."""
    count, channels, *_ = filters.shape
    matrix, width = functools.reduce(np.kron, (it.filter_matrix() for it in tilings)), target.panel_width
    packed = allocate_weights((-(-count // width) * width * channels * len(matrix),), np.dtype(np.float32))
    for first in range(0, count, _GROUP_COLUMNS):
        group = filters[first : first + _GROUP_COLUMNS]
        padded = np.zeros((-(-len(group) // width) * width, channels, matrix.shape[1]))
        padded[: len(group)] = group.reshape(len(group), channels, -1)
        by_tap = padded.reshape(-1, width, channels, matrix.shape[1]).transpose(3, 0, 2, 1)
        panels = (matrix @ by_tap.reshape(len(by_tap), -1)).ravel()
        packed[first * channels * len(matrix) :][: panels.size] = panels
    return Held(packed, FLOAT32)


def _points(tilings: Sequence[Tiling]) -> int:
    return math.prod(it.points for it in tilings)


def _tile_count(span: Span, tiling: Tiling) -> Value:
    whole, rest = divmod(span.count, span.dilation * tiling.results)
    return whole * span.dilation + minimum(rest, span.dilation)


def _transform(
    k: Code,
    steps: Sequence[tuple[int, int, Callable[[Sequence[Value]], list[Value]]]],
    read: Callable[[int], Value],
    write: Callable[[int, Value], None],
) -> None:
    """Apply a transform along each axis of a grid of vectors. A step has the axis's size before and after it."""
    shape = [size for size, _, _ in steps]
    for axis, (_, size, apply) in reversed(list(enumerate(steps))):
        before = np.arange(math.prod(shape)).reshape(shape)
        shape[axis] = size
        after, lanes = np.arange(math.prod(shape)).reshape(shape), k.target.lanes
        # A grid does not fit the registers. Pinning its place keeps LLVM from trying, and from spilling at random.
        grid = k.stack(FLOAT32, after.size * lanes).pinned()
        for sources, targets in zip(*(np.moveaxis(it, axis, -1).reshape(-1, it.shape[axis]) for it in (before, after))):
            for place, value in zip(targets.tolist(), apply(list(map(read, sources.tolist()))), strict=True):
                (grid + place * lanes).store(value) if axis else write(place, value)
        read = functools.partial(lambda grid, place: (grid + place * lanes).load(lanes), grid)


@dataclass(frozen=True)
class _ToPoints:
    """Transforms one tile's inputs, whose addresses are in a table."""

    element: Type
    tilings: tuple[Tiling, ...]

    def emit(self, k: Code) -> None:
        target, step, table, channels = k.parameters(4)
        addresses, lanes = k.pointer(table, INT64), k.target.lanes
        with k.loop(0, channels, lanes) as first:
            channel = minimum(first, channels - lanes)
            cursor = [k.pointer(target, FLOAT32) + channel]
            _transform(
                k,
                [(it.points, it.points, it.to_points) for it in self.tilings],
                lambda place: (k.pointer(addresses[place], self.element) + channel).load(lanes),
                lambda place, value: (cursor[0] + step * place).store(value),
            )


@dataclass(frozen=True)
class _FromPoints:
    """Transforms one tile's products into its results, whose pixels lie `_GROUP_COLUMNS` apart."""

    tilings: tuple[Tiling, ...]

    def emit(self, k: Code) -> None:
        target, source, step, columns = k.parameters(4)
        lanes, width = k.target.lanes, k.target.panel_width
        with k.loop(0, columns, lanes) as column:
            products = (
                k.pointer(source, FLOAT32)
                + (column & -width) // width * _points(self.tilings) * step
                + (column & (width - 1))
            )
            results = k.pointer(target, FLOAT32) + column
            _transform(
                k,
                [(it.points, it.results, it.from_points) for it in self.tilings],
                lambda place: (products + step * place).load(lanes),
                lambda place, value: (results + place * _GROUP_COLUMNS).store(value),
            )
