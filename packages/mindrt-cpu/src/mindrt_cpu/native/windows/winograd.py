"""Convolution of stride 1 by Winograd's method: one matrix product for each point of a transformed tile.

A chunk transforms a block of tiles into its scratch, multiplies, and transforms back, so that nothing in between leaves
the cache. Under a dilation, a tile's inputs and results simply lie that far apart.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
    maximum,
    minimum,
    select,
)
from mindrt_cpu.native.products.packing import allocate_weights
from mindrt_cpu.native.products.tile import Lookahead, Rows, multiply_panel
from mindrt_cpu.native.program import ConstantBuffer, KernelCode
from mindrt_cpu.native.windows.geometry import (
    ADDRESSES_AT_A_TIME,
    Image,
    Outlet,
    Records,
    list_addresses,
    list_positions,
)
from mindrt_cpu.native.windows.toom_cook import Tiling
from mindrt_cpu.runtime.target import Target

MOST_CHANNELS = 1024
MOST_POINTS = 36
_TRANSFORMED_ELEMENTS = 300_000
"""The room for a block's transformed inputs."""
_BLOCK_TILES = 24
"""Each block reads all the weights, which fewer tiles would not repay."""
_MOST_TILES = 32
"""More would leave the level-2 cache."""
_GROUP_COLUMNS = 32
"""Filters whose results are transformed back together."""
_CHECKPOINT_COLUMNS = 256
"""The largest block takes a few milliseconds for so many filters."""
_LINE = 16
"""Elements in a cache line. Pitches are an odd number of lines, which spreads rows over the cache's sets."""


@dataclass(frozen=True)
class WinogradConvolution:
    image: Image
    """Its channels are adjacent, and fill at least one vector."""
    filters: Dim
    tilings: tuple[Tiling, ...]
    weights: ConstantBuffer
    """What `transform_filters` gave."""
    outlet: Outlet

    @property
    def note(self) -> str:
        return f"Winograd, in tiles of {' x '.join(str(it.results) for it in self.tilings)}"

    def emit(self, k: KernelCode) -> None:
        block = _Block(k, self)
        block.transform_inputs()
        with k.blocks(block.first_column, block.end, _GROUP_COLUMNS) as (column, columns):
            block.multiply(column, columns)
            block.deliver(column, columns)
            k.checkpoint_every(_CHECKPOINT_COLUMNS, column - block.first_column, _GROUP_COLUMNS)


class _Block:
    """One chunk's tiles, and its range of the filters."""

    def __init__(self, k: KernelCode, convolution: WinogradConvolution) -> None:
        self.k = k
        self.convolution = convolution
        self.tilings = convolution.tilings
        self.spans = convolution.image.spans(k)
        self.channels = k.size(convolution.image.channels)
        self.points = _points(self.tilings)
        self.area = math.prod(it.results for it in self.tilings)
        self.pitch = (ceil_divide(self.channels, _LINE) | 1) * _LINE
        # Tiles that interleave under a dilation are neighbours in this grid: [batch, (run, residue) for each axis].
        grid = [k.size(convolution.image.batch)]
        for span, tiling in zip(self.spans, self.tilings, strict=True):
            grid += [ceil_divide(span.count, span.dilation * tiling.results), minimum(span.dilation, span.count)]
        first_tile, self.count, self.first_column, self.end = self._split(functools.reduce(operator.mul, grid))
        self.tiles = list_positions(k, grid, first_tile, self.count, _MOST_TILES)
        self.pixels = Records.with_room(k, _MOST_TILES * self.area + 1, 2 + len(self.spans))
        """The results that exist: each one's number among all those of the block's tiles, and its position."""
        self.inputs = k.scratch(FLOAT32, _TRANSFORMED_ELEMENTS)
        self.inputs_step = (self.count | 1) * self.pitch
        self.products = k.scratch(FLOAT32, self.points * (_MOST_TILES + 1) * _GROUP_COLUMNS)
        self.products_step = (self.count | 1) * k.target.panel_width

    def _split(self, tiles: Value) -> tuple[Value, Value, Value, Value]:
        """This chunk's first tile, its number of tiles, and the range of its filters.

        Chunks that share tiles transform them again, so the filters are split only to give every thread a chunk.
        """
        k = self.k
        filters = self.k.size(self.convolution.filters)
        each = self.pitch * self.points
        # Among few blocks, a handful of tiles over do not deserve another.
        height = select(tiles < _BLOCK_TILES * k.threads * 2, _MOST_TILES, _BLOCK_TILES)
        height = minimum(height, _TRANSFORMED_ELEMENTS // each - 1)
        blocks = ceil_divide(tiles, height)
        groups = ceil_divide(filters, _GROUP_COLUMNS)
        blocks = select(blocks > k.threads, minimum(ceil_divide(blocks, k.threads) * k.threads, tiles), blocks)
        parts = minimum(ceil_divide(k.threads, blocks), groups)
        block, part = k.split(blocks, parts)
        first, last = (tiles * it // blocks for it in (block, block + 1))
        low, high = (groups * it // parts * _GROUP_COLUMNS for it in (part, part + 1))
        return first, last - first, low, minimum(high, filters)

    def transform_inputs(self) -> None:
        k = self.k
        view = self.convolution.image.view
        zeros = k.scratch(view.element, MOST_CHANNELS)
        with k.loop(0, self.channels, k.target.lanes) as i:
            (zeros + i).store(k.constant(0, FLOAT32.times(k.target.lanes)))
        addresses = k.stack(INT64, self.points + ADDRESSES_AT_A_TIME)
        *outer, last = [it.points for it in self.tilings]
        with k.loop(0, self.count) as tile:
            batch, *place = self.tiles[tile]
            axes = zip(place[::2], place[1::2], self.spans, self.tilings, strict=True)
            corner = [run * tiling.results * span.dilation + residue for run, residue, span, tiling in axes]
            with self._walk([it - span.before for it, span in zip(corner, self.spans, strict=True)], outer) as (
                line,
                start,
            ):
                list_addresses(
                    addresses + line * last, view.at(k, batch), self.spans, start, self.spans[-1].dilation, last, zeros
                )
            target = self.inputs + tile * self.pitch
            k.call(_ToPoints(view.element, self.tilings), target, self.inputs_step, addresses, self.channels)
            with self._walk(corner, [it.results for it in self.tilings]) as (number, pixel):
                exists = (index < span.count for index, span in zip(pixel, self.spans, strict=True))
                with k.when(functools.reduce(operator.and_, exists), likely=True):
                    self.pixels.append(tile * self.area + number, batch, *pixel)

    @contextmanager
    def _walk(self, corner: Sequence[Value], extents: Sequence[int]) -> Iterator[tuple[Value, list[Value]]]:
        """Loops over the leading axes of a tile. It gives a count of their turns, and the position."""
        with ExitStack() as loops:
            turn = self.k.index(0)
            position = list(corner)
            for axis, extent in enumerate(extents):
                index = loops.enter_context(self.k.loop(0, extent))
                turn = turn * extent + index
                position[axis] = corner[axis] + index * self.spans[axis].dilation
            yield turn, position

    def multiply(self, column: Value, columns: Value) -> None:
        """The products of a group of filters. Between them it asks for memory a little at a time, so never waits."""
        k = self.k
        width = self.k.target.panel_width
        height = 2 * self.k.target.tile_rows
        panels = ceil_divide(columns, width)
        strips = maximum((self.count + height // 2) // height, 1)
        share = ceil_divide(self.pixels.count, strips * panels * self.points)
        fetched = k.variable(0)
        ahead_step = ceil_divide(k.index(width * FLOAT32.itemsize), ceil_divide(self.count, k.target.tile_rows))
        weights = k.memory(self.convolution.weights) + column * self.channels * self.points
        with k.loop(0, self.points) as point, k.loop(0, panels) as number, k.loop(0, strips) as strip:
            stop = minimum(fetched + share, self.pixels.count)
            with k.loop(fetched.get(), stop) as pixel:
                self._prefetch(self.pixels[pixel][1:], column)
            fetched.set(stop)
            panel = weights + (point * panels + number) * self.channels * width
            first = strip * height
            sums = self.products + (number * self.points + point) * self.products_step + first * width
            left = Rows(self.inputs + point * self.inputs_step, self.pitch).after(first)
            upcoming = (panel + self.channels * width).cast(UINT8) + strip * 2 * ahead_step * self.channels
            rows = select((strip + 1).equals(strips), self.count - first, height)
            multiply_panel(sums, left, panel, rows, self.channels, lookahead=Lookahead(upcoming, ahead_step))

    def _prefetch(self, pixel: list[Value], column: Value) -> None:
        """What the epilogue will touch at a pixel, and the input that lies as far on as the next block does."""
        last = self.spans[-1]
        lead = (self.count * self.area + (self.tilings[-1].points - 1) * last.dilation - last.before) * last.step
        for offset in range(0, _GROUP_COLUMNS, _LINE):
            self.convolution.outlet.prefetch(self.k, pixel, column + offset)
            (self.convolution.image.view.at(self.k, *pixel, column + offset) + lead).prefetch()

    def deliver(self, column: Value, columns: Value) -> None:
        k = self.k
        results = k.scratch(FLOAT32, self.area * _GROUP_COLUMNS)
        done = k.variable(-1)
        with k.loop(0, self.pixels.count) as index:
            number, *pixel = self.pixels[index]
            tile, place = divmod(number, self.area)
            with k.when(tile.differs(done)):
                products = self.products + tile * k.target.panel_width
                k.call(_FromPoints(self.tilings), results, products, self.products_step, columns)
                done.set(tile)
            outlet = self.convolution.outlet
            found = results + place * _GROUP_COLUMNS
            with k.when(columns.equals(_GROUP_COLUMNS), likely=True):
                outlet.epilogue.finish(k, (*pixel, column), found.load(_GROUP_COLUMNS), None)
            with k.otherwise():
                outlet.deliver(k, pixel, column, found, columns)


def transform_filters(filters: Array, tilings: Sequence[Tiling], target: Target) -> ConstantBuffer:
    """Filters [filters, channels, *window] at the points, as panels in the order in which the kernel reads them."""
    count, channels, *_ = filters.shape
    matrix = functools.reduce(np.kron, (it.filter_matrix() for it in tilings))
    width = target.panel_width
    packed = allocate_weights((-(-count // width) * width * channels * len(matrix),), np.dtype(np.float32))
    for first in range(0, count, _GROUP_COLUMNS):
        group = filters[first : first + _GROUP_COLUMNS]
        padded = np.zeros((-(-len(group) // width) * width, channels, matrix.shape[1]))
        padded[: len(group)] = group.reshape(len(group), channels, -1)
        by_tap = padded.reshape(-1, width, channels, matrix.shape[1]).transpose(3, 0, 2, 1)
        # Not a product, which would wake the threads of NumPy's BLAS.
        panels = np.einsum("pt,tw->pw", matrix, by_tap.reshape(len(by_tap), -1)).ravel()
        packed[first * channels * len(matrix) :][: panels.size] = panels
    return ConstantBuffer(packed, FLOAT32)


def _points(tilings: Sequence[Tiling]) -> int:
    return math.prod(it.points for it in tilings)


def _transform(
    k: Code,
    steps: Sequence[tuple[int, int, Callable[[Sequence[Value]], list[Value]]]],
    read: Callable[[int], Value],
    write: Callable[[int, Value], None],
) -> None:
    """Apply a transform along each axis of a grid of vectors. A step has the axis's size before and after it."""
    shape = [size for size, _, _ in steps]
    lanes = k.target.lanes

    def read_from(grid: Pointer) -> Callable[[int], Value]:
        return lambda place: (grid + place * lanes).load(lanes)

    def lines_along(axis: int) -> list[list[int]]:
        places = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axis, -1)
        return [list(map(int, line)) for line in places.reshape(-1, shape[axis])]

    for axis, (_, size, apply) in reversed(list(enumerate(steps))):
        before = lines_along(axis)
        shape[axis] = size
        # A grid does not fit the registers. Pinning its place keeps LLVM from trying, and from spilling at random.
        grid = k.stack(FLOAT32, math.prod(shape) * lanes).pinned()
        for sources, targets in zip(before, lines_along(axis), strict=True):
            for place, value in zip(targets, apply(list(map(read, sources))), strict=True):
                if axis:
                    (grid + place * lanes).store(value)
                else:
                    write(place, value)
        read = read_from(grid)


@dataclass(frozen=True)
class _ToPoints:
    """Transforms one tile's inputs, whose addresses are in a table."""

    element: Type
    tilings: tuple[Tiling, ...]

    def emit(self, k: Code) -> None:
        target, step, table, channels = k.parameters(4)
        addresses = k.pointer(table, INT64)
        lanes = k.target.lanes
        with k.loop(0, channels, lanes) as first:
            channel = minimum(first, channels - lanes)
            transformed = k.pointer(target, FLOAT32) + channel
            _transform(
                k,
                [(it.points, it.points, it.to_points) for it in self.tilings],
                lambda place: (k.pointer(addresses[place], self.element) + channel).load(lanes),
                lambda place, value: (transformed + step * place).store(value),
            )


@dataclass(frozen=True)
class _FromPoints:
    """Transforms one tile's products into its results, whose pixels lie `_GROUP_COLUMNS` apart."""

    tilings: tuple[Tiling, ...]

    def emit(self, k: Code) -> None:
        target, source, step, columns = k.parameters(4)
        lanes = k.target.lanes
        width = k.target.panel_width
        with k.loop(0, columns, lanes) as column:
            panel, within = divmod(column, width)
            products = k.pointer(source, FLOAT32) + panel * _points(self.tilings) * step + within
            results = k.pointer(target, FLOAT32) + column
            _transform(
                k,
                [(it.points, it.results, it.from_points) for it in self.tilings],
                lambda place: (products + step * place).load(lanes),
                lambda place, value: (results + place * _GROUP_COLUMNS).store(value),
            )
