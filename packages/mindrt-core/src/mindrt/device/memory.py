"""The memory of a Model's runs: workspaces that are kept for the next run, and the count against `memory_limit`."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from mindrt.device.context import DeviceContext
from mindrt.device.kernel import DeviceArray
from mindrt.forking import renew_now_and_after_fork
from mindrt.ir import DEFAULT_LAYOUT, ValueType, dtypes

_MOST_IDLE = 16
"""Workspaces kept between runs. One serves one run at a time."""


class OverLimit(MemoryError):
    """`memory_limit` would be passed."""


@dataclass(frozen=True, slots=True, eq=False)
class Workspace:
    array: DeviceArray
    size: int
    device: DeviceContext


class MemoryPool:
    """Shared by all runs of a Model."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        renew_now_and_after_fork(self)

    def renew(self) -> None:
        # Reentrant, since the garbage collector may drop a claim at any point.
        self.lock = threading.RLock()
        self.idle: list[Workspace] = []
        self.held = 0
        """Bytes in workspaces, idle or leased, and under a limit also in the runs' tensors."""

    def reserve(self, size: int) -> None:
        with self.lock:
            if self.limit is not None and self.held + size > self.limit:
                self.trim()
                if self.held + size > self.limit:
                    raise OverLimit(f"memory_limit is {self.limit:,} bytes, of which {self.held:,} are in use")
            self.held += size

    def trim(self) -> None:
        with self.lock:
            self.held -= sum(workspace.size for workspace in self.idle)
            self.idle.clear()


class Lease:
    """One run's part of the pool. Closing it gives everything back, whatever still points at the tensors."""

    __slots__ = ("_held", "_open", "_pool", "_spare")

    def __init__(self, pool: MemoryPool) -> None:
        self._pool = pool
        self._held = 0
        self._open = True
        # A workspace stays with its run until the end, since a device may be working in it after the launch returns.
        self._spare: list[Workspace] = []

    def claim(self, size: int) -> object:
        """Count a new tensor for as long as the returned owner lives."""
        if self._pool.limit is None:
            return object()
        self._reserve(size)
        return _Claim(self, size)

    def borrow(self, device: DeviceContext, size: int) -> Workspace:
        """At least `size` bytes. The smallest workspace that fits is reused; failing that, one is replaced."""
        pool = self._pool
        with pool.lock:
            found = _take_best(self._spare, device, size)
            if found is None and (found := _take_best(pool.idle, device, size)):
                self._held += found.size
            if found and found.size >= size and (pool.limit is None or found.size <= 2 * size):
                return found
            self.release(found.size if found else 0)
        del found
        if pool.limit is None:
            # Room to spare, so that a growing sequence does not allocate at every step.
            size += size // 8
        self._reserve(size)
        return Workspace(device.empty(ValueType(dtypes.UINT8, (size,)), DEFAULT_LAYOUT), size, device)

    def give_back(self, workspace: Workspace) -> None:
        self._spare.append(workspace)

    def release(self, size: int) -> None:
        with self._pool.lock:
            if self._open:
                self._held -= size
                self._pool.held -= size

    def close(self) -> None:
        pool = self._pool
        with pool.lock:
            for workspace in self._spare[: _MOST_IDLE - len(pool.idle)]:
                pool.idle.append(workspace)
                self._held -= workspace.size
            pool.held -= self._held
            self._spare.clear()
            self._held, self._open = 0, False

    def _reserve(self, size: int) -> None:
        pool = self._pool
        with pool.lock:
            if pool.limit is not None and pool.held + size > pool.limit:
                self.release(sum(workspace.size for workspace in self._spare))
                self._spare.clear()
            pool.reserve(size)
            self._held += size


class _Claim:
    __slots__ = ("_lease", "_size")

    def __init__(self, lease: Lease, size: int) -> None:
        self._lease, self._size = lease, size

    def __del__(self) -> None:
        self._lease.release(self._size)


def _take_best(workspaces: list[Workspace], device: DeviceContext, size: int) -> Workspace | None:
    """Remove and return the smallest workspace that fits, else the largest."""
    best = None
    for other in workspaces:
        if other.device is device and (
            best is None or (size <= other.size <= best.size if best.size >= size else other.size > best.size)
        ):
            best = other
    if best:
        workspaces.remove(best)
    return best
