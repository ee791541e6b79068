"""The process's threads for submitted runs, and the clock that watches over all runs."""

from __future__ import annotations

import atexit
import heapq
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Protocol

from mindrt.forking import renew_now_and_after_fork

_IDLE_SECONDS = 30.0
"""How long a thread waits for work before it ends."""
_EXIT_SECONDS = 5.0
"""How long the interpreter's exit waits for stopped runs to leave their kernels."""


class Job(Protocol):
    def work(self) -> None: ...

    def cancel(self) -> object:
        """Ask it to end soon."""


def _survive(function: Callable[[], object]) -> None:
    """A future's callbacks run on these threads, and `sys.exit` in one must not take a thread from all other runs."""
    try:
        function()
    except BaseException:
        logging.getLogger("mindrt").exception("a callback raised on one of mindrt's threads")


class Workers:
    """Runs jobs in order of arrival, on threads that start when they are needed."""

    def __init__(self, most: int) -> None:
        self._most = most
        renew_now_and_after_fork(self)
        atexit.register(self._stop)

    def renew(self) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[Job, None] = {}
        self._working: set[Job] = set()
        self._threads = 0

    def add(self, job: Job) -> None:
        with self._changed:
            self._waiting[job] = None
            if self._threads < min(self._most, len(self._working) + len(self._waiting)):
                threading.Thread(target=self._serve, name="mindrt-worker", daemon=True).start()
                self._threads += 1
            self._changed.notify()

    def withdraw(self, job: Job) -> bool:
        """Whether the job had not started. If so, it never will."""
        with self._changed:
            return self._waiting.pop(job, self) is None

    def _serve(self) -> None:
        while job := self._next():
            _survive(job.work)
            with self._changed:
                self._working.discard(job)
            del job

    def _next(self) -> Job | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                self._threads -= 1
                return None
            job = next(iter(self._waiting))
            del self._waiting[job]
            self._working.add(job)
            return job

    def _stop(self) -> None:
        """The interpreter must not free a run's arrays while native code is still writing to them."""
        with self._changed:
            jobs = [*self._waiting, *self._working]
        for job in jobs:
            job.cancel()
        limit = time.monotonic() + _EXIT_SECONDS
        while self._working and time.monotonic() < limit:
            time.sleep(0.005)


class Clock:
    """Calls functions at given times, on one thread that sleeps in between. They must be quick."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        renew_now_and_after_fork(self)

    def renew(self) -> None:
        self._changed = threading.Condition()
        self._times: list[tuple[float, int]] = []
        self._functions: dict[int, Callable[[], object]] = {}
        self._started = False

    def call_at(self, when: float, function: Callable[[], object]) -> int:
        """`when` is on the scale of `time.monotonic`. Returns a number for `forget`."""
        number = next(self._numbers)
        with self._changed:
            if len(self._times) > 2 * len(self._functions) + 64:
                self._times = sorted(entry for entry in self._times if entry[1] in self._functions)
            self._functions[number] = function
            heapq.heappush(self._times, (when, number))
            if not self._started:
                threading.Thread(target=self._serve, name="mindrt-clock", daemon=True).start()
                self._started = True
            if self._times[0][1] == number:
                self._changed.notify()
        return number

    def forget(self, number: int) -> None:
        self._functions.pop(number, None)

    def _serve(self) -> None:
        while True:
            _survive(self._next())

    def _next(self) -> Callable[[], object]:
        with self._changed:
            while True:
                wait = self._times[0][0] - time.monotonic() if self._times else None
                if wait is None or wait > 0:
                    self._changed.wait(wait and min(wait, threading.TIMEOUT_MAX))
                elif function := self._functions.pop(heapq.heappop(self._times)[1], None):
                    return function


WORKERS = Workers(max(4, min(32, os.cpu_count() or 1)))
CLOCK = Clock()
