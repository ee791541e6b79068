"""Linked machine code as plain data, and the two ways to run it: from bytes, and straight from a file.

The code needs no relocation. It reaches the system's functions through a table of addresses on the pages behind it,
which is all that loading writes, so processes that map one file share its pages.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from mindrt.backend import DeviceError
from mindrt_cpu.runtime import processor
from mindrt_cpu.runtime.system import CodePages, address_of

PAGE_BYTES = 1 << 16
"""A multiple of every system's page. In a file, code should start at a multiple of it."""
ADDRESS_BYTES = 8


@dataclass(frozen=True)
class Manifest:
    """All about an image but its code. `Manifest(**json.loads(json.dumps(asdict(manifest))))` is as good."""

    architecture: str
    system: str
    features: Sequence[str]
    size: int
    """Bytes of code and constants."""
    symbols: Mapping[str, int]
    """The offset of each function."""
    imports: Sequence[str]
    """The system's functions, in the order of the table."""


@dataclass(frozen=True)
class Image:
    code: bytes
    manifest: Manifest


@dataclass(frozen=True)
class EntryPoint:
    """Machine code, which stays mapped for as long as this object lives."""

    symbol: str
    address: int
    pages: CodePages


def table_offset(code_size: int) -> int:
    return code_size + -code_size % PAGE_BYTES


def map_image(image: Image) -> dict[str, EntryPoint]:
    """The image's functions by their symbols, ready to call."""
    pages = _pages_for(image.manifest)
    pages.copy_code(image.code)
    return _functions(image.manifest, pages)


def map_file(file: BinaryIO, offset: int, manifest: Manifest) -> dict[str, EntryPoint]:
    """Like `map_image`, for code at `offset` in a file, which may then be closed or deleted but not written to.

    The code is read into memory where it cannot be mapped, as on Windows or a file system that is mounted `noexec`.
    """
    if os.fstat(file.fileno()).st_size < offset + manifest.size:
        raise DeviceError(f"{file.name!r} ends before its machine code does.")
    pages = _pages_for(manifest)
    if pages.share_code(file.fileno(), offset, manifest.size):
        return _functions(manifest, pages)
    file.seek(offset)
    return map_image(Image(file.read(manifest.size), manifest))


def _pages_for(manifest: Manifest) -> CodePages:
    """Room for the code, with the table filled in."""
    built_for = f"{manifest.architecture} {manifest.system}"
    here = f"{processor.architecture()} {sys.platform}"
    if built_for != here:
        raise DeviceError(f"machine code for {built_for} cannot run on {here}.")
    if lacking := sorted(set(manifest.features) - processor.features()):
        raise DeviceError(f"the machine code needs {', '.join(lacking)}, which this processor lacks.")
    start = table_offset(manifest.size)
    pages = CodePages(start + ADDRESS_BYTES * len(manifest.imports))
    table = (ctypes.c_uint64 * len(manifest.imports)).from_address(pages.address + start)
    table[:] = [address_of(name) for name in manifest.imports]
    return pages


def _functions(manifest: Manifest, pages: CodePages) -> dict[str, EntryPoint]:
    return {symbol: EntryPoint(symbol, pages.address + offset, pages) for symbol, offset in manifest.symbols.items()}
