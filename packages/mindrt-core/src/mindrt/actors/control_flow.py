"""The actors that run a body's actor set in a frame of the run. Nothing recurses: a frame's end is one more message."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mindrt.actors.actor import bind_sizes
from mindrt.actors.boundary import ActorSet, indented
from mindrt.actors.context import Frame, Slots
from mindrt.actors.host import NodeActor
from mindrt.device.context import DeviceContext
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError
from mindrt.ir import Array, Graph, Node, Sizes, Value, dims, dtypes


class _ControlActor(NodeActor):
    def _scalar(self, frame: Frame, tensor: DeviceTensor, what: str) -> int:
        array = frame.context.read(tensor)
        if array.size != 1:
            raise InputError(f"{self.name}: {what} must have one element, not be {tensor.type}.")
        return int(array.item())

    def _with_sizes_bound(self, frame: Frame, outputs: Slots) -> Slots:
        if self.node.defines:
            bind_sizes(frame, self.node.defines, self.outputs, outputs)
        return outputs

    def _finish(self, frame: Frame, outputs: Slots) -> None:
        self.send(frame, self._with_sizes_bound(frame, outputs))


class BranchActor(_ControlActor):
    """Runs one of two bodies. The other launches nothing."""

    def __init__(self, node: Node, device: DeviceContext, compile: Callable[[Graph], ActorSet]) -> None:
        super().__init__(node, device)
        self._if_true = compile(node.attribute("if_true", Graph))
        self._if_false = compile(node.attribute("if_false", Graph))
        self._equals = node.attributes["equals"]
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

    def describe(self) -> list[str]:
        return [*indented(f"if, for {self.name}:", self._if_true), *indented("else:", self._if_false)]


class LoopActor(_ControlActor):
    """Runs a body trip after trip, each in a new frame, so that only what the body emits adds up."""

    def __init__(self, node: Node, device: DeviceContext, compile: Callable[[Graph], ActorSet]) -> None:
        super().__init__(node, device)
        self._graph = node.attribute("body", Graph)
        self._body = compile(self._graph)
        self._carried = node.attribute("carried", int)
        self._true = DeviceTensor.upload(np.array(True), device)

    def run(self, frame: Frame, inputs: Slots) -> None:
        limit = self._scalar(frame, inputs[0], "the trip count")
        emitted: list[list[tuple[Array, object]]] = [[] for _ in self.outputs[self._carried :]]
        self._trip(frame, limit, inputs[2 + self._carried :], emitted, 0, inputs[1 : 2 + self._carried])

    def _trip(
        self,
        frame: Frame,
        limit: int,
        captured: Slots,
        emitted: list[list[tuple[Array, object]]],
        number: int,
        state: Slots,
    ) -> None:
        """`state` is the condition, the carried values, and what the trip before this one emitted."""
        context = frame.context
        for kept, tensor in zip(emitted, state[1 + self._carried :], strict=False):
            # A copy, since a view would keep all of the trip's buffer alive.
            array = np.array(context.read(tensor))
            kept.append((array, context.lease.claim(array.nbytes)))
        carried = state[1 : 1 + self._carried]
        if number < limit and self._scalar(frame, state[0], "the condition"):
            operands = [DeviceTensor.upload(np.array(number, np.int64), self.device), self._true, *carried, *captured]
            following = partial(self._trip, frame, limit, captured, emitted, number + 1)
            self._body.start(context, frame.bindings, operands, following)
        else:
            values = self._graph.outputs[1 + self._carried :]
            stacks = [
                self._stack(frame, value, [a for a, _ in kept]) for value, kept in zip(values, emitted, strict=True)
            ]
            self._finish(frame, [*carried, *stacks])

    def _stack(self, frame: Frame, value: Value, arrays: list[Array]) -> DeviceTensor:
        if not arrays:
            dtype = value.dtype if value.known_type else dtypes.FLOAT32
            stacked = np.empty((0, *self._shape_without_trips(frame, value)), dtype)
        elif len({(array.dtype, array.shape) for array in arrays}) == 1:
            stacked = np.stack(arrays)
        else:
            shapes = " and ".join(map(str, list(dict.fromkeys(array.shape for array in arrays))[:2]))
            raise InputError(f"{self.name}: the trips emit the shapes {shapes}, which cannot be stacked.")
        tensor = DeviceTensor.upload(stacked, self.device)
        tensor.owner = frame.context.lease.claim(stacked.nbytes)
        return tensor

    @staticmethod
    def _shape_without_trips(frame: Frame, value: Value) -> list[int]:
        """The shape that a trip would have emitted, with 0 for a size that only a trip could tell."""
        sizes = Sizes(frame.bindings)
        shape = value.shape if value.known_type else ()
        return [max(sizes[size], 0) if dims.symbols_of([size]) <= frame.bindings.keys() else 0 for size in shape]

    def describe(self) -> list[str]:
        return indented(f"loop, for {self.name}:", self._body)
