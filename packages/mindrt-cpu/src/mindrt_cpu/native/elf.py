"""Reads the little of a 64-bit ELF object that linking needs."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import NamedTuple

_SECTION_TABLE = struct.Struct("<40xQ12xH")
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQ8x")
_RELOCATION = struct.Struct("<QIIq")
_SYMBOL_TABLE = 2
_RELOCATIONS = 4
_WRITABLE = 1
_ALLOCATED = 2
_GLOBAL = 1

UNDEFINED = 0
"""The section of a symbol that lies outside the object."""


class _Header(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class Section(NamedTuple):
    content: bytes
    alignment: int


class ElfSymbol(NamedTuple):
    name: str
    section: int
    offset: int
    is_global: bool


class Relocation(NamedTuple):
    """A place in a section that is to refer to `addend` bytes past a symbol, in the form that `type` names."""

    section: int
    offset: int
    type: int
    symbol: ElfSymbol
    addend: int


@dataclass(frozen=True)
class ObjectFile:
    sections: dict[int, Section]
    """Those of code and constants, by their numbers."""
    symbols: list[ElfSymbol]
    relocations: list[Relocation]


def read_object(data: bytes) -> ObjectFile:
    def content(header: _Header) -> bytes:
        return data[header.offset : header.offset + header.size]

    start, count = _SECTION_TABLE.unpack_from(data)
    headers = [_Header(*_SECTION.unpack_from(data, start + number * _SECTION.size)) for number in range(count)]
    if any(header.flags & _WRITABLE and header.size for header in headers):
        raise ValueError("generated code cannot have writable data, or constants that hold addresses")
    sections = {
        number: Section(content(header), header.alignment or 1)
        for number, header in enumerate(headers)
        if header.flags & _ALLOCATED
    }
    table = next(header for header in headers if header.type == _SYMBOL_TABLE)
    names = content(headers[table.link])
    symbols = [
        ElfSymbol(names[name : names.index(0, name)].decode(), section, offset, kind >> 4 == _GLOBAL)
        for name, kind, section, offset in _SYMBOL.iter_unpack(content(table))
    ]
    relocations = [
        Relocation(header.info, offset, type, symbols[symbol], addend)
        for header in headers
        if header.type == _RELOCATIONS and header.info in sections
        for offset, type, symbol, addend in _RELOCATION.iter_unpack(content(header))
    ]
    return ObjectFile(sections, symbols, relocations)
