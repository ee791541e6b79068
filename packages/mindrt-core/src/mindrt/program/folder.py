"""A folder of compiled programs, which is to models what `__pycache__` is to Python's source.

An entry is called `<key>-<external data>.<target>.mindrt`. The key stands for the model's file, the options and the
software. Nothing is ever changed in place, so the folder needs no lock, and may be moved or made read-only.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mindrt.device.context import DeviceContext
from mindrt.errors import DeviceError
from mindrt.ir.signature import Signature
from mindrt.program.digests import digest_text
from mindrt.program.encoding import Encoder
from mindrt.program.entry import DRAFT_SUFFIX, Damaged, Entry, Header, write_entry
from mindrt.program.saving import forms_for, makers_for
from mindrt.program.table import Program

_NAME = re.compile(r"(?P<key>[0-9a-f]{32})-[0-9a-f]{32}\.(?P<target>[\w-]+)\.mindrt(?P<draft>\.\w+\.draft)?")
_DRAFT_SECONDS = 3600
"""How long after its last write a draft counts as a killed writer's."""


class Saved(NamedTuple):
    signature: Signature
    program: Program
    path: Path
    external: Mapping[str, str]


class ProgramFolder:
    def __init__(self, path: Path, software: str) -> None:
        self.path = path
        self._software = software

    def open(
        self,
        identity: str,
        targets: Iterable[str],
        digest_external: Callable[[str], str | None],
        devices: Mapping[str, DeviceContext],
    ) -> Saved | None:
        """The sound entry for the first of `targets` that has one, and whose external data is what it was."""
        key = self._key(identity)
        names = [name for name in self._names() if name["key"] == key and not name["draft"]]
        for target in map(_spelled, targets):
            for path in (self.path / name.string for name in names if name["target"] == target):
                with suppress(OSError, Damaged, DeviceError), Entry(path) as entry:
                    if all(digest_external(location) == it for location, it in entry.header.external.items()):
                        signature, program = entry.read(makers_for(devices))
                        return Saved(signature, program, path, entry.header.external)
        return None

    def save(
        self, identity: str, target: str, external: Mapping[str, str], signature: Signature, program: Program
    ) -> Saved:
        """Raises `UnsupportedError` if the program cannot be saved, and `OSError` if the folder does not take it."""
        encoder = Encoder(forms_for(program))
        name = f"{self._key(identity)}-{digest_text(sorted(external.items()))[:32]}.{_spelled(target)}.mindrt"
        self.path.mkdir(parents=True, exist_ok=True)
        self._remove(self._is_abandoned)
        write_entry(self.path / name, Header(name, self._software, external), encoder, (signature, program))
        return Saved(signature, program, self.path / name, external)

    def prune(self) -> list[Path]:
        """Remove what this software cannot use: other versions' entries, damaged ones, and killed writers' drafts."""
        return self._remove(lambda path: self._is_abandoned(path) or not self._is_usable(path))

    def _key(self, identity: str) -> str:
        return digest_text(self._software, identity)[:32]

    def _names(self) -> list[re.Match[str]]:
        """Those of its own files. Whatever else lies in the folder is left alone."""
        with suppress(OSError), os.scandir(self.path) as entries:
            return [name for entry in entries if (name := _NAME.fullmatch(entry.name)) and entry.is_file()]
        return []

    def _remove(self, is_unwanted: Callable[[Path], bool]) -> list[Path]:
        removed = []
        for path in (self.path / name.string for name in self._names()):
            # Another process may be removing it too.
            with suppress(FileNotFoundError):
                if is_unwanted(path):
                    path.unlink()
                    removed.append(path)
        return removed

    def _is_abandoned(self, path: Path) -> bool:
        return path.suffix == DRAFT_SUFFIX and time.time() - path.stat().st_mtime > _DRAFT_SECONDS

    def _is_usable(self, path: Path) -> bool:
        if path.suffix == DRAFT_SUFFIX:
            return True
        with suppress(Damaged), Entry(path) as entry:
            entry.verify()
            return entry.header.software == self._software
        return False


def _spelled(target: str) -> str:
    """A plugin's name for a target, as a part of a file's name."""
    return target if re.fullmatch(r"[a-z0-9_-]{1,64}", target) else digest_text(target)[:16]
