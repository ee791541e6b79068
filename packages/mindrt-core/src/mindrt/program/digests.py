"""Digests of content: a model's files, a saved program, and the source that compiled it."""

from __future__ import annotations

import hashlib
import os
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

_BLOCK_BYTES = 4 << 20
_MOST_THREADS = 4

Blocks: TypeAlias = Iterator[tuple[int, memoryview]]
"""Each with its start."""


class Digesting:
    """A digest on its way. Spare cores start on its blocks at once, and whoever asks for the result joins in."""

    def __init__(
        self, starts: range, read: Callable[[Iterable[int]], Blocks], digest: Callable[[memoryview], bytes]
    ) -> None:
        self._starts = starts
        self._read = read
        self._digest = digest
        self._waiting = iter(starts)
        self._done: dict[int, bytes] = {}
        self._helpers: list[threading.Thread] = []
        # That is raised where no thread can be started.
        with suppress(RuntimeError):
            for _ in range(min(_MOST_THREADS, os.cpu_count() or 1, len(starts)) - 1):
                helper = threading.Thread(target=self._help, name="mindrt-digest", daemon=True)
                helper.start()
                self._helpers.append(helper)

    def result(self) -> str:
        try:
            self._work(self._waiting)
        finally:
            self.stop()
        if failed := [start for start in self._starts if start not in self._done]:
            self._work(failed)
        return hashlib.sha256(b"".join(map(self._done.__getitem__, self._starts))).hexdigest()

    def stop(self) -> None:
        deque(self._waiting, maxlen=0)
        for helper in self._helpers:
            helper.join()

    def _help(self) -> None:
        # `result` tries such a block again, on a thread that can report the error.
        with suppress(OSError, MemoryError):
            self._work(self._waiting)

    def _work(self, starts: Iterable[int]) -> None:
        for start, block in self._read(starts):
            self._done[start] = self._digest(block)


def digest_text(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def digest_file(path: Path) -> Digesting:
    """SHA-256 of every byte, since a model may come from someone who wants it taken for another."""
    return _in_file(path, 0, _sha256)


@contextmanager
def digest_ahead(source: object) -> Iterator[Digesting | None]:
    """`digest_file`, if `source` names a file that can be read, while the caller does something else."""
    digesting = None
    with suppress(OSError, ValueError):
        if isinstance(source, str | os.PathLike) and (path := Path(os.fsdecode(source)).absolute()).is_file():
            digesting = digest_file(path)
    try:
        yield digesting
    finally:
        if digesting:
            digesting.stop()


def digest_bytes(data: bytes) -> str:
    """What `digest_file` gives for a file of these bytes."""
    return _in_memory(memoryview(data), _sha256).result()


def checksum(data: memoryview) -> str:
    """A CRC of each block. That is three times as quick, and enough against damage."""
    return _in_memory(data, _crc).result()


def checksum_file(path: Path, start: int) -> str:
    """The `checksum` of a file from `start` on, which takes no memory."""
    return _in_file(path, start, _crc).result()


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


def _sha256(block: memoryview) -> bytes:
    return hashlib.sha256(block).digest()


def _crc(block: memoryview) -> bytes:
    return zlib.crc32(block).to_bytes(4)


def _in_memory(data: memoryview, digest: Callable[[memoryview], bytes]) -> Digesting:
    def read(starts: Iterable[int]) -> Blocks:
        return ((start, data[start : start + _BLOCK_BYTES]) for start in starts)

    return Digesting(range(0, len(data), _BLOCK_BYTES), read, digest)


def _in_file(path: Path, first: int, digest: Callable[[memoryview], bytes]) -> Digesting:
    size = path.stat().st_size

    def read(starts: Iterable[int]) -> Blocks:
        buffer = memoryview(bytearray(min(size, _BLOCK_BYTES)))
        with path.open("rb") as file:
            for start in starts:
                file.seek(start)
                yield start, buffer[: file.readinto(buffer)]

    return Digesting(range(first, size, _BLOCK_BYTES), read, digest)
