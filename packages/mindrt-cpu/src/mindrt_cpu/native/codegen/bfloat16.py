"""The processor's own instructions for bfloat16: a dot product of pairs, and rounding from float32.

They take subnormal numbers for zeros. A machine that lacks them gets nearly the same results more slowly, so that tests
can run all the code around them.
"""

from __future__ import annotations

from mindrt_cpu.native.codegen.types import BFLOAT16_PAIR, BOOL, FLOAT32, UINT16, UINT32
from mindrt_cpu.native.codegen.values import Value, joined, multiply_add, select

_DOTS = {
    16: ("+avx512bf16", "llvm.x86.avx512bf16.dpbf16ps.512"),
    4: ("+bf16", "llvm.aarch64.neon.bfdot.v4f32.v8bf16"),
}
"""The feature and the intrinsic, by the number of sums."""
_ROUNDED_AT_ONCE = 16
_SUBNORMAL = 0x20
"""The class, as x86's `vfpclassps` numbers them."""


def add_pair_dots(total: Value, left: Value, right: Value) -> Value:
    """`total` plus each lane's two products. The lanes of the factors have the bits of a BFLOAT16_PAIR."""
    k, lanes = total.code, total.type.lanes
    feature, intrinsic = _DOTS[lanes]
    if feature not in k.target.features:
        for factors in zip(_halves(left), _halves(right), strict=True):
            total = multiply_add(*factors, total)
        return total
    halves = f"<{2 * lanes} x bfloat>"
    operands = ", ".join(f"{halves} {k.assign(f'bitcast {it} to {halves}')}" for it in (left, right))
    return k.value(total.type, f"call {total.type} @{intrinsic}({total}, {operands})")


def paired(first: Value, second: Value) -> Value:
    """Two vectors of float32, rounded for a dot product, as one of pairs."""
    lanes = first.type.lanes
    bits = rounded_for_dots(joined([first, second]))
    return bits.shuffle(lane + half * lanes for lane in range(lanes) for half in range(2)).view(BFLOAT16_PAIR)


def rounded_for_dots(floats: Value) -> Value:
    """As `rounded`, but subnormal numbers may become zeros."""
    if not _has_instruction(floats):
        return _rounded_as_integers(floats)
    k, parts = floats.code, _registers(floats)
    # One instruction can round two registers, of which it takes the later first.
    together = 2 if len(parts) > 1 else 1
    intrinsic = "cvtne2ps2bf16" if together == 2 else "cvtneps2bf16"
    result = UINT16.times(together * _ROUNDED_AT_ONCE)
    halves, pieces = f"<{result.lanes} x bfloat>", []
    for first in range(0, len(parts), together):
        operands = ", ".join(map(str, reversed(parts[first : first + together])))
        numbers = k.assign(f"call {halves} @llvm.x86.avx512bf16.{intrinsic}.512({operands})")
        pieces.append(k.value(result, f"bitcast {halves} {numbers} to {result}"))
    return joined(pieces)


def rounded(floats: Value) -> Value:
    """The bits of the nearest bfloat16, with ties to even."""
    if not _has_instruction(floats):
        return _rounded_as_integers(floats)
    k, lanes = floats.code, BOOL.times(_ROUNDED_AT_ONCE)
    is_subnormal = k.constant(False, lanes)
    for part in _registers(floats):
        is_subnormal |= k.value(lanes, f"call {lanes} @llvm.x86.avx512.fpclass.ps.512({part}, i32 {_SUBNORMAL})")
    bits = k.variable(rounded_for_dots(floats))
    with k.when(is_subnormal.any(), likely=False):
        bits.set(_rounded_as_integers(floats))
    return bits.get()


def round_off(bits: Value, count: int) -> Value:
    """`bits` without the lowest `count`, rounded to the nearest and ties to even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _rounded_as_integers(floats: Value) -> Value:
    return select(floats.differs(floats), 0x7FC0, round_off(floats.view(UINT32), 16)).to(UINT16)


def _has_instruction(floats: Value) -> bool:
    lanes = floats.type.lanes
    return "+avx512bf16" in floats.code.target.features and lanes >= _ROUNDED_AT_ONCE and lanes.bit_count() == 1


def _registers(floats: Value) -> list[Value]:
    starts = range(0, floats.type.lanes, _ROUNDED_AT_ONCE)
    return [floats.shuffle(range(first, first + _ROUNDED_AT_ONCE)) for first in starts]


def _halves(pairs: Value) -> tuple[Value, Value]:
    bits = pairs.view(UINT32)
    return (bits << 16).view(FLOAT32), (bits & 0xFFFF0000).view(FLOAT32)
