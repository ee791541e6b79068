"""The state of one run."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from mindrt.device.blame import raise_blamed
from mindrt.device.context import DeviceContext
from mindrt.device.memory import MemoryPool
from mindrt.device.tensor import DeviceTensor
from mindrt.ir import Array, Origin, Symbol
from mindrt.program.launching import Launcher
from mindrt.program.route import Counters, RunResources

if TYPE_CHECKING:
    from mindrt.actors.actor import OpActor

Slots: TypeAlias = list[Any]
"""An actor's inputs. Which are tensors and which a plan is the actor's own business."""

_sequence_numbers = itertools.count()


@dataclass(slots=True)
class Promise:
    """One result of a run: pending, then a tensor or an error."""

    tensor: DeviceTensor | None = None
    error: BaseException | None = None

    @property
    def settled(self) -> bool:
        return self.tensor is not None or self.error is not None


@dataclass(slots=True)
class KernelEvent:
    """One launch, as the before-kernel and after-kernel callbacks see it. Both get the same object."""

    context: OpContext
    kernel: str
    origins: tuple[Origin, ...]
    device: str
    inputs: Sequence[DeviceTensor]
    """Without the weights that the kernel has absorbed."""
    outputs: Sequence[DeviceTensor] = ()
    """Empty before the launch."""


@dataclass(frozen=True)
class KernelCallbacks:
    """Called around each kernel of a run, on the thread that launches it. An exception fails the run."""

    before: Callable[[KernelEvent], object] = lambda event: None
    after: Callable[[KernelEvent], object] = lambda event: None


@dataclass(slots=True)
class Inbox:
    slots: Slots
    missing: int
    """Data and control messages that are still to come."""


class Frame:
    """One pass through one actor set. A run has one, and one more for each branch, trip and any-type graph."""

    __slots__ = ("bindings", "context", "finish", "inboxes")

    def __init__(self, context: OpContext, bindings: dict[Symbol, int], finish: Callable[[Slots], None]) -> None:
        self.context = context
        self.bindings = bindings
        self.finish = finish
        """Takes the actor set's outputs."""
        self.inboxes: dict[OpActor, Inbox | None] = {}
        """None for an actor whose messages have all come."""


class OpContext(RunResources):
    """One run: its messages, its memory and its results."""

    __slots__ = (
        "active", "callbacks", "cancelled", "devices", "error", "fired", "lock", "promises", "ready", "ready_to_infer",
        "sequence", "succeeded", "wake",
    )  # fmt: skip

    def __init__(
        self,
        pool: MemoryPool,
        counters: Counters,
        devices: Sequence[DeviceContext] = (),
        threads: int | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(pool, counters, threads, timeout)
        self.sequence = next(_sequence_numbers)
        self.cancelled = False
        self.devices = devices
        self.promises: list[Promise] = []
        self.succeeded = False
        self.error: BaseException | None = None
        """The first error. Later ones are its consequences."""
        self.callbacks: Sequence[KernelCallbacks] = ()
        self.lock = threading.Lock()
        self.ready_to_infer: deque[tuple[OpActor, Frame, Slots]] = deque()
        self.ready: deque[tuple[OpActor, Frame, Slots]] = deque()
        self.fired = 0
        self.active = 0
        """Worker threads that are firing this run's actors beside the thread that drives it."""
        self.wake: threading.Event | None = None

    def set_result(self, index: int, tensor: DeviceTensor) -> None:
        self.promises[index].tensor = tensor

    def set_success(self) -> None:
        self.succeeded = True

    def set_failed(self, error: BaseException) -> None:
        """Settle every promise, and launch nothing further. Any thread may call it."""
        with self.lock:
            if self.error is None:
                self.error, self.stopped, self.succeeded = error, True, False
                for promise in self.promises:
                    promise.tensor, promise.error = None, error

    def cancel(self) -> None:
        """Launch nothing further, for good. Any thread may call it."""
        self.cancelled = True
        self.stopped = True

    def restart(self) -> None:
        """Forget a failure that has been wound up, so that the run can go through other actors from their start."""
        self.error = None
        self.stopped = False
        if self.cancelled:
            self.stopped = True

    def read(self, tensor: DeviceTensor) -> Array:
        """A tensor's elements on the host, once its device has produced them. Do not write to them."""
        tensor.device.synchronize(self)
        return tensor.download()

    def observe(self, step: Launcher, inputs: list[DeviceTensor], launch: Callable[[], Slots]) -> Slots:
        """Launch between the callbacks."""
        visible = [tensor for index, tensor in enumerate(inputs) if index not in step.kernel.absorbed]
        origins = step.info.origins or (Origin(step.info.place),)
        event = KernelEvent(self, step.kernel.name, origins, step.device.name, visible)
        try:
            for callbacks in self.callbacks:
                callbacks.before(event)
            event.outputs = outputs = launch()
            for callbacks in reversed(self.callbacks):
                callbacks.after(event)
        except Exception as error:
            raise_blamed(error, step.info.place, "a kernel callback")
        return outputs
