"""A product on the processor's dot product of bfloat16, as `precision="bfloat16"` asks.

With constant weights, core has made both operands bfloat16, so the rows are read where the kernel before left them.
Otherwise both are still float32: the rows are rounded first, and each panel while it is copied.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from mindrt.backend import Array, Dim, dims, dtypes
from mindrt_cpu.native.codegen import BFLOAT16, BFLOAT16_PAIR, FLOAT32, INT64, Pointer, Value, ceil_divide, minimum
from mindrt_cpu.native.products import floats, pairs
from mindrt_cpu.native.products.blocks import BLOCK_DEPTH, Block, Panels
from mindrt_cpu.native.products.packing import Packer, batch_view
from mindrt_cpu.native.products.panels import gather_panel
from mindrt_cpu.native.products.product import STAGED_PITCH, Packed, Product, Reading
from mindrt_cpu.native.products.tile import Rows
from mindrt_cpu.native.program import Description, KernelCode, View
from mindrt_cpu.native.site import Recipe, Site

_ROUNDED_DEPTH = 1024
_ROUNDED_ELEMENTS = 1 << 14
"""In a chunk."""


@dataclass(frozen=True)
class PairedProduct(Product):
    note = pairs.NOTE


@dataclass(frozen=True)
class RoundRows:
    """Copies the left operand as dense rows of pairs. With fewer than `least_rows` it does nothing."""

    shape: tuple[Dim, ...]
    source: View
    target: View
    """Its rows have room for whole vectors."""
    least_rows: int

    def emit(self, k: KernelCode) -> None:
        *batch, rows, depth = map(k.size, self.shape)
        rows *= (rows >= self.least_rows).to(INT64)
        height = _ROUNDED_ELEMENTS // minimum(depth, _ROUNDED_DEPTH)
        *position, block, part = k.split(*batch, ceil_divide(rows, height), ceil_divide(depth, _ROUNDED_DEPTH))
        row = block * height
        first = part * _ROUNDED_DEPTH
        pairs.copy_paired_rows(
            staged=self.target.at(k, *position, row, first).cast(FLOAT32),
            pitch=k.size(self.target.strides[-2]) >> 1,
            source=Rows(self.source.at(k, *position, row, first), *map(k.stride, self.source.strides[-2:])),
            rows=minimum(rows - row, height),
            length=minimum(depth - first, _ROUNDED_DEPTH),
        )


@dataclass(frozen=True)
class PairedRows:
    """Dense rows of bfloat16, each a whole number of pairs."""

    view: View
    most_steps: int

    is_copied = False

    def rows(self, k: KernelCode, block: Block, start: Value, length: Value) -> Rows:
        words = self.view.at(k, *block.batch, block.first_row).cast(FLOAT32)
        return Rows(words + start, k.size(self.view.strides[-2]) >> 1)


@dataclass(frozen=True)
class PairedColumns:
    """A right operand that changes from run to run."""

    floats: floats.Strided
    depth: Dim

    @property
    def reading(self) -> Reading:
        return self.floats.reading

    def panels(self, k: KernelCode, block: Block, steps: Value) -> Panels:
        view = self.floats.view
        depth = k.size(self.depth)
        if self.reading is Reading.COLUMNS and view.strides[-2] == 1:
            return _GatheredPairs(k, Rows(view.at(k, *block.batch), k.stride(view.strides[-1])), depth)
        return pairs.PairedPanels(k, self.floats.panels(k, block, depth), depth)


@dataclass(frozen=True, eq=False)
class _GatheredPairs:
    """Panels of dense columns, such as PyTorch's weights. Rounding them first leaves half as much to transpose."""

    k: KernelCode
    columns: Rows
    depth: Value

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        k = self.k
        first, depths = pairs.depths_of(start, length, self.depth)
        source = self.columns.after(column)
        staged, panel = (k.scratch(FLOAT32, STAGED_PITCH * k.target.panel_width) for _ in range(2))
        pairs.copy_paired_rows(staged, STAGED_PITCH, replace(source, start=source.start + first), count, depths)
        gather_panel(panel, staged, lambda j: j * STAGED_PITCH, count, 1, length)
        return panel.cast(BFLOAT16_PAIR)

    def origin(self, column: Value, start: Value) -> Pointer:
        stream = self.columns.after(column).start + 2 * start * self.k.target.panel_width
        return pairs.by_steps(stream)


def _describe(site: Site) -> list[Description]:
    left = site.operands[0]
    right = site.operands[1].without_repeats()
    depth = left.shape[-1]
    thin: list[Description] = []
    columns: Packed | PairedColumns
    if right.is_constant:
        columns = Packed(right.once("pairs", partial(_packed, packer=site.packer)))
        least_rows = 1
    else:
        *thin, tiled = floats.RECIPE.describe(site)
        if not isinstance(tiled, Product):
            return [*thin, tiled]
        columns = PairedColumns(floats.Strided(right.view), depth)
        least_rows = tiled.least_rows

    view = left.view
    rounding = []
    if left.dtype != dtypes.BFLOAT16 or left.strides[-1] != 1 or any(it % 2 != 0 for it in (depth, left.strides[-2])):
        pitch = dims.ceil_divide(depth, site.target.panel_width) * site.target.panel_width
        view = site.workspace(BFLOAT16, (*site.shape[:-1], pitch))
        rounding = [RoundRows((*site.shape[:-1], depth), left.view, view, least_rows)]
    rows = PairedRows(view, BLOCK_DEPTH if right.is_constant else pairs.COPIED_STEPS)
    product = PairedProduct(site.shape, dims.ceil_divide(depth, 2), rows, columns, site.epilogue(), least_rows)
    return [*thin, *rounding, product]


def _packed(matrices: Array, packer: Packer) -> View:
    return batch_view(matrices, partial(pairs.pack_pairs, packer=packer))


def _objection(site: Site) -> str | None:
    if reason := pairs.why_no_pairs(site.packer.compiler):
        return reason
    if dims.at_most(site.shape[-1], floats.MOST_SLIM_COLUMNS):
        return "so few columns gain nothing from bfloat16"
    if not site.operands[1].is_constant and dims.at_most(site.shape[-2], floats.MOST_THIN_ROWS):
        return "so few rows gain nothing from bfloat16 unless the weights are constant"
    return None


RECIPE = Recipe(_describe, _objection)
