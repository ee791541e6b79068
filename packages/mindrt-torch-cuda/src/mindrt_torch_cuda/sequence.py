"""The kernels of a recording as one step, with one table of sizes and one vector of fault words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from mindrt.backend import Dim, KernelError, Origin, Recording, Sizes, last_uses
from mindrt_torch_cuda.queues import Queue
from mindrt_torch_cuda.step import Call, Step


@dataclass(frozen=True)
class _Entry:
    """A step, and its places among the sequence's tensors, tables and fault words."""

    step: Step
    origins: tuple[Origin, ...]
    reads: list[int]
    writes: list[int]
    frees: list[int]
    table: int
    fault_words: slice


class StepSequence(Step):
    """Calls each step in turn. A value is dropped after its last reader, for Torch's allocator to reuse."""

    def __init__(self, queue: Queue, recording: Recording) -> None:
        super().__init__(queue, "sequence")
        steps = [(node, cast("Step", kernel)) for node, kernel in recording.steps]
        uses = [(*node.inputs, *node.outputs) for node, _ in steps]
        values = dict.fromkeys((*recording.inputs, *(value for used in uses for value in used)))
        places = {value: place for place, value in enumerate(values)}
        self._rest = [recording.weights.get(value, queue.no_words) for value in list(places)[len(recording.inputs) :]]
        self._results = [places[value] for value in recording.outputs]

        self._homes = {place: place for place in range(len(recording.inputs))}
        """For each input, and each result that is an input changed in place, that input."""
        # Layers that are alike read the same sizes, and share their part of the table unless it leads to their rooms.
        tables: dict[tuple[tuple[Dim, ...], tuple[int, ...]], int] = {}
        self._entries = []
        for (node, step), dying in zip(steps, last_uses(uses, recording.outputs), strict=True):
            reads, writes, frees = ([places[x] for x in group] for group in (node.inputs, node.outputs, dying))
            fault_words = slice(len(self.guards), len(self.guards) + len(step.guards))
            table = tables.setdefault((step.table, tuple(reads[index] for index in step.rooms)), len(tables))
            if node.operator.overwrites and reads[0] in self._homes:
                self._homes[writes[0]] = self._homes[reads[0]]
            self._entries.append(_Entry(step, node.origins, reads, writes, frees, table, fault_words))
            self.guards += step.guards
        self._table_lengths = [len(table) for table, _ in tables]
        self.table = tuple(dim for table, _ in tables for dim in table)
        self.exact = _changing(step.exact for _, step in steps)
        self.limits = _changing([*(value.shape for value in places), *(step.limits for _, step in steps)])
        self.wasteful = _changing(step.wasteful for _, step in steps)

    def shifted_inputs(self, sizes: Sizes) -> dict[int, list[int]]:
        """The inputs that all their readers find through the table, and the places of their shifts in it."""
        starts = [0, *accumulate(self._table_lengths)]
        places: dict[int, list[int]] = {}
        fixed = set()
        for entry in self._entries:
            rooms = entry.step.rooms if entry.step.follows_shifts(sizes) else ()
            for index, home in enumerate(map(self._homes.get, entry.reads)):
                if home is not None and index in rooms:
                    places.setdefault(home, []).append(starts[entry.table] + rooms.index(index))
                else:
                    fixed.add(home)
        return {home: own for home, own in places.items() if home not in fixed}

    @property
    def result_homes(self) -> list[int | None]:
        """For each result, the input whose memory it is."""
        return [self._homes.get(place) for place in self._results]

    def bind(self, sizes: Sizes) -> Call:
        calls, nothing = [(entry, entry.step.bind(sizes)) for entry in self._entries], self.queue.no_words

        def call(inputs: Sequence[Tensor], table: Tensor, fault_words: Tensor) -> Sequence[Tensor]:
            tensors, tables = [*inputs, *self._rest], table.split_with_sizes(self._table_lengths)
            for entry, inner in calls:
                own_fault_words = fault_words[entry.fault_words] if entry.step.guards else nothing
                try:
                    results = inner([tensors[place] for place in entry.reads], tables[entry.table], own_fault_words)
                except RuntimeError as error:
                    if isinstance(error, torch.OutOfMemoryError):
                        raise
                    raise KernelError(f"{entry.step.name} failed: {error}", origins=entry.origins) from error
                for place, result in zip(entry.writes, results, strict=True):
                    tensors[place] = result
                for place in entry.frees:
                    tensors[place] = nothing
            return [tensors[place] for place in self._results]

        return call


def _changing(groups: Iterable[Iterable[Dim]]) -> tuple[Dim, ...]:
    return tuple({size for group in groups for size in group if not isinstance(size, int)})
