"""Rounds floats to bytes, which stop at their limits. Every quantised layer ends in this."""

from __future__ import annotations

from mindrt_cpu.native.codegen.types import INT8, INT16, INT32, Kind, Type
from mindrt_cpu.native.codegen.values import Value, clamp, intrinsic, joined, minimum, select

_BEYOND_A_BYTE = 512.0
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to an integer, which is then in the sum's low bits."""
_PACKS = {16: ("+avx512bw", "avx512.{}.512"), 8: ("+avx2", "avx2.{}"), 4: ("+sse2", "sse2.{}.128")}
"""The feature and the intrinsics' names, by the 32-bit lanes of a register."""


def round_to_bytes(x: Value, zero: Value) -> Value:
    """float32 `x` rounded to even, plus `zero`, in the type of `zero`. NaN becomes the lowest."""
    target, element = x.code.target, zero.type.scalar
    lanes = min(x.type.lanes, target.lanes)
    if (
        lanes in _PACKS
        and _PACKS[lanes][0] in target.features
        and x.type.lanes.bit_count() == 1
        and zero.type.lanes == 1
    ):
        parts = [x.shuffle(range(first, first + lanes)) for first in range(0, x.type.lanes, lanes)]
        return joined([_packed(parts[first : first + 4], zero) for first in range(0, len(parts), 4)])
    x = x.broadcast(max(x.type.lanes, zero.type.lanes))
    bounded = minimum(select(x > -_BEYOND_A_BYTE, x, -_BEYOND_A_BYTE), _BEYOND_A_BYTE)
    whole = (bounded + _ROUNDER).view(INT32).to(INT16)
    return clamp(whole + zero.to(INT16), *element.limits).to(element)


def _packed(registers: list[Value], zero: Value) -> Value:
    """x86 narrows two registers at a time, with saturation, but within each 128 bits. One shuffle mends the order."""
    k, type = zero.code, INT32.times(registers[0].type.lanes)
    # There, NaN and whatever is out of range become the least int32. Only large positive numbers must not.
    whole = [k.value(type, f"call {type} @llvm.lrint({minimum(it, _BEYOND_A_BYTE)})") for it in registers]
    first, second, third, fourth = (whole * 4)[:4]
    pairs = _pack("packssdw", INT16, first, second), _pack("packssdw", INT16, third, fourth)
    moved = (intrinsic("sadd.sat", it, zero.to(INT16)) for it in pairs)
    words = _pack("packsswb" if zero.type.kind is Kind.SIGNED else "packuswb", INT8, *moved).view(INT32)
    order = [4 * block + register for register in range(len(registers)) for block in range(type.lanes // 4)]
    return words.shuffle(order).view(zero.type)


def _pack(instruction: str, element: Type, *pair: Value) -> Value:
    type = element.times(2 * pair[0].type.lanes)
    name = _PACKS[type.lanes * type.bits // 32][1].format(instruction)
    return pair[0].code.value(type, f"call {type} @llvm.x86.{name}({pair[0]}, {pair[1]})")
