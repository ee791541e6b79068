"""A Model's programs: opened from its folder, or else compiled. Only then is the compiler imported."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from mindrt.actors.actor_set import ActorSet
from mindrt.actors.linking import link
from mindrt.caching import OnceCache
from mindrt.errors import ModelError, UnsupportedError
from mindrt.hooks.setup import Setup
from mindrt.ir.signature import Signature
from mindrt.options import Options
from mindrt.program.table import Program

if TYPE_CHECKING:
    from mindrt.compiler.building import BuiltGraph
    from mindrt.hooks.records import Source
    from mindrt.loading.cached import CachedModel


class Variant(NamedTuple):
    """Why a run may need another build of the graph than the one made at load."""

    overridden: frozenset[str] = frozenset()
    unfused: bool = False
    in_rooms: frozenset[str] = frozenset()
    """The caches that a state extends in place."""


PLAIN = Variant()


class Build(NamedTuple):
    signature: Signature
    actors: ActorSet
    built: BuiltGraph | None
    """None for a program that was opened from a folder."""

    @property
    def program(self) -> Program:
        return self.actors.program


def read_source(setup: Setup, source: object) -> Source:
    for front_end in setup.registry.front_ends:
        if opened := front_end.open(source, setup.options):
            return opened
    raise ModelError(f"cannot load a {type(source).__name__}. Pass a path, bytes, a ModelProto or an ExportedProgram.")


class ModelCompiler:
    """Any thread may use it."""

    def __init__(
        self, setup: Setup, read: Callable[[], Source], cached: CachedModel | None = None, note: str = ""
    ) -> None:
        self.setup = setup
        self.note = note
        """What became of `cache`, for `explain()`."""
        self._read = read
        self._source = OnceCache["Source"](1)
        self._cached = cached
        self._saved_programs = 0
        self._builds_seen = 0

    @staticmethod
    def of(options: Options, source: object) -> ModelCompiler:
        """For what was passed to `load`."""
        if (folder := options.cache_folder) is None:
            setup = Setup(options)
            return ModelCompiler(setup, partial(read_source, setup, source))
        from mindrt.program.digests import digest_ahead

        # Finding the plugins and importing the rest take one core about as long as a model of 100 MB takes another.
        with digest_ahead(source) as begun:
            from mindrt.loading.cached import CachedModel, folder_at

            setup = Setup(options)
            read = partial(read_source, setup)
            try:
                cached = CachedModel(source, setup, folder_at(folder), begun)
            except UnsupportedError as reason:
                return ModelCompiler(setup, partial(read, source), note=f"compiled at every load, since {reason}")
        return ModelCompiler(setup, partial(cached.read_source, read), cached)

    @property
    def source(self) -> Source:
        return self._source.get(None, self._read_once)

    def first_build(self) -> Build:
        if self._cached and (saved := self._cached.open()):
            self.note = f"opened {saved.path}"
            return Build(saved.signature, link(saved.program), None)
        build = self.compile(PLAIN)
        self.keep(build)
        return build

    def compile(self, variant: Variant, like: Program | None = None) -> Build:
        entry = self._cached.for_rooms(variant.in_rooms) if self._cached and variant.in_rooms else None
        if entry and (saved := entry.open()):
            return Build(saved.signature, link(saved.program), None)
        signature, program, built = self.compile_call(variant, like)
        if self._cached and variant.in_rooms:
            # Saving the plain build has said why the folder takes nothing, if it does not.
            with suppress(UnsupportedError, OSError):
                self._cached.for_rooms(variant.in_rooms).save(signature, program)
        return Build(signature, link(program), built)

    def compile_call(self, variant: Variant, like: Program | None) -> tuple[Signature, Program, BuiltGraph]:
        """From the source. It gets the any-type variants that the program `like` has."""
        from mindrt.compiler.caches import with_caches
        from mindrt.compiler.pipeline import Compiler
        from mindrt.compiler.templates import specialise_like
        from mindrt.hooks.records import ImportContext

        compiler = Compiler(self.setup, unfused=variant.unfused)
        context = ImportContext(compiler.options, compiler.folder, self.setup.registry.operators, variant.overridden)
        try:
            graph, signature = self.source.build(context)
            graph, signature = with_caches(graph, signature, variant.in_rooms, self.setup.device, compiler.folder)
            built = compiler.compile(graph, consume=True, outermost=True)
            program = compiler.tabulate(built)
            if like:
                specialise_like(program, like)
            return signature, program, built
        except RecursionError:
            raise ModelError("the model's graphs are nested too deeply to compile.") from None

    def select_outputs(self, build: Build, names: Sequence[str]) -> ActorSet:
        """The actors for some of a build's outputs. They share its kernels."""
        from mindrt.compiler.stretches import GraphIndex, select_outputs

        self.setup.counters.graph_builds += 1
        positions = {name: position for position, name in enumerate(build.signature.outputs)}
        index = build.built.index if build.built else GraphIndex.outline(build.program)
        return link(select_outputs(build.program, [positions[name] for name in names], index))

    def keep(self, build: Build) -> None:
        """Save the plain build, if it has compiled anything since it was last saved. A failure only costs time."""
        builds = self.setup.counters.graph_builds
        if self._cached is None or build.built is None or builds == self._builds_seen:
            return
        self._builds_seen = builds
        if (programs := len(build.program.family())) == self._saved_programs:
            return
        self._saved_programs = programs
        try:
            self.note = f"compiled, and saved as {self._cached.save(build.signature, build.program).path}"
        except UnsupportedError as reason:
            self.note = f"compiled at every load, since {reason}"
        except OSError as error:
            self.note = f"compiled, but {str(self._cached.folder.path)!r} cannot be written to: {error.strerror}."
            self._cached = None
            warnings.warn(f"the model was {self.note}", RuntimeWarning, stacklevel=2)

    def _read_once(self) -> Source:
        source = self._read()
        # The way to read it may hold all its bytes.
        self._read = lambda: source
        return source
