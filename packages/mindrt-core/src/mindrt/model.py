"""`load`, and the Model that it returns."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Unpack

from mindrt.actors.actor_set import ActorSet
from mindrt.actors.context import OpContext
from mindrt.caching import OnceCache
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError, MindrtError, OverloadedError, RunError
from mindrt.hooks.devices import DeviceStatus, list_devices
from mindrt.hooks.observer import Observer, check_observers
from mindrt.hooks.registry import Registry
from mindrt.hooks.setup import Setup
from mindrt.ir import printable
from mindrt.ir.signature import Signature, TensorType
from mindrt.loading.builds import PLAIN, Build, ModelCompiler, Variant
from mindrt.options import OptionKeywords, Options
from mindrt.serving.direct import ShortWay
from mindrt.serving.feeds import detached, overridden_by, to_device, unknown_name
from mindrt.serving.pending import Pending
from mindrt.serving.runner import Result, Runner, Stats

if TYPE_CHECKING:
    from concurrent.futures import Future

    from mindrt.hooks.records import Source
    from mindrt.program.report import Report
    from mindrt.program.table import Program
    from mindrt.serving.state import State
    from mindrt.serving.turn import Turn

Results: TypeAlias = dict[str, Any]
"""Arrays or Tensors, as the run's `to_host` decides."""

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
    return Model(None, settings, ModelCompiler.of(settings, source))


def devices() -> list[DeviceStatus]:
    """Every registered device, and for one that cannot be used the reason."""
    return list_devices(Registry())


class _Served:
    """A build, and the actors and the short way for each list of outputs that runs have asked of it."""

    def __init__(self, build: Build, compiler: ModelCompiler, runner: Runner) -> None:
        self.build = build
        self.successor = OnceCache[_Served](1)
        """For a build from a folder, the one that was compiled when it lacked an any-type variant."""
        self._compiler = compiler
        self._runner = runner
        self._all_outputs = tuple(build.signature.outputs)
        self._subsets = OnceCache[tuple[ActorSet, ShortWay | None]](_MOST_OUTPUT_LISTS)
        self.direct = runner.direct_runs(build.actors, list(build.signature.inputs), self._all_outputs)

    def actors_for(self, outputs: tuple[str, ...], context: OpContext) -> ActorSet:
        if outputs == self._all_outputs:
            return self.build.actors
        return self._subsets.get(outputs, partial(self._select, outputs), context.check)[0]

    def direct_for(self, outputs: object) -> ShortWay | None:
        """Only for a list of names that a run has had."""
        if not isinstance(outputs, list | tuple) or {*map(type, outputs)} != {str}:
            return None
        names = tuple(outputs)
        if names == self._all_outputs:
            return self.direct
        known = self._subsets.peek(names)
        return known and known[1]

    def _select(self, outputs: tuple[str, ...]) -> tuple[ActorSet, ShortWay | None]:
        actors = self._compiler.select_outputs(self.build, outputs)
        return actors, self._runner.direct_runs(actors, list(self.build.signature.inputs), outputs)


class _Request(NamedTuple):
    """A run's arguments, checked."""

    variant: Variant
    feeds: Mapping[str, object]
    outputs: tuple[str, ...]
    observers: Sequence[Observer]
    to_host: bool
    turn: Turn | None


class Model:
    """A compiled model. It is thread-safe, picklable, usable after `fork` on the CPU, and a context manager."""

    def __init__(self, source: Source | None, options: Options, compiler: ModelCompiler | None = None) -> None:
        """From what a front end has opened. `load` passes a `compiler` instead, which opens that only if it must."""
        if compiler is None:
            assert source is not None
            compiler = ModelCompiler(Setup(options), lambda: source)
        self._compiler: ModelCompiler | None = compiler
        self._options = options
        self._runner = Runner(compiler.setup)
        self._pending = Pending(options.max_pending)
        self._variants = OnceCache[_Served](_MOST_VARIANTS)
        self._main: _Served | None = _Served(compiler.first_build(), compiler, self._runner)
        self._signature = self._main.build.signature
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

    @property
    def signature(self) -> Signature:
        """The inputs, outputs and metadata, with the rest of what the model says of itself."""
        return self._signature

    @property
    def options(self) -> Options:
        return self._options

    @property
    def source(self) -> Source:
        """The model as its front end holds it. If the program came from a folder, this reads the model's file."""
        return self._open_compiler().source

    def new_state(self, follows: Mapping[str, str], initial: Mapping[str, object] | None = None) -> State:
        """Tensors that stay on the device between runs. `follows` gives for an input the output that is its next value.

        `initial` has the first values. An input of a fixed shape that it leaves out starts as zeros.
        """
        from mindrt.serving.state import Carrying, State

        build = self._served().build
        carrying = Carrying(self._runner, build.signature, build.program, follows, {} if initial is None else initial)
        if carrying.in_rooms:
            variant = Variant(in_rooms=carrying.in_rooms)
            self._variants.get(variant, partial(self._compile, variant))
        return State(carrying, carrying.initial)

    def run(
        self,
        feeds: Mapping[str, object],
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        to_host: bool = True,
        observers: Iterable[Observer] = (),
        state: State | None = None,
    ) -> Results:
        """Run on this thread. The results are NumPy arrays, or with `to_host=False` Tensors on the device.

        What a `state` carries is neither fed nor returned. It changes only if the run succeeds.
        """
        if state is not None:
            turn = self._turn_on(state)
            try:
                turn.begin()
                is_plain = outputs is None and timeout is None and to_host and not observers
                direct = self._served().direct if is_plain else None
                results = turn.run_directly(direct, feeds) if direct else None
                if results is None:
                    request = self._request(feeds, outputs, observers, to_host, turn)
                    results = self._serve(request, self._runner.open(timeout))
                turn.commit()
                return results
            finally:
                turn.end()
        if timeout is None and to_host and not observers and (main := self._main):
            direct = main.direct if outputs is None else main.direct_for(outputs)
            if direct and (answer := direct.run(feeds)):
                return answer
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
        state: State | None = None,
    ) -> Future[Results]:
        """Like `run`, on a worker thread. It never blocks: past `max_pending` it raises `OverloadedError`.

        Host feeds are copied. The timeout includes the wait in the queue, and `cancel()` also stops a run under way.
        """
        from mindrt.serving.submission import SubmittedRun

        self._served()
        context = self._runner.open(timeout)
        turn = None if state is None else self._turn_on(state)
        future = SubmittedRun(context, self._pending, turn)
        try:
            if turn:
                turn.begin()
            request = self._request(feeds, outputs, observers, to_host, turn)
            request = request._replace(feeds={name: detached(name, feed) for name, feed in feeds.items()})
            future.enqueue(partial(self._serve, request, context))
        except BaseException as error:
            future.fail(error)
            if isinstance(error, OverloadedError) or not isinstance(error, MindrtError):
                raise
        return future

    def explain(self) -> str:
        """Each kernel: its nodes, its device and layout, and why anything fell back."""
        return str(self.report())

    def report(self) -> Report:
        """What `explain` says, as frozen dataclasses."""
        from mindrt.program.report import Report, report_graph

        build = self._served().build
        graph = report_graph(build.program)
        title = "with a state, whose caches are extended in place:"
        with_state = (report_graph(it.build.program, title) for key, it in self._variants.items() if key.in_rooms)
        note = self._open_compiler().note
        return Report(build.signature, graph, build.built is None, note, build.program.padding, tuple(with_state))

    def stats(self) -> Stats:
        return self._runner.stats()

    def trim(self) -> None:
        """Give back the memory that is kept for later runs."""
        self._runner.trim()

    def close(self) -> None:
        """Cancel the submitted runs, and let go of the weights. A `run` under way on another thread finishes."""
        if self._main is None:
            return
        self._main = self._compiler = None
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
        """A pickle holds the model itself, and so names no folder."""
        options = {name: setting for name, setting in vars(self._options).items() if name != "cache"}
        return _unpickle, (self.source, options)

    def __repr__(self) -> str:
        return printable(f"<Model on {self._options.device}: {self.inputs} -> {self.outputs}>")

    def _run_in_order(self, feeds: Sequence[object], *, to_host: bool = True) -> list[Result]:
        """`run` without names, for callers that have hundreds of inputs and know their order."""
        build = self._served().build
        context = self._runner.open()
        return self._runner.run(context, lambda _: (build.actors, self._upload(build, feeds)), (), to_host)

    def _served(self) -> _Served:
        if self._main is None:
            raise RunError(_CLOSED)
        return self._main

    def _open_compiler(self) -> ModelCompiler:
        if self._compiler is None:
            raise RunError(_CLOSED)
        return self._compiler

    def _turn_on(self, state: State) -> Turn:
        from mindrt.serving.turn import Turn

        return Turn(state, self._runner)

    def _request(
        self,
        feeds: Mapping[str, object],
        outputs: Sequence[str] | None,
        observers: Iterable[Observer],
        to_host: bool,
        turn: Turn | None = None,
    ) -> _Request:
        signature = self._signature
        variant = PLAIN
        given = turn.joined(feeds) if turn else feeds
        if type(given) is not dict or given.keys() != signature.inputs.keys():
            variant = Variant(overridden_by(given, signature))
        if watching := check_observers(observers):
            variant = variant._replace(unfused=self._runner.must_unfuse(watching))
        names = self._all_outputs if outputs is None else _check_outputs(outputs, signature)
        if turn and outputs is None:
            names = turn.carrying.returned
        return _Request(variant, feeds, names, watching, to_host, turn)

    def _serve(self, request: _Request, context: OpContext) -> dict[str, Result]:
        compiler = self._open_compiler()
        main = self._served()

        def choose(variant: Variant, must_compile: bool) -> _Served:
            nonlocal main
            if must_compile:
                main = main.successor.get(None, partial(self._replace, main), context.check)
            if variant == PLAIN:
                return main
            return self._variants.get(variant, partial(self._compile, variant), context.check)

        def start(must_compile: bool) -> tuple[ActorSet, list[DeviceTensor]]:
            served = choose(request.variant, must_compile)
            feeds = [request.feeds.get(name) for name in served.build.signature.inputs]
            return served.actors_for(request.outputs, context), self._upload(served.build, feeds)

        def choose_for_state(
            in_rooms: frozenset[str], outputs: tuple[str, ...], must_compile: bool
        ) -> tuple[Signature, ActorSet]:
            served = choose(request.variant._replace(in_rooms=in_rooms), must_compile)
            return served.build.signature, served.actors_for(outputs, context)

        if request.turn:
            from mindrt.serving.turn import Order

            order = Order(request.feeds, request.outputs, request.observers, request.to_host, request.variant != PLAIN)
            results = request.turn.run(order, choose_for_state, context)
        else:
            results = self._runner.run(context, start, request.observers, request.to_host)
        compiler.keep(main.build)
        return dict(zip(request.outputs, results, strict=True))

    def _upload(self, build: Build, feeds: Sequence[object]) -> list[DeviceTensor]:
        setup = self._runner.setup
        inputs = zip(build.signature.inputs.items(), feeds, build.program.input_devices, strict=True)
        return [to_device(name, feed, type, setup.devices[to], setup.device) for (name, type), feed, to in inputs]

    def _compile(self, variant: Variant, like: Program | None = None) -> _Served:
        compiler = self._open_compiler()
        return _Served(compiler.compile(variant, like), compiler, self._runner)

    def _replace(self, saved: _Served) -> _Served:
        """A saved template has lost its graph, so one more variant takes a compilation of the whole."""
        compiled = self._compile(PLAIN, saved.build.program)
        if self._main is saved:
            self._main = compiled
        return compiled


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
