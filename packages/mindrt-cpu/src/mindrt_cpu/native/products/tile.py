"""The innermost loop of every product: a few rows times one panel, summed in registers.

A panel is `target.panel_width` columns of the right operand, laid out depth by depth, so the loop reads it as one
stream. The left operand is read where it lies, one broadcast element at a time, so it may have any strides.

Integer products take two depths in a step: a left element is an int32 that holds two int16, and a panel has both depths
of a column side by side. Their products are exact in 32 bits, so nothing saturates. Where the target multiplies bytes,
the elements of both sides may instead be words of FOUR_BYTES, which keep to the bounds of `add_bounded_byte_dots`.
A panel of BFLOAT16_PAIR has float32 sums, and the left elements then have the bits of such pairs too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mindrt_cpu.native.codegen import (
    BFLOAT16_PAIR,
    CACHE_LINE,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    UINT8,
    UINT32,
    Code,
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    is_number,
    minimum,
    multiply_add,
    select,
)
from mindrt_cpu.native.codegen.bfloat16 import add_pair_dots
from mindrt_cpu.native.codegen.dots import add_bounded_byte_dots, dot_pairs

FOUR_BYTES = UINT32
_UNROLLED = 4


def sum_type(panel_element: Type) -> Type:
    """The type of the sums, and of the left operand's elements."""
    if panel_element == BFLOAT16_PAIR:
        return FLOAT32
    return panel_element.computed if panel_element.is_float else INT32


def _most_rows(k: Code, panel_element: Type) -> int:
    """A row of float64 sums takes twice the registers."""
    return k.target.tile_rows // 2 if panel_element == FLOAT64 else k.target.tile_rows


def depths_per_step(panel_element: Type) -> int:
    """How many of a column's elements one step takes."""
    return 1 if panel_element.is_float or panel_element in (FOUR_BYTES, BFLOAT16_PAIR) else 2


class Tile:
    """`rows` by `target.panel_width` sums, held in registers."""

    def __init__(self, k: Code, rows: int, element: Type = FLOAT32) -> None:
        self._lanes = k.target.lanes * 32 // element.bits
        self._vectors = k.target.panel_width // self._lanes
        zero = k.constant(0, element.times(self._lanes))
        self.sums = [[k.variable(zero) for _ in range(self._vectors)] for _ in range(rows)]

    def step(self, left: Sequence[Pointer], panel: Pointer) -> None:
        """Add the products of one element of each row with one step of a panel."""
        count = self._lanes * depths_per_step(panel.element)
        if panel.element == FLOAT64:
            # Registers are left for an element of each of its few rows, but not for a whole step of the panel.
            factors = [element.load().broadcast(count) for element in left]
            for place, column in enumerate(zip(*self.sums, strict=True)):
                vector = (panel + place * count).load(count)
                for factor, total in zip(factors, column, strict=True):
                    total.set(multiply_add(factor, vector, total))
            return
        right = [(panel + vector * count).load(count) for vector in range(self._vectors)]
        for element, totals in zip(left, self.sums, strict=True):
            factor = element.load().broadcast(self._lanes)
            for total, vector in zip(totals, right, strict=True):
                total.set(_add_products(total.get(), factor, vector))

    def add(self, other: Tile) -> None:
        for totals, others in zip(self.sums, other.sums, strict=True):
            for total, more in zip(totals, others, strict=True):
                total += more

    def load(self, sums: Pointer) -> None:
        for place, total in enumerate(total for totals in self.sums for total in totals):
            total.set((sums + place * self._lanes).load(self._lanes))

    def store(self, sums: Pointer) -> None:
        for place, total in enumerate(total for totals in self.sums for total in totals):
            (sums + place * self._lanes).store(total)


def _add_products(total: Value, left: Value, right: Value) -> Value:
    if right.type.scalar == BFLOAT16_PAIR:
        return add_pair_dots(total, left, right)
    if total.type.is_float:
        return multiply_add(left, right, total)
    if right.type.scalar == FOUR_BYTES:
        return add_bounded_byte_dots(total, left, right)
    return total + dot_pairs(left.view(INT16), right)


@dataclass(frozen=True, eq=False)
class Rows:
    """A left operand."""

    start: Pointer
    row_stride: Index
    depth_stride: Index = 1

    def after(self, rows: Index) -> Rows:
        return Rows(self.start + rows * self.row_stride, self.row_stride, self.depth_stride)


@dataclass(frozen=True, eq=False)
class Lookahead:
    """Memory to fetch while the sums are busy: `step` more bytes for each step of each tile."""

    start: Pointer
    step: Index = 0


def multiply_panel(
    sums: Pointer,
    left: Rows,
    panel: Pointer,
    rows: Index,
    depth: Index,
    *,
    accumulate: Index = 0,
    lookahead: Lookahead | None = None,
) -> None:
    """`sums = left @ panel`, or `+=` where `accumulate` is not 0. `sums` is laid out like a panel of depth `rows`."""
    lookahead = lookahead or Lookahead(panel)
    operands = (left.start, left.row_stride, left.depth_stride, panel, lookahead.start, lookahead.step)
    routine = _MultiplyPanel(panel.element, *(is_number(it, 1) for it in (left.depth_stride, left.row_stride)))
    sums.code.call(routine, sums, rows, depth, accumulate, *operands)


def next_tile_rows(remaining: Value, most: int) -> Value:
    """The last two tiles share their rows evenly: a tile of very few would wait on the latency of its sums."""
    return select((remaining > most) & (remaining < 2 * most), (remaining + 1) >> 1, minimum(remaining, most))


@dataclass(frozen=True)
class _MultiplyPanel:
    """All products share this routine, which keeps each kernel's own code small and quick to compile."""

    element: Type
    dense_rows: bool
    dense_columns: bool

    def emit(self, k: Code) -> None:
        sums_address, rows, depth, accumulate, left_address, row_stride, depth_stride = k.parameters(7)
        panel_address, ahead_address, ahead_step = k.parameters(3)
        total_type, panel = sum_type(self.element), k.pointer(panel_address, self.element)
        done, ahead = k.variable(0), k.variable(ahead_address)
        with k.loop_while(lambda: done < rows):
            height = next_tile_rows(rows - done, _most_rows(k, self.element))
            left = k.pointer(left_address, total_type) + done * row_stride
            sums = k.pointer(sums_address, total_type) + done * k.target.panel_width
            for tile_rows in range(_most_rows(k, self.element), 0, -1):
                with k.when(height.equals(tile_rows)):
                    tile = Tile(k, tile_rows, total_type)
                    with k.when(accumulate.differs(0)):
                        tile.load(sums)
                    starts = [
                        left + row if self.dense_columns else (left + row * row_stride).pinned()
                        for row in range(tile_rows)
                    ]
                    self._sweep(tile, starts, 1 if self.dense_rows else depth_stride, panel, depth, ahead, ahead_step)
                    tile.store(sums)
            done += height

    def _sweep(
        self, tile: Tile, rows: list[Pointer], stride: Index, panel: Pointer, depth: Value, ahead: Variable, step: Value
    ) -> None:
        k = panel.code
        step_elements = k.target.panel_width * depths_per_step(self.element)
        # LLVM would reassociate the sums of unrolled steps in pairs, and run out of registers.
        unrolled = _UNROLLED if depths_per_step(self.element) == 1 else 1
        whole = depth & -unrolled
        # A low tile has too few sums to hide their latency, so a second one takes every other step.
        is_low = unrolled > 1 and 2 * len(rows) < _most_rows(k, self.element)
        turns = [tile, Tile(k, len(rows), sum_type(self.element))] if is_low else [tile]
        with k.loop(0, whole, unrolled) as first:
            upcoming = k.pointer(ahead, UINT8)
            upcoming.prefetch(level=2)
            if further := range(CACHE_LINE, unrolled * step_elements * self.element.itemsize, CACHE_LINE):
                with k.when(step * unrolled > CACHE_LINE):
                    for offset in further:
                        (upcoming + offset).prefetch(level=2)
            ahead += step * unrolled
            for offset in range(unrolled):
                i = first + offset
                turns[offset % len(turns)].step([row + i * stride for row in rows], panel + i * step_elements)
        for other in turns[1:]:
            tile.add(other)
        if unrolled > 1:
            with k.loop(whole, depth) as i:
                tile.step([row + i * stride for row in rows], panel + i * step_elements)
