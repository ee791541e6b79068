"""The product of floats, whose right side is packed at load or else read through its strides."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mindrt.backend import dims, dtypes
from mindrt_cpu.native.codegen import Index, Pointer, Value, minimum
from mindrt_cpu.native.products.blocks import BLOCK_DEPTH, Block, Panels
from mindrt_cpu.native.products.panels import gather_panel
from mindrt_cpu.native.products.product import (
    STAGED_PITCH,
    FloatRows,
    Packed,
    Product,
    Reading,
    ThinProduct,
    has_whole_rows,
    thin_or_tiled,
)
from mindrt_cpu.native.products.rowwise import multiply_row
from mindrt_cpu.native.program import Description, KernelCode, View
from mindrt_cpu.native.site import Recipe, Site

MOST_THIN_ROWS = 2
"""Up to so many, a matrix that is not constant is read where it lies."""
MOST_SLIM_COLUMNS = 2
_LEAST_SLIM_DEPTH = 32
_COPIED_COLUMNS = 64
_ROWS_AHEAD = 12


@dataclass(frozen=True)
class Strided:
    """Matrices that change from run to run, such as a live module's weights."""

    view: View

    splits_depth = True

    @property
    def reading(self) -> Reading:
        return Reading.ROWS if self.view.strides[-1] == 1 else Reading.COLUMNS

    def panels(self, k: KernelCode, block: Block, steps: Value) -> Panels:
        matrix = self.view.at(k, *block.batch)
        down, across = map(k.stride, self.view.strides[-2:])
        if self.reading is Reading.ROWS:
            return _CopiedRows(k, matrix, down, block)
        return _GatheredColumns(k, matrix, down, across)

    @property
    def least_columns(self) -> int:
        return 16 if self.view.strides[-2] == 1 else 256

    def multiply(self, k: KernelCode, sums: Pointer, row: Pointer, depth: Value, block: Block) -> None:
        down, across = map(k.stride, self.view.strides[-2:])
        corner = self.view.at(k, *block.batch, block.first_step, block.first_column)
        multiply_row(sums, row, corner, (down, across), (depth, block.columns))


@dataclass(frozen=True, eq=False)
class _CopiedRows:
    """Panels of a matrix with dense rows. Several are copied at once, so that each visit to a row brings more."""

    k: KernelCode
    matrix: Pointer
    stride: Index
    block: Block

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        k = self.k
        width = k.target.panel_width
        block = self.block
        panels = k.scratch(self.matrix.element.computed, STAGED_PITCH * _COPIED_COLUMNS)
        place = (column - block.first_column) & (_COPIED_COLUMNS - 1)
        with k.when(place.equals(0)), k.loop(0, length) as i:
            row = self.matrix + (start + i) * self.stride + column
            with k.blocks(0, minimum(block.first_column + block.columns - column, _COPIED_COLUMNS), width) as (j, some):
                (row + _ROWS_AHEAD * self.stride + j).prefetch()
                (panels + j * STAGED_PITCH + i * width).store((row + j).load(width, count=some))
        return panels + place * STAGED_PITCH

    def origin(self, column: Value, start: Value) -> None:
        return None


@dataclass(frozen=True, eq=False)
class _GatheredColumns:
    """Panels of any other matrix, such as PyTorch's transposed weights."""

    k: KernelCode
    matrix: Pointer
    down: Index
    across: Index

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        panel = self.k.scratch(self.matrix.element.computed, BLOCK_DEPTH * self.k.target.panel_width)
        corner = self.matrix + start * self.down + column * self.across
        gather_panel(panel, corner, lambda j: j * self.across, count, self.down, length)
        return panel

    def origin(self, column: Value, start: Value) -> Pointer:
        # If the columns follow each other, their blocks of the depth take equal shares of one stream.
        return self.matrix + column * self.across + start * self.k.target.panel_width


def _turned(site: Site) -> ThinProduct:
    """A product of one or two columns, which would leave a tile almost empty, as its thin transpose."""
    left, right = site.operands
    *batch, rows, columns = site.shape
    order = (*range(len(batch)), len(batch) + 1, len(batch))
    depth = left.shape[-1]
    new_left, new_right = (replace(it.view, strides=tuple(it.strides[axis] for axis in order)) for it in (right, left))
    shape = (*batch, columns, rows)
    return ThinProduct(shape, depth, FloatRows(new_left), Strided(new_right), site.epilogue(order), MOST_SLIM_COLUMNS)


def _describe(site: Site) -> list[Description]:
    left = site.operands[0]
    right = site.operands[1].without_repeats()
    depth = left.shape[-1]
    is_slim = dims.at_most(site.shape[-1], MOST_SLIM_COLUMNS) and dims.typical(depth) >= _LEAST_SLIM_DEPTH
    if is_slim and left.strides[-1] == 1 and has_whole_rows(right.dtype, right.strides[-2], depth):
        return [_turned(site)]
    if not right.is_constant:
        return thin_or_tiled(site, Strided(right.view), most_thin_rows=MOST_THIN_ROWS if 1 in right.strides[-2:] else 0)
    return [Product(site.shape, depth, FloatRows(left.view), Packed(right.packed()), site.epilogue())]


def _objection(site: Site) -> str | None:
    return None if site.operands[0].dtype in dtypes.FLOATS else "native products take floats or bytes"


RECIPE = Recipe(_describe, _objection)
