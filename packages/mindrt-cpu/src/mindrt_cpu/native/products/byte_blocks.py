"""Products over weights of 2, 4 or 8 bits, with rows that are rounded to bytes in the same blocks.

A block's sum is exact in integers, and is then scaled by the block's two scales. The weights stay unsigned, so their
zero is taken off that sum:

    row @ (weights - zero) = row @ weights - row.sum() * zero

Both sides are streams of records, one for each block. A row's record has its bytes, their scale and their sum. A
panel's has words that each hold a column's next few depths, then the columns' scales, then any zeros.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from mindrt.backend import Array, Dim, dtypes
from mindrt_cpu.native.codegen import (
    CACHE_LINE,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    UINT8,
    Code,
    Pointer,
    Type,
    Value,
    Variable,
    multiply_add,
)
from mindrt_cpu.native.codegen.dots import add_byte_dots, add_neighbours, dot_byte_pairs, in_order
from mindrt_cpu.native.loops.steps import Epilogue, element_of
from mindrt_cpu.native.products import byte_dots, few_bits
from mindrt_cpu.native.products.blocks import BLOCK_ROWS, split_product
from mindrt_cpu.native.products.packing import allocate_weights, narrowest
from mindrt_cpu.native.products.product import BatchResults
from mindrt_cpu.native.products.rounding import RowsToRound, byte_offset, magnitudes, rounded, scale_and_inverse
from mindrt_cpu.native.products.tile import next_tile_rows
from mindrt_cpu.native.program import ConstantBuffer, Description, KernelCode, View
from mindrt_cpu.native.site import Recipe, Site
from mindrt_cpu.runtime.target import Target

_BLOCK_SIZES = (16, 32, 64, 128, 256)
_UNROLLED_DEPTHS = 32
"""So many products of a byte with 4 bits, half of them to each sum, also fit 16 bits."""
_SPAN_DEPTHS = 512
"""An expanded panel of this depth stays in the nearest cache."""
_MOST_THIN_ROWS = 8
"""More rows repay expanding the weights to bytes."""
_THIN_TILE_ROWS = 4
"""It leaves registers for unpacking the weights."""
_OPERAND_REGISTERS = 8
_BYTES_AHEAD = 4096
_DEPTHS_BETWEEN_CHECKS = 16384


@dataclass(frozen=True)
class _Format:
    """The records of both sides. Sizes are in bytes."""

    bits: int
    depths: int
    """In a block."""
    scales: Type
    zeros: Type | int
    """Their type, or the one zero of all blocks."""
    stored_bits: int
    """8 once the weights are expanded."""

    @property
    def parts(self) -> int:
        """How many weights share a byte. Each step of four depths takes one part of a word's four bytes."""
        return 8 // self.stored_bits

    @property
    def words(self) -> int:
        """Of one column."""
        return self.depths * self.stored_bits // 32

    @property
    def row_record(self) -> int:
        return self.depths + 8

    def panel_record(self, width: int) -> int:
        zero = 0 if isinstance(self.zeros, int) else self.zeros.itemsize
        return width * (4 * self.words + self.scales.itemsize + zero)

    def expanded(self) -> _Format:
        zeros = self.zeros if isinstance(self.zeros, int) else FLOAT32
        return replace(self, scales=FLOAT32, zeros=zeros, stored_bits=8)

    def steps(self, words: Value) -> Iterator[Value]:
        """The weights in `words`, as words of four bytes."""
        if self.parts == 1:
            yield words
            return
        for shift in range(0, 8, self.bits):
            yield (words >> shift) & 0x01010101 * (2**self.bits - 1)

    def parameters(self, record: Pointer) -> list[Pointer]:
        """The scales in a panel's record, and the zeros if it has them."""
        width = record.code.target.panel_width
        scales = (record.cast(INT32) + self.words * width).cast(self.scales)
        return [scales] if isinstance(self.zeros, int) else [scales, (scales + width).cast(self.zeros)]


@dataclass(frozen=True)
class RoundBlocks:
    """Writes the records of rows. Their bytes are in the order in which `_Format.steps` gives the weights."""

    rows: RowsToRound
    format: _Format

    def emit(self, k: KernelCode) -> None:
        format, depths, parts = self.format, self.format.depths, self.format.parts
        order = np.arange(depths).reshape(-1, 4, parts).transpose(0, 2, 1).ravel()
        with self.rows.each(k) as position, k.loop(0, -(-self.rows.depth // depths)) as block:
            floats = self.rows.load(k, position, block * depths, depths)
            scale, inverse = scale_and_inverse(magnitudes(floats))
            numbers = rounded(floats, inverse)
            total = numbers.folded(Value.__add__).to(INT16).to(INT32)
            record = self.rows.target.at(k, *position, block * format.row_record)
            record.store(numbers.to(INT8).shuffle(order))
            tail = (record + depths).cast(FLOAT32)
            tail[0] = scale
            tail[1] = (total * -format.zeros).view(FLOAT32) if isinstance(format.zeros, int) else -total.to(FLOAT32)


@dataclass(frozen=True)
class _Expand:
    """`(target, source, blocks)`: a panel's records with a byte for each weight, and float32 scales."""

    format: _Format

    def emit(self, k: Code) -> None:
        *addresses, blocks = k.parameters(3)
        packed, wide, width = self.format, self.format.expanded(), k.target.panel_width
        with k.loop(0, blocks) as block:
            target, source = (
                (k.pointer(address, UINT8) + block * format.panel_record(width)).cast(INT32)
                for address, format in zip(addresses, (wide, packed), strict=True)
            )
            with k.loop(0, packed.words) as word:
                for part, step in enumerate(packed.steps((source + word * width).load(width))):
                    (target + (word * packed.parts + part) * width).store(step)
            for written, read in zip(wide.parameters(target), packed.parameters(source), strict=True):
                written.store(read.load(width))


def _holds_sums(target: Target, rows: int) -> bool:
    """Whether a tile's float sums fit the registers, beside a block's integer ones and the operands."""
    registers = 32 if target.is_arm or target.lanes == 16 else 16
    return 2 * rows * target.tile_vectors + _OPERAND_REGISTERS <= registers


@dataclass(frozen=True)
class _MultiplyBlocks:
    """`(sums, left, pitch, rows, panel, blocks, ahead)`: add to each row of `sums` its product with a panel.

    The memory from `ahead` on is fetched meanwhile, `lines_ahead` for each turn of the innermost loop.
    """

    format: _Format
    most_rows: int
    lines_ahead: int

    def emit(self, k: Code) -> None:
        sums_address, left_address, pitch, rows, panel_address, blocks, ahead_address = k.parameters(7)
        width, done, ahead = k.target.panel_width, k.variable(0), k.variable(ahead_address)
        with k.loop_while(lambda: done < rows):
            height = next_tile_rows(rows - done, self.most_rows)
            sums = k.pointer(sums_address, FLOAT32) + done * width
            for tile_rows in range(self.most_rows, 0, -1):
                with k.when(height.equals(tile_rows)):
                    starts = [
                        (k.pointer(left_address, UINT8) + (done + it) * pitch).pinned() for it in range(tile_rows)
                    ]
                    self._add_tile(sums, starts, k.pointer(panel_address, UINT8), blocks, ahead)
            done += height

    def _add_tile(self, sums: Pointer, rows: list[Pointer], panel: Pointer, blocks: Value, ahead: Variable) -> None:
        k = sums.code
        lanes, width = k.target.lanes, k.target.panel_width
        places = [sums + first for first in range(0, len(rows) * width, lanes)]
        held = [k.variable(it.load(lanes)) for it in places] if _holds_sums(k.target, len(rows)) else []
        with k.loop(0, blocks) as block:
            records = [start + block * self.format.row_record for start in rows]
            record = panel + block * self.format.panel_record(width)
            scaled = self._with_scales(self._sum_block(records, record, ahead), records, record)
            for number, (centred, scale) in enumerate(scaled):
                if held:
                    held[number].set(multiply_add(centred, scale, held[number]))
                else:
                    places[number].store(multiply_add(centred, scale, places[number].load(lanes)))
        for place, total in zip(places, held, strict=False):
            place.store(total)

    def _sum_block(self, records: list[Pointer], panel: Pointer, ahead: Variable) -> list[list[Variable]]:
        k, format = panel.code, self.format
        lanes, width = k.target.lanes, k.target.panel_width
        totals = []
        for record in records:
            start = (
                record.cast(INT32)[format.depths // 4 + 1] if isinstance(format.zeros, int) else k.constant(0, INT32)
            )
            totals.append([k.variable(start.broadcast(lanes)) for _ in range(0, width, lanes)])
        in_pairs = not k.target.dot_dtype and format.bits < 8
        unrolled = min(format.depths, _UNROLLED_DEPTHS) // (4 * format.parts)
        # LLVM would keep a loop of one turn, and a second pointer to each row with it.
        with k.loop(0, format.words, unrolled) if unrolled < format.words else nullcontext(k.index(0)) as first:
            for line in range(self.lines_ahead):
                (k.pointer(ahead, UINT8) + line * CACHE_LINE).prefetch(level=2)
            ahead += self.lines_ahead * CACHE_LINE
            pairs: dict[Variable, Value] = {}
            for word in (first + offset for offset in range(unrolled)):
                vectors = [(panel.cast(INT32) + word * width + column).load(lanes) for column in range(0, width, lanes)]
                for part, weights in enumerate(zip(*map(format.steps, vectors), strict=True)):
                    for record, row in zip(records, totals, strict=True):
                        numbers = record.cast(INT32)[word * format.parts + part].broadcast(lanes)
                        for total, vector in zip(row, weights, strict=True):
                            if not in_pairs:
                                total.set(in_order(add_byte_dots(total.get(), vector, numbers)))
                            else:
                                more = dot_byte_pairs(vector, numbers)
                                pairs[total] = in_order(pairs[total] + more if total in pairs else more)
            for total, short in pairs.items():
                total.set(add_neighbours(total.get(), short))
        return totals

    def _with_scales(
        self, totals: list[list[Variable]], records: list[Pointer], panel: Pointer
    ) -> Iterator[tuple[Value, Value]]:
        """Each vector of a block's sums as floats, less what the zeros added, and its scale."""
        lanes, width = panel.code.target.lanes, panel.code.target.panel_width
        columns = [
            [(it + first).load(lanes) for it in self.format.parameters(panel)] for first in range(0, width, lanes)
        ]
        for row, record in enumerate(records):
            tail = (record + self.format.depths).cast(FLOAT32)
            row_scale, negated_sum = tail[0], tail[1]
            for vector, (scale, *zeros) in enumerate(columns):
                centred = totals[row][vector].to(FLOAT32)
                if zeros:
                    centred = multiply_add(negated_sum, zeros[0], centred)
                yield centred, scale * row_scale


@dataclass(frozen=True)
class ByteBlockProduct:
    shape: tuple[Dim, ...]
    blocks: int
    format: _Format
    left: View
    panels: ConstantBuffer
    epilogue: Epilogue

    note = "rows rounded to bytes"

    def emit(self, k: KernelCode) -> None:
        (*batch, rows, columns), width = map(k.size, self.shape), k.target.panel_width
        block = split_product(k, batch, rows, columns, k.index(self.blocks * self.format.depths // 2))
        results = BatchResults(k, self.epilogue, block.batch, is_whole=self.shape[-1] % width == 0)
        sums, left = k.scratch(FLOAT32, BLOCK_ROWS * width), self.left.at(k, *block.batch, block.first_row)
        with k.blocks(block.first_column, block.first_column + block.columns, width) as (column, count):
            if self.blocks * self.format.depths > _DEPTHS_BETWEEN_CHECKS:
                k.checkpoint()
            panel = k.memory(self.panels) + column * (self.blocks * self.format.panel_record(1))
            with k.loop(0, block.rows) as row:
                (sums + row * width).store(k.constant(0, FLOAT32.times(width)))
                results.prefetch_panel(block.first_row + row, column)
            with k.when(block.rows <= _MOST_THIN_ROWS):
                self._multiply_thin(k, sums, left, block.rows, panel)
            with k.otherwise():
                self._multiply_expanded(k, sums, left, block.rows, panel)
            with k.loop(0, block.rows) as row:
                results.finish(block.first_row + row, column, (sums + row * width).load(width), count)

    def _multiply_thin(self, k: KernelCode, sums: Pointer, left: Pointer, rows: Value, panel: Pointer) -> None:
        turns = max(self.format.depths // _UNROLLED_DEPTHS, 1)
        lines = -(-self.format.panel_record(k.target.panel_width) // (turns * CACHE_LINE))
        routine, pitch = _MultiplyBlocks(self.format, _THIN_TILE_ROWS, lines), k.size(self.left.strides[-2])
        k.call(routine, sums, left, pitch, rows, panel, self.blocks, panel + _BYTES_AHEAD)

    def _multiply_expanded(self, k: KernelCode, sums: Pointer, left: Pointer, rows: Value, panel: Pointer) -> None:
        width, wide, span = k.target.panel_width, self.format.expanded(), _SPAN_DEPTHS // self.format.depths
        expanded, record = k.scratch(UINT8, span * wide.panel_record(width)), self.format.panel_record(width)
        tile_rows = _THIN_TILE_ROWS if _holds_sums(k.target, _THIN_TILE_ROWS) else k.target.tile_rows
        routine = _MultiplyBlocks(wide, tile_rows, lines_ahead=tile_rows // 3)
        pitch = k.size(self.left.strides[-2])
        with k.blocks(0, k.index(self.blocks), span) as (first, blocks):
            k.call(_Expand(self.format), expanded, panel + first * record, blocks)
            ahead = panel + (first + blocks) * record
            k.call(routine, sums, left + first * wide.row_record, pitch, rows, expanded, blocks, ahead)


def _as_records(arrays: list[Array], width: int) -> ConstantBuffer:
    """Arrays `[columns, blocks, items]` as the bytes of records, in which an item's columns lie side by side."""
    columns, blocks, _ = arrays[0].shape
    sizes = [width * it.shape[2] * it.itemsize for it in arrays]
    records = allocate_weights((-(-columns // width), blocks, sum(sizes)), dtypes.UINT8)
    for array, part in zip(arrays, np.split(records, np.cumsum(sizes[:-1]), axis=2), strict=True):
        items = part.view(array.dtype).reshape(len(records), blocks, -1, width)
        for panel, first in enumerate(range(0, columns, width)):
            items[panel, :, :, : columns - first] = array[first : first + width].transpose(1, 2, 0)
    return ConstantBuffer(records, UINT8)


def describe(site: Site) -> list[Description]:
    left, *constants = site.operands
    packed, *parameters = (operand.constant() for operand in constants)
    bits, blocks = cast("int", site.attributes["bits"]), packed.shape[1]
    zero = 2 ** (bits - 1)
    if bits == 8 and not byte_offset(site.target):
        packed, zero = packed ^ 128, 0
        parameters[1:] = [zeros.astype(np.float32) - 128 for zeros in parameters[1:]]
    scales, *zeros = (it.astype(narrowest(it)) for it in parameters)
    zeros_type = element_of(zeros[0].dtype) if zeros else zero
    format = _Format(bits, packed.shape[2] * 8 // bits, element_of(scales.dtype), zeros_type, bits)
    words = np.ascontiguousarray(packed).view("<i4")
    panels = _as_records([words, *(it[..., None] for it in (scales, *zeros))], site.target.panel_width)
    records = site.workspace(INT8, (*site.shape[:-1], blocks * format.row_record))
    rows = RowsToRound(site.shape[:-1], cast("int", left.shape[-1]), left.view, records)
    return [RoundBlocks(rows, format), ByteBlockProduct(site.shape, blocks, format, records, panels, site.epilogue())]


def objection(site: Site) -> str | None:
    if reason := few_bits.RECIPE.unless(site):
        return reason
    depth, (_, blocks, block_bytes) = site.operands[0].shape[-1], site.operands[1].shape
    block = block_bytes * 8 // cast("int", site.attributes["bits"])
    if block not in _BLOCK_SIZES or not isinstance(depth, int) or depth == 0 or -(-depth // block) != blocks:
        return f"rows are rounded only in blocks of {_BLOCK_SIZES[0]} to {_BLOCK_SIZES[-1]}, none of them empty"
    return None if byte_dots.is_available(site.packer.compiler) else "this processor multiplies no bytes"


RECIPE = Recipe(describe, objection)
