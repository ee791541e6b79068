"""A product on the processor's dot product of bfloat16, as `precision="bfloat16"` asks.

With constant weights, core has made both operands bfloat16, so the rows are read where the kernel before left them.
Otherwise both are still float32, and each block is rounded while it is copied.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from mindrt.backend import Array, Dim, dims, dtypes
from mindrt_cpu.native.codegen import FLOAT32, Value
from mindrt_cpu.native.products import floats, pairs
from mindrt_cpu.native.products.blocks import BLOCK_DEPTH, BLOCK_ROWS, Block, Panels
from mindrt_cpu.native.products.packing import Packer, batch_view
from mindrt_cpu.native.products.product import STAGED_PITCH, Packed, Product, Reading
from mindrt_cpu.native.products.tile import Rows
from mindrt_cpu.native.program import Description, KernelCode, View
from mindrt_cpu.native.site import Recipe, Site


@dataclass(frozen=True)
class PairedProduct(Product):
    note = pairs.NOTE


@dataclass(frozen=True)
class PairedRows:
    view: View
    depth: Dim
    is_copied: bool
    most_steps: int

    def rows(self, k: KernelCode, block: Block, start: Value, length: Value) -> Rows:
        first, depths = pairs.depths_of(start, length, k.size(self.depth))
        corner = self.view.at(k, *block.batch, block.first_row, first)
        if not self.is_copied:
            return Rows(corner.cast(FLOAT32), k.size(self.view.strides[-2]) >> 1)
        source = Rows(corner, *map(k.stride, self.view.strides[-2:]))
        staged = k.scratch(FLOAT32, BLOCK_ROWS * STAGED_PITCH)
        return pairs.copy_paired_rows(staged, STAGED_PITCH, source, block.rows, depths)


@dataclass(frozen=True)
class PairedColumns:
    """A right operand that changes from run to run."""

    floats: floats.Strided
    depth: Dim

    @property
    def reading(self) -> Reading:
        return self.floats.reading

    def panels(self, k: KernelCode, block: Block, steps: Value) -> Panels:
        depth = k.size(self.depth)
        return pairs.PairedPanels(k, self.floats.panels(k, block, depth), depth)


def _packed(matrices: Array, packer: Packer) -> View:
    return batch_view(matrices, partial(pairs.pack_pairs, packer=packer))


def _describe(site: Site) -> list[Description]:
    left, right = site.operands[0], site.operands[1].without_repeats()
    depth = left.shape[-1]
    steps = dims.ceil_divide(depth, 2)
    is_in_pairs = left.dtype == dtypes.BFLOAT16 and left.strides[-1] == 1 and depth % 2 == left.strides[-2] % 2 == 0
    rows = PairedRows(left.view, depth, not is_in_pairs, BLOCK_DEPTH if right.is_constant else pairs.COPIED_STEPS)
    if right.is_constant:
        packed = right.once("pairs", lambda matrices: _packed(matrices, site.packer))
        return [PairedProduct(site.shape, steps, rows, Packed(packed), site.epilogue())]
    columns = PairedColumns(floats.Strided(right.view), depth)
    return [
        PairedProduct(site.shape, steps, rows, columns, site.epilogue(), it.least_rows)
        if isinstance(it, Product)
        else it
        for it in floats.RECIPE.describe(site)
    ]


def _objection(site: Site) -> str | None:
    if reason := pairs.why_no_pairs(site.packer.compiler):
        return reason
    if dims.at_most(site.shape[-1], floats.MOST_SLIM_COLUMNS):
        return "so few columns gain nothing from bfloat16"
    if not site.operands[1].is_constant and dims.at_most(site.shape[-2], floats.MOST_THIN_ROWS):
        return "so few rows gain nothing from bfloat16 unless the weights are constant"
    return None


RECIPE = Recipe(_describe, _objection)
