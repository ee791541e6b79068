"""Indices out of range: found on the device, and reported once the host has to wait for it anyway.

Each guard of a kernel has one int64 fault word, zero at first, in which the kernel leaves a suspect index.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from mindrt.backend import Dim, KernelError, Origin, RunControl, Sizes
from mindrt_torch_cuda.queues import Queue

_MOST_PENDING = 256
"""A long loop stops to read its fault words after so many launches."""


@dataclass(frozen=True)
class Guard:
    """The size of an axis that a kernel indexes, and the nodes to blame."""

    size: Dim
    origins: tuple[Origin, ...]


@dataclass(frozen=True)
class Report:
    """The fault words of one launch, in host memory that is valid once the queue has been waited for."""

    fault_words: Tensor
    guards: Sequence[Guard]
    sizes: Sizes

    def examine(self) -> None:
        for index, guard in zip(self.fault_words.tolist(), self.guards, strict=True):
            size = self.sizes[guard.size]
            if index and size == 0:
                raise KernelError(
                    "any index is out of range for an axis of size 0", bad_input=True, origins=guard.origins
                )
            if index and not -size <= index < size:
                raise KernelError.bad_index(index, size, guard.origins)


class PendingReports(deque[Report]):
    """A run's `device_state`."""

    def settle(self, queue: Queue) -> None:
        """Wait for the device, and raise the first fault."""
        # Taken before the wait, which would not cover a launch that another of the run's threads adds meanwhile.
        reports = []
        with suppress(IndexError):
            while True:
                reports.append(self.popleft())
        queue.wait()
        for report in reports:
            report.examine()


def watch(queue: Queue, control: RunControl, fault_words: Tensor, guards: Sequence[Guard], sizes: Sizes) -> None:
    """Have a launch's fault words examined by the end of the run."""
    report, pending = Report(queue.fetch(fault_words), guards, sizes), control.device_state
    if not queue.asynchronous or not isinstance(pending, PendingReports):
        PendingReports([report]).settle(queue)
        return
    pending.append(report)
    if len(pending) >= _MOST_PENDING:
        pending.settle(queue)
