"""Products over weights of 2, 4 or 8 bits, which stay that small in memory and are widened in registers.

They are packed like any panel, but each element is a 32-bit word that holds a column's next few depths.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np

from mindrt.backend import dtypes
from mindrt_cpu.native.codegen import FLOAT32, INT32, Code, Pointer, Type, Value, ceil_divide, multiply_add
from mindrt_cpu.native.products.blocks import BLOCK_DEPTH, Block, Panels
from mindrt_cpu.native.products.product import Reading, not_float32, thin_or_tiled
from mindrt_cpu.native.program import ConstantBuffer, Description, KernelCode
from mindrt_cpu.native.site import Recipe, Site

_WORDS_AHEAD = 1024


@dataclass(frozen=True)
class _Format:
    bits: int
    block_words: int
    """The words of a column that share a scale and a zero."""
    scales: Type
    zeros: Type

    @property
    def word_depths(self) -> int:
        return 32 // self.bits

    def centred(self, words: Value, zeros: Value) -> Iterator[Value]:
        for shift in range(0, 32, self.bits):
            yield ((words >> shift) & (2**self.bits - 1)).to(FLOAT32) - zeros


@dataclass(frozen=True)
class _Expand:
    """`(panel, words, scales, zeros, first, count)`: a float32 panel from `count` words of each column."""

    format: _Format

    def emit(self, k: Code) -> None:
        *addresses, first, count = k.parameters(6)
        panel, words, scales, zeros = map(k.pointer, addresses, (FLOAT32, INT32, self.format.scales, self.format.zeros))
        width = k.target.panel_width
        with k.loop(0, count) as word:
            source, block = words + (first + word) * width, (first + word) // self.format.block_words * width
            (source + _WORDS_AHEAD).prefetch(level=2)
            scale = (scales + block).load(width)
            for depth, numbers in enumerate(self.format.centred(source.load(width), (zeros + block).load(width))):
                (panel + (word * self.format.word_depths + depth) * width).store(numbers * scale)


@dataclass(frozen=True)
class _MultiplyRow:
    """`(sums, row, words, scales, zeros, blocks)`: one row times one panel. Each block's sum is scaled just once."""

    format: _Format

    def emit(self, k: Code) -> None:
        *addresses, blocks = k.parameters(6)
        elements = (FLOAT32, FLOAT32, INT32, self.format.scales, self.format.zeros)
        sums, row, words, scales, zeros = map(k.pointer, addresses, elements)
        width, block_words = k.target.panel_width, self.format.block_words
        nothing = k.constant(0, FLOAT32.times(width))
        total = k.variable(nothing)
        with k.loop(0, blocks) as block:
            # Two sums take turns, so that neither is waited for.
            parts, zero = [k.variable(nothing), k.variable(nothing)], (zeros + block * width).load(width)
            with k.loop(block * block_words, (block + 1) * block_words) as word:
                (words + word * width + _WORDS_AHEAD).prefetch()
                for depth, numbers in enumerate(self.format.centred((words + word * width).load(width), zero)):
                    factor, part = row[word * self.format.word_depths + depth], parts[depth % 2]
                    part.set(multiply_add(factor, numbers, part))
            total.set(multiply_add(parts[0] + parts[1], (scales + block * width).load(width), total))
        sums.store(total)


@dataclass(frozen=True)
class _Blocks:
    format: _Format
    blocks: int
    words: ConstantBuffer
    scales: ConstantBuffer
    zeros: ConstantBuffer

    reading = Reading.PANELS
    least_columns = 32
    splits_depth = False

    def at(self, k: KernelCode, column: Value) -> tuple[Pointer, ...]:
        """The words, scales and zeros of the panel that starts at `column`."""
        first = column * self.blocks
        return (
            k.memory(self.words) + first * self.format.block_words,
            k.memory(self.scales) + first,
            k.memory(self.zeros) + first,
        )

    def panels(self, k: KernelCode, block: Block, steps: Value) -> Panels:
        return _ExpandedPanels(k, self)

    def multiply(self, k: KernelCode, sums: Pointer, row: Pointer, depth: Value, block: Block) -> None:
        with k.loop(0, block.columns, k.target.panel_width) as column:
            k.call(_MultiplyRow(self.format), sums + column, row, *self.at(k, block.first_column + column), self.blocks)


@dataclass(frozen=True, eq=False)
class _ExpandedPanels:
    k: KernelCode
    weights: _Blocks

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        k, format = self.k, self.weights.format
        panel, words = k.scratch(FLOAT32, BLOCK_DEPTH * k.target.panel_width), ceil_divide(length, format.word_depths)
        k.call(_Expand(format), panel, *self.weights.at(k, column), start // format.word_depths, words)
        return panel

    def origin(self, column: Value, start: Value) -> None:
        return None


def _describe(site: Site) -> list[Description]:
    left, *constants = site.operands
    packed, scales, *given_zeros = (operand.constant() for operand in constants)
    bits, (columns, blocks, block_bytes) = cast("int", site.attributes["bits"]), packed.shape
    zeros = given_zeros[0] if given_zeros else np.broadcast_to(np.float32(2 ** (bits - 1)), scales.shape)
    words = np.ascontiguousarray(packed).reshape(columns, blocks * block_bytes).view("<i4")
    held = site.packer.as_panels(words.T, dtypes.INT32), *(site.packer.pack(it.T) for it in (scales, zeros))
    weights = _Blocks(_Format(bits, block_bytes // 4, held[1].element, held[2].element), blocks, *held)
    fills_its_blocks = left.shape[-1] == blocks * block_bytes * 8 // bits
    return thin_or_tiled(site, weights, most_thin_rows=2 if fills_its_blocks else 0)


def _objection(site: Site) -> str | None:
    weights = site.operands[1:]
    if not all(operand.is_constant for operand in weights) or weights[0].shape[2] % 4 != 0:
        return "native code needs constant blocks of whole 32-bit words"
    return not_float32(site)


RECIPE = Recipe(_describe, _objection)
