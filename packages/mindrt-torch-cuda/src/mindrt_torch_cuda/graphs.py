"""Keeps a bounded number of CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from mindrt_torch_cuda.capturing import Capturer
from mindrt_torch_cuda.rooms import Shifts

T = TypeVar("T")
Key: TypeAlias = tuple[object, ...]
"""What stands for a recording, and then the sizes that the graph is for."""
Place: TypeAlias = tuple[int, tuple[int, ...]]
"""A tensor's address and strides."""

_REFUSALS_FOR_EACH_GRAPH = 16
"""A full cache starts afresh after so many uncaptured launches for each graph in it. Dropping graphs one by one would
free nothing, since they share a pool, and would capture for ever under a cycle of more shapes than it holds."""


@dataclass(eq=False)
class Captured:
    """A graph, and the tensors at the addresses that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: dict[int, Tensor]
    """By position, those that are copied in."""
    residents: dict[int, Place]
    """By position, the inputs that it reads where they lie."""
    shifts: Shifts
    table: Tensor
    outputs: Sequence[Tensor]
    fault_words: Tensor
    table_source: Tensor | None = None
    """The host's table that was copied in last."""

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs.values())


class GraphCache:
    """One Model's graphs. Their intermediate values lie in one pool, which is the Model's arena.

    Use it under `graph_lock`.
    """

    def __init__(self, capturer: Capturer, most_graphs: int, most_bytes: int) -> None:
        self.most_graphs = most_graphs
        self.entries: dict[Key, Captured] = {}
        self.captures = 0
        self.bytes_held = 0
        self._capturer = capturer
        self._most_bytes = most_bytes
        self._refusals = 0
        self._sharing: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        """The graphs whose pool the next one joins."""

    def admit(self, key: Key, make: Callable[[], Captured]) -> None:
        """Make and keep a graph, unless the cache is full."""
        if len(self.entries) >= self.most_graphs or self.bytes_held >= self._most_bytes:
            self._refusals += 1
            if self._refusals < _REFUSALS_FOR_EACH_GRAPH * len(self.entries):
                return
            self.clear()
        before = torch.cuda.memory_reserved(self._capturer.device)
        made = self.entries[key] = make()
        self.bytes_held += max(torch.cuda.memory_reserved(self._capturer.device) - before, made.input_bytes)
        self.captures += 1

    def capture(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        # A pool ends with its last graph, so one of them has to stay alive until the capture has begun.
        sibling = next(iter(self._sharing), None)
        try:
            graph, result = self._capturer.capture(work, sibling.pool() if sibling else torch.cuda.graph_pool_handle())
        except BaseException:
            self._sharing.clear()
            raise
        self._sharing.add(graph)
        return graph, result

    def clear(self) -> None:
        self.entries.clear()
        self._sharing.clear()
        self.bytes_held = 0
        self._refusals = 0
        # Torch would keep the dead pool, which nothing else can use, until memory ran out.
        torch.cuda.empty_cache()
