"""Products of bytes. Both sides lose their zero and become int16, so the sums are exact and need no correction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mindrt.backend import Dim, dims
from mindrt_cpu.native.codegen import INT16, INT32, Pointer, Value, minimum
from mindrt_cpu.native.products import byte_dots
from mindrt_cpu.native.products.blocks import BLOCK_DEPTH, BLOCK_ROWS, Block, Panels
from mindrt_cpu.native.products.product import STAGED_PITCH, Packed, Product, Reading, Right
from mindrt_cpu.native.products.tile import Rows
from mindrt_cpu.native.program import Description, KernelCode, View
from mindrt_cpu.native.site import Recipe, Site


@dataclass(frozen=True)
class _Centred:
    """Matrices less their zeros, which have the same axes."""

    view: View
    zeros: View
    depth: Dim

    def load(self, k: KernelCode, position: Sequence[Value], lanes: int, count: Value | None) -> Value:
        numbers, zeros = (
            it.at(k, *position).load(lanes, k.stride(it.strides[-1]), count).to(INT16) for it in (self.view, self.zeros)
        )
        return numbers - zeros


@dataclass(frozen=True)
class _CentredRows(_Centred):
    is_copied = True
    most_steps = BLOCK_DEPTH

    def rows(self, k: KernelCode, block: Block, start: Value, length: Value) -> Rows:
        pairs, lanes = k.scratch(INT32, BLOCK_ROWS * STAGED_PITCH), 2 * k.target.lanes
        depths = minimum(2 * length, k.size(self.depth) - 2 * start)
        with k.loop(0, block.rows) as row, k.blocks(0, depths, lanes) as (first, count):
            position = (*block.batch, block.first_row + row, 2 * start + first)
            centred = self.load(k, position, lanes, None if self.depth % lanes == 0 else count)
            ((pairs + row * STAGED_PITCH).cast(INT16) + first).store(centred)
        return Rows(pairs, STAGED_PITCH)


@dataclass(frozen=True)
class _CentredColumns(_Centred):
    reading = Reading.PANELS

    def panels(self, k: KernelCode, block: Block, steps: Value) -> Panels:
        def line(row: Value, column: Value, count: Value) -> Value:
            return self.load(k, (*block.batch, row, column), k.target.panel_width, count)

        return CopiedPairs(k, k.size(self.depth), line)


@dataclass(frozen=True, eq=False)
class CopiedPairs:
    """A right operand that changes from run to run."""

    k: KernelCode
    depth: Value
    line: Callable[[Value, Value, Value], Value]
    """A panel's int16 at one depth, given that depth, the first column and the count of columns."""

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        k = self.k
        width = k.target.panel_width
        panel = k.scratch(INT16, BLOCK_DEPTH * 2 * width)
        with k.loop(0, length) as step:
            even = 2 * (start + step)
            first, second = (self.line(row, column, count) for row in (even, minimum(even + 1, self.depth - 1)))
            # Past an odd depth the left side holds anything, so this side must hold zeros.
            second *= (even + 1 < self.depth).to(INT16)
            (panel + step * 2 * width).store(first.shuffle((i // 2 + i % 2 * width for i in range(2 * width)), second))
        return panel

    def origin(self, column: Value, start: Value) -> None:
        return None


def _describe(site: Site) -> list[Description]:
    *batch, rows, columns = site.shape
    depth = site.operands[0].shape[-1]
    left, left_zeros = (it.broadcast_to((*batch, rows, depth)) for it in site.operands[::2])
    matrices, zeros = (it.broadcast_to((*batch, depth, columns)).without_repeats() for it in site.operands[1::2])
    right: Right
    if matrices.is_constant and zeros.is_constant:
        weights = np.subtract(matrices.constant(), zeros.constant(), dtype=np.int16)
        may_stay_bytes = all(size == 1 for size in weights.shape[:-2]) and byte_dots.is_available(site.packer.compiler)
        if may_stay_bytes and (it := byte_dots.describe(site, left, left_zeros, weights.reshape(weights.shape[-2:]))):
            return [it]
        right = Packed(site.packer.view(weights))
    else:
        right = _CentredColumns(matrices.view, zeros.view, depth)
    steps = dims.ceil_divide(depth, 2)
    return [Product(site.shape, steps, _CentredRows(left.view, left_zeros.view, depth), right, site.epilogue())]


RECIPE = Recipe(_describe, unless=lambda site: None)
