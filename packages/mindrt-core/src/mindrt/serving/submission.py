"""The future of a submitted run."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from mindrt.actors.context import OpContext
from mindrt.actors.workers import CLOCK, WORKERS, start_thread
from mindrt.errors import DeadlineExceeded, OverloadedError
from mindrt.serving.pending import Pending

if TYPE_CHECKING:
    from mindrt.serving.turn import Turn

Results: TypeAlias = dict[str, Any]
_NO_THREAD = "submit needs a thread, and the system lets this process start no more. Use run, or raise that limit."


class SubmittedRun(Future[Results]):
    """It stays in the base class's pending state until it is settled, which is what lets `cancel` succeed mid-run."""

    def __init__(self, context: OpContext, pending: Pending, turn: Turn | None = None) -> None:
        super().__init__()
        self._context = context
        self._pending = pending
        self._compute: Callable[[], Results] | None = None
        self._turn = turn
        self._verdict: dict[None, bool] = {}
        """Whether it succeeds. The first to say so decides, so that a state changes only if there is a result."""
        self._started = False
        self._alarm: int | None = None
        pending.admit(self)
        self.add_done_callback(_tidy)

    def enqueue(self, compute: Callable[[], Results]) -> None:
        self._compute = compute
        if self._context.timeout is not None:
            self._alarm = CLOCK.call_at(self._context.deadline, self._expire)
            if self._alarm is None:
                raise OverloadedError(_NO_THREAD)
        if not WORKERS.add(self, owner=self._pending):
            raise OverloadedError(_NO_THREAD)

    def work(self) -> None:
        compute = self._compute
        self._compute = None
        self._started = True
        if compute is None:
            return
        try:
            result = compute()
        except BaseException as error:
            self.fail(error)
        else:
            if self._decide(succeeds=True):
                with suppress(InvalidStateError):
                    self.set_result(result)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, CancelledError):
            self.cancel()
        elif self._decide(succeeds=False):
            with suppress(InvalidStateError):
                self.set_exception(error)

    def cancel(self) -> bool:
        return self._decide(succeeds=False) and super().cancel()

    def _decide(self, *, succeeds: bool) -> bool:
        """Free the place and the state first, so that whoever wakes on this future can submit again at once."""
        if self._verdict.setdefault(None, succeeds) != succeeds:
            return False
        self._pending.discard(self)
        if turn := self._turn:
            self._turn = None
            if succeeds:
                turn.commit()
            turn.end()
        return True

    def running(self) -> bool:
        return self._started and not self.done()

    def _expire(self) -> None:
        waited = "" if self._started else " It was still waiting in the queue."
        message = f"the run did not finish within its timeout of {self._context.timeout:g} s.{waited}"
        # Settling calls the user's callbacks, and a slow one must not keep the clock from other runs' deadlines.
        fail = partial(self.fail, DeadlineExceeded(message))
        if not start_thread("expiry", fail):
            fail()

    def tidy(self) -> None:
        """Stop the run, and take it off every list. Called once the future is done, however that came about."""
        self._context.cancel()
        self._compute = None
        self._pending.discard(self)
        WORKERS.withdraw(self, owner=self._pending)
        if self._alarm is not None:
            CLOCK.forget(self._alarm)
        if self.cancelled():
            # Only this tells `concurrent.futures.wait` and `as_completed` of a cancellation.
            self.set_running_or_notify_cancel()


def _tidy(future: Future[Results]) -> None:
    """A function, since a bound method among a future's callbacks would be a cycle that keeps its results alive."""
    assert isinstance(future, SubmittedRun)
    future.tidy()
