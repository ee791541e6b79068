"""The base of all actors: collect a frame's messages, fire once, pass the results on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mindrt.actors.context import Frame, Inbox, Slots
from mindrt.actors.messages import ControlArrow, DataArrow, OpData
from mindrt.errors import RunError


class OpActor:
    """Subclasses write `run`. The arrows are added while the actor set is linked, and never change afterwards."""

    infers = False
    """Whether it only works on shapes. Such actors go ahead of every launch."""
    returns_outputs = False
    """Whether `run` always does, so that it can be called as a function."""

    def __init__(self, name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """A plugin's actor names its inputs and outputs by the values of its `Part`, and a built-in one by slots."""
        self.name = name
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.bound: Slots = [None] * len(self.inputs)
        """The inputs that no message brings: weights are bound when the actor is built."""
        self.expected = 0
        """How many data and control messages make it fire."""
        self.data_arrows: dict[OpActor, list[DataArrow]] = {}
        """By destination, since the arrows to one destination travel as one batch."""
        self.control_arrows: list[ControlArrow] = []

    @property
    def activity(self) -> str:
        """What an error says has failed, where `run` raised something that is not mindrt's own."""
        return f"its {type(self).__name__}"

    def connect(self, output: int, destination: OpActor, input: int) -> None:
        self.data_arrows.setdefault(destination, []).append(DataArrow(output, destination, input))
        destination.expected += 1

    def precede(self, destination: OpActor) -> None:
        if destination not in self.data_arrows and ControlArrow(destination) not in self.control_arrows[-1:]:
            self.control_arrows.append(ControlArrow(destination))
            destination.expected += 1

    def run(self, frame: Frame, inputs: Slots) -> Slots | None:
        """Compute the outputs. An actor that starts a frame of its own returns None, and calls `send` at its end."""
        raise NotImplementedError

    def fire(self, frame: Frame, inputs: Slots) -> None:
        outputs = self.run(frame, inputs)
        inputs.clear()
        if outputs is not None:
            self.send(frame, outputs)

    def send(self, frame: Frame, outputs: Slots) -> None:
        """Data first, then controls."""
        with frame.context.lock:
            for destination, arrows in self.data_arrows.items():
                destination.run_op_data([OpData(input, outputs[output]) for output, _, input in arrows], frame)
            for arrow in self.control_arrows:
                arrow.destination.run_op_control(frame)

    def run_op_data(self, batch: Sequence[OpData], frame: Frame, controls: int = 0) -> None:
        """File the messages, and queue this actor if they were the last."""
        inboxes = frame.inboxes
        inbox = inboxes[self] if self in inboxes else Inbox(self.bound.copy(), self.expected)
        if inbox is None:
            raise RunError(f"{self.name} got a message after it had fired in run {frame.context.sequence}.")
        slots = inbox.slots
        for data in batch:
            input = data.input
            if slots[input] is not None:
                raise RunError(f"{self.name} got a second message for input {input} in run {frame.context.sequence}.")
            slots[input] = data.value
        inbox.missing -= len(batch) + controls
        if inbox.missing:
            inboxes[self] = inbox
        else:
            inboxes[self] = None
            (frame.context.ready_to_infer if self.infers else frame.context.ready).append((self, frame, slots))

    def run_op_control(self, frame: Frame) -> None:
        self.run_op_data((), frame, controls=1)

    def describe(self) -> list[str]:
        """What `explain()` says of a plugin's actor."""
        return [f"{type(self).__name__}: {self.name}"]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"
