"""The product of many rows and a small matrix, as in the early layers of a network.

So little is summed for each result that storing the sums for a separate epilogue would cost as much again. Here the
tile is part of the kernel: it crosses all the columns of a few rows, and its epilogue works in the registers.
"""

from __future__ import annotations

from collections.abc import Callable

from mindrt_cpu.native.blocks import Block, Panels
from mindrt_cpu.native.codegen import CACHE_LINE, Value, ceil_divide, clamp, maximum, minimum
from mindrt_cpu.native.program import KernelCode
from mindrt_cpu.native.tile import Rows, Tile
from mindrt_cpu.native.windows.geometry import Outlet

DEEPEST = 256
_MOST_WEIGHTS = 48_000
"""In a chunk. Every tile of rows reads them all, so they must stay in the level-2 cache."""
_LEAST_WORK = 100_000
_CHUNKS_PER_THREAD = 8
_UNROLLED = 2


def split_shallow(k: KernelCode, matrices: Value, rows: Value, columns: Value, depth: Value) -> Block:
    """This chunk's block, of any height. Neighbouring chunks have the same rows."""
    tile_rows, width = k.target.tile_rows, k.target.panel_width
    panels = ceil_divide(columns, width)
    breadth = ceil_divide(panels, ceil_divide(columns * maximum(depth, 1), _MOST_WEIGHTS)) * width
    least = ceil_divide(k.index(_LEAST_WORK), breadth * maximum(depth, 16))
    height = clamp(ceil_divide(rows, k.threads * _CHUNKS_PER_THREAD), least, least * 16)
    height = ceil_divide(height, tile_rows) * tile_rows
    row_block, matrix, column_block = k.split(ceil_divide(rows, height), matrices, ceil_divide(columns, breadth))
    row, column = row_block * height, column_block * breadth
    return Block([matrix], row, minimum(rows - row, height), column, minimum(columns - column, breadth))


def multiply_shallow(
    k: KernelCode,
    block: Block,
    depth: Value,
    left: Rows,
    right: Panels,
    outlet: Outlet,
    place_of: Callable[[Value], list[Value]],
) -> None:
    """`place_of(row)` is the position of a row's first result. The columns are whole vectors."""
    tile_rows, lanes, width = k.target.tile_rows, k.target.lanes, k.target.panel_width
    end, line = block.first_column + block.columns, CACHE_LINE // left.start.element.itemsize
    with k.loop(0, block.rows, tile_rows) as first:
        # The last tile repeats its last row, and writes the same results again.
        rows = [minimum(first + row, block.rows - 1) for row in range(tile_rows)]
        starts = [left.after(row).start.pinned() for row in rows]
        places = [place_of(block.first_row + row) for row in rows]
        with k.loop(0, depth * tile_rows, line) as offset:
            (left.after(first + 2 * tile_rows).start + offset).prefetch()
        with k.blocks(block.first_column, end, width) as (column, count):
            for *pixel, across, channel in places:
                outlet.prefetch(k, [*pixel, across + 2 * tile_rows], channel + column)
            tile, panel, whole = Tile(k, tile_rows), right.panel(column, count, k.index(0), depth), depth & -_UNROLLED
            with k.loop(0, whole, _UNROLLED) as i:
                for step in (i + offset for offset in range(_UNROLLED)):
                    tile.step([start + step for start in starts], panel + step * width)
            with k.when(whole < depth):
                tile.step([start + whole for start in starts], panel + whole * width)
            for vector in range(k.target.tile_vectors):
                with k.when(count > vector * lanes, likely=True):
                    for (*pixel, channel), sums in zip(places, tile.sums, strict=True):
                        outlet.epilogue.finish(k, (*pixel, channel + column + vector * lanes), sums[vector].get(), None)
