"""Looks bytes up in a table of bytes, as a quantised activation does."""

from __future__ import annotations

from mindrt_cpu.native.codegen.pointers import Pointer
from mindrt_cpu.native.codegen.types import INT64, UINT8, UINT16
from mindrt_cpu.native.codegen.values import Value, select, vector_of

TABLE_SIZE = 256
_WORDS = 32
"""Of 16 bits, in a register of AVX-512."""


def look_up(table: Pointer, indices: Value) -> Value:
    """A negative index counts from the end."""
    k = table.code
    lanes = indices.type.lanes
    indices = indices.view(UINT8)
    # Code with a narrower target's tiles has no registers of 512 bits, whatever its features.
    has_permutation = "+avx512bw" in k.target.features and 2 * k.target.lanes == _WORDS
    if not has_permutation or not 1 < lanes <= _WORDS:
        return vector_of([table[indices.lane(lane).to(INT64)] for lane in range(lanes)])
    # One instruction picks from two registers by a word's low six bits. Each word of the table holds two entries.
    wide = indices.shuffle(lane % lanes for lane in range(_WORDS)).to(UINT16)
    words = table.cast(UINT16)

    def pick(first: int) -> Value:
        low, high = ((words + first + offset).load(_WORDS) for offset in (0, _WORDS))
        return k.value(wide.type, f"call {wide.type} @llvm.x86.avx512.vpermi2var.hi.512({low}, {wide >> 1}, {high})")

    pairs = select(wide < TABLE_SIZE // 2, pick(0), pick(2 * _WORDS))
    return select((wide & 1).equals(0), pairs, pairs >> 8).shuffle(range(lanes)).to(table.element)
