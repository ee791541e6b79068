"""The kernels of a recording as one step, with one table of sizes and one vector of evidence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from mindrt.backend import Dim, KernelError, Origin, Recording, Sizes, last_uses
from mindrt_torch_cuda.queues import Queue
from mindrt_torch_cuda.step import Call, Step


@dataclass(frozen=True)
class _Entry:
    """A step, and its places among the sequence's tensors, tables and evidence."""

    step: Step
    origins: tuple[Origin, ...]
    reads: list[int]
    writes: list[int]
    frees: list[int]
    table: int
    evidence: slice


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

        # Layers that are alike read the same sizes, and share their part of the table.
        tables: dict[tuple[Dim, ...], int] = {}
        self._entries = []
        for (node, step), dying in zip(steps, last_uses(uses, recording.outputs), strict=True):
            reads, writes, frees = ([places[x] for x in group] for group in (node.inputs, node.outputs, dying))
            evidence = slice(len(self.guards), len(self.guards) + len(step.guards))
            table = tables.setdefault(step.table, len(tables))
            self._entries.append(_Entry(step, node.origins, reads, writes, frees, table, evidence))
            self.guards += step.guards
        self._table_lengths = [len(table) for table in tables]
        self.table = tuple(dim for table in tables for dim in table)
        self.exact = _changing(step.exact for _, step in steps)
        self.limits = _changing([*(value.shape for value in places), *(step.limits for _, step in steps)])
        self.wasteful = _changing(step.wasteful for _, step in steps)

    def bind(self, sizes: Sizes) -> Call:
        calls, nothing = [(entry, entry.step.bind(sizes)) for entry in self._entries], self.queue.no_words

        def call(inputs: Sequence[Tensor], table: Tensor, evidence: Tensor) -> Sequence[Tensor]:
            tensors, tables = [*inputs, *self._rest], table.split_with_sizes(self._table_lengths)
            for entry, inner in calls:
                own_evidence = evidence[entry.evidence] if entry.step.guards else nothing
                try:
                    results = inner([tensors[place] for place in entry.reads], tables[entry.table], own_evidence)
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
