"""The bound on how many of a Model's submitted runs may be unfinished."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from mindrt.errors import OverloadedError
from mindrt.forking import renew_now_and_after_fork

if TYPE_CHECKING:
    from mindrt.serving.submission import SubmittedRun


class Pending:
    """A Model's unfinished submitted runs."""

    def __init__(self, most: int) -> None:
        self._most = most
        renew_now_and_after_fork(self)

    def renew(self) -> None:
        self._lock = threading.Lock()
        self._runs: set[SubmittedRun] = set()

    def admit(self, run: SubmittedRun) -> None:
        with self._lock:
            if len(self._runs) >= self._most:
                raise OverloadedError(
                    f"{self._most} submitted runs are unfinished, which is max_pending. Wait for one, or raise it."
                )
            self._runs.add(run)

    def discard(self, run: SubmittedRun) -> None:
        self._runs.discard(run)

    def cancel_all(self) -> None:
        for run in list(self._runs):
            run.cancel()
