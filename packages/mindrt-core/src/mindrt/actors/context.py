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
from mindrt.device.control import RunControl
from mindrt.device.memory import Lease, MemoryPool
from mindrt.device.step import Step
from mindrt.device.tensor import DeviceTensor
from mindrt.ir import Array, Origin, Symbol

if TYPE_CHECKING:
    from mindrt.actors.actor import OpActor

Slots: TypeAlias = list[Any]
"""An actor's inputs. Which are tensors and which a plan is the actor's own business."""

_sequence_numbers = itertools.count()


@dataclass(slots=True, eq=False)
class Counters:
    """Running totals over all of a Model's runs."""

    graph_builds: int = 0
    launches: int = 0
    plan_lookups: int = 0
    plans_made: int = 0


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


class OpContext(RunControl):
    """One run: its messages, its memory and its results."""

    __slots__ = (
        "active", "callbacks", "counters", "devices", "error", "fired", "lease", "lock", "promises", "ready",
        "ready_to_infer", "sequence", "succeeded", "wake",
    )  # fmt: skip

    def __init__(
        self,
        pool: MemoryPool,
        counters: Counters,
        devices: Sequence[DeviceContext] = (),
        threads: int | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(threads, timeout)
        self.sequence = next(_sequence_numbers)
        self.lease = Lease(pool)
        self.counters = counters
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

    def read(self, tensor: DeviceTensor) -> Array:
        """A tensor's elements on the host, once its device has produced them. Do not write to them."""
        tensor.device.synchronize(self)
        return tensor.download()

    def observe(self, step: Step, inputs: list[DeviceTensor], launch: Callable[[], Slots]) -> Slots:
        """Launch between the callbacks."""
        visible = [tensor for index, tensor in enumerate(inputs) if index not in step.kernel.absorbed]
        event = KernelEvent(self, step.kernel.name, step.origins or (Origin(step.place),), step.device.name, visible)
        try:
            for callbacks in self.callbacks:
                callbacks.before(event)
            event.outputs = outputs = launch()
            for callbacks in reversed(self.callbacks):
                callbacks.after(event)
        except Exception as error:
            raise_blamed(error, step.place, "a kernel callback")
        return outputs
