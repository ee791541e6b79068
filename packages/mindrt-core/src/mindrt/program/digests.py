"""Digests of content: a model's files, a saved program, and the source that compiled it."""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

_BLOCK_BYTES = 4 << 20
_MOST_THREADS = 4


def digest_text(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def digest_file(path: Path) -> str:
    """SHA-256 of every byte, since a model may come from someone who wants it taken for another."""
    return _over_file(path, 0, _sha256)


def digest_bytes(data: bytes) -> str:
    """What `digest_file` gives for a file of these bytes."""
    return _over_memory(memoryview(data), _sha256)


def checksum(data: memoryview) -> str:
    """A CRC of each block. That is three times as quick, and enough against damage."""
    return _over_memory(data, _crc)


def checksum_file(path: Path, start: int) -> str:
    """The `checksum` of a file from `start` on, which takes no memory."""
    return _over_file(path, start, _crc)


def digest_source(module: ModuleType) -> str:
    """Of a module's version, and of its Python source: for a package, all of that."""
    digest = hashlib.sha256(f"{module.__name__} {getattr(module, '__version__', '')}".encode())
    for root in getattr(module, "__path__", None) or filter(None, [getattr(module, "__file__", None)]):
        for path in _source_files(root) if os.path.isdir(root) else [root]:
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


def _source_files(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
            yield from _source_files(entry.path)


def _sha256(block: bytes | memoryview) -> bytes:
    return hashlib.sha256(block).digest()


def _crc(block: bytes | memoryview) -> bytes:
    return zlib.crc32(block).to_bytes(4)


def _over_memory(data: memoryview, digest: Callable[[memoryview], bytes]) -> str:
    return _over_blocks(range(0, len(data), _BLOCK_BYTES), lambda start: digest(data[start : start + _BLOCK_BYTES]))


def _over_file(path: Path, first: int, digest: Callable[[bytes], bytes]) -> str:
    def digest_block(start: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return digest(file.read(_BLOCK_BYTES))

    return _over_blocks(range(first, path.stat().st_size, _BLOCK_BYTES), digest_block)


def _over_blocks(starts: range, digest_block: Callable[[int], bytes]) -> str:
    """Blocks are digested apart, so that threads can share a large file."""
    digests = None
    if len(starts) > 1:
        from concurrent.futures import ThreadPoolExecutor

        # It raises RuntimeError where no thread can be started.
        with suppress(RuntimeError), ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
            digests = list(threads.map(digest_block, starts))
    return hashlib.sha256(b"".join(digests or map(digest_block, starts))).hexdigest()
