"""One run with a state: the inputs that the state supplies, and what it becomes if the run succeeds."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mindrt.actors.actor_set import ActorSet
from mindrt.actors.context import OpContext
from mindrt.device.memory import Lease
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError, MindrtError
from mindrt.hooks.observer import Observer
from mindrt.ir import Sizes
from mindrt.ir.caches import FILLED, MARKS, OUTGROWN
from mindrt.ir.signature import Signature
from mindrt.serving.direct import ShortWay
from mindrt.serving.feeds import to_device
from mindrt.serving.rooms import Room, Rooms, capacities_for
from mindrt.serving.runner import Division, Result, Runner
from mindrt.serving.state import Snapshot, State

Choose: TypeAlias = Callable[[frozenset[str], tuple[str, ...], bool], tuple[Signature, ActorSet]]
"""Gives the actors that keep some caches in rooms and compute some outputs. The flag is that of `Start`."""


class Order(NamedTuple):
    """What the caller has asked for."""

    feeds: Mapping[str, object]
    outputs: tuple[str, ...]
    observers: Sequence[Observer]
    to_host: bool
    needs_own_build: bool
    """Whether it feeds a weight or must be unfused. No such build has rooms."""


class Turn:
    """The state changes only in `commit`."""

    def __init__(self, state: object, runner: Runner) -> None:
        if not isinstance(state, State):
            raise InputError(f"state must be what the model's new_state returned, not {type(state).__name__}.")
        if state._carrying.runner is not runner:
            raise InputError("this state belongs to another Model. Make one with this model's new_state.")
        self._state = state
        self._runner = runner
        self.carrying = state._carrying
        self._before = self._after = self.carrying.initial
        self._rooms: Rooms | None = None
        """Those whose spare rows this run has taken."""
        self._added: list[int] = []

    def begin(self) -> None:
        self._state._guard.take(self)
        self._before = self._state._snapshot

    def commit(self) -> None:
        self._state._snapshot = self._after

    def end(self) -> None:
        """It may be called again, and without `begin`."""
        self._state._guard.release(self)

    def joined(self, feeds: Mapping[str, object]) -> Mapping[str, object]:
        """The caller's feeds, with the names of the carried ones."""
        follows = self.carrying.follows
        if not isinstance(feeds, Mapping):
            return feeds
        if not follows.keys().isdisjoint(feeds):
            name = next(name for name in feeds if name in follows)
            raise InputError(f"input {name!r} is carried by the state, so it cannot be fed too.")
        return {**feeds, **follows}

    def run_directly(self, way: ShortWay, feeds: Mapping[str, object]) -> dict[str, Result] | None:
        """By a model's short way, whose arrays are NumPy's and count against no limit. None if that declines."""
        follows = self.carrying.follows
        if self.carrying.caches or type(feeds) is not dict or not follows.keys().isdisjoint(feeds):
            return None
        before = self._before.tensors
        if not (results := way.run({**feeds, **{name: tensor.array for name, tensor in before.items()}})):
            return None
        after = {}
        for name, output in follows.items():
            array = results[output]
            after[name] = DeviceTensor(array, array.dtype, array.shape, before[name].device)
        self._after = Snapshot(after)
        return {name: results[name] for name in self.carrying.returned}

    def run(self, order: Order, choose: Choose, context: OpContext) -> list[Result]:
        caches = self.carrying.caches
        if caches and not (order.needs_own_build or any(cache.output in order.outputs for cache in caches)):
            if (results := self._run_in_rooms(order, choose, context)) is not None:
                return results
            context.restart()
            context.lease = Lease(self._runner.pool)
        results, kept = self._drive(order, choose, context, frozenset(), ())
        self._after = Snapshot(self._counted(kept, ()))
        return results

    def _run_in_rooms(self, order: Order, choose: Choose, context: OpContext) -> list[Result] | None:
        """None if the run does more to a cache than continue it."""
        carrying = self.carrying
        is_revised = any(cache.revised for cache in carrying.caches)
        try:
            results, kept = self._drive(order, choose, context, carrying.in_rooms, (MARKS,) if is_revised else ())
        except Exception as error:
            if self._rooms and not context.active:
                self._rooms.return_spare_rows()
            self._rooms = None
            if is_revised and isinstance(error, MindrtError) and OUTGROWN in str(error):
                return None
            raise
        assert self._rooms
        marks = kept.pop().download().tolist() if is_revised else []
        written = dict(zip(carrying.follows, kept, strict=True))
        rooms = self._rooms.after(written, self._added, marks)
        self._rooms = None
        if rooms is None:
            return None
        self._after = Snapshot(self._counted(kept, carrying.in_rooms), rooms)
        return results

    def _drive(
        self, order: Order, choose: Choose, context: OpContext, in_rooms: frozenset[str], extra: tuple[str, ...]
    ) -> tuple[list[Result], list[DeviceTensor]]:
        """The caller's results, and the carried outputs followed by the `extra` ones."""
        carrying = self.carrying
        wanted = {*order.outputs, *carrying.follows.values()}
        outputs = (*filter(wanted.__contains__, carrying.outputs), *extra)
        places = {name: place for place, name in enumerate(outputs)}

        def start(must_compile: bool) -> tuple[ActorSet, list[DeviceTensor]]:
            signature, actors = choose(in_rooms, outputs, must_compile)
            devices = dict(zip(signature.inputs, actors.program.input_devices, strict=True))
            inputs = self._inputs(signature, devices, order.feeds, in_rooms)
            return actors, [inputs[name] for name in signature.inputs]

        returned = [places[name] for name in order.outputs]
        kept = [places[name] for name in (*carrying.follows.values(), *extra)]
        rooms = {places[carrying.follows[name]] for name in in_rooms}
        return self._runner.run_and_keep(
            context, start, order.observers, order.to_host, Division(returned, kept, rooms)
        )

    def _inputs(
        self, signature: Signature, devices: Mapping[str, str], feeds: Mapping[str, object], in_rooms: frozenset[str]
    ) -> dict[str, DeviceTensor]:
        setup = self._runner.setup
        before = self._before
        inputs = {}
        for name in self.carrying.inputs if in_rooms else signature.inputs:
            if name in in_rooms:
                # Only its shape is read.
                inputs[name] = before.outline(name)
                continue
            declared = signature.inputs[name]
            device = setup.devices[devices[name]]
            if name not in self.carrying.follows:
                inputs[name] = to_device(name, feeds.get(name), declared, device, setup.device)
                continue
            held = before.tensors.get(name)
            is_right = held and (declared.dtype is None or declared.dtype == held.dtype)
            if held and is_right and held.device is device.holder_of(held.dtype):
                inputs[name] = _lent(held)
            else:
                inputs[name] = to_device(name, before.read(name), declared, device, setup.device)
        if in_rooms:
            rooms = self._take_rooms(inputs)
            inputs.update({room.cache.room: _lent(room.buffer) for room in rooms.by_name.values()})
            if FILLED in devices:
                inputs[FILLED] = DeviceTensor.upload(np.array(rooms.filled(), np.int64), setup.devices[devices[FILLED]])
        return inputs

    def _take_rooms(self, inputs: Mapping[str, DeviceTensor]) -> Rooms:
        """The state's own if they are free and large enough, and else new ones."""
        carrying = self.carrying
        # A feed of too few axes is refused once the run starts.
        sizes = Sizes({size: (*inputs[name].shape[axis:], 0)[0] for size, (name, axis) in carrying.sources.items()})
        self._added = [max(sizes[cache.added], 0) for cache in carrying.caches]
        rooms = self._before.rooms
        self._rooms = rooms if rooms and rooms.take_spare_rows(self._added) else self._moved(inputs)
        return self._rooms

    def _moved(self, inputs: Mapping[str, DeviceTensor]) -> Rooms:
        carrying = self.carrying
        pool = self._runner.pool
        needed = []
        row_bytes = []
        for cache, count in zip(carrying.caches, self._added, strict=True):
            past = inputs[cache.input]
            needed.append(past.shape[cache.axis] + count)
            row_bytes.append(math.prod(past.shape[: cache.axis] + past.shape[cache.axis + 1 :]) * past.dtype.itemsize)
        if pool.limit is not None:
            pool.trim()
        capacities = capacities_for(needed, row_bytes, None if pool.limit is None else pool.limit - pool.settle())
        rooms = {}
        for cache, capacity, size in zip(carrying.caches, capacities, row_bytes, strict=True):
            owner = carrying.claim(cache.input, capacity * size)
            room = self._before.rooms.by_name[cache.input].moved(capacity) if self._before.rooms else None
            room = room or Room.around(cache, self._before.read(cache.input), capacity, self._runner.setup.device)
            room.buffer.owner = owner
            rooms[cache.input] = room
        return Rooms(rooms, is_taken=True)

    def _counted(self, kept: Sequence[DeviceTensor], in_rooms: Container[str]) -> dict[str, DeviceTensor]:
        pairs = zip(self.carrying.follows, kept, strict=True)
        return {name: self.carrying.counted(name, tensor) for name, tensor in pairs if name not in in_rooms}


def _lent(tensor: DeviceTensor) -> DeviceTensor:
    """Without its owner, like a feed, so that a result which is a view of it gets copied."""
    return DeviceTensor(tensor.array, tensor.dtype, tensor.shape, tensor.device)
