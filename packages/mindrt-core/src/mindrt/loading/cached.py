"""One model's entry in the folder that `cache` names."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from copy import copy
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from mindrt.errors import ModelError, UnsupportedError
from mindrt.hooks.setup import Setup
from mindrt.ir.signature import Signature
from mindrt.loading.identity import Content, digest_settings, digest_software
from mindrt.program.digests import Digesting, digest_text
from mindrt.program.folder import ProgramFolder, Saved
from mindrt.program.saving import archiver_of
from mindrt.program.table import Program

if TYPE_CHECKING:
    from mindrt.hooks.records import Source


def folder_at(path: str | os.PathLike[str]) -> ProgramFolder:
    return ProgramFolder(Path(os.fsdecode(path)).expanduser().absolute(), digest_software())


class CachedModel:
    """Making one reads all of the model's file, or raises `UnsupportedError` to say why nothing can be kept."""

    def __init__(self, source: object, setup: Setup, folder: ProgramFolder, begun: Digesting | None = None) -> None:
        self.folder = folder
        self._setup = setup
        self._archiver = archiver_of(setup.device)
        settings = digest_settings(setup)
        self._content = Content.of(source, begun)
        self._identity = digest_text(self._content.digest, settings)
        self._external: Mapping[str, str] | None = None
        """The digests of the external data of the program that has been opened or compiled."""

    def for_rooms(self, caches: Collection[str]) -> CachedModel:
        """The entry of the same model's program that extends these caches in place."""
        entry = copy(self)
        entry._identity = digest_text(self._identity, sorted(caches))
        return entry

    def open(self) -> Saved | None:
        """The best entry that this machine can run."""
        digest_external = cache(self._content.digest_external)
        saved = self.folder.open(self._identity, self._archiver.runnable, digest_external, self._setup.devices)
        if saved:
            self._external = saved.external
        return saved

    def read_source(self, read: Callable[[object], Source]) -> Source:
        """The model through a front end. It must be what has been digested, or it would be taken for another."""
        content = self._content
        source = read(content.source)
        files: Mapping[str, os.stat_result] | None = getattr(source, "external_files", None)
        external = {location: content.digest_external(location) or "" for location in files or ()}
        is_as_read = all(content.is_unchanged(location, status) for location, status in (files or {}).items())
        if not (is_as_read and content.is_current() and self._external in (None, external)):
            raise ModelError(
                f"{str(content.path)!r} or its external data has changed since it was loaded. Load it again."
            )
        self._external = None if files is None else external
        return source

    def save(self, signature: Signature, program: Program) -> Saved:
        if self._external is None:
            raise UnsupportedError("the model's front end does not say which `external_files` it reads.")
        return self.folder.save(self._identity, self._archiver.target, self._external, signature, program)
