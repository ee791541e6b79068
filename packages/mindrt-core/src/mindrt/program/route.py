"""Rows that are launched one after another, with no messages between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from mindrt.device.control import RunControl
from mindrt.device.memory import Lease, MemoryPool
from mindrt.device.recording import last_uses
from mindrt.device.tensor import DeviceTensor
from mindrt.ir import Sizes, Symbol, ValueType
from mindrt.program.launching import Launcher, Resized
from mindrt.program.rows import OpRuntimeInfo, Slot
from mindrt.program.table import Program

Observe = Callable[[Launcher, list[DeviceTensor], Callable[[], list[DeviceTensor]]], list[DeviceTensor]]
"""Takes a row, its inputs and its launch, and gives what the launch gives."""


@dataclass(slots=True, eq=False, repr=False)
class Counters:
    """Running totals over all of a Model's runs."""

    graph_builds: int = 0
    launches: int = 0
    plan_lookups: int = 0
    plans_made: int = 0


class RunResources(RunControl):
    """What launching needs of a run, besides its reasons to stop: its memory, and the totals that it adds to."""

    __slots__ = ("counters", "lease")

    def __init__(
        self, pool: MemoryPool, counters: Counters, threads: int | None = None, timeout: float | None = None
    ) -> None:
        super().__init__(threads, timeout)
        self.lease = Lease(pool)
        self.counters = counters


class Route:
    """Rows in launch order, each with the slots that it is the last to use."""

    def __init__(
        self, program: Program, rows: Sequence[OpRuntimeInfo], inputs: Sequence[Slot], outputs: Sequence[Slot]
    ) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.launchers = [Launcher(row, program.kernel_of(row), program.devices[row.device]) for row in rows]
        weights = program.weights
        read = (*(slot for row in rows for slot in row.inputs), *outputs)
        self._weights = {slot: weights[slot] for slot in read if slot in weights}
        self._dying = last_uses([(*row.inputs, *row.outputs) for row in rows], kept=(*outputs, *self._weights))

    def resize(self, sizes: Sizes) -> list[Resized]:
        return [launcher.resize(sizes) for launcher in self.launchers]

    def run(
        self,
        plan: Sequence[Resized],
        inputs: list[DeviceTensor],
        bindings: dict[Symbol, int],
        run: RunResources,
        observe: Observe | None = None,
    ) -> list[DeviceTensor]:
        """`inputs` is emptied, so that each tensor goes after its last reader. New sizes are added to `bindings`."""
        tensors = dict(zip(self.inputs, inputs, strict=True))
        tensors.update(self._weights)
        inputs.clear()
        for launcher, resized, dying in zip(self.launchers, plan, self._dying, strict=True):
            run.check()
            info = launcher.info
            operands = info.input_tensors(tensors)
            if observe:
                results = observe(launcher, operands, partial(launcher.launch, resized, operands, run.lease, run))
            else:
                results = launcher.launch(resized, operands, run.lease, run)
            run.counters.launches += launcher.kernel_count
            if info.defines:
                bind_sizes(bindings, info.defines, info.output_types, results)
            tensors.update(zip(info.outputs, results, strict=True))
            del operands, results
            for slot in dying:
                del tensors[slot]
        return [tensors[slot] for slot in self.outputs]


def bind_sizes(
    bindings: dict[Symbol, int],
    symbols: Sequence[Symbol],
    types: Iterable[ValueType | None],
    tensors: Iterable[DeviceTensor],
) -> None:
    """Bind the `symbols` that are sizes of `types` from the tensors that a launch or a body has produced."""
    for type, tensor in zip(types, tensors, strict=True):
        if type:
            for size, actual in zip(type.shape, tensor.shape, strict=True):
                if isinstance(size, Symbol) and size in symbols:
                    bindings[size] = actual
