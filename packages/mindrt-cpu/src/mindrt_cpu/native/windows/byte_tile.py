"""The innermost loop of a convolution of bytes: a few windows times one panel, read where they lie.

A window is some runs of bytes, such as one for each of its lines. All windows have their runs at the same offsets.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mindrt_cpu.native.codegen import INT16, INT32, INT64, UINT8, UINT16, Code, Index, Pointer, Value, minimum
from mindrt_cpu.native.codegen.dots import add_bounded_byte_dots, dot_pairs
from mindrt_cpu.native.products.tile import FOUR_BYTES, Lookahead
from mindrt_cpu.native.program import KernelCode
from mindrt_cpu.native.windows.byte_filters import BYTES_IN_A_STEP, ByteFilters

_WIDE_TILE_ROWS = 6


@dataclass(frozen=True, eq=False)
class Windows:
    """The left operand of one tile."""

    corners: Pointer
    """The address of each."""
    count: Value
    run_offsets: Pointer
    run_steps: Value


@dataclass(frozen=True, eq=False)
class Depths:
    """Some consecutive steps, from one within a run on."""

    run: Index
    step: Index
    count: Value


def tile_rows(k: Code, width: int) -> int:
    if width != k.target.panel_width:
        return _WIDE_TILE_ROWS
    # Multiplying in pairs takes two more registers.
    return k.target.tile_rows - (k.target.dot_dtype is None and k.target.lanes < 16)


def multiply_windows(
    sums: Pointer, initial: Pointer, windows: Windows, depths: Depths, panel: Pointer, width: int, ahead: Lookahead
) -> None:
    """`sums = initial + windows @ panel`. `initial` is `sums` itself, or else one row that serves for all."""
    left = (windows.corners, windows.count, windows.run_offsets + depths.run, windows.run_steps)
    sums.code.call(
        _MultiplyWindows(width), sums, initial, *left, depths.step, depths.count, panel, ahead.start, ahead.step
    )


def add_extra_steps(k: KernelCode, sums: Pointer, windows: Windows, filters: ByteFilters, panel: Value) -> None:
    """Complete the sums of the panel with this number, if some of its weights were taken out."""
    if not (extra := filters.extra_steps):
        return
    vectors = filters.width // k.target.lanes
    firsts = k.memory(extra.firsts) + panel * vectors
    with k.when(firsts[0] < firsts[vectors]):
        steps = (firsts, k.memory(extra.places), k.memory(extra.weights))
        k.call(_AddExtraSteps(filters.width), sums, windows.corners, windows.count, windows.run_offsets, *steps)


class _WindowTile:
    """The sums of some windows with a panel of any width, held in registers."""

    def __init__(self, k: Code, corners: Sequence[Value], width: int) -> None:
        self._width, self._lanes = width, k.target.lanes
        self._corners = [k.pointer(corner, UINT8) for corner in corners]
        zero = k.constant(0, INT32.times(self._lanes))
        self.sums = [[k.variable(zero) for _ in range(0, width, self._lanes)] for _ in corners]

    def load(self, sums: Pointer, pitch: int) -> None:
        for row, totals in enumerate(self.sums):
            for place, total in enumerate(totals):
                total.set((sums + (row * pitch + place * self._lanes)).load(self._lanes))

    def store(self, sums: Pointer) -> None:
        for place, total in enumerate(total for totals in self.sums for total in totals):
            (sums + place * self._lanes).store(total)

    def step(self, offset: Value, weights: Pointer) -> None:
        lanes = self._lanes
        columns = [(weights + first).load(lanes) for first in range(0, self._width, lanes)]
        for row, corner in enumerate(self._corners):
            inputs = (corner + offset).cast(INT32).load().broadcast(lanes)
            for total, column in zip(self.sums[row], columns, strict=True):
                total.set(add_bounded_byte_dots(total.get(), inputs, column))


@dataclass(frozen=True)
class _MultiplyWindows:
    width: int

    def emit(self, k: Code) -> None:
        sums, initial, corners, height, *depths = k.parameters(11)
        for rows in range(tile_rows(k, self.width), 0, -1):
            with k.when(height.equals(rows)):
                tile = _WindowTile(k, [k.pointer(corners, INT64)[row] for row in range(rows)], self.width)
                with k.when(initial.equals(sums)):
                    tile.load(k.pointer(sums, INT32), pitch=self.width)
                with k.otherwise():
                    tile.load(k.pointer(initial, INT32), pitch=0)
                self._sweep(k, tile, depths)
                tile.store(k.pointer(sums, INT32))
                k.give()

    def _sweep(self, k: Code, tile: _WindowTile, parameters: Sequence[Value]) -> None:
        run_offsets, run_steps, first_step, steps, panel, ahead, ahead_step = parameters
        run, skipped, remaining = k.variable(run_offsets), k.variable(first_step), k.variable(steps)
        weights, upcoming = k.variable(panel), k.variable(ahead)
        with k.loop_while(lambda: remaining > 0):
            length = minimum(run_steps - skipped, remaining)
            first = k.pointer(run, INT64)[0] + skipped * BYTES_IN_A_STEP
            with k.loop(first, first + length * BYTES_IN_A_STEP, BYTES_IN_A_STEP) as offset:
                k.pointer(upcoming, UINT8).prefetch(level=2)
                tile.step(offset, k.pointer(weights, FOUR_BYTES))
                upcoming += ahead_step
                weights += self.width * BYTES_IN_A_STEP
            run += INT64.itemsize
            skipped.set(0)
            remaining += -length


@dataclass(frozen=True)
class _AddExtraSteps:
    width: int

    def emit(self, k: Code) -> None:
        sums, corners, height, run_offsets, firsts, places, weights = k.parameters(7)
        lanes = k.target.lanes
        # These steps are few, so a low tile repeats its last window. The sums of every tile have room for that.
        rows = range(tile_rows(k, self.width))
        starts = [k.pointer(k.pointer(corners, INT64)[minimum(height - 1, row)], UINT8) for row in rows]
        with k.loop(0, self.width // lanes) as vector:
            homes = [k.pointer(sums, INT32) + (vector * lanes + row * self.width) for row in rows]
            totals = [k.variable(home.load(lanes)) for home in homes]
            with k.loop(k.pointer(firsts, INT64)[vector], k.pointer(firsts, INT64)[vector + 1]) as number:
                run, step = (k.pointer(places, INT32)[2 * number + word].to(INT64) for word in range(2))
                offset = k.pointer(run_offsets, INT64)[run] + step * BYTES_IN_A_STEP
                factors = (k.pointer(weights, INT16) + number * 2 * lanes).load(2 * lanes)
                for start, total in zip(starts, totals, strict=True):
                    seconds = (start + offset).cast(INT32).load().broadcast(lanes).view(UINT16) >> 8
                    total += dot_pairs(seconds.view(INT16), factors)
            for home, total in zip(homes, totals, strict=True):
                home.store(total)
