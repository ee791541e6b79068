"""Brings operands into the form that a dot product of bfloat16 reads: two depths in each step.

An odd depth ends in a zero on both sides, since a leftover could be NaN.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from mindrt.backend import Array, dtypes
from mindrt_cpu.native.codegen import (
    BFLOAT16,
    BFLOAT16_PAIR,
    FLOAT32,
    FLOAT64,
    INT64,
    Code,
    Index,
    Pointer,
    Value,
    minimum,
)
from mindrt_cpu.native.codegen.bfloat16 import add_pair_dots, paired
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.products.blocks import BLOCK_DEPTH, Panels
from mindrt_cpu.native.products.packing import Packer
from mindrt_cpu.native.products.panels import copy_rows
from mindrt_cpu.native.products.tile import Rows
from mindrt_cpu.native.program import ConstantBuffer, KernelCode

NOTE = "two bfloat16 at a time"
COPIED_STEPS = BLOCK_DEPTH // 2
"""The most in a panel that is first copied as floats."""


def depths_of(start: Value, length: Value, depth: Value) -> tuple[Value, Value]:
    """The start and the length of those depths that some steps take."""
    return 2 * start, minimum(2 * length, depth - 2 * start)


def by_steps(stream: Pointer) -> Pointer:
    """An address whose elements are as large as two of its own, so that prefetches keep pace with the steps."""
    return stream.cast(FLOAT64 if stream.element.bits == 32 else FLOAT32)


def pack_pairs(matrices: Array, packer: Packer) -> ConstantBuffer:
    """Constant matrices as panels."""
    bits = matrices.astype(dtypes.BFLOAT16, copy=False).view(dtypes.UINT16)
    return ConstantBuffer(packer.as_panels(bits, dtypes.UINT16, paired=2).array.view(dtypes.UINT32), BFLOAT16_PAIR)


def copy_paired_rows(staged: Pointer, pitch: Index, source: Rows, rows: Index, length: Index) -> Rows:
    """`copy_rows`, in which `staged` and its `pitch` count pairs."""
    halves = staged.cast(BFLOAT16)
    copy_rows(halves, 2 * pitch, source, rows, length)
    end_rows(halves, 2 * pitch, rows, length)
    return Rows(staged, pitch)


def end_rows(halves: Pointer, pitch: Index, rows: Index, length: Index) -> None:
    """Complete the last pair of each row."""
    k = halves.code
    with k.when((k.index(length) & 1).differs(0)), k.loop(0, rows) as row:
        halves[row * pitch + length] = 0


def pair_depths(floats: Pointer, depth: Index, width: int) -> Pointer:
    """Turn `depth` rows of `width` floats, a multiple of a vector, into half as many rows of pairs, in place."""
    k = floats.code
    lanes = math.gcd(width, k.target.panel_width)
    pairs = floats.cast(BFLOAT16_PAIR)
    whole = k.index(depth) >> 1
    with k.loop(0, whole) as step, k.loop(0, width, lanes) as column:
        first = floats + 2 * step * width + column
        (pairs + step * width + column).store(paired(first.load(lanes), (first + width).load(lanes)))
    with k.when(2 * whole < depth), k.loop(0, width, lanes) as column:
        last = (floats + 2 * whole * width + column).load(lanes)
        (pairs + whole * width + column).store(paired(last, last.like(0)))
    return pairs


@dataclass(frozen=True, eq=False)
class PairedPanels:
    """Panels that are copied as floats at run time, and then rounded. They have up to COPIED_STEPS."""

    k: KernelCode
    floats: Panels
    depth: Value

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        first, depths = depths_of(start, length, self.depth)
        return pair_depths(self.floats.panel(column, count, first, depths), depths, self.k.target.panel_width)

    def origin(self, column: Value, start: Value) -> Pointer | None:
        stream = self.floats.origin(column, 2 * start)
        return stream and by_steps(stream)


@dataclass(frozen=True)
class _Trial:
    def emit(self, k: Code) -> None:
        (word,) = k.parameters(1)
        floats = word.to(FLOAT32).broadcast(k.target.lanes)
        pairs = paired(floats, floats)
        k.give(add_pair_dots(floats, pairs, pairs).lane(0).to(INT64))


def why_no_pairs(compiler: Compiler) -> str | None:
    """The objection of every kernel of pairs."""
    if not compiler.target.multiplies_bfloat16:
        return f"the target {compiler.target.name} has no dot product of bfloat16"
    try:
        compiler.routine(_Trial())
    except RuntimeError:
        return "this LLVM cannot compile the dot product of bfloat16"
    return None
