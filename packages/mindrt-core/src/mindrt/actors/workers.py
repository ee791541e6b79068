"""The process's threads for submitted runs, and the clock that watches over all runs."""

from __future__ import annotations

import atexit
import heapq
import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Protocol

from mindrt.forking import renew_now_and_after_fork

_IDLE_SECONDS = 30.0
"""How long a thread waits for work before it ends."""
_EXIT_SECONDS = 5.0
"""How long the interpreter's exit waits for stopped runs to leave their kernels."""


class Task(Protocol):
    def work(self) -> None: ...

    def cancel(self) -> object:
        """Ask it to end soon."""


def _survive(function: Callable[[], object]) -> None:
    """A future's callbacks run on these threads, and `sys.exit` in one must not take a thread from all other runs."""
    try:
        function()
    except BaseException:
        import logging

        logging.getLogger("mindrt").exception("a callback raised on one of mindrt's threads")


def start_thread(name: str, function: Callable[[], object]) -> bool:
    """Whether the system allowed it. A container may have a limit on threads, or forbid them."""
    try:
        threading.Thread(target=function, name=f"mindrt-{name}", daemon=True).start()
    except RuntimeError:
        return False
    return True


class Workers:
    """Runs tasks on threads that start when they are needed. An owner's tasks start in order of arrival.

    A free worker goes to the owner that has the fewest tasks under way. Since a task may never end, that is not enough:
    an owner with less than an even share of `most` does not wait for a worker, but gets a new one.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        renew_now_and_after_fork(self)
        atexit.register(self._stop)

    def renew(self) -> None:
        # Entering a Condition runs Python code after it has taken its lock, where Ctrl-C would leave the lock held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._waiting: dict[Hashable, dict[Task, None]] = {}
        """Each owner's queue. The owner that was served last comes last."""
        self._working: dict[Task, Hashable] = {}
        self._threads = 0

    def add(self, task: Task, owner: Hashable = None) -> bool:
        """False if there is no worker and none can be started. The task is then dropped."""
        with self._lock:
            self._waiting.setdefault(owner, {})[task] = None
            self._wake_one()
            if not self._threads:
                self.withdraw(task, owner)
            return self._threads > 0

    def withdraw(self, task: Task, owner: Hashable = None) -> None:
        """If the task has not started, it never will."""
        with self._lock:
            queue = self._waiting.get(owner, {})
            queue.pop(task, None)
            if not queue:
                self._waiting.pop(owner, None)

    def _due(self) -> tuple[Task, Hashable] | None:
        """The task that may start now, and its owner."""
        owners = [owner for owner, queue in self._waiting.items() if queue]
        if not owners:
            return None
        under_way = Counter(self._working.values())
        owner = min(owners, key=under_way.__getitem__)
        share = max(self._most // len({*under_way, *owners}), 1)
        if len(self._working) >= self._most and under_way[owner] >= share:
            return None
        return next(iter(self._waiting[owner])), owner

    def _wake_one(self) -> None:
        if self._due():
            if self._threads <= len(self._working) and start_thread("worker", self._serve):
                self._threads += 1
            self._changed.notify()

    def _serve(self) -> None:
        while task := self._next():
            _survive(task.work)
            with self._lock:
                del self._working[task]
            del task

    def _next(self) -> Task | None:
        with self._lock:
            due = self._changed.wait_for(self._due, _IDLE_SECONDS)
            if due is None:
                self._threads = max(self._threads - 1, 0)
                return None
            task, owner = due
            self.withdraw(task, owner)
            if owner in self._waiting:
                self._waiting[owner] = self._waiting.pop(owner)
            self._working[task] = owner
            self._wake_one()
            return task

    def _stop(self) -> None:
        """The interpreter must not free a run's arrays while native code is still writing to them."""
        with self._lock:
            tasks = [*itertools.chain(*self._waiting.values()), *self._working]
        for task in tasks:
            task.cancel()
        limit = time.monotonic() + _EXIT_SECONDS
        while self._working and time.monotonic() < limit:
            time.sleep(0.005)


class Clock:
    """Calls functions at given times, on one thread that sleeps in between. They must be quick."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        renew_now_and_after_fork(self)

    def renew(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._times: list[tuple[float, int]] = []
        self._functions: dict[int, Callable[[], object]] = {}
        self._started = False

    def call_at(self, when: float, function: Callable[[], object]) -> int | None:
        """`when` is on the scale of `time.monotonic`. Returns a number for `forget`, or None if no thread starts."""
        number = next(self._numbers)
        with self._lock:
            self._started = self._started or start_thread("clock", self._serve)
            if not self._started:
                return None
            if len(self._times) > 2 * len(self._functions) + 64:
                self._times = sorted(entry for entry in self._times if entry[1] in self._functions)
            self._functions[number] = function
            heapq.heappush(self._times, (when, number))
            if self._times[0][1] == number:
                self._changed.notify()
        return number

    def forget(self, number: int) -> None:
        self._functions.pop(number, None)

    def _serve(self) -> None:
        while True:
            _survive(self._next())

    def _next(self) -> Callable[[], object]:
        with self._lock:
            while True:
                wait = self._times[0][0] - time.monotonic() if self._times else None
                if wait is None or wait > 0:
                    self._changed.wait(wait and min(wait, threading.TIMEOUT_MAX))
                elif function := self._functions.pop(heapq.heappop(self._times)[1], None):
                    return function


WORKERS = Workers(max(4, min(32, os.cpu_count() or 1)))
CLOCK = Clock()
