"""The memory of a Model's runs: workspaces that are kept for the next run, and the count against `memory_limit`."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from dataclasses import dataclass
from operator import countOf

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
    """Shared by all runs of a Model.

    Ctrl-C can arrive at any call. So a workspace changes hands by one store, and no call parts a count from its entry.
    """

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        renew_now_and_after_fork(self)

    def renew(self) -> None:
        self.lock = threading.RLock()
        self.holders: dict[Workspace, object] = {}
        """Every workspace, and the run that has it. None for one that is idle."""
        self.claimed = 0
        """Bytes in the runs' tensors. They are counted only under a limit."""
        self.dropped: deque[_Claim] = deque()
        """The claims of tensors that have gone, and that `claimed` still counts."""

    def settle(self) -> int:
        """How many bytes are held now, in workspaces and claims."""
        with self.lock:
            while self.dropped:
                claim = self.dropped.popleft()
                claim.lease.withdraw(claim)
            return self.claimed + sum([workspace.size for workspace in self.holders])

    def has_room(self, size: int) -> bool:
        return self.limit is None or self.settle() + size <= self.limit

    def trim(self) -> None:
        with self.lock:
            self.drop([workspace for workspace, holder in self.holders.items() if holder is None])

    def drop(self, workspaces: list[Workspace]) -> None:
        """In place, since a holder may hand its workspace back without the lock."""
        for workspace in workspaces:
            del self.holders[workspace]


class Lease:
    """One run's part of the pool. Closing it gives everything back, whatever still points at the tensors.

    A workspace stays with its run until the end, since a device may be working in it after the launch returns.
    """

    __slots__ = ("_claims", "_closed", "_pool", "_users")

    def __init__(self, pool: MemoryPool) -> None:
        self._pool = pool
        self._claims: dict[int, _Claim] = {}
        self._users: dict[Workspace, int] = {}
        """The workspaces that a launch is using, each with its thread."""
        self._closed = False

    def claim(self, size: int) -> object:
        """Count a new tensor for as long as the returned owner lives."""
        pool = self._pool
        if pool.limit is None:
            return object()
        owner = _Owner()
        claim = _Claim(owner, pool.dropped.append)
        claim.lease = self
        claim.size = size
        with pool.lock:
            self._make_room(size)
            self._claims[id(claim)] = claim
            pool.claimed += size
        return owner

    def withdraw(self, claim: _Claim) -> None:
        if id(claim) in self._claims:
            del self._claims[id(claim)]
            self._pool.claimed -= claim.size

    def borrow(self, device: DeviceContext, size: int) -> Workspace:
        """At least `size` bytes. The smallest workspace that fits is reused; failing that, one is replaced."""
        pool = self._pool
        with pool.lock:
            found = self._best(self, device, size) or self._best(None, device, size)
            if found and (found.size < size or (pool.limit is not None and found.size > 2 * size)):
                del pool.holders[found]
                found = None
            found = found or self._allocate(device, size)
            pool.holders[found] = self
            self._users[found] = threading.get_ident()
        return found

    def give_back(self, workspace: Workspace) -> None:
        del self._users[workspace]
        if self._closed:
            self.close()

    def close(self) -> None:
        """It may be called again, and goes on where it was cut short.

        A workspace in use on another thread, which an interrupted run did not wait for, follows when it is given back.
        """
        pool = self._pool
        thread = threading.get_ident()
        with pool.lock:
            self._closed = True
            for claim in [*self._claims.values()]:
                self.withdraw(claim)
            for workspace, holder in [*pool.holders.items()]:
                if holder is self and self._users.get(workspace, thread) == thread:
                    if countOf(pool.holders.values(), None) < _MOST_IDLE:
                        pool.holders[workspace] = None
                    else:
                        del pool.holders[workspace]

    def _best(self, holder: Lease | None, device: DeviceContext, size: int) -> Workspace | None:
        """Of a holder's free workspaces, the smallest that fits, else the largest."""
        best = None
        for other, its_holder in self._pool.holders.items():
            if its_holder is not holder or other.device is not device or other in self._users:
                continue
            if best is None or (size <= other.size <= best.size if best.size >= size else other.size > best.size):
                best = other
        return best

    def _allocate(self, device: DeviceContext, size: int) -> Workspace:
        if self._pool.limit is None:
            # Room to spare, so that a growing sequence does not allocate at every step.
            size += size // 8
        self._make_room(size)
        return Workspace(device.empty(ValueType(dtypes.UINT8, (size,)), DEFAULT_LAYOUT), size, device)

    def _make_room(self, size: int) -> None:
        """If need be give up this run's spare workspaces, and if that is not enough the idle ones."""
        pool = self._pool
        if pool.has_room(size):
            return
        pool.drop([it for it, holder in pool.holders.items() if holder is self and it not in self._users])
        if not pool.has_room(size):
            pool.trim()
        if not pool.has_room(size):
            raise OverLimit(f"memory_limit is {pool.limit:,} bytes, of which {pool.settle():,} are in use")


class _Owner:
    __slots__ = ("__weakref__",)


class _Claim(weakref.ref[_Owner]):
    """Puts itself among the pool's `dropped` when its tensor goes.

    A `__del__` would be simpler, but Python discards a KeyboardInterrupt that arrives within one.
    """

    __slots__ = ("lease", "size")
    lease: Lease
    size: int
