"""The actors that run a body's actor set in a frame of the run. However long a loop is, the stack does not grow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np

from mindrt.actors.actor_set import ActorSet
from mindrt.actors.context import Frame, Slots
from mindrt.actors.device_loop import DeviceLoop
from mindrt.actors.host import RowActor
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError
from mindrt.ir import Array, Sizes, ValueType, dims, dtypes
from mindrt.program.route import bind_sizes
from mindrt.program.rows import Branch, OpRuntimeInfo, Repeat
from mindrt.program.table import Program

Link = Callable[[Program], ActorSet]


class _ControlActor(RowActor):
    def _scalar(self, frame: Frame, tensor: DeviceTensor, what: str) -> int:
        array = frame.context.read(tensor)
        if array.size != 1:
            raise InputError(f"{self.name}: {what} must have one element, not be {tensor.type}.")
        return int(array.item())

    def _with_sizes_bound(self, frame: Frame, outputs: Slots) -> Slots:
        if self.defines:
            bind_sizes(frame.bindings, self.defines, self.output_types, outputs)
        return outputs

    def _finish(self, frame: Frame, outputs: Slots) -> None:
        self.send(frame, self._with_sizes_bound(frame, outputs))


class BranchActor(_ControlActor):
    """Runs one of two bodies. The other launches nothing."""

    def __init__(self, program: Program, row: OpRuntimeInfo, branch: Branch, link: Link) -> None:
        super().__init__(program, row)
        self._if_true = link(branch.if_true)
        self._if_false = link(branch.if_false)
        self._equals = branch.equals
        self._boundary = 1 + len(self._if_true.entry.outputs)
        self.returns_outputs = self._if_true.is_callable and self._if_false.is_callable

    def run(self, frame: Frame, inputs: Slots) -> Slots | None:
        condition = self._scalar(frame, inputs[0], "the condition")
        if condition if self._equals is None else condition == self._equals:
            body, operands = self._if_true, inputs[1 : self._boundary]
        else:
            body, operands = self._if_false, inputs[self._boundary :]
        if self.returns_outputs:
            inputs.clear()
            return self._with_sizes_bound(frame, body.call(frame.context, frame.bindings, operands))
        body.start(frame.context, frame.bindings, operands, partial(self._finish, frame))
        return None


@dataclass(slots=True)
class _Progress:
    """How far one pass through a loop has come."""

    frame: Frame
    limit: int
    captured: Slots
    emitted: list[list[Array]]
    """For each emitted value, what the trips so far gave."""
    claims: list[object] = field(default_factory=list)
    trips: int = 0


class LoopActor(_ControlActor):
    """Runs a body trip after trip, each in a new frame, so that only what the body emits adds up.

    A body that is one launch is left to the device, if that can run the trips by itself.

    The *state* between two trips is the condition, the carried values, and what the last trip emitted.
    """

    def __init__(self, program: Program, row: OpRuntimeInfo, repeat: Repeat, link: Link) -> None:
        super().__init__(program, row)
        self._body = link(repeat.body)
        self._carried = repeat.carried
        self._emitted_types = repeat.body.types_of(repeat.body.outputs[1 + repeat.carried :])
        self._device_loop = DeviceLoop.of(self._body, repeat.carried)
        self._true = DeviceTensor.upload(np.array(True), self.device)
        self._zero = self._upload_number(0)
        arrows = chain.from_iterable(self._body.entry.data_arrows.values())
        self._reads_number = any(arrow.output == 0 for arrow in arrows)

    def run(self, frame: Frame, inputs: Slots) -> None:
        limit = self._scalar(frame, inputs[0], "the trip count")
        has_trips = limit > 0 and self._scalar(frame, inputs[1], "the condition")
        if self._device_loop and has_trips and not frame.context.callbacks:
            results = self._device_loop.run(frame, [self._zero, self._true, *inputs[2:]], limit)
            if results is not None:
                inputs.clear()
                self._finish(frame, results)
                return
        boundary = 2 + self._carried
        progress = _Progress(frame, limit, inputs[boundary:], [[] for _ in self.outputs[self._carried :]])
        state = inputs[1:boundary]
        inputs.clear()
        self._go_on(progress, state)

    def _go_on(self, progress: _Progress, state: Slots) -> None:
        frame, context = progress.frame, progress.frame.context
        while operands := self._advance(progress, state):
            # Calls are quicker, but a trip by messages lets the run's other actors have their turn.
            if context.ready or context.ready_to_infer or not self._body.is_callable:
                self._body.start(context, frame.bindings, operands, partial(self._go_on, progress))
                return
            state = self._body.call(context, frame.bindings, operands)
        self._finish(frame, self._results(progress, state))

    def _advance(self, progress: _Progress, state: Slots) -> Slots | None:
        """Keep what was emitted. If there is another trip, empty `state` into the operands for it."""
        frame, boundary = progress.frame, 1 + self._carried
        for kept, tensor in zip(progress.emitted, state[boundary:], strict=False):
            # A copy, since a view would keep all of the trip's buffer alive.
            kept.append(np.array(frame.context.read(tensor)))
            progress.claims.append(frame.context.lease.claim(kept[-1].nbytes))
        if progress.trips >= progress.limit or not self._scalar(frame, state[0], "the condition"):
            return None
        number = self._upload_number(progress.trips) if self._reads_number else self._zero
        operands = [number, self._true, *state[1:boundary], *progress.captured]
        progress.trips += 1
        state.clear()
        return operands

    def _upload_number(self, number: int) -> DeviceTensor:
        return DeviceTensor.upload(np.array(number, np.int64), self.device)

    def _results(self, progress: _Progress, state: Slots) -> Slots:
        emitted = zip(self._emitted_types, progress.emitted, strict=True)
        return [*state[1 : 1 + self._carried], *(self._stack(progress.frame, type, kept) for type, kept in emitted)]

    def _stack(self, frame: Frame, type: ValueType | None, arrays: list[Array]) -> DeviceTensor:
        if not arrays:
            dtype = type.dtype if type else dtypes.FLOAT32
            stacked = np.empty((0, *self._shape_without_trips(frame, type)), dtype)
        elif len({(array.dtype, array.shape) for array in arrays}) == 1:
            stacked = np.stack(arrays)
        else:
            shapes = " and ".join(map(str, list(dict.fromkeys(array.shape for array in arrays))[:2]))
            raise InputError(f"{self.name}: the trips emit the shapes {shapes}, which cannot be stacked.")
        tensor = DeviceTensor.upload(stacked, self.device)
        tensor.owner = frame.context.lease.claim(stacked.nbytes)
        return tensor

    @staticmethod
    def _shape_without_trips(frame: Frame, type: ValueType | None) -> list[int]:
        """The shape that a trip would have emitted, with 0 for a size that only a trip could tell."""
        sizes = Sizes(frame.bindings)
        shape = type.shape if type else ()
        return [max(sizes[size], 0) if dims.symbols_of([size]) <= frame.bindings.keys() else 0 for size in shape]
