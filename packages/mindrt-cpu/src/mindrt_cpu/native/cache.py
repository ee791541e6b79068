"""Compiled code on disk, so that a later process need not compile it again."""

from __future__ import annotations

import hashlib
import logging
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

logger = logging.getLogger("mindrt.cpu")

_DIGEST_BYTES = hashlib.sha256().digest_size
_ROOT = 0
_reported: set[Path] = set()


@dataclass(frozen=True)
class DiskCache:
    """Files by key. It only saves time, so whatever goes wrong with it counts as a miss, and is logged once.

    A file starts with its checksum and is written in place. So one that is half written is a miss like any other, and
    a writer that is killed leaves no draft behind.
    """

    directory: Path
    most_files: int = 4096
    """Kernels take about 4 kB each."""

    @classmethod
    def for_user(cls) -> DiskCache:
        return cls(Path(os.environ.get("MINDRT_CACHE_DIR") or platformdirs.user_cache_dir("mindrt")) / "cpu-kernels")

    def read(self, key: str) -> bytes | None:
        path = self.directory / key
        try:
            _check_trust(self.directory, self.directory.stat())
            with path.open("rb") as file:
                _check_trust(path, os.fstat(file.fileno()))
                checksum = file.read(_DIGEST_BYTES)
                content = file.read()
        except FileNotFoundError:
            return None
        except OSError as error:
            self._report("is not used", error)
            return None
        return content if checksum == _checksum(key, content) else None

    def write(self, key: str, content: bytes) -> None:
        path = self.directory / key
        try:
            # What root compiles, as while an image is built, is for whichever user then runs it.
            is_shared = sys.platform == "win32" or os.geteuid() == _ROOT
            self.directory.mkdir(mode=0o755 if is_shared else 0o700, parents=True, exist_ok=True)
            _check_trust(self.directory, self.directory.stat())
            self._make_room()
            path.unlink(missing_ok=True)
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
                file.write(_checksum(key, content) + content)
        except FileExistsError as error:
            # Unless a file is in the folder's place, another process is writing the same kernel.
            if not self.directory.is_dir():
                self._report("cannot be made", error)
        except OSError as error:
            self._report("cannot take new kernels", error)

    def _make_room(self) -> None:
        files = list(os.scandir(self.directory))
        if len(files) >= self.most_files:
            # Another process may be making room too.
            with suppress(FileNotFoundError):
                files.sort(key=lambda file: file.stat().st_mtime_ns)
                for file in files[: len(files) - self.most_files // 2]:
                    os.unlink(file)

    def _report(self, trouble: str, error: OSError) -> None:
        if self.directory not in _reported:
            _reported.add(self.directory)
            logger.warning(
                "the kernel cache %r %s, so each process compiles again: %s. MINDRT_CACHE_DIR names another folder.",
                str(self.directory),
                trouble,
                error,
            )


def _check_trust(path: Path, status: os.stat_result) -> None:
    """These files are run as code, so nobody but this user and root may be able to write them.

    Windows keeps that in access lists, which are not read here: a user's own cache folder is private there.
    """
    if sys.platform != "win32":
        if status.st_uid not in (os.geteuid(), _ROOT):
            raise PermissionError(f"{path.name!r} belongs to user {status.st_uid}, who is neither this user nor root")
        if status.st_mode & 0o022:
            raise PermissionError(f"other users can write to {path.name!r} (its mode is {status.st_mode & 0o777:o})")


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
