"""A repeated small run of a program that is one stretch of several launches, with no actor in between.

A classifier with labels is such a program: native code, then NumPy's kernels for the strings and the maps. On a single
row, the actors would cost several times what its kernels do.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from mindrt.actors.actor_set import ActorSet
from mindrt.actors.boundary import ExitActor
from mindrt.actors.kernels import KernelActor, KernelInferActor
from mindrt.device.control import RunControl
from mindrt.device.memory import Lease, MemoryPool
from mindrt.hooks.setup import Setup
from mindrt.ir import Array, dtypes
from mindrt.program.launching import Launcher, Resized
from mindrt.program.rows import RunKernel, Slot
from mindrt.serving.containers import handed_over

_MOST_SHAPES = 256
_MOST_BYTES = 1 << 20
"""Of all the tensors of a run, since none is freed before its end. A larger run does not notice the actors."""
_kind_of = attrgetter("__class__", "dtype", "shape")
_type_of = attrgetter("dtype", "shape")


class _Launch(NamedTuple):
    launcher: Launcher
    resized: Resized
    operands: Sequence[int]
    """Where its inputs are among the feeds, the weights and the results so far."""
    types: Sequence[object]


class StraightRuns:
    def __init__(
        self, actors: ActorSet, inputs: Sequence[str], outputs: Sequence[str], setup: Setup, pool: MemoryPool
    ) -> None:
        """For actors that it `suits`."""
        program = actors.program
        self._entry = actors.entry
        self._inferrers = [it for it in actors.actors if isinstance(it, KernelInferActor)]
        self._actor = next(it for it in actors.actors if isinstance(it, KernelActor) and it not in self._inferrers)
        self._inputs = tuple(inputs)
        self._dtypes = [type.dtype for type in program.types_of(program.inputs) if type]
        self._strings = [place for place, dtype in enumerate(self._dtypes) if dtype == dtypes.STRING]
        self._counters = setup.counters
        self._pool = pool
        self._control = RunControl(setup.options.threads)
        self._plans: dict[tuple[object, ...], Sequence[_Launch] | None] = {}
        """By the feeds' kinds. None for a kind that has come only once, and no steps for one that does not suit."""

        launchers = self._actor.route.launchers
        self._kernel_count = sum(launcher.kernel_count for launcher in launchers)
        self._weights = [None, *(weight.array for weight in program.weights.values())]
        made = [slot for launcher in launchers for slot in launcher.info.outputs]
        places = {slot: place for place, slot in enumerate((*program.inputs, None, *program.weights, *made))}
        self._operands = [
            [places[None if index in it.kernel.absorbed else slot] for index, slot in enumerate(it.info.inputs)]
            for it in launchers
        ]
        homes = _homes(launchers)
        unclaimed = {slot for slot in made if slot not in homes}
        self._results = []
        for name, slot in zip(outputs, program.outputs, strict=True):
            home = homes.get(slot, slot)
            self._results.append((name, places[slot], home not in unclaimed))
            unclaimed.discard(home)

    @staticmethod
    def suits(actors: ActorSet) -> bool:
        program = actors.program
        working = [it for it in actors.actors if not isinstance(it, KernelInferActor | ExitActor)]
        if len(working) != 1 or not isinstance(actor := working[0], KernelActor) or not actor.returns_outputs:
            return False
        device = actor.route.launchers[0].device
        takes = dtypes.NUMBERS | {dtypes.STRING}
        return (
            device.direct
            and {*program.input_devices, *(it.device.name for it in program.weights.values())} <= {device.name}
            and all(type and type.dtype in takes for type in program.types_of(program.inputs))
            and not any(launcher.info.defines for launcher in actor.route.launchers)
        )

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any] | None:
        """The results, or None to leave this run to the actors."""
        if type(feeds) is not dict or len(feeds) != len(self._inputs):
            return None
        try:
            arrays = [*map(feeds.__getitem__, self._inputs)]
            kinds = (*map(_kind_of, arrays),)
            steps = self._plans.get(kinds)
        except Exception:
            # A name is missing, or a feed is no array. The long way words that.
            return None
        if not (steps := self._plan(kinds, arrays) if steps is None else steps):
            return None
        for place in self._strings:
            if not {str}.issuperset(map(type, arrays[place].flat)):
                return None
        arrays += self._weights
        for step in steps:
            arrays += self._launch(step, [*map(arrays.__getitem__, step.operands)])
        self._counters.launches += self._kernel_count
        self._counters.plan_lookups += len(self._inferrers)

        results = {}
        for name, place, shared in self._results:
            array = arrays[place]
            if array.dtype is dtypes.BOX:
                results[name] = handed_over(dtypes.content_of(array), shared)
            else:
                results[name] = np.array(array, order="C") if shared or not array.flags.carray else array
        return results

    def _launch(self, step: _Launch, operands: Sequence[Array | None]) -> Sequence[Array]:
        launcher, resized, _, types = step
        device, fills = launcher.device, launcher.kernel.fills
        try:
            buffers = [*map(device.empty, resized.output_types, launcher.info.output_formats)] if fills else []
            if resized.workspace_sizes:
                results = self._launch_with_workspaces(step, operands, buffers)
            else:
                results = resized.launch(operands, buffers, (), self._control)
            if fills:
                return buffers
            # Native code may read them next.
            if [*map(_type_of, results)] != types:
                raise TypeError(f"it did not give {', '.join(map(str, resized.output_types))}")
        except Exception as error:
            launcher.blame(error, resized)
        return results

    def _launch_with_workspaces(
        self, step: _Launch, operands: Sequence[Array | None], buffers: Sequence[Array]
    ) -> Sequence[Array]:
        lease = Lease(self._pool)
        try:
            workspaces = [lease.borrow(step.launcher.device, size).array for size in step.resized.workspace_sizes]
            return step.resized.launch(operands, buffers, workspaces, self._control)
        finally:
            try:
                lease.close()
            except BaseException:
                lease.close()  # Ctrl-C cut the first call short
                raise

    def _plan(self, kinds: tuple[object, ...], arrays: Sequence[Any]) -> Sequence[_Launch]:
        if kinds not in self._plans:
            if len(self._plans) >= _MOST_SHAPES:
                self._plans.clear()
            self._plans[kinds] = None
            return ()
        steps = []
        if all(type(it) is np.ndarray and it.dtype == dtype for it, dtype in zip(arrays, self._dtypes, strict=True)):
            bindings = self._entry.bind(*[array.shape for array in arrays])
            plans = [inferrer.plan(bindings, self._counters) for inferrer in self._inferrers]
            launches = next(filter(None, plans), self._actor.bound[-1]).launches
            if sum(size for resized in launches for size in resized.output_sizes) <= _MOST_BYTES:
                types = ([*map(_type_of, resized.output_types)] for resized in launches)
                steps = [*map(_Launch, self._actor.route.launchers, launches, self._operands, types)]
        self._plans[kinds] = steps
        return steps


def _homes(launchers: Sequence[Launcher]) -> dict[Slot, Slot]:
    """For each slot that may be a view, the slot whose memory it would be."""
    homes: dict[Slot, Slot] = {}
    for launcher in launchers:
        info = launcher.info
        if isinstance(info.action, RunKernel) and info.action.is_view and not launcher.kernel.fills:
            homes[info.outputs[0]] = homes.get(info.inputs[0], info.inputs[0])
    return homes
