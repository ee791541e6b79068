"""The memory of a Model's runs: workspaces that are kept for the next run, and the count against `memory_limit`."""

from __future__ import annotations

import threading
import weakref
from collections import deque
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
        self.lock = threading.RLock()
        self.idle: list[Workspace] = []
        self.held = 0
        """Bytes in workspaces, idle or leased, and under a limit also in the runs' tensors."""
        self.dropped: deque[_Claim] = deque()
        """The claims of tensors that have gone, and that `held` still counts."""

    def settle(self) -> int:
        """Bring `held` up to date, and return it."""
        with self.lock:
            while self.dropped:
                claim = self.dropped.popleft()
                claim.lease.withdraw(claim)
            return self.held

    def has_room(self, size: int) -> bool:
        return self.limit is None or self.settle() + size <= self.limit

    def trim(self) -> None:
        with self.lock:
            self.held -= sum(workspace.size for workspace in self.idle)
            self.idle = []


class Lease:
    """One run's part of the pool. Closing it gives everything back, whatever still points at the tensors."""

    __slots__ = ("_claims", "_held", "_pool", "_spare")

    def __init__(self, pool: MemoryPool) -> None:
        self._pool = pool
        self._held = 0
        self._claims: dict[int, _Claim] = {}
        # A workspace stays with its run until the end, since a device may be working in it after the launch returns.
        self._spare: list[Workspace] = []

    def claim(self, size: int) -> object:
        """Count a new tensor for as long as the returned owner lives."""
        if self._pool.limit is None:
            return object()
        self._reserve(size)
        owner = _Owner()
        claim = _Claim(owner, self._pool.dropped.append)
        claim.lease, claim.size, self._claims[id(claim)] = self, size, claim
        return owner

    def withdraw(self, claim: _Claim) -> None:
        if self._claims.pop(id(claim), None) is not None:
            self._release(claim.size)

    def borrow(self, device: DeviceContext, size: int) -> Workspace:
        """At least `size` bytes. The smallest workspace that fits is reused; failing that, one is replaced."""
        pool = self._pool
        with pool.lock:
            found = _take_best(self._spare, device, size)
            if found is None and (found := _take_best(pool.idle, device, size)):
                self._held += found.size
            if found and found.size >= size and (pool.limit is None or found.size <= 2 * size):
                return found
            self._release(found.size if found else 0)
        del found
        if pool.limit is None:
            # Room to spare, so that a growing sequence does not allocate at every step.
            size += size // 8
        self._reserve(size)
        return Workspace(device.empty(ValueType(dtypes.UINT8, (size,)), DEFAULT_LAYOUT), size, device)

    def give_back(self, workspace: Workspace) -> None:
        self._spare.append(workspace)

    def close(self) -> None:
        pool = self._pool
        with pool.lock:
            for workspace in self._spare[: _MOST_IDLE - len(pool.idle)]:
                pool.idle.append(workspace)
                self._held -= workspace.size
            pool.held -= self._held
            self._spare.clear()
            self._claims.clear()
            self._held = 0

    def _reserve(self, size: int) -> None:
        pool = self._pool
        with pool.lock:
            if not pool.has_room(size):
                self._make_room(size)
            pool.held += size
            self._held += size

    def _make_room(self, size: int) -> None:
        """Give up this run's spare workspaces, and if that is not enough the idle ones."""
        pool = self._pool
        freed, self._spare = sum(workspace.size for workspace in self._spare), []
        self._release(freed)
        if not pool.has_room(size):
            pool.trim()
        if not pool.has_room(size):
            raise OverLimit(f"memory_limit is {pool.limit:,} bytes, of which {pool.held:,} are in use")

    def _release(self, size: int) -> None:
        with self._pool.lock:
            self._held -= size
            self._pool.held -= size


class _Owner:
    __slots__ = ("__weakref__",)


class _Claim(weakref.ref[_Owner]):
    """Puts itself among the pool's `dropped` when its tensor goes.

    A `__del__` would be simpler, but Python discards a KeyboardInterrupt that arrives within one.
    """

    __slots__ = ("lease", "size")
    lease: Lease
    size: int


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
