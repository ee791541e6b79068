"""Captures CUDA graphs, and keeps a bounded number of them."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar
from weakref import ref

import torch

if TYPE_CHECKING:
    from mindrt_torch_cuda.replay import Captured

T = TypeVar("T")
Key = tuple[object, ...]
"""What stands for a recording, and then the sizes that the graph is for."""

graph_lock = threading.RLock()
"""Torch allows one capture at a time in a process. A replay holds this too, from its inputs' copies to its outputs':
graphs share their memory, so nothing of another may be queued in between."""

_PATIENCE = 16
"""A full cache starts afresh after so many uncaptured launches for each graph in it. Dropping graphs one by one would
free nothing, since they share a pool, and would capture for ever under a cycle of more shapes than it holds."""

_graphs_by_stream: dict[Hashable, set[ref[torch.cuda.CUDAGraph]]] = defaultdict(set)
"""All that were captured on one stream must share one pool: cuBLAS keeps a workspace for the stream, in the pool of the
first capture that needed it. Torch has only so many streams, so two Models may be given the same."""

_abandoned: list[torch.cuda.CUDAGraph] = []
"""Torch's allocators go on pointing at a graph whose capture could not be ended. A recording fails only once."""


class GraphCache:
    """One Model's graphs. Their intermediate values lie in one pool, which is the Model's arena.

    Use it under `graph_lock`.
    """

    def __init__(self, device: torch.device, most_graphs: int, most_bytes: int) -> None:
        self.most_graphs = most_graphs
        self.entries: dict[Key, Captured] = {}
        self.captures = 0
        self._device = device
        self._most_bytes = most_bytes
        self.bytes_held = self._refusals = 0
        self._stream = self._new_stream()

    def _new_stream(self) -> torch.cuda.Stream:
        # Streams of high priority come from a set of their own, so that no upload is queued on one during a capture.
        return torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]

    def admit(self, key: Key, make: Callable[[], Captured]) -> Captured | None:
        """Make and keep a graph, unless the cache is full."""
        if len(self.entries) >= self.most_graphs or self.bytes_held >= self._most_bytes:
            self._refusals += 1
            if self._refusals < _PATIENCE * len(self.entries):
                return None
            self.clear()
        before = torch.cuda.memory_reserved(self._device)
        made = self.entries[key] = make()
        self.bytes_held += max(torch.cuda.memory_reserved(self._device) - before, made.input_bytes)
        self.captures += 1
        return made

    def capture(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """A graph of what `work` queues, none of which runs yet, and what `work` returns.

        `torch.cuda.graph` would also wait for the whole device and empty the allocator's cache, within a request.
        """
        siblings = _graphs_by_stream[self._device, self._stream.cuda_stream]
        # A pool ends with its last graph, so that one has to stay alive until the capture has begun.
        sibling = next(filter(None, [weak() for weak in list(siblings)]), None)
        graph, pool = torch.cuda.CUDAGraph(), sibling.pool() if sibling else torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self._stream):
            _begin(graph, pool)
            try:
                result = work()
            finally:
                self._end(graph, pool)
        siblings.add(ref(graph, siblings.discard))
        return graph, result

    def _end(self, graph: torch.cuda.CUDAGraph, pool: torch.cuda._POOL_HANDLE) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has ended the capture, but Torch stopped short of telling its allocator and its random numbers.
            # Those fail in the whole process until some capture ends well.
            repair, self._stream = torch.cuda.CUDAGraph(), self._new_stream()
            _abandoned.extend((graph, repair))
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
            with suppress(RuntimeError), torch.cuda.stream(self._stream):
                _begin(repair, torch.cuda.graph_pool_handle())
                torch.zeros(1, device=self._device)
                repair.capture_end()
            raise

    def clear(self) -> None:
        self.entries.clear()
        self.bytes_held = self._refusals = 0
        # Torch would keep the dead pool, which nothing else can use, until memory ran out.
        torch.cuda.empty_cache()


def _begin(graph: torch.cuda.CUDAGraph, pool: torch.cuda._POOL_HANDLE) -> None:
    # The other modes would fail a capture for what the garbage collector frees meanwhile.
    begin = partial(graph.capture_begin, pool=pool, capture_error_mode="relaxed")
    try:
        begin()
    except RuntimeError:
        # It writes to the random generator's state, which is an inference tensor if the process's first capture was
        # made in that mode. Ours never are, so as not to set that trap for others.
        with torch.inference_mode():
            begin()
