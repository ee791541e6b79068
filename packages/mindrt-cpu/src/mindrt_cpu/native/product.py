"""Matrix products, over packed weights or over operands with any strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mindrt.backend import Dim, dtypes
from mindrt_cpu.native.blocks import BLOCK_DEPTH, BLOCK_ROWS, PackedPanels, Panels, multiply_block, split_product
from mindrt_cpu.native.codegen import FLOAT32, Pointer, Value
from mindrt_cpu.native.panels import copy_rows, gather_panel, packed_view
from mindrt_cpu.native.program import KernelCode, View
from mindrt_cpu.native.site import Recipe, Site
from mindrt_cpu.native.steps import Epilogue
from mindrt_cpu.native.tile import Rows

STAGED_PITCH = BLOCK_DEPTH + 16
"""Elements between copied rows. The extra line keeps them out of each other's cache sets."""


@dataclass(frozen=True)
class Product:
    """`left[*batch, rows, depth] @ right[*batch, depth, columns]`, summed in float32."""

    batch: tuple[Dim, ...]
    rows: Dim
    columns: Dim
    depth: Dim
    left: View
    right: View
    packed: bool
    """Whether `right` is what `pack_weights` gave. Its strides are then those of the batch alone."""
    epilogue: Epilogue

    def emit(self, k: KernelCode) -> None:
        depth = k.size(self.depth)
        in_place = self.left.element == FLOAT32 and self.left.strides[-1] == 1
        batch, rows, columns = [k.size(extent) for extent in self.batch], k.size(self.rows), k.size(self.columns)
        block = split_product(k, batch, rows, columns, depth, least_panels=1 if in_place else 8)

        def left(start: Value, length: Value) -> Rows:
            rows = Rows(self.left.at(k, *block.batch, block.first_row, start), *map(k.stride, self.left.strides[-2:]))
            if in_place:
                return rows
            return copy_rows(k.scratch(FLOAT32, BLOCK_ROWS * STAGED_PITCH), STAGED_PITCH, rows, block.rows, length)

        matrix = self.right.at(k, *block.batch)
        right: Panels = (
            PackedPanels(matrix, depth) if self.packed else _CopiedPanels(k, matrix, *self.right.strides[-2:])
        )
        multiply_block(k, block, depth, left, right, BatchResults(k, self.epilogue, block.batch))


@dataclass(frozen=True, eq=False)
class _CopiedPanels:
    """A matrix that changes from run to run, of which each panel is copied just before its use."""

    k: KernelCode
    matrix: Pointer
    depth_stride: Dim
    column_stride: Dim

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        k, width = self.k, self.k.target.panel_width
        down, across = k.stride(self.depth_stride), k.stride(self.column_stride)
        panel, corner = k.scratch(FLOAT32, BLOCK_DEPTH * width), self.matrix + start * down + column * across
        if self.column_stride == 1:
            with k.loop(0, length) as i:
                (panel + i * width).store((corner + i * down).load(width, count=count))
        else:
            gather_panel(panel, corner, lambda j: j * across, count, down, length)
        return panel

    def origin(self, column: Value, start: Value) -> Pointer | None:
        # The columns of a transposed matrix, such as PyTorch's weights, are one stream if a block holds them whole.
        is_stream = self.depth_stride == 1 and isinstance(self.column_stride, int) and self.column_stride <= BLOCK_DEPTH
        return self.matrix + column * self.k.stride(self.column_stride) if is_stream else None


@dataclass(frozen=True, eq=False)
class BatchResults:
    """Hands the sums of one matrix of a batch to an epilogue."""

    k: KernelCode
    epilogue: Epilogue
    batch: Sequence[Value]

    def prefetch(self, row: Value, column: Value) -> None:
        self.epilogue.prefetch(self.k, (*self.batch, row, column))

    def finish(self, row: Value, column: Value, sums: Value, count: Value) -> None:
        self.epilogue.finish(self.k, (*self.batch, row, column), sums, count)


SUMMED_IN_FLOAT32 = dtypes.HALVES | {dtypes.FLOAT32}


def _describe(site: Site) -> list[Product]:
    (left, right), (*batch, rows, columns) = site.operands, site.shape
    operand = packed_view(right.constant(), site.target) if right.is_constant else right.view
    return [
        Product(tuple(batch), rows, columns, left.shape[-1], left.view, operand, right.is_constant, site.epilogue())
    ]


def _objection(site: Site) -> str | None:
    return None if site.operands[0].dtype in SUMMED_IN_FLOAT32 else "native products sum in float32"


RECIPE = Recipe(_describe, _objection)
