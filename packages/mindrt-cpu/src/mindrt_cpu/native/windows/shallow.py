"""The product of many rows and a small matrix, as in the early layers of a network.

So little is summed for each result that storing the sums for a separate epilogue would cost as much again. Here the
tile is part of the kernel: it crosses all the columns of a few rows, and its epilogue works in the registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from mindrt_cpu.native.codegen import CACHE_LINE, FLOAT32, Pointer, Value, ceil_divide, clamp, joined, maximum, minimum
from mindrt_cpu.native.products.blocks import Block, Panels
from mindrt_cpu.native.products.tile import Rows, Tile
from mindrt_cpu.native.program import KernelCode
from mindrt_cpu.native.windows.geometry import Numbers, Outlet, Records

DEEPEST = 256
_MOST_WEIGHTS = 48_000
"""In a chunk. Every tile of rows reads them all, so they must stay in the level-2 cache."""
_LEAST_WORK = 100_000
"""Multiply-adds that are worth handing to another thread."""
_CHUNKS_PER_THREAD = 16
_TILES_AHEAD = 2


def split_shallow(k: KernelCode, matrices: Value, rows: Value, columns: Value, depth: Value) -> Block:
    """This chunk's block, of any height. Neighbouring chunks have the same rows."""
    tile_rows = k.target.tile_rows
    width = k.target.panel_width
    panels = ceil_divide(columns, width)
    breadth = ceil_divide(panels, ceil_divide(columns * maximum(depth, 1), _MOST_WEIGHTS)) * width
    least = ceil_divide(k.index(_LEAST_WORK), breadth * maximum(depth, 16))
    height = clamp(ceil_divide(rows, k.threads * _CHUNKS_PER_THREAD), least, least * 16)
    height = ceil_divide(height, tile_rows) * tile_rows
    row_block, matrix, column_block = k.split(ceil_divide(rows, height), matrices, ceil_divide(columns, breadth))
    row = row_block * height
    column = column_block * breadth
    return Block([matrix], row, minimum(rows - row, height), column, minimum(columns - column, breadth))


def multiply_shallow(
    k: KernelCode,
    block: Block,
    depth: Value,
    left: Rows,
    right: Panels,
    *,
    outlet: Outlet,
    pixels: Records | Numbers,
    channel: Value,
    ends_early: bool,
) -> None:
    """`pixels` has the position of each of the block's rows, and column 0 is that `channel`.

    If it `ends_early`, the last panel is at most half full, and its other half is not multiplied.
    """
    tile_rows = k.target.tile_rows
    width = k.target.panel_width
    with k.loop(0, block.rows, tile_rows) as first:
        # The last tile repeats its last row, and writes the same results again.
        rows = [minimum(first + row, block.rows - 1) for row in range(tile_rows)]
        starts = [left.after(row).start.pinned() for row in rows]
        places = [pixels[row] for row in rows]
        with k.loop(0, depth * tile_rows, CACHE_LINE // FLOAT32.itemsize) as offset:
            (left.after(first + _TILES_AHEAD * tile_rows).start + offset).prefetch()
        with k.blocks(block.first_column, block.first_column + block.columns, width) as (column, count):
            for *line, across in places:
                outlet.prefetch(k, [*line, across + _TILES_AHEAD * tile_rows], channel + column)
            panel = right.panel(column, count, k.index(0), depth)
            with k.when(count.equals(width), likely=True):
                for pixel, sums in zip(places, _multiply(k, starts, panel, depth).sums, strict=True):
                    # An activation is a long chain of steps. In one long vector, those of its parts overlap.
                    outlet.epilogue.finish(k, (*pixel, channel + column), joined(sums), None)
            with k.otherwise():
                lanes = width // 2 if ends_early else width
                stored = k.stack(FLOAT32, tile_rows * lanes)
                # LLVM drops the sums that are not stored.
                for number, sums in enumerate(_multiply(k, starts, panel, depth).sums):
                    (stored + number * lanes).store(joined(sums[: len(sums) * lanes // width]))
                finish = outlet.epilogue.for_columns(k, channel + column, lanes, count)
                with k.loop(0, minimum(block.rows - first, tile_rows)) as row:
                    finish(pixels[first + row], (stored + row * lanes).load(lanes))


def _multiply(k: KernelCode, rows: Sequence[Pointer], panel: Pointer, depth: Value) -> Tile:
    tile = Tile(k, len(rows))
    width = k.target.panel_width
    pairs = depth & -2
    with k.loop(0, pairs, 2) as i:
        for step in (i, i + 1):
            tile.step([row + step for row in rows], panel + step * width)
    with k.when(pairs < depth):
        tile.step([row + pairs for row in rows], panel + pairs * width)
    return tile
