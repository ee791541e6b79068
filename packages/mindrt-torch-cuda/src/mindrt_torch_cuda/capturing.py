"""Captures CUDA graphs through Torch, whose allocators and cuBLAS have rules of their own for that."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TypeAlias, TypeVar

import torch

T = TypeVar("T")
Pool: TypeAlias = "torch.cuda._POOL_HANDLE"

graph_lock = threading.RLock()
"""Torch allows one capture at a time in a process. A replay holds this too, from its inputs' copies to its outputs':
graphs share their memory, so nothing of another may be queued in between."""

_SMALL_MATRIX = (16, 16)


class Capturer:
    """One GPU's stream for captures, which lasts as long as the process. Use it under `graph_lock`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Streams of high priority come from a set of their own, so that no upload is queued on one during a capture.
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self._abandoned: list[torch.cuda.CUDAGraph] = []
        """Torch's allocator of pinned memory goes on asking a graph whose capture could not be ended."""

    @cached_property
    def _workspaces(self) -> torch.cuda.MemPool:
        # Made for the first capture, so that an allocator without pools costs only the graphs.
        with torch.cuda.device(self.device):
            return torch.cuda.MemPool()

    def capture(self, work: Callable[[], T], pool: Pool) -> tuple[torch.cuda.CUDAGraph, T]:
        """A graph of what `work` queues, none of which runs yet, and what `work` returns.

        After a failure, `pool` must never be used again: Torch 2.11 has no way to stop its pinned memory's recording.
        `torch.cuda.graph` would also wait for the whole device and empty the allocator's cache, within a request.
        """
        self._place_workspaces()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            _begin(graph, pool)
            try:
                result = work()
            finally:
                self._end(graph, pool)
        return graph, result

    def _place_workspaces(self) -> None:
        """cuBLAS gets its workspaces at a thread's first product on a stream, and graphs keep their addresses.

        In a graph's pool they would end with that pool. Among ordinary memory they would end when Torch forgets them,
        as it does for `torch.compile`'s own graphs. So they lie in a pool that has no other use and is never freed.
        """
        kernels = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(kernels)
        with torch.cuda.stream(self._stream), torch.cuda.use_mem_pool(self._workspaces, self.device):
            matrix = torch.zeros(_SMALL_MATRIX, device=self.device)
            torch.mm(matrix, matrix)
            torch.addmm(matrix[0], matrix, matrix)  # cuBLASLt's
        kernels.wait_stream(self._stream)

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Pool) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has ended the capture, but Torch stopped short of telling its allocators and its random numbers.
            # Those fail in the whole process until some capture ends well.
            repair = torch.cuda.CUDAGraph()
            self._abandoned += (graph, repair)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, pool)
                torch._C._cuda_releasePool(self.device.index, pool)
            with suppress(RuntimeError):
                _begin(repair, torch.cuda.graph_pool_handle())
                try:
                    torch.zeros(1, device=self.device)
                finally:
                    repair.capture_end()
            raise


def _begin(graph: torch.cuda.CUDAGraph, pool: Pool) -> None:
    # The other modes would fail a capture for what the garbage collector frees meanwhile.
    begin = partial(graph.capture_begin, pool=pool, capture_error_mode="relaxed")
    try:
        begin()
    except RuntimeError:
        # It writes to the random generator's state, which is an inference tensor if the process's first capture was
        # made in that mode. Ours never are, so as not to set that trap for others.
        with torch.inference_mode():
            begin()
