"""What a kernel may know of the run that it serves."""

import math
import time

from mindrt.errors import DeadlineExceeded


def cancellation() -> Exception:
    """What a cancelled run raises. Importing its module takes longer than a small model's load."""
    from concurrent.futures import CancelledError

    return CancelledError()


class RunControl:
    """A run's share of threads, and its reasons to stop early."""

    __slots__ = ("deadline", "device_state", "stopped", "threads", "timeout")

    def __init__(self, threads: int | None = None, timeout: float | None = None) -> None:
        self.threads = threads
        """The most threads to use. None means all."""
        self.timeout = timeout
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.stopped = False
        """Set when the run is cancelled or has failed elsewhere."""
        self.device_state: object = None
        """For the Model's device to keep what belongs to this run alone, such as a stream."""

    def check(self) -> None:
        """Raise if the run should go no further. A long kernel calls this every few hundredths of a second."""
        if self.stopped:
            raise cancellation()
        if self.timeout is not None and time.monotonic() >= self.deadline:
            raise DeadlineExceeded(f"the run did not finish within its timeout of {self.timeout:g} s.")
