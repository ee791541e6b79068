"""Products with constant bytes, on targets that multiply bytes without widening them.

The instructions take whole bytes, so the zeros cannot be taken off first. With `weights = panels + shift`, where the
shift of each column is whatever makes it fit int8, they are taken off the sums instead:

    (x - zero) @ weights = x @ panels - zero * panels.sum(depth) + (x - zero).sum(depth) * shift

Symmetric weights need no shift, and so no sums of rows. All of it wraps alike in 32 bits, so the result is exact.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import partial

import numpy as np

from mindrt.backend import Array, Dim, dtypes
from mindrt_cpu.native.codegen import (
    INT8,
    INT32,
    INT64,
    Code,
    Pointer,
    Value,
    ceil_divide,
    first_lanes,
    minimum,
    select,
)
from mindrt_cpu.native.codegen.dots import PAIR_BOUND, add_bounded_byte_dots, left_bytes
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.products.blocks import BLOCK_ROWS, Block, PackedPanels, multiply_block, split_product
from mindrt_cpu.native.products.product import PANELS_FOR_A_COPY, STAGED_PITCH, BatchResults
from mindrt_cpu.native.products.tile import FOUR_BYTES, Rows
from mindrt_cpu.native.program import ConstantBuffer, KernelCode, View
from mindrt_cpu.native.site import Operand, Site
from mindrt_cpu.runtime.host import can_run
from mindrt_cpu.runtime.target import Target


@dataclass(frozen=True)
class ByteDotProduct:
    shape: tuple[Dim, ...]
    depth: int
    left: View
    left_zeros: View
    panels: ConstantBuffer
    column_sums: ConstantBuffer
    shifts: ConstantBuffer | None
    epilogue: Epilogue

    note = "four bytes at a time"

    def emit(self, k: KernelCode) -> None:
        steps, (*batch, rows, columns) = ceil_divide(k.index(self.depth), 4), map(k.size, self.shape)
        strides = self.left.strides[-2:]
        in_place = not self.bias(k) and strides[1] == 1 and strides[0] % 4 == 0 and self.depth % 4 == 0
        block = split_product(k, batch, rows, columns, steps, 1 if in_place and not self.shifts else PANELS_FOR_A_COPY)
        results = BatchResults(k, self.epilogue, block.batch, is_whole=self.shape[-1] % k.target.panel_width == 0)
        corrected = _Corrected(k, self, block, self._row_sums(k, block), results)
        left = partial(self._rows_in_place if in_place else self._copied_rows, k, block)
        multiply_block(k, block, steps, left, PackedPanels(k.memory(self.panels), steps), corrected)

    def bias(self, k: KernelCode) -> int:
        """What is added to the left operand's bytes to make them the instruction's."""
        return int(least_left_byte(k.target) - self.left.element.limits[0])

    def zero(self, k: KernelCode, block: Block, row: Value) -> Value:
        return self.left_zeros.at(k, *block.batch, row).load().to(INT32)

    def _load(self, k: KernelCode, block: Block, row: Value, first: Value, lanes: int, count: Value) -> Value:
        source = self.left.at(k, *block.batch, block.first_row + row, first)
        return source.load(lanes, k.stride(self.left.strides[-1]), None if self.depth % lanes == 0 else count)

    def _rows_in_place(self, k: KernelCode, block: Block, start: Value, length: Value) -> Rows:
        words = self.left.at(k, *block.batch, block.first_row).cast(INT32)
        return Rows(words + start, k.size(self.left.strides[-2]) >> 2)

    def _copied_rows(self, k: KernelCode, block: Block, start: Value, length: Value) -> Rows:
        """A last word may be filled with anything, since the panels have zeros there."""
        words, lanes = k.scratch(INT32, BLOCK_ROWS * STAGED_PITCH), 4 * k.target.lanes
        depths = minimum(4 * length, self.depth - 4 * start)
        with k.loop(0, block.rows) as row, k.blocks(0, depths, lanes) as (first, count):
            biased = self._load(k, block, row, 4 * start + first, lanes, count).view(INT8) + -abs(self.bias(k))
            ((words + row * STAGED_PITCH).cast(INT8) + first).store(biased)
        return Rows(words, STAGED_PITCH)

    def _row_sums(self, k: KernelCode, block: Block) -> Pointer | None:
        if not self.shifts:
            return None
        sums, lanes = k.scratch(INT32, BLOCK_ROWS), 2 * k.target.lanes
        with k.loop(0, block.rows) as row:
            total = k.variable(k.constant(0, INT32.times(lanes)))
            with k.blocks(0, k.index(self.depth), lanes) as (first, count):
                numbers = self._load(k, block, row, first, lanes, count).to(INT32)
                total += numbers if self.depth % lanes == 0 else select(first_lanes(count, lanes), numbers, 0)
            sums[row] = total.folded(Value.__add__) - self.zero(k, block, block.first_row + row) * self.depth
        return sums


@dataclass(frozen=True, eq=False)
class _Corrected:
    """Takes the zeros off the sums on their way to the epilogue."""

    k: KernelCode
    product: ByteDotProduct
    block: Block
    row_sums: Pointer | None
    results: BatchResults

    def prefetch(self, row: Value, column: Value) -> None:
        self.results.prefetch_panel(row, column)

    def finish(self, row: Value, column: Value, sums: Value, count: Value) -> None:
        k, it, lanes = self.k, self.product, sums.type.lanes
        sums -= (it.zero(k, self.block, row) + it.bias(k)) * (k.memory(it.column_sums) + column).load(lanes)
        if it.shifts and self.row_sums:
            sums += self.row_sums[row - self.block.first_row] * (k.memory(it.shifts) + column).load(lanes)
        self.results.finish(row, column, sums, count)


def describe(site: Site, left: Operand, left_zeros: Operand, weights: Array) -> ByteDotProduct | None:
    """The product with the matrix `weights`, each of whose columns has lost its zero. None if it could saturate."""
    shifts = shifts_into_int8(weights, axis=(0,))
    narrow = (weights - shifts).astype(np.int8)
    if not site.target.dot_dtype and np.abs(pair_sums(narrow.astype(np.int16))).max(initial=0) > PAIR_BOUND:
        return None
    panels = site.packer.as_panels(narrow, dtypes.INT8, paired=4)
    column_sums, held_shifts = (
        site.packer.as_panels(it[None], dtypes.INT32) for it in (narrow.sum(0, np.int32), shifts)
    )
    return ByteDotProduct(
        site.shape,
        len(weights),
        left.view,
        left_zeros.view,
        ConstantBuffer(panels.array, FOUR_BYTES),
        column_sums,
        held_shifts if shifts.any() else None,
        site.epilogue(),
    )


def shifts_into_int8(weights: Array, axis: tuple[int, ...]) -> Array:
    """The least that the weights along these axes must lose so as to fit int8."""
    least, greatest = weights.min(axis, initial=0).astype(np.int16), weights.max(axis, initial=0).astype(np.int16)
    return np.asarray(np.minimum(least + 128, 0) + np.maximum(greatest - 127, 0))


def pair_sums(matrix: Array) -> Array:
    """Each even row plus the next. A last row of its own cannot saturate."""
    return np.asarray(matrix[:-1:2] + matrix[1::2])


def least_left_byte(target: Target) -> int:
    element = left_bytes(target)
    assert element, "the target multiplies no bytes"
    return int(element.limits[0])


@dataclass(frozen=True)
class _Trial:
    """`(total, left, right)`: the instruction alone, on one word of each."""

    def emit(self, k: Code) -> None:
        vectors = (it.to(INT32).broadcast(k.target.lanes) for it in k.parameters(3))
        k.give(add_bounded_byte_dots(*vectors).lane(k.target.lanes - 1).to(INT64))


def is_available(compiler: Compiler) -> bool:
    """Whether the target has the instruction, and it compiles and is exact. LLVM has changed its signature before."""
    if left_bytes(compiler.target) is None:
        return False
    try:
        function = compiler.routine(_Trial())
    except RuntimeError:
        return False
    if not can_run(compiler.target):
        return True
    left = np.array([255, 254, 128, 1], np.uint8).view(compiler.target.dot_dtype or np.uint8)
    right = np.array([-128, -127, 127, 3] if compiler.target.dot_dtype else [-64, -64, 127, 1], np.int8)
    trial = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(function.address)
    return bool(trial(5, *(it.view(np.int32).item() for it in (left, right))) == 5 + left.astype(int) @ right)
