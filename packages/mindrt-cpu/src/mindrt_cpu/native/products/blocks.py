"""The loops around the tile: how a product is cut into chunks, and each chunk into blocks that stay in the cache.

Matrix products and convolutions differ only in where their rows and panels come from, and in where results go.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from mindrt_cpu.native.codegen import UINT8, Index, Pointer, Value, ceil_divide, clamp, maximum, minimum, select
from mindrt_cpu.native.products.tile import Lookahead, Rows, depths_per_step, multiply_panel, sum_type
from mindrt_cpu.native.program import KernelCode

BLOCK_ROWS = 72
BLOCK_DEPTH = 768
"""With BLOCK_ROWS, a block of the left operand fills less than half of a 512 kB level-2 cache."""
BLOCK_COLUMNS = 384
TALL_BLOCK_ROWS = 144
_STRIP_ROWS = 24
"""Rows between two epilogues: few enough that their stores drain while the next strip is summed."""
_LEAST_WORK = 100_000
"""Multiply-adds that are worth handing to another thread."""
_CHUNKS_PER_THREAD = 16
_STEPS_BETWEEN_CHECKS = 4096
"""The largest block takes a few milliseconds for so many."""
_WIDEST_SUM = 8
"""Bytes."""


@dataclass(frozen=True, eq=False)
class Block:
    """One chunk's part of a product."""

    batch: list[Value]
    first_row: Value
    rows: Value
    first_column: Value
    columns: Value
    first_step: Index = 0
    """Along the depth."""


class Panels(Protocol):
    """A right operand."""

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        """The `count` columns from `column` on, for `length` steps from depth `start`."""

    def origin(self, column: Value, start: Value) -> Pointer | None:
        """Where that panel's reads will begin, if they are one stream. It need not exist."""


class Results(Protocol):
    """What becomes of finished sums."""

    def prefetch(self, row: Value, column: Value) -> None: ...

    def finish(self, row: Value, column: Value, sums: Value, count: Value) -> None:
        """Take the first `count` lanes of `sums`, which are a row's results from `column` on."""


class Multiply(Protocol):
    """`multiply_panel`, or another way to its sums."""

    def __call__(
        self,
        sums: Pointer,
        left: Rows,
        panel: Pointer,
        rows: Index,
        depth: Index,
        *,
        accumulate: Index,
        lookahead: Lookahead | None,
    ) -> None: ...


@dataclass(frozen=True, eq=False)
class PackedPanels:
    """One matrix as the `Packer` left it, with `depth` steps."""

    start: Pointer
    depth: Index

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        return self.origin(column, start)

    def origin(self, column: Value, start: Value) -> Pointer:
        width = self.start.code.target.panel_width
        return self.start + (column * self.depth + start * width) * depths_per_step(self.start.element)


def split_product(
    k: KernelCode,
    batch: Sequence[Value],
    rows: Value,
    columns: Value,
    depth: Value,
    least_panels: Index = 1,
    most_rows: int = BLOCK_ROWS,
) -> Block:
    """Choose the chunks and give this one's block. Where rows are costly to fetch, raise `least_panels` to reuse them.

    Neighbouring chunks have the same rows, and a thread takes neighbours, so the rows stay in its cache.
    """
    tile_rows, width = k.target.tile_rows, k.target.panel_width
    height = ceil_divide(ceil_divide(rows, ceil_divide(rows, most_rows)), tile_rows) * tile_rows
    row_blocks, panels = ceil_divide(rows, height), ceil_divide(columns, width)
    units = row_blocks * panels
    for extent in batch:
        units *= extent
    least = maximum(ceil_divide(k.index(_LEAST_WORK), height * width * maximum(depth, 16)), least_panels)
    per_chunk = clamp(units // (k.threads * _CHUNKS_PER_THREAD), least, BLOCK_COLUMNS // width)
    column_blocks = ceil_divide(panels, per_chunk)
    breadth = ceil_divide(panels, column_blocks) * width
    *position, row_block, column_block = k.split(*batch, row_blocks * (rows > 0).to(rows.type), column_blocks)
    row, column = row_block * height, column_block * breadth
    return Block(position, row, minimum(rows - row, height), column, minimum(columns - column, breadth))


def multiply_block(
    k: KernelCode,
    block: Block,
    depth: Value,
    left: Callable[[Value, Value], Rows],
    right: Panels,
    results: Results,
    most_steps: int = BLOCK_DEPTH,
    tile: Multiply = multiply_panel,
) -> None:
    """Compute a block. `left(start, length)` gives its rows for up to `most_steps` from depth `start`."""
    width, end = k.target.panel_width, block.first_column + block.columns
    room = k.scratch(UINT8, BLOCK_ROWS * BLOCK_COLUMNS * _WIDEST_SUM)
    with _depths(k, depth, most_steps) as span:
        rows = left(span.start, span.length)
        with k.blocks(block.first_column, end, width) as (column, count):
            # Sums wait for the next depths in a place of their own; finished ones reuse one that is in the cache.
            place = select(depth > most_steps, (column - block.first_column) * BLOCK_ROWS, 0)
            more_columns = column + width < end
            upcoming = right.origin(
                select(more_columns | span.is_last, column + width, block.first_column),
                select(more_columns, span.start, select(span.is_last, 0, span.start + span.length)),
            )
            panel = right.panel(column, count, span.start, span.length)
            sums = room.cast(sum_type(panel.element)) + place
            _multiply_strips(block, span, rows, panel, upcoming, sums, results, (column, count), tile)


def multiply_columns(
    k: KernelCode,
    block: Block,
    depth: Value,
    left: Callable[[Value, Value], Rows],
    right: Panels,
    results: Results,
    most_steps: int,
) -> None:
    """Like `multiply_block`, but each panel is finished before the next, for an operand whose columns are dense.

    The block may have up to TALL_BLOCK_ROWS, and its rows should cost nothing to fetch.
    """
    width = k.target.panel_width
    room = k.scratch(UINT8, TALL_BLOCK_ROWS * width * _WIDEST_SUM)
    end = block.first_column + block.columns
    with k.blocks(block.first_column, end, width) as columns, _depths(k, depth, most_steps) as span:
        panel = right.panel(*columns, span.start, span.length)
        upcoming = right.origin(columns[0] + width, span.start)
        _multiply_strips(block, span, left(span.start, span.length), panel, upcoming, room, results, columns)


@dataclass(frozen=True, eq=False)
class _Span:
    """A block of the depth."""

    start: Value
    length: Value
    is_last: Value


@contextmanager
def _depths(k: KernelCode, depth: Value, most_steps: int) -> Iterator[_Span]:
    # An empty depth still takes one turn, which gives zeros.
    with k.loop(0, maximum(depth, 1), most_steps) as start:
        k.checkpoint_every(_STEPS_BETWEEN_CHECKS, start, most_steps)
        length = minimum(depth - start, most_steps)
        yield _Span(start, length, (start + length).equals(depth))


def _multiply_strips(
    block: Block,
    span: _Span,
    rows: Rows,
    panel: Pointer,
    upcoming: Pointer | None,
    room: Pointer,
    results: Results,
    columns: tuple[Value, Value],
    tile: Multiply = multiply_panel,
) -> None:
    """All of a block's rows times one panel, whose first column and number of them are `columns`."""
    k, (column, count) = panel.code, columns
    width = k.target.panel_width
    with k.blocks(0, block.rows, _STRIP_ROWS) as (first, height):
        sums = room.cast(sum_type(panel.element)) + first * width
        with k.when(span.is_last), k.loop(0, height) as row:
            results.prefetch(block.first_row + first + row, column)
        lookahead = _share_of(upcoming, block.rows, first, span.length) if upcoming else None
        tile(sums, rows.after(first), panel, height, span.length, accumulate=span.start, lookahead=lookahead)
        with k.when(span.is_last), k.loop(0, height) as row:
            results.finish(block.first_row + first + row, column, (sums + row * width).load(width), count)


def _share_of(upcoming: Pointer, rows: Value, first_row: Value, length: Value) -> Lookahead:
    """Each tile fetches an equal share of the next panel, so memory is read at an even pace and never waited for."""
    k, element = upcoming.code, upcoming.element
    step_bytes = k.target.panel_width * depths_per_step(element) * element.itemsize
    step = ceil_divide(k.index(step_bytes), ceil_divide(rows, k.target.tile_rows))
    return Lookahead(upcoming.cast(UINT8) + first_row // k.target.tile_rows * step * length, step)
