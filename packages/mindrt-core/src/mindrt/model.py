"""`load`, and the Model that it returns."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Unpack

from mindrt.actors.actor_set import ActorSet
from mindrt.actors.context import OpContext
from mindrt.actors.factory import Program
from mindrt.caching import OnceCache
from mindrt.compiler.pipeline import Compiler
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError, MindrtError, ModelError, OverloadedError, RunError
from mindrt.hooks.devices import DeviceStatus, list_devices
from mindrt.hooks.observer import Observer, check_observers
from mindrt.hooks.records import ImportContext, Source
from mindrt.hooks.registry import Registry
from mindrt.ir import printable
from mindrt.ir.signature import Signature, TensorType
from mindrt.options import OptionKeywords, Options
from mindrt.serving.feeds import detached, overridden_by, to_device, unknown_name
from mindrt.serving.runner import Result, Runner, Stats
from mindrt.serving.submission import Pending, Results, SubmittedRun

_MOST_VARIANTS = 4
"""Other builds of the whole graph that a Model keeps. Each holds weights of its own."""
_MOST_OUTPUT_LISTS = 32
_CLOSED = "the Model has been closed. Load it again."


def load(source: object, **options: Unpack[OptionKeywords]) -> Model:
    """Compile a model, once for all shapes.

    `source` is an ONNX file (a path, its bytes, a `ModelProto` or `hf://org/repo[@revision]/file`), a Torch
    `ExportedProgram`, or whatever a plugin's front end reads. The options are the fields of `Options`.
    """
    settings = Options.from_keywords(**options)
    compiler = Compiler(Registry(settings.plugins), settings)
    for front_end in compiler.registry.front_ends:
        if opened := front_end.open(source, settings):
            return Model(opened, settings, compiler)
    raise ModelError(f"cannot load a {type(source).__name__}. Pass a path, bytes, a ModelProto or an ExportedProgram.")


def devices() -> list[DeviceStatus]:
    """Every registered device, and for one that cannot be used the reason."""
    return list_devices(Registry())


class _Variant(NamedTuple):
    """Why a run may need another build of the graph than the one made at load."""

    overridden: frozenset[str] = frozenset()
    unfused: bool = False


_PLAIN = _Variant()


@dataclass(frozen=True)
class _Build:
    signature: Signature
    program: Program
    actors: ActorSet
    compiler: Compiler
    subsets: OnceCache[ActorSet]

    def actors_for(self, outputs: Sequence[str]) -> ActorSet:
        positions = {name: position for position, name in enumerate(self.signature.outputs)}
        return self.compiler.schedule(self.program, [positions[name] for name in outputs])


@dataclass(slots=True)
class _Request:
    """A run's arguments, checked."""

    variant: _Variant
    feeds: Mapping[str, object]
    outputs: tuple[str, ...]
    observers: Sequence[Observer]
    to_host: bool


class Model:
    """A compiled model. It is thread-safe, picklable, usable after `fork` on the CPU, and a context manager."""

    def __init__(self, source: Source, options: Options, compiler: Compiler | None = None) -> None:
        self._source: Source | None = source
        self._options = options
        self._runner = Runner(compiler or Compiler(Registry(options.plugins), options))
        self._pending = Pending(options.max_pending)
        self._variants = OnceCache[_Build](_MOST_VARIANTS)
        self._main: _Build | None = self._build(_PLAIN)
        self._signature = self._main.signature
        self._all_outputs = tuple(self._signature.outputs)

    @property
    def inputs(self) -> dict[str, TensorType]:
        return dict(self._signature.inputs)

    @property
    def outputs(self) -> dict[str, TensorType]:
        return dict(self._signature.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._signature.metadata)

    def run(
        self,
        feeds: Mapping[str, object],
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        to_host: bool = True,
        observers: Iterable[Observer] = (),
    ) -> Results:
        """Run on this thread. The results are NumPy arrays, or with `to_host=False` Tensors on the device."""
        request = self._request(feeds, outputs, observers, to_host)
        return self._serve(request, self._runner.open(timeout))

    def submit(
        self,
        feeds: Mapping[str, object],
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        to_host: bool = True,
        observers: Iterable[Observer] = (),
    ) -> Future[Results]:
        """Like `run`, on a worker thread. It never blocks: past `max_pending` it raises `OverloadedError`.

        Host feeds are copied. The timeout includes the wait in the queue, and `cancel()` also stops a run under way.
        """
        self._built()
        context = self._runner.open(timeout)
        future = SubmittedRun(context, self._pending)
        try:
            request = self._request(feeds, outputs, observers, to_host)
            request = replace(request, feeds={name: detached(name, feed) for name, feed in feeds.items()})
            future.enqueue(partial(self._serve, request, context))
        except BaseException as error:
            future.fail(error)
            if isinstance(error, OverloadedError) or not isinstance(error, MindrtError):
                raise
        return future

    def explain(self) -> str:
        """Each kernel: its nodes, its device and layout, and why anything fell back."""
        sides = (("input", self._signature.inputs), ("output", self._signature.outputs))
        heading = [f"{side} {name!r}: {type}" for side, types in sides for name, type in types.items()]
        return "\n".join(map(printable, [*heading, *self._built().actors.describe()]))

    def stats(self) -> Stats:
        return self._runner.stats()

    def trim(self) -> None:
        """Give back the memory that is kept for later runs."""
        self._runner.trim()

    def close(self) -> None:
        """Cancel the submitted runs, and let go of the weights. A `run` under way on another thread finishes."""
        if self._main is None:
            return
        self._main = self._source = None
        self._pending.cancel_all()
        self._variants = OnceCache(_MOST_VARIANTS)
        # Graphs and actors are full of cycles, so their weights would otherwise stay for an unknown time.
        gc.collect()
        self.trim()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        self._built()
        return _unpickle, (self._source, vars(self._options))

    def __repr__(self) -> str:
        return printable(f"<Model on {self._options.device}: {self.inputs} -> {self.outputs}>")

    def _run_in_order(self, feeds: Sequence[object], *, to_host: bool = True) -> list[Result]:
        """`run` without names, for callers that have hundreds of inputs and know their order."""
        build, context = self._built(), self._runner.open()
        return self._runner.run(context, lambda: (build.actors, self._upload(build, feeds)), (), to_host)

    def _built(self) -> _Build:
        if self._main is None:
            raise RunError(_CLOSED)
        return self._main

    def _request(
        self, feeds: Mapping[str, object], outputs: Sequence[str] | None, observers: Iterable[Observer], to_host: bool
    ) -> _Request:
        signature, variant = self._signature, _PLAIN
        if type(feeds) is not dict or feeds.keys() != signature.inputs.keys():
            variant = _Variant(overridden_by(feeds, signature))
        if watching := check_observers(observers):
            variant = variant._replace(unfused=self._runner.must_unfuse(watching))
        names = self._all_outputs if outputs is None else _check_outputs(outputs, signature)
        return _Request(variant, feeds, names, watching, to_host)

    def _serve(self, request: _Request, context: OpContext) -> dict[str, Result]:
        def start() -> tuple[ActorSet, list[DeviceTensor]]:
            build = self._built()
            if request.variant != _PLAIN:
                build = self._variants.get(request.variant, partial(self._build, request.variant), context.check)
            actors = build.actors
            if request.outputs != self._all_outputs:
                actors = build.subsets.get(request.outputs, partial(build.actors_for, request.outputs), context.check)
            return actors, self._upload(build, [request.feeds[name] for name in build.signature.inputs])

        results = self._runner.run(context, start, request.observers, request.to_host)
        return dict(zip(request.outputs, results, strict=True))

    def _upload(self, build: _Build, feeds: Sequence[object]) -> list[DeviceTensor]:
        inputs = zip(build.signature.inputs.items(), feeds, build.program.input_devices, strict=True)
        return [to_device(name, feed, type, device, build.compiler.device) for (name, type), feed, device in inputs]

    def _build(self, variant: _Variant) -> _Build:
        compiler = self._runner.compiler_for(variant.unfused)
        context = ImportContext(compiler.options, compiler.folder, compiler.registry.operators, variant.overridden)
        if self._source is None:
            raise RunError(_CLOSED)
        try:
            graph, signature = self._source.build(context)
            program = compiler.compile(graph, consume=True, outermost=True)
            return _Build(signature, program, compiler.schedule(program), compiler, OnceCache(_MOST_OUTPUT_LISTS))
        except RecursionError:
            raise ModelError("the model's graphs or size expressions are nested too deeply to compile.") from None


def _unpickle(source: Source, options: OptionKeywords) -> Model:
    """Stored pickles name this function, so it keeps its place and its arguments."""
    return Model(source, Options(**options))


def _check_outputs(outputs: Sequence[str], signature: Signature) -> tuple[str, ...]:
    if isinstance(outputs, str) or not isinstance(outputs, Iterable):
        raise InputError(f"outputs must be a list of names, not {outputs!r}.")
    names = tuple(outputs)
    for name in names:
        if not isinstance(name, str) or name not in signature.outputs:
            raise InputError(unknown_name("output", name, signature.outputs))
    return tuple(dict.fromkeys(names))
