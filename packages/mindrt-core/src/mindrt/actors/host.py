"""The actors that take tensors off their device: to copy them, to read sizes from them, or to call Python."""

import numpy as np

from mindrt.actors.actor import OpActor
from mindrt.actors.context import Frame, Slots
from mindrt.device.foreign import as_array
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError, RunError
from mindrt.ir import Array, Sizes
from mindrt.program.route import bind_sizes
from mindrt.program.rows import CallPython, FindTokens, OpRuntimeInfo
from mindrt.program.table import Program
from mindrt.program.tokens import find_tokens


class RowActor(OpActor):
    """An actor for one structural row, whose outputs lie on `device`."""

    def __init__(self, program: Program, row: OpRuntimeInfo) -> None:
        super().__init__(row.place, row.inputs, row.outputs)
        self.device = program.devices[row.device]
        self.defines = row.defines
        self.output_types = program.types_of(row.outputs)


class CopyActor(RowActor):
    """Moves a tensor to another device, through the host. It arrives in the default layout."""

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        (source,) = inputs
        array = frame.context.read(source)
        moved = DeviceTensor.upload(np.asarray(array, order="C"), self.device)
        # Two devices that both live on the host may share the memory, so it is no more the run's own than it was.
        moved.owner = source.owner
        return [moved]


class ReadSizesActor(RowActor):
    """Binds symbols to the elements of a small tensor: the one place where inference waits for a value."""

    infers = True

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        frame.bindings.update(zip(self.defines, map(int, frame.context.read(inputs[0]).flat), strict=True))
        return []


class ReadShapeActor(RowActor):
    """Binds symbols to the shape of a tensor, and passes the tensor on."""

    infers = True

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        bind_sizes(frame.bindings, self.defines, self.output_types, inputs)
        return inputs.copy()


class FindTokensActor(RowActor):
    """Reads a padding mask. It goes ahead of every launch, since all their sizes depend on the count of tokens."""

    infers = returns_outputs = True

    def __init__(self, program: Program, row: OpRuntimeInfo, rule: FindTokens) -> None:
        super().__init__(program, row)
        self.rule = rule

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        tokens = find_tokens(self.rule, *map(frame.context.read, inputs))
        frame.bindings.update(dict.fromkeys(self.defines, tokens.positions.size))
        return [DeviceTensor.upload(array, self.device) for array in tokens]


class PythonCallActor(RowActor):
    """Calls the user's function with arrays of its own, and takes copies of what it returns."""

    def __init__(self, program: Program, row: OpRuntimeInfo, call: CallPython) -> None:
        super().__init__(program, row)
        self._function = program.functions[call.function]
        self._on_device = call.on_device

    @property
    def activity(self) -> str:
        return "the function"

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        context = frame.context
        device = self.device
        on_device = self._on_device
        if on_device:
            device.synchronize(context)
        returned = self._function(*[tensor.array if on_device else np.array(context.read(tensor)) for tensor in inputs])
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
        for expected, tensor in zip(self.output_types, tensors, strict=True):
            if expected is None:
                continue
            if len(tensor.shape) == len(expected.shape):
                bind_sizes(frame.bindings, self.defines, [expected], [tensor])
                expected = expected.resolve(Sizes(frame.bindings))
            if tensor.type != expected:
                raise RunError(f"{self.name}: the function returned {tensor.type}, not {expected}.")
