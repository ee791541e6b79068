"""Dot products of the narrow integers that lie side by side in each 32-bit lane. None of them saturates."""

from __future__ import annotations

from mindrt_cpu.native.codegen.types import INT8, INT16, INT32, TYPES, UINT16, Kind
from mindrt_cpu.native.codegen.values import Value

_BYTE_DOTS = {
    ("uint8", 16): ("+avx512vnni", "llvm.x86.avx512.vpdpbusd.512"),
    ("uint8", 8): ("+avxvnni", "llvm.x86.avx512.vpdpbusd.256"),
    ("int8", 4): ("+dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8"),
}
"""The feature and the intrinsic, by the left operand's dtype and the number of lanes."""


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
    assert dtype, "the target multiplies no bytes"
    left, right = left.view(TYPES[dtype]), right.view(INT8)
    feature, intrinsic = _BYTE_DOTS[dtype, total.type.lanes]
    if feature in k.target.features:
        return k.value(total.type, f"call {total.type} @{intrinsic}({total}, {left}, {right})")
    even, odd = map(dot_pairs, _even_and_odd(left), _even_and_odd(right))
    return total + (even + odd)


def _even_and_odd(bytes: Value) -> tuple[Value, Value]:
    pairs = bytes.view(INT16 if bytes.type.kind is Kind.SIGNED else UINT16)
    return pairs << 8 >> 8, pairs >> 8
