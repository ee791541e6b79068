"""One run from end to end: its context, its hooks and observers, and results that belong to the caller."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from mindrt.actors.actor_set import ActorSet
from mindrt.actors.context import OpContext
from mindrt.actors.single_launch import SingleLaunch
from mindrt.actors.system import drive
from mindrt.device.blame import blame, raise_blamed
from mindrt.device.memory import MemoryPool
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError, OutOfMemoryError
from mindrt.hooks.observer import Observer
from mindrt.hooks.setup import Setup
from mindrt.ir import Array
from mindrt.ir.dtypes import BOX, content_of
from mindrt.program.table import NotSaved
from mindrt.serving.direct import DirectRuns, ShortWay
from mindrt.serving.tensor import Tensor

Result: TypeAlias = Array | Tensor
HandedT = TypeVar("HandedT")
Start: TypeAlias = Callable[[bool], tuple[ActorSet, list[DeviceTensor]]]
"""Uploads a run's feeds, and gives the actors that they are for.

It is called again with True if those came from a folder and lacked a variant. It must then give some that can compile.
"""


@dataclass(frozen=True)
class Stats:
    """Totals since the Model was loaded."""

    compiles: int = 0
    """Graph builds, and the kernels that its devices have compiled."""
    launches: int = 0
    """Kernels that have run, whether alone or within a recorded launch."""
    bytes_held: int = 0
    """Memory for runs: that of those under way, and arenas kept for the next. Weights do not count."""
    cache_hits: int = 0
    """How often a stretch met a shape that it had a plan for."""
    cache_misses: int = 0
    captures: int = 0
    """CUDA graphs, or whatever else a device captures."""


class Division(NamedTuple):
    """Who gets which of a run's outputs, by their places."""

    returned: Sequence[int]
    kept: Sequence[int]
    rooms: Container[int]
    """Those of the kept that are the state's own buffers."""


class Runner:
    """Runs actor sets on the devices of one `Setup`, over one memory pool."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.pool = MemoryPool(setup.options.memory_limit)
        self._devices = tuple(setup.devices.values())
        self._memory_errors: tuple[type[Exception], ...] = (MemoryError, *setup.device.memory_errors)
        self._is_watched = setup.registry.watches_runs

    def must_unfuse(self, observers: Sequence[Observer]) -> bool:
        """Whether a run needs another build than the ordinary one, to show these observers every node."""
        return self.setup.fuses and any(observer.unfused for observer in observers)

    def direct_runs(self, actors: ActorSet, inputs: Sequence[str], outputs: Sequence[str]) -> ShortWay | None:
        """The short way for repeated runs of these actors, if nothing here has to see each run."""
        if self._is_watched or self.pool.limit is not None:
            return None
        if (single := SingleLaunch.of(actors)) and DirectRuns.suits(single):
            return DirectRuns(single, inputs, outputs, self.setup, self.pool)
        program = actors.program
        if any(type and type.dtype.hasobject for type in program.types_of((*program.inputs, *program.outputs))):
            from mindrt.serving.straight import StraightRuns

            if StraightRuns.suits(actors):
                return StraightRuns(actors, inputs, outputs, self.setup, self.pool)
        return None

    def open(self, timeout: float | None = None) -> OpContext:
        """Begin a run on the calling thread. Its clock starts now."""
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise InputError(f"timeout must be None or a number of seconds that is not negative, not {timeout!r}.")
        seconds = None if timeout is None or timeout > sys.float_info.max else float(timeout)
        context = OpContext(self.pool, self.setup.counters, self._devices, self.setup.options.threads, seconds)
        self.setup.device.begin(context)
        return context

    def run(
        self, context: OpContext, start: Start, observers: Sequence[Observer] = (), to_host: bool = True
    ) -> list[Result]:
        return self._run(context, start, observers, self._hand_over, to_host)

    def run_and_keep(
        self,
        context: OpContext,
        start: Start,
        observers: Sequence[Observer],
        to_host: bool,
        division: Division,
    ) -> tuple[list[Result], list[DeviceTensor]]:
        """The caller's results, and the tensors that a state keeps."""
        returned, kept, rooms = division

        def divide(
            tensors: Sequence[DeviceTensor], context: OpContext, to_host: bool
        ) -> tuple[list[Result], list[DeviceTensor]]:
            # What the caller is given may be changed, and so may a feed.
            theirs = {None, *(tensors[place].owner for place in returned)}
            own = [_own(tensors[place], tensors[place].owner in theirs and place not in rooms) for place in kept]
            self.setup.device.synchronize(context)
            return self._hand_over([tensors[place] for place in returned], context, to_host), own

        return self._run(context, start, observers, divide, to_host)

    def _run(
        self,
        context: OpContext,
        start: Start,
        observers: Sequence[Observer],
        hand_over: Callable[[Sequence[DeviceTensor], OpContext, bool], HandedT],
        to_host: bool,
    ) -> HandedT:
        try:
            if self._is_watched or observers:
                tensors = self._drive_observed(context, start, observers)
            else:
                tensors = _drive(context, start, *start(False))
            return hand_over(tensors, context, to_host)
        except self._memory_errors as error:
            raise OutOfMemoryError(f"there is no room for the run's inputs or results: {error}") from error
        finally:
            try:
                context.lease.close()
            except BaseException:
                context.lease.close()  # Ctrl-C cut the first call short
                raise

    def stats(self) -> Stats:
        counters = self.setup.counters
        return Stats(
            compiles=self.setup.compiles,
            launches=counters.launches,
            bytes_held=self.pool.settle() + sum(device.bytes_held for device in self._devices),
            cache_hits=counters.plan_lookups - counters.plans_made,
            cache_misses=counters.plans_made,
            captures=sum(device.captures for device in self._devices),
        )

    def trim(self) -> None:
        self.pool.trim()
        for device in self._devices:
            device.trim()

    def _drive_observed(self, context: OpContext, start: Start, observers: Sequence[Observer]) -> list[DeviceTensor]:
        actors, inputs = start(False)
        try:
            self._report_start(context, observers)
            return _drive(context, start, actors, inputs)
        finally:
            self._report_finish(context, observers)

    def _report_start(self, context: OpContext, observers: Sequence[Observer]) -> None:
        hook = self.setup.registry.hook
        try:
            hook.mindrt_run_started(context=context)
            for observer in observers:
                observer.mindrt_run_started(context)
            supplied = [observer.mindrt_kernel_callbacks(context) for observer in observers]
            context.callbacks = [*hook.mindrt_kernel_callbacks(context=context), *filter(None, supplied)]
        except Exception as error:
            context.set_failed(blame(error, "the start of the run", "an observer or a plugin"))
        if context.error:
            raise context.error

    def _report_finish(self, context: OpContext, observers: Sequence[Observer]) -> None:
        """In the reverse order of the start. Each hears of it, even if one before it raises."""
        try:
            with ExitStack() as calls:
                calls.callback(self.setup.registry.hook.mindrt_run_finished, context=context)
                for observer in observers:
                    calls.callback(observer.mindrt_run_finished, context)
        except Exception as error:
            raise_blamed(error, "the end of the run", "an observer or a plugin")

    def _hand_over(self, tensors: Sequence[DeviceTensor], context: OpContext, to_host: bool) -> list[Result]:
        """Results that share memory with no feed, no weight and no other result."""
        results: list[Result] = []
        taken: set[object] = {None}
        claims = []  # held so that the copies count against `memory_limit` together
        for tensor in tensors:
            shared = tensor.owner in taken
            taken.add(tensor.owner)
            if tensor.dtype is BOX:
                from mindrt.serving.containers import handed_over

                results.append(cast("Result", handed_over(content_of(tensor.download()), shared)))
                continue
            if not to_host:
                if tensor.device is not (home := self.setup.device.holder_of(tensor.dtype)):
                    tensor = DeviceTensor.upload(np.asarray(context.read(tensor), order="C"), home)
                array = tensor.device.copy(tensor.array) if shared else tensor.array
                results.append(Tensor._of(array, tensor.dtype, tensor.shape, tensor.device))
                continue
            array = tensor.download()
            if shared or not array.flags.carray:
                claims.append(context.lease.claim(array.nbytes))
                array = np.array(array, order="C")
            results.append(array)
        if not to_host:
            self.setup.device.synchronize(context)
        return results


def _own(tensor: DeviceTensor, shared: bool) -> DeviceTensor:
    array = tensor.device.copy(tensor.array) if shared else tensor.array
    return DeviceTensor(array, tensor.dtype, tensor.shape, tensor.device)


def _drive(context: OpContext, start: Start, actors: ActorSet, inputs: list[DeviceTensor]) -> list[DeviceTensor]:
    try:
        return drive(actors, context, inputs)
    except NotSaved:
        # A saved program calls no function of the user's, so nobody can tell that a part of it runs twice.
        context.restart()
    actors, inputs = start(True)
    return drive(actors, context, inputs)
