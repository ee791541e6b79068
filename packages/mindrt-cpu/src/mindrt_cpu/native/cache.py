"""Compiled code on disk, so that a later process need not compile it again."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class DiskCache:
    """Files by key. It only saves time, so whatever goes wrong with it counts as a miss."""

    directory: Path
    most_files: int = 4096
    """Kernels take about 4 kB each."""

    @classmethod
    def for_user(cls) -> DiskCache:
        return cls(Path(os.environ.get("MINDRT_CACHE_DIR") or platformdirs.user_cache_dir("mindrt")) / "cpu-kernels")

    def read(self, key: str) -> bytes | None:
        with suppress(OSError):
            if self._is_private():
                stored = (self.directory / key).read_bytes()
                checksum, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
                if checksum == _checksum(key, content):
                    return content
        return None

    def write(self, key: str, content: bytes) -> None:
        with suppress(OSError):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._is_private():
                self._make_room()
                with tempfile.NamedTemporaryFile(dir=self.directory, delete=False) as draft:
                    draft.write(_checksum(key, content) + content)
                os.replace(draft.name, self.directory / key)

    def _is_private(self) -> bool:
        """These files are run as code, so nobody else may be able to write them."""
        status = self.directory.stat()
        return status.st_uid == os.getuid() and not status.st_mode & 0o022

    def _make_room(self) -> None:
        files = list(os.scandir(self.directory))
        if len(files) >= self.most_files:
            files.sort(key=lambda file: file.stat().st_mtime_ns)
            for file in files[: len(files) - self.most_files // 2]:
                os.unlink(file)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
