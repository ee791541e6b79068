"""The types of generated values, and how LLVM spells them and their constants."""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass, replace

import numpy as np


class Kind(enum.Enum):
    BOOL = enum.auto()
    SIGNED = enum.auto()
    UNSIGNED = enum.auto()
    FLOAT = enum.auto()
    BRAIN_FLOAT = enum.auto()
    BRAIN_FLOAT_PAIR = enum.auto()


@dataclass(frozen=True)
class Type:
    """A scalar, or a vector of `lanes` of them."""

    kind: Kind
    bits: int
    lanes: int = 1

    def __str__(self) -> str:
        scalar = {16: "half", 32: "float", 64: "double"}[self.bits] if self.kind is Kind.FLOAT else f"i{self.bits}"
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    def times(self, lanes: int) -> Type:
        return self if lanes == self.lanes else replace(self, lanes=lanes)

    @property
    def scalar(self) -> Type:
        return self.times(1)

    @property
    def is_float(self) -> bool:
        return self.kind in (Kind.FLOAT, Kind.BRAIN_FLOAT)

    @property
    def itemsize(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def computed(self) -> Type:
        """The type in registers: 16-bit floats exist only in memory, and are computed as float32."""
        return FLOAT32.times(self.lanes) if self.is_float and self.bits == 16 else self

    @property
    def stored(self) -> Type:
        """The type that is moved to and from memory: a byte for a bool, the bare bits for a 16-bit float."""
        if self.kind is Kind.BOOL:
            return UINT8.times(self.lanes)
        return self if self.computed is self else UINT16.times(self.lanes)

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return -np.inf, np.inf
        least = -(1 << (self.bits - 1)) if self.kind is Kind.SIGNED else 0
        return least, least + (1 << self.bits) - 1

    def spell(self, number: float) -> str:
        """`number` as an LLVM constant, in every lane."""
        if self.is_float:
            # LLVM writes every float as the bits of a double, which must be exact in the narrower type.
            with np.errstate(over="ignore"):
                text = "0x" + struct.pack(">d", np.dtype(f"f{self.itemsize}").type(number)).hex()
        else:
            text = str(int(number))
        return text if self.lanes == 1 else f"splat ({self.scalar} {text})"


BOOL = Type(Kind.BOOL, 1)
INT8, INT16, INT32, INT64 = (Type(Kind.SIGNED, bits) for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (Type(Kind.UNSIGNED, bits) for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (Type(Kind.FLOAT, bits) for bits in (16, 32, 64))
BFLOAT16 = Type(Kind.BRAIN_FLOAT, 16)
BFLOAT16_PAIR = Type(Kind.BRAIN_FLOAT_PAIR, 32)
"""Two neighbours along the depth of a product, the first in the low half."""

TYPES = {
    "bool": BOOL,
    "bfloat16": BFLOAT16,
    **{f"int{type.bits}": type for type in (INT8, INT16, INT32, INT64)},
    **{f"uint{type.bits}": type for type in (UINT8, UINT16, UINT32, UINT64)},
    **{f"float{type.bits}": type for type in (FLOAT16, FLOAT32, FLOAT64)},
}
"""By NumPy's name for the dtype."""
