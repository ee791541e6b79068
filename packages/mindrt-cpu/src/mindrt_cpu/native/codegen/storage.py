"""Conversions between an element's bits in memory and its value in a register."""

from __future__ import annotations

from mindrt_cpu.native.codegen.bfloat16 import round_off, rounded
from mindrt_cpu.native.codegen.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, UINT16, UINT32, Type
from mindrt_cpu.native.codegen.values import Value, minimum, select

_INFINITY = 0x7F800000


class _Widened(Value):
    """A bfloat16 as float32. It keeps its bits, so that storing it as bfloat16 again takes no rounding."""

    def __init__(self, bits: Value) -> None:
        floats = (bits.to(UINT32) << 16).view(FLOAT32)
        super().__init__(floats.code, floats.type, floats.name)
        self.bits = bits.view(UINT16)


def decode(bits: Value, element: Type) -> Value:
    """From `element.stored` to `element.computed`."""
    if element == BFLOAT16:
        return _Widened(bits)
    if element == FLOAT16:
        return bits.view(FLOAT16).to(FLOAT32) if bits.code.target.converts_float16 else _decode_float16(bits)
    return bits.to(BOOL) if element == BOOL else bits


def encode(value: Value, element: Type) -> Value:
    """From `element.computed` to `element.stored`, rounding to the nearest and ties to even."""
    if value.type.scalar != element.computed:
        raise TypeError(f"cannot store {value.type!r} as {element!r}")
    if element == BFLOAT16:
        return value.bits if isinstance(value, _Widened) else rounded(value)
    if element == FLOAT16:
        return value.to(FLOAT16).view(UINT16) if value.code.target.converts_float16 else _encode_float16(value)
    return value.to(element.stored)


# Without the instructions, LLVM would call a C compiler's support library, which users may not have.


def _decode_float16(half: Value) -> Value:
    bits = half.to(UINT32)
    shifted = (bits & 0x7FFF) << 13
    # The product moves the exponent's bias from 15 to 127, and normalises a subnormal on the way.
    finite = (shifted.view(FLOAT32) * 2.0**112).view(UINT32)
    magnitude = select((bits & 0x7FFF) >= 0x7C00, shifted | _INFINITY, finite)
    return (magnitude | ((bits & 0x8000) << 16)).view(FLOAT32)


def _encode_float16(value: Value) -> Value:
    size = abs(value)
    normal = minimum(round_off(size.view(UINT32) - (112 << 23), 13), 0x7C00)
    # Beside 0.5, a float32's last bit is worth 2**-24, as a subnormal float16's is: the sum does the rounding.
    subnormal = (size + 0.5).view(UINT32) & 0x7FF
    magnitude = select(value.differs(value), 0x7E00, select(size < 2.0**-14, subnormal, normal))
    return (magnitude | ((value.view(UINT32) >> 16) & 0x8000)).to(UINT16)
