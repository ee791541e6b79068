"""Links compiled functions into one image, which runs at any address that starts a page.

The objects' code and constants lie one after another, and refer to each other by distance. Then comes a stub for each
of the system's functions, which jumps through that function's place in the table behind the image.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from mindrt_cpu.native.elf import UNDEFINED, read_object
from mindrt_cpu.runtime.image import ADDRESS_BYTES, Image, Manifest, table_offset
from mindrt_cpu.runtime.target import ARM, X86, Target

_CACHE_LINE = 64
_STUB_BYTES = 16
_WORD = struct.Struct("<I")


def link_objects(objects: Iterable[bytes], target: Target) -> Image:
    files = [read_object(it) for it in objects]
    code = bytearray()

    def append(content: bytes, alignment: int) -> int:
        code.extend(bytes(-len(code) % alignment))
        code.extend(content)
        return len(code) - len(content)

    symbols: dict[str, int] = {}
    starts: list[dict[int, int]] = []
    for file in files:
        # A loop's speed can depend on where it lies in a cache line, which must not depend on the other functions.
        append(b"", _CACHE_LINE)
        start = {number: append(*section) for number, section in file.sections.items()}
        symbols |= {it.name: start[it.section] + it.offset for it in file.symbols if it.is_global and it.section}
        starts.append(start)

    machine = _MACHINES[target.architecture]
    called = {it.symbol.name for file in files for it in file.relocations if it.symbol.section == UNDEFINED}
    imports = sorted(called - symbols.keys())
    stubs = {name: append(machine.stub.ljust(_STUB_BYTES, b"\0"), _STUB_BYTES) for name in imports}

    def relocate(type: int, place: int, destination: int) -> None:
        if type not in machine.relocations:
            raise ValueError(f"the linker does not know relocation type {type} of {target.architecture}")
        (word,) = _WORD.unpack_from(code, place)
        _WORD.pack_into(code, place, word | machine.relocations[type](place, destination))

    for number, stub in enumerate(stubs.values()):
        for offset, type, addend in machine.stub_relocations:
            relocate(type, stub + offset, table_offset(len(code)) + number * ADDRESS_BYTES + addend)
    outside = symbols | stubs
    for file, start in zip(files, starts, strict=True):
        for it in file.relocations:
            symbol = it.symbol
            base = outside[symbol.name] if symbol.section == UNDEFINED else start[symbol.section] + symbol.offset
            relocate(it.type, start[it.section] + it.offset, base + it.addend)
    return Image(
        bytes(code), Manifest(target.architecture, target.system, target.features, len(code), symbols, imports)
    )


# Each relocation gives the bits to set in the 32-bit word at `place`, so that it refers to `destination`.


def _signed(number: int, bits: int) -> int:
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise ValueError("the image is too large for its functions to reach each other")
    return number % (1 << bits)


def _distance(place: int, destination: int) -> int:
    return _signed(destination - place, 32)


def _arm_branch(place: int, destination: int) -> int:
    return _signed((destination - place) >> 2, 26)


def _arm_page(place: int, destination: int) -> int:
    """ADRP counts pages of 4 kB, and keeps the two lowest bits of the count apart from the rest."""
    pages = _signed((destination >> 12) - (place >> 12), 21)
    return (pages & 3) << 29 | (pages >> 2) << 5


def _arm_within_page(unit: int, place: int, destination: int) -> int:
    """A load counts in units of its own size."""
    return destination % 4096 // unit << 10


@dataclass(frozen=True)
class _Machine:
    relocations: dict[int, Callable[[int, int], int]]
    stub: bytes
    stub_relocations: tuple[tuple[int, int, int], ...]
    """The offset, type and addend of each of the stub's references to the table."""


_MACHINES = {
    X86: _Machine(
        {
            2: _distance,  # R_X86_64_PC32
            4: _distance,  # R_X86_64_PLT32
        },
        bytes.fromhex("ff25 00000000"),  # jmp [rip + slot]
        ((2, 2, -4),),
    ),
    ARM: _Machine(
        {
            261: _distance,  # R_AARCH64_PREL32
            275: _arm_page,  # R_AARCH64_ADR_PREL_PG_HI21
            277: partial(_arm_within_page, 1),  # R_AARCH64_ADD_ABS_LO12_NC
            278: partial(_arm_within_page, 1),  # R_AARCH64_LDST8_ABS_LO12_NC
            282: _arm_branch,  # R_AARCH64_JUMP26
            283: _arm_branch,  # R_AARCH64_CALL26
            284: partial(_arm_within_page, 2),  # R_AARCH64_LDST16_ABS_LO12_NC
            285: partial(_arm_within_page, 4),  # R_AARCH64_LDST32_ABS_LO12_NC
            286: partial(_arm_within_page, 8),  # R_AARCH64_LDST64_ABS_LO12_NC
            299: partial(_arm_within_page, 16),  # R_AARCH64_LDST128_ABS_LO12_NC
        },
        struct.pack("<3I", 0x90000010, 0xF9400210, 0xD61F0200),  # adrp x16, slot; ldr x16, [x16, slot]; br x16
        ((0, 275, 0), (4, 286, 0)),
    ),
}
