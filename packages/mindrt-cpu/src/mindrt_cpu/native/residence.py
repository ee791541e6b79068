"""Takes LLVM's idle code out of the process's resident memory, where it is more than a small model's whole need."""

from __future__ import annotations

import ctypes
import functools
import mmap
import re
from pathlib import Path

_MAPPING = re.compile(r"^(\w+)-(\w+) r-[x-]p .*libllvmlite.*\n(?:[A-Z].*\n)*?Anonymous: +(\d+)", re.MULTILINE)


def release_llvm() -> None:
    """The pages stay in the system's file cache, and come back by themselves when LLVM next runs."""
    for start, end in _unchanged_mappings():
        ctypes.CDLL(None).madvise(ctypes.c_size_t(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@functools.cache
def _unchanged_mappings() -> list[tuple[int, int]]:
    """Those read-only parts of the library that the loader has not written to, so that the file can restore them."""
    listing = Path("/proc/self/smaps")
    found = _MAPPING.findall(listing.read_text(errors="replace")) if listing.exists() else []
    return [(int(start, 16), int(end, 16)) for start, end, changed in found if changed == "0"]
