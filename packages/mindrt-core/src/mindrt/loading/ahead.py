"""Fills a folder ahead of time, for this machine or for others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from mindrt.hooks.setup import Setup
from mindrt.loading.builds import PLAIN, ModelCompiler, Variant, read_source
from mindrt.loading.cached import CachedModel, folder_at
from mindrt.options import Options
from mindrt.program.folder import Saved
from mindrt.program.table import Program


def compile_ahead(source: object, options: Options, folder: Path, targets: Sequence[str | None]) -> list[Saved]:
    """An entry for each target, where None is this machine's. Unlike `load`, it raises if one cannot be saved.

    Each gets the any-type variants that runs on this machine have left in the folder. A decoder gets a second
    entry, for runs with a state.
    """
    setups = [Setup(options, target) for target in targets]
    here = CachedModel(source, Setup(options), folder_at(folder)).open()
    return [entry for setup in setups for entry in _compile_for(source, setup, folder, here and here.program)]


def _compile_for(source: object, setup: Setup, folder: Path, like: Program | None) -> Iterator[Saved]:
    cached = CachedModel(source, setup, folder_at(folder))
    compiler = ModelCompiler(setup, partial(cached.read_source, partial(read_source, setup)))
    signature, program, _ = compiler.compile_call(PLAIN, like)
    yield cached.save(signature, program)
    if caches := frozenset(cache.input for cache in signature.caches):
        signature, program, _ = compiler.compile_call(Variant(in_rooms=caches), None)
        yield cached.for_rooms(caches).save(signature, program)
