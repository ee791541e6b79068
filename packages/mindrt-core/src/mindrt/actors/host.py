"""The actors that take tensors off their device: to copy them, to read sizes from them, or to call Python."""

from collections.abc import Callable
from typing import cast

import numpy as np

from mindrt.actors.actor import OpActor, bind_sizes
from mindrt.actors.context import Frame, Slots
from mindrt.device.context import DeviceContext
from mindrt.device.foreign import as_array
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError, RunError
from mindrt.ir import Array, Node, Sizes, ValueType


class NodeActor(OpActor):
    """An actor for one structural node, whose outputs lie on `device`."""

    def __init__(self, node: Node, device: DeviceContext) -> None:
        super().__init__(node.place, node.inputs, node.outputs)
        self.node = node
        self.device = device

    def describe(self) -> list[str]:
        return [f"{self.node.operator.name} for {self.name}"]


class CopyActor(NodeActor):
    """Moves a tensor to another device, through the host. It arrives in the default layout."""

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        (source,) = inputs
        array = frame.context.read(source)
        moved = DeviceTensor.upload(np.asarray(array, order="C"), self.device)
        # Two devices that both live on the host may share the memory, so it is no more the run's own than it was.
        moved.owner = source.owner
        return [moved]

    def describe(self) -> list[str]:
        return [f"copy from {self.node.attributes['source']} to {self.device.name}"]


class ReadSizesActor(NodeActor):
    """Binds symbols to the elements of a small tensor: the one place where inference waits for a value."""

    infers = True

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        symbols = self.node.attribute("symbols", tuple)
        frame.bindings.update(zip(symbols, map(int, frame.context.read(inputs[0]).flat), strict=True))
        return []


class ReadShapeActor(NodeActor):
    """Binds symbols to the shape of a tensor, and passes the tensor on."""

    infers = True

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        bind_sizes(frame, self.node.defines, self.outputs, inputs)
        return inputs.copy()


class PythonCallActor(NodeActor):
    """Calls the user's function with arrays of its own, and takes copies of what it returns."""

    @property
    def activity(self) -> str:
        return "the function"

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        function = cast("Callable[..., object]", self.node.attributes["function"])
        context, device, on_device = frame.context, self.device, self.node.attributes["on_device"]
        if on_device:
            device.synchronize(context)
        returned = function(*[tensor.array if on_device else np.array(context.read(tensor)) for tensor in inputs])
        if not self.outputs:
            return []
        # A list may as well be the elements of one result.
        several = (tuple, list) if on_device or len(self.outputs) > 1 else (tuple,)
        results = returned if isinstance(returned, several) else [returned]
        if len(results) != len(self.outputs):
            raise RunError(f"{self.name}: the function returned {len(results)} results, not {len(self.outputs)}.")
        if on_device:
            # Adopting a result puts the work that the function queued for it before the device's own.
            tensors = [DeviceTensor.wrap(it if (own := device.adopt(it)) is None else own, device) for it in results]
        else:
            tensors = [DeviceTensor.upload(self._as_array(result), device) for result in results]
        self._require_declared_types(frame, tensors)
        return tensors

    def _as_array(self, result: object) -> Array:
        try:
            return np.array(as_array(result), order="C")
        except InputError as error:
            raise RunError(f"{self.name}: what the function returned is not a tensor: {error}") from error.__cause__

    def _require_declared_types(self, frame: Frame, tensors: list[DeviceTensor]) -> None:
        for value, tensor in zip(self.outputs, tensors, strict=True):
            if value.known_type is None:
                continue
            expected: ValueType = value.type
            if len(tensor.shape) == value.rank:
                bind_sizes(frame, self.node.defines, [value], [tensor])
                expected = expected.resolve(Sizes(frame.bindings))
            if tensor.type != expected:
                raise RunError(f"{self.name}: the function returned {tensor.type}, not {expected}.")
