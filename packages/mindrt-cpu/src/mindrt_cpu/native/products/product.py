"""The two kernels that all matrix products share, and what they ask of their operands."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from mindrt.backend import Dim, DType, dims, dtypes
from mindrt_cpu.native.codegen import CACHE_LINE, FLOAT32, INT64, Pointer, Value, ceil_divide, clamp, minimum
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.products.blocks import (
    BLOCK_DEPTH,
    BLOCK_ROWS,
    TALL_BLOCK_ROWS,
    Block,
    PackedPanels,
    Panels,
    multiply_block,
    multiply_columns,
)
from mindrt_cpu.native.products.depths import DepthSegment, DepthSplit
from mindrt_cpu.native.products.panels import copy_rows
from mindrt_cpu.native.products.tile import Rows
from mindrt_cpu.native.program import Description, KernelCode, View
from mindrt_cpu.native.site import Site

SUMMED_IN_FLOAT32 = dtypes.HALVES | {dtypes.FLOAT32}
STAGED_PITCH = BLOCK_DEPTH + 16
"""Elements between copied rows. The extra line keeps them out of each other's cache sets."""
PANELS_FOR_A_COPY = 8
_LONGEST_STAGED_ROW = 1 << 16
_THIN_CHUNK_WEIGHTS = 1 << 15
_THIN_CHUNK_COLUMNS = 1024
_THIN_CHECKPOINT_DEPTH = 1 << 16


class Reading(enum.Enum):
    """The order in which a right operand is best read."""

    PANELS = enum.auto()
    ROWS = enum.auto()
    """Several panels are copied at once, so a chunk should have several."""
    COLUMNS = enum.auto()
    """Each panel is costly to copy, and follows the last in memory."""


class Left(Protocol):
    """A product's left operand."""

    @property
    def is_copied(self) -> bool: ...

    @property
    def most_steps(self) -> int:
        """How deep a block of its rows may be, and still stay in the cache."""

    def rows(self, k: KernelCode, block: Block, start: Value, length: Value) -> Rows:
        """A block's rows for `length` steps from depth `start`."""


class Right(Protocol):
    """A product's right operand."""

    @property
    def reading(self) -> Reading: ...

    def panels(self, k: KernelCode, block: Block, steps: Value) -> Panels: ...


class ThinRight(Right, Protocol):
    """A right operand that also has a way of its own to multiply one row."""

    @property
    def least_columns(self) -> int:
        """How many columns it wants at a time. They start at a multiple of this."""

    @property
    def splits_depth(self) -> bool:
        """Whether `multiply` can take any part of the depth, from the block's `first_step`."""

    def multiply(self, k: KernelCode, sums: Pointer, row: Pointer, depth: Value, block: Block) -> None:
        """Add to `sums` the product of a dense row of their type with a block's columns."""


@dataclass(frozen=True)
class Product:
    """`left[*batch, rows, depth] @ right[*batch, depth, columns]`, tile by tile."""

    shape: tuple[Dim, ...]
    steps: Dim
    """Along the depth. Integer products take two depths in a step."""
    left: Left
    right: Right
    epilogue: Epilogue
    least_rows: int = 1
    """With fewer it does nothing, and leaves the work to a `ThinProduct`."""

    def emit(self, k: KernelCode) -> None:
        steps = k.size(self.steps)
        *batch, rows, columns = map(k.size, self.shape)
        rows *= (rows >= self.least_rows).to(INT64)
        reading = self.right.reading
        is_copied = self.left.is_copied
        by_columns = reading is Reading.COLUMNS and not is_copied
        least_panels = PANELS_FOR_A_COPY if is_copied or reading is Reading.ROWS else 1
        most_rows = TALL_BLOCK_ROWS if by_columns else BLOCK_ROWS
        block, segment = DepthSplit(k, batch, rows, columns, steps).split(least_panels, most_rows)
        results = BatchResults(k, self.epilogue, block.batch, is_whole=self.shape[-1] % k.target.panel_width == 0)
        multiply = multiply_columns if by_columns else multiply_block
        left = segment.left(partial(self.left.rows, k, block))
        right = segment.right(self.right.panels(k, block, steps))
        multiply(k, block, segment.steps, left, right, segment.results(results), self.left.most_steps)


@dataclass(frozen=True)
class ThinProduct:
    """The same product, row by row. It does nothing if there are more than `most_rows`."""

    shape: tuple[Dim, ...]
    depth: Dim
    left: FloatRows
    right: ThinRight
    epilogue: Epilogue
    most_rows: int

    def emit(self, k: KernelCode) -> None:
        depth = k.size(self.depth)
        *batch, rows, columns = map(k.size, self.shape)
        lanes = k.target.lanes
        least = self.right.least_columns
        breadth = clamp(_THIN_CHUNK_WEIGHTS // depth & -least, least, _THIN_CHUNK_COLUMNS)
        rows *= (rows <= self.most_rows).to(INT64)
        # A depth of nothing is never split.
        split = DepthSplit(k, batch, rows, columns, depth if self.right.splits_depth else k.index(0))
        parts = ceil_divide(columns, breadth) * (rows > 0).to(INT64)
        number, *position, part = k.split(split.segments.chunks, *batch, parts)
        segment = DepthSegment(split, position, number)
        results = segment.results(BatchResults(k, self.epilogue, position, is_whole=self.shape[-1] % lanes == 0))
        first = part * breadth
        count = minimum(columns - first, breadth)
        sums = k.scratch(self.left.view.element.computed, _THIN_CHUNK_COLUMNS)
        with k.loop(0, rows) as row:
            with k.loop(0, count, lanes) as column:
                (sums + column).store(k.constant(0, sums.element.times(lanes)))
            block = Block(position, row, k.index(1), first, count)
            factors = self.left.row(k, position, row, depth)
            if self.right.splits_depth:
                with k.blocks(segment.start, segment.start + segment.steps, _THIN_CHECKPOINT_DEPTH) as (start, length):
                    with k.when(start > segment.start):
                        k.checkpoint()
                    self.right.multiply(k, sums, factors + start, length, replace(block, first_step=start))
            else:
                self.right.multiply(k, sums, factors, depth, block)
            with k.blocks(0, count, lanes) as (column, present):
                results.finish(row, first + column, (sums + column).load(lanes), present)


@dataclass(frozen=True, eq=False)
class BatchResults:
    """Hands the sums of one matrix of a batch to an epilogue."""

    k: KernelCode
    epilogue: Epilogue
    batch: Sequence[Value]
    is_whole: bool = False
    """Whether every panel is known to be full."""

    def prefetch(self, row: Value, column: Value) -> None:
        self.epilogue.prefetch(self.k, (*self.batch, row, column))

    def prefetch_panel(self, row: Value, column: Value) -> None:
        """Every line of a panel's float32 results. Products of bytes are too quick to leave any to the processor."""
        for offset in range(0, self.k.target.panel_width, CACHE_LINE // FLOAT32.itemsize):
            self.prefetch(row, column + offset)

    def finish(self, row: Value, column: Value, sums: Value, count: Value) -> None:
        self.epilogue.finish(self.k, (*self.batch, row, column), sums, None if self.is_whole else count)


@dataclass(frozen=True)
class FloatRows:
    """Dense rows are read where they lie, unless they have 16 bits. Others are copied."""

    view: View

    @property
    def is_copied(self) -> bool:
        return self.view.element.bits == 16 or self.view.strides[-1] != 1

    @property
    def most_steps(self) -> int:
        return BLOCK_DEPTH * 32 // self.view.element.computed.bits

    def rows(self, k: KernelCode, block: Block, start: Value, length: Value) -> Rows:
        rows = Rows(self.view.at(k, *block.batch, block.first_row, start), *map(k.stride, self.view.strides[-2:]))
        if not self.is_copied:
            return rows
        staged = k.scratch(self.view.element.computed, BLOCK_ROWS * STAGED_PITCH)
        return copy_rows(staged, STAGED_PITCH, rows, block.rows, length)

    def row(self, k: KernelCode, batch: Sequence[Value], row: Value, depth: Value) -> Pointer:
        source = Rows(self.view.at(k, *batch, row), 0, k.stride(self.view.strides[-1]))
        if self.is_copied:
            source = copy_rows(k.scratch(self.view.element.computed, _LONGEST_STAGED_ROW), 0, source, 1, depth)
        return source.start


@dataclass(frozen=True)
class Packed:
    """Constant matrices, as `Packer.view` gives them."""

    view: View
    reading = Reading.PANELS

    def panels(self, k: KernelCode, block: Block, steps: Value) -> Panels:
        return PackedPanels(self.view.at(k, *block.batch), steps)


def thin_or_tiled(site: Site, right: ThinRight, most_thin_rows: int) -> list[Description]:
    """A product of floats as whichever of the two kernels its number of rows may call for."""
    operand = site.operands[0]
    rows = site.shape[-2]
    left = FloatRows(operand.view)
    depth = operand.shape[-1]
    if dims.at_most(most_thin_rows + 1, rows) or not has_whole_rows(operand.dtype, operand.strides[-1], depth):
        most_thin_rows = 0
    thin = ThinProduct(site.shape, depth, left, right, site.epilogue(), most_thin_rows)
    tiled = Product(site.shape, depth, left, right, site.epilogue(), most_thin_rows + 1)
    if not most_thin_rows:
        return [tiled]
    return [thin] if dims.at_most(rows, most_thin_rows) else [thin, tiled]


def has_whole_rows(dtype: DType, stride: Dim, depth: Dim) -> bool:
    """Whether `FloatRows.row` can give such rows."""
    return (dtype not in dtypes.HALVES and stride == 1) or dims.at_most(depth, _LONGEST_STAGED_ROW)


def not_float32(site: Site) -> str | None:
    """The objection to floats that float32 sums would not do justice."""
    return None if site.operands[0].dtype in SUMMED_IN_FLOAT32 else "native products sum in float32"
