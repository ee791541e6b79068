"""A faster tile of bytes for x86 without a dot product, which sums runs of steps in 16 bits before it widens them.

Widening each pair of products takes as many multiplications as the products do. Here a 16-bit lane takes a pair from
each step of a run, which makes a group of eight depths. By Cauchy and Schwarz their sum fits if the norms of the two
groups multiply to less than 2**15, and the operands are scaled so that they do.

The rows' bytes are unsigned, with 128 added. What that adds to a lane is taken off at the start of the run, and the
sum wraps around on its way. So the results are exactly those of `multiply_panel`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mindrt_cpu.native.codegen import CACHE_LINE, INT16, INT32, UINT8, Code, Index, Pointer, Value, Variable, joined
from mindrt_cpu.native.codegen.dots import add_neighbours, dot_byte_pairs, dot_pairs, in_order
from mindrt_cpu.native.products.blocks import BLOCK_DEPTH
from mindrt_cpu.native.products.tile import Lookahead, Rows, multiply_panel, next_tile_rows

RUN_STEPS = 4
RUN_DEPTHS = 4 * RUN_STEPS
_ROUNDING = 1.42
"""Rounding each of a group's eight numbers adds no more than this to their norm."""
ROW_NORM = 240
WEIGHT_NORM = (2**15 - 1) / (ROW_NORM + _ROUNDING) - _ROUNDING
"""The greatest norms of groups before they are rounded. Gaussian numbers that fill their bytes stay within both."""


def group_squares(floats: Value) -> Value:
    """The squared norm of each group in a part of a row, which is a power of two of runs."""
    depths = list(range(floats.type.lanes))
    squares = floats * floats
    for distance in (8, 4, 1):
        lower, upper = (
            squares.shuffle(place for place, it in enumerate(depths) if it & distance == half) for half in (0, distance)
        )
        squares = lower + upper
        depths = [it for it in depths if not it & distance]
    return squares


def multiply_runs(
    sums: Pointer,
    left: Rows,
    panel: Pointer,
    rows: Index,
    depth: Index,
    *,
    accumulate: Index,
    lookahead: Lookahead | None,
) -> None:
    """`multiply_panel` for dense rows, and up to BLOCK_DEPTH steps in whole runs."""
    k = sums.code
    ahead = lookahead or Lookahead(panel)
    # Finding the starts of the runs takes as long as one more row.
    with k.when(k.index(rows) < k.target.tile_rows):
        multiply_panel(sums, left, panel, rows, depth, accumulate=accumulate, lookahead=lookahead)
    with k.otherwise():
        k.call(
            _MultiplyRuns(), sums, rows, depth, accumulate, left.start, left.row_stride, panel, ahead.start, ahead.step
        )


@dataclass(frozen=True)
class _MultiplyRuns:
    """It has at least a whole tile of rows. The registers hold the 16-bit sums, so the wide ones stay in memory."""

    def emit(self, k: Code) -> None:
        sums_address, rows, depth, accumulate, left_address, row_stride = k.parameters(6)
        panel_address, ahead_address, ahead_step = k.parameters(3)
        width = k.target.panel_width
        most_rows = k.target.tile_rows
        sums, left, panel = (k.pointer(it, INT32) for it in (sums_address, left_address, panel_address))
        starts = k.stack(INT32, BLOCK_DEPTH // RUN_STEPS * width)
        offsets = _find_starts(starts, panel, depth)
        with k.loop(0, rows) as row:
            total = k.variable(offsets)
            with k.when(accumulate.differs(0)):
                total += (sums + row * width).load(width)
            (sums + row * width).store(total)
        done = k.variable(0)
        ahead = k.variable(ahead_address)
        with k.loop_while(lambda: done < rows):
            height = next_tile_rows(rows - done, most_rows)
            for tile_rows in range(most_rows, most_rows // 2 - 1, -1):
                with k.when(height.equals(tile_rows)):
                    tile = [(left + (done + row) * row_stride).pinned() for row in range(tile_rows)]
                    with k.loop(0, depth, RUN_STEPS) as first:
                        _fetch(ahead, ahead_step)
                        run = [row + first for row in tile]
                        _add_run(sums + done * width, run, panel + first * width, starts + first * (width // RUN_STEPS))
            done += height


def _find_starts(starts: Pointer, panel: Pointer, depth: Value) -> Value:
    """Write what each run's lanes start from, and give what they thereby take off each column."""
    k = panel.code
    width = k.target.panel_width
    vectors = range(0, width, k.target.lanes)
    ones = k.constant(0x01010101, INT32.times(k.target.lanes))
    totals = [k.variable(ones.like(0)) for _ in vectors]
    with k.loop(0, depth, RUN_STEPS) as first:
        for column, total in zip(vectors, totals, strict=True):
            steps = ((panel + (first + step) * width + column).load(k.target.lanes) for step in range(RUN_STEPS))
            group, *others = (dot_byte_pairs(ones, weights) for weights in steps)
            group = sum(others, group)
            (starts + first * (width // RUN_STEPS) + column).store((group * -128).view(INT32))
            total += dot_pairs(group, group.like(128))
    return joined([total.get() for total in totals])


def _fetch(ahead: Variable, step: Value) -> None:
    k = ahead.code
    upcoming = k.pointer(ahead, UINT8)
    upcoming.prefetch(level=2)
    with k.when(step * RUN_STEPS > CACHE_LINE):
        for offset in range(CACHE_LINE, RUN_DEPTHS * k.target.panel_width, CACHE_LINE):
            (upcoming + offset).prefetch(level=2)
    ahead += step * RUN_STEPS


def _add_run(sums: Pointer, rows: Sequence[Pointer], panel: Pointer, starts: Pointer) -> None:
    lanes = sums.code.target.lanes
    width = sums.code.target.panel_width
    vectors = range(0, width, lanes)
    short = [[(starts + column).load(lanes).view(INT16) for column in vectors] for _ in rows]
    for step in range(RUN_STEPS):
        weights = [(panel + step * width + column).load(lanes) for column in vectors]
        for number, row in enumerate(rows):
            factor = row[step].broadcast(lanes)
            pairs = (dot_byte_pairs(factor, vector) for vector in weights)
            short[number] = [in_order(total + more) for total, more in zip(short[number], pairs, strict=True)]
    for number, totals in enumerate(short):
        for column, total in zip(vectors, totals, strict=True):
            place = sums + (number * width + column)
            place.store(add_neighbours(place.load(lanes), total))
