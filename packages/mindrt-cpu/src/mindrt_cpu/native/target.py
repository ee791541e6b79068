"""The processors that code is generated for, and the vector width and tile that suit each."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """An instruction set. Kernels read its widths; only LLVM reads the triple, processor and features."""

    name: str
    lanes: int
    """float32 values in one vector register."""
    tile_rows: int
    tile_vectors: int
    """A product's tile is `tile_rows` by `tile_vectors` registers, which leaves some for its operands."""
    triple: str
    processor: str
    features: tuple[str, ...]
    dot_dtype: str | None = None
    """If one instruction sums four products with int8, the dtype of their other factors."""

    @property
    def panel_width(self) -> int:
        """Columns in a product's tile."""
        return self.lanes * self.tile_vectors

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or "+f16c" in self.features


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = ("+avx2", "+fma", "+f16c")
_AVX512 = (*_AVX2, "+avx512f", "+avx512bw", "+avx512dq", "+avx512vl")
_ARM = "aarch64-unknown-linux-gnu"

TARGETS = {
    target.name: target
    for target in (
        Target("avx512-vnni", 16, 8, 2, _X86, "x86-64-v4", (*_AVX512, "+avx512vnni"), "uint8"),
        Target("avx512", 16, 8, 2, _X86, "x86-64-v4", _AVX512),
        Target("avx2-vnni", 8, 6, 2, _X86, "x86-64-v3", (*_AVX2, "+avxvnni"), "uint8"),
        Target("avx2", 8, 6, 2, _X86, "x86-64-v3", _AVX2),
        Target("neon-dot", 4, 6, 4, _ARM, "generic", ("+neon", "+dotprod"), "int8"),
        Target("neon", 4, 6, 4, _ARM, "generic", ("+neon",)),
        Target("baseline", 4, 4, 2, _X86, "x86-64", ()),
    )
}
"""Best first. These entries can be cross-compiled; `host_target` gives the ones that run here."""


@functools.cache
def host_target(name: str | None = None) -> Target:
    """This machine, with the widths that suit it or with those of the target called `name`.

    Kernels use generic vectors, which LLVM splits or pads to fit, so every target's widths run on every machine.
    """
    features = tuple(llvm.get_host_cpu_features().flatten().split(","))
    triple = llvm.get_process_triple()
    if name is None:
        # Every 64-bit Arm has NEON, but not every system lists it.
        present = {*features, *["+neon"] * replace(TARGETS["baseline"], triple=triple).is_arm}
        name = next(key for key, it in TARGETS.items() if present.issuperset(it.features))
    return replace(TARGETS[name], triple=triple, processor=llvm.get_host_cpu_name(), features=features)
