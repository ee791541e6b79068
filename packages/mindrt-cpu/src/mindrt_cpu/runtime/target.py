"""The instruction sets that code is generated for, and the vector width and tile that suit each."""

from __future__ import annotations

import sys
from dataclasses import dataclass

X86 = "x86_64"
ARM = "aarch64"
WINDOWS = "win32"


@dataclass(frozen=True)
class Target:
    """An instruction set and a system. Code depends on nothing else, so it gives the same bits wherever it runs."""

    name: str
    lanes: int
    """float32 values in one vector register."""
    tile_rows: int
    tile_vectors: int
    """A product's tile is `tile_rows` by `tile_vectors` registers, which leaves some for its operands."""
    architecture: str
    processor: str
    """LLVM's name for a family of processors, for which it tunes the code."""
    features: tuple[str, ...]
    """What the code may use, by LLVM's names. They include all that `processor` implies."""
    dot_dtype: str | None = None
    """If one instruction sums four products with int8, the dtype of their other factors."""
    multiplies_bfloat16: bool = False
    """Whether one instruction adds two products of bfloat16 to a float32."""
    system: str = sys.platform
    """It decides the calling convention, and the calls for clocks and locks."""

    @property
    def panel_width(self) -> int:
        """Columns in a product's tile."""
        return self.lanes * self.tile_vectors

    @property
    def is_arm(self) -> bool:
        return self.architecture == ARM

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or "+f16c" in self.features


_AVX2 = ("+avx2", "+fma", "+f16c", "+bmi", "+bmi2", "+lzcnt", "+movbe")
_AVX512 = (*_AVX2, "+avx512f", "+avx512bw", "+avx512cd", "+avx512dq", "+avx512vl")
_AVX512_VNNI = (*_AVX512, "+avx512vnni")
_NEON_DOT = ("+neon", "+dotprod")

TARGETS = {
    target.name: target
    for target in (
        Target("avx512-bf16", 16, 8, 2, X86, "x86-64-v4", (*_AVX512_VNNI, "+avx512bf16"), "uint8", True),
        Target("avx512-vnni", 16, 8, 2, X86, "x86-64-v4", _AVX512_VNNI, "uint8"),
        Target("avx512", 16, 8, 2, X86, "x86-64-v4", _AVX512),
        Target("avx2-vnni", 8, 6, 2, X86, "x86-64-v3", (*_AVX2, "+avxvnni"), "uint8"),
        Target("avx2", 8, 6, 2, X86, "x86-64-v3", _AVX2),
        Target("neon-bf16", 4, 6, 4, ARM, "generic", (*_NEON_DOT, "+bf16"), "int8", True),
        Target("neon-dot", 4, 6, 4, ARM, "generic", _NEON_DOT, "int8"),
        Target("neon", 4, 6, 4, ARM, "generic", ("+neon",)),
        Target("baseline", 4, 4, 2, X86, "x86-64", ()),
    )
}
"""Best first. Any machine can compile for all of them; `host.runnable_targets` gives those that it can run."""
