"""Drives a run: fires its ready actors from a queue until it has its results or an error."""

from __future__ import annotations

import math
import sys
import threading
import time
from functools import partial

from mindrt.actors.actor import OpActor
from mindrt.actors.actor_set import ActorSet
from mindrt.actors.context import Frame, OpContext, Promise, Slots
from mindrt.actors.workers import CLOCK, WORKERS
from mindrt.device.blame import blame, raise_blamed
from mindrt.device.control import cancellation
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import RunError
from mindrt.forking import renew_now_and_after_fork

_TICK_SECONDS = 0.005
"""A launch that lasts this long gets a worker for the actors that wait behind it. A shorter one is not worth a hop."""
_OVERDUE_SECONDS = 1.0


def drive(actors: ActorSet, context: OpContext, inputs: list[DeviceTensor]) -> list[DeviceTensor]:
    """Run to the end on this thread, wait for the devices, and return the results or raise the first error."""
    context.promises = [Promise() for _ in actors.exit.inputs]
    try:
        if actors.is_callable:
            _deliver(context, actors.call(context, {}, inputs))
        else:
            actors.start(context, {}, inputs, partial(_deliver, context))
            _fire_ready(context)
        while context.active:
            _await_workers(context)
            _fire_ready(context)
    except BaseException as error:
        context.set_failed(error)
        if not isinstance(error, Exception):
            context.error = error  # Ctrl-C goes before the error of a worker that failed first
    finally:
        _wind_up(context)
    if context.error is not None:
        _drop_locals(context.error)
        raise context.error
    return [promise.tensor for promise in context.promises if promise.tensor]


def _drop_locals(error: BaseException) -> None:
    """A traceback holds the variables of its frames, and through them the run's buffers."""
    import traceback

    for link in (error, error.__cause__, error.__context__):
        # An exception that the caller is in the midst of handling is linked too, and is no part of the run.
        if link is not None and link is not sys.exception():
            traceback.clear_frames(link.__traceback__)


def _deliver(context: OpContext, outputs: Slots) -> None:
    for index, tensor in enumerate(outputs):
        context.set_result(index, tensor)
    context.set_success()


def _fire_ready(context: OpContext) -> None:
    urgent, ready = context.ready_to_infer, context.ready
    while urgent or ready:
        try:
            # Inference goes first, so that shapes run ahead of computation and their errors come before any launch.
            actor, frame, inputs = urgent.popleft() if urgent else ready.popleft()
        except IndexError:
            continue  # a worker took it
        if ready and not actor.infers:
            _WATCH.add(context)
        context.fired += 1
        _fire(actor, frame, inputs)


def _fire(actor: OpActor, frame: Frame, inputs: Slots) -> None:
    frame.context.check()
    try:
        actor.fire(frame, inputs)
    except Exception as error:
        raise_blamed(error, actor.name, actor.activity)


def _await_workers(context: OpContext) -> None:
    with context.lock:
        context.wake = wake = threading.Event()
        if not context.active:
            return
    wake.wait()


def _wind_up(context: OpContext) -> None:
    """Leave nothing of the run in motion, and nothing of it in the queues."""
    _WATCH.discard(context)
    while context.active:
        _await_workers(context)
    context.ready.clear()
    context.ready_to_infer.clear()
    for device in context.devices:
        try:
            device.synchronize(context)
        except Exception as error:
            context.set_failed(blame(error, f"the device {device.name!r}", "waiting for it"))
    if not context.succeeded:
        context.set_failed(RunError(f"run {context.sequence} came to a halt before all its outputs were produced."))


class _Assistance:
    """A worker's job: fire the actors of a run whose own thread is inside a long launch."""

    def __init__(self, context: OpContext) -> None:
        self._context = context

    def work(self) -> None:
        context = self._context
        with context.lock:
            # Counted before anything is taken from the queue, so that the driver never finds both empty too early.
            context.active += 1
        try:
            _fire_ready(context)
        except BaseException as error:
            context.set_failed(error)
        finally:
            with context.lock:
                context.active -= 1
                if context.wake:
                    context.wake.set()

    def cancel(self) -> None:
        self._context.set_failed(cancellation())


class _Watch:
    """Looks, once a tick, at the runs that have actors waiting behind a launch. With none, it does not tick."""

    def __init__(self) -> None:
        renew_now_and_after_fork(self)

    def renew(self) -> None:
        self._runs: dict[OpContext, int] = {}
        """How many actors each run had fired at the last tick."""
        self._next_tick = -math.inf

    def add(self, context: OpContext) -> None:
        self._runs.setdefault(context, -1)
        now = time.monotonic()
        # A tick that is long overdue was never set: Ctrl-C came first, or no thread could be started.
        if now > self._next_tick + _OVERDUE_SECONDS:
            self._next_tick = now + _TICK_SECONDS
            CLOCK.call_at(self._next_tick, self._tick)

    def discard(self, context: OpContext) -> None:
        self._runs.pop(context, None)

    def _tick(self) -> None:
        self._next_tick = -math.inf
        for context in list(self._runs):
            fired = self._runs.pop(context, None)
            if not context.ready or context.stopped:
                continue
            if fired == context.fired:
                WORKERS.add(_Assistance(context))
            else:
                self._runs[context] = context.fired
                self.add(context)


_WATCH = _Watch()
