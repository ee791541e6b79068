"""Dot products of the narrow integers that lie side by side in each 32-bit lane.

Without a dot product of bytes, x86 can still multiply them in pairs, whose sums saturate at 16 bits. Only the functions
that say so use that, and their callers keep within PAIR_BOUND.
"""

from __future__ import annotations

from mindrt_cpu.native.codegen.types import INT8, INT16, INT32, TYPES, UINT8, UINT16, Kind, Type
from mindrt_cpu.native.codegen.values import Value, clamp
from mindrt_cpu.runtime.target import Target

PAIR_BOUND = 128
"""Two int8 whose sum is no larger give a sum of products with any two uint8 that fits 16 bits."""

_BYTE_DOTS = {
    ("uint8", 16): ("+avx512vnni", "llvm.x86.avx512.vpdpbusd.512"),
    ("uint8", 8): ("+avxvnni", "llvm.x86.avx512.vpdpbusd.256"),
    ("int8", 4): ("+dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8"),
}
"""The feature and the intrinsic, by the left operand's dtype and the number of lanes."""
_BYTE_PAIRS = {16: ("+avx512bw", "llvm.x86.avx512.pmaddubs.w.512"), 8: ("+avx2", "llvm.x86.avx2.pmadd.ub.sw")}
"""The feature and the intrinsic, by the number of 32-bit lanes."""


def left_bytes(target: Target) -> Type | None:
    """The bytes that the target multiplies with int8, in fours or in pairs. None if it does neither."""
    if target.dot_dtype:
        return TYPES[target.dot_dtype]
    return UINT8 if target.lanes in _BYTE_PAIRS else None


def dot_pairs(left: Value, right: Value) -> Value:
    """The sums of neighbouring products, in the form that LLVM knows as x86's `pmaddwd`."""
    products = left.to(INT32) * right.to(INT32)
    lanes = products.type.lanes
    return products.shuffle(range(0, lanes, 2)) + products.shuffle(range(1, lanes, 2))


def add_byte_dots(total: Value, left: Value, right: Value) -> Value:
    """`total` plus each lane's four products. The bytes of `left` are the target's `dot_dtype`, and `right`'s int8.

    A machine that lacks the instruction gets the same sums more slowly, so that tests can run all the code around it.
    """
    k, dtype = total.code, total.code.target.dot_dtype
    left, right = left.view(TYPES[dtype or "uint8"]), right.view(INT8)
    if dtype:
        feature, intrinsic = _BYTE_DOTS[dtype, total.type.lanes]
        if feature in k.target.features:
            return k.value(total.type, f"call {total.type} @{intrinsic}({total}, {left}, {right})")
    even, odd = map(dot_pairs, _even_and_odd(left), _even_and_odd(right))
    return total + (even + odd)


def add_bounded_byte_dots(total: Value, left: Value, right: Value) -> Value:
    """`add_byte_dots` for any target that has `left_bytes`. Without a dot product, `right` keeps within PAIR_BOUND."""
    if total.code.target.dot_dtype:
        return add_byte_dots(total, left, right)
    return in_order(add_neighbours(total, dot_byte_pairs(left, right)))


def dot_byte_pairs(left: Value, right: Value) -> Value:
    """The sums of neighbouring products of uint8 with int8, as int16 that saturate. The emulation saturates too."""
    k, left, right = left.code, left.view(UINT8), right.view(INT8)
    result = INT16.times(left.type.lanes // 2)
    feature, intrinsic = _BYTE_PAIRS[left.type.lanes // 4]
    if feature in k.target.features:
        return k.value(result, f"call {result} @{intrinsic}({left}, {right})")
    return clamp(dot_pairs(left, right), *INT16.limits).to(INT16)


def add_neighbours(total: Value, pairs: Value) -> Value:
    """`total` plus each lane's two int16."""
    return total + dot_pairs(pairs, pairs.like(1))


def in_order(total: Value) -> Value:
    """A running sum, computed where it is written. LLVM would regroup unrolled steps, and run out of registers."""
    k = total.code
    register_bits = 512 if "+avx512bw" in k.target.features else 256 if "+avx2" in k.target.features else 128
    if total.type.lanes * total.type.bits > register_bits:
        return total
    constraints = "=w,0" if k.target.is_arm else "=v,0"
    return k.value(total.type, f'call {total.type} asm sideeffect "", "{constraints}"({total})')


def _even_and_odd(bytes: Value) -> tuple[Value, Value]:
    pairs = bytes.view(INT16 if bytes.type.kind is Kind.SIGNED else UINT16)
    return pairs << 8 >> 8, pairs >> 8
