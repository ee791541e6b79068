"""The actor for a graph that cannot be compiled until a run shows its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from mindrt.actors.actor import OpActor
from mindrt.actors.actor_set import ActorSet
from mindrt.actors.context import Frame, OpContext, Slots
from mindrt.actors.kernels import SuperKernelActor
from mindrt.caching import OnceCache
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import UnsupportedError
from mindrt.ir import Demand
from mindrt.ir.deferral import MOST_CONTENTS
from mindrt.program import table
from mindrt.program.rows import Slot
from mindrt.program.table import Program, Seen, Template


class AnyTypeKernelActor(SuperKernelActor):
    """Receives its inputs, finds or builds the actor set for their key, sends them in, and sends the outputs on.

    The template's `transform` clones it for a key and infers its types, its `compile` makes a program of that, with
    copies back to this device from any kernel that fell to another, and `schedule` links the program's actors.
    """

    returns_outputs = False

    def __init__(
        self,
        name: str,
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        template: Template,
        schedule: Callable[[Program], ActorSet],
    ) -> None:
        OpActor.__init__(self, name, inputs, outputs)
        self.template = template
        self._schedule = schedule
        self._linked = OnceCache[ActorSet](table.MOST_VARIANTS)

    def run(self, frame: Frame, inputs: Slots) -> None:
        actors = self.specialise(inputs, frame.context)
        actors.start(frame.context, frame.bindings, inputs, partial(self.send, frame))

    def specialise(self, inputs: Sequence[DeviceTensor], context: OpContext) -> ActorSet:
        pairs = zip(inputs, self.template.demands, strict=True)
        key = tuple([None if demand is None else self._see(tensor, demand, context) for tensor, demand in pairs])
        return self._linked.get(key, lambda: self._schedule(self.template.variant(key, context.check)), context.check)

    def _see(self, tensor: DeviceTensor, demand: Demand, context: OpContext) -> Seen:
        if demand is Demand.RANK:
            return Seen(tensor.dtype, len(tensor.shape))
        if demand is Demand.SHAPE:
            return Seen(tensor.dtype, len(tensor.shape), tensor.shape)
        array = context.read(tensor)
        if array.size > MOST_CONTENTS:
            raise UnsupportedError(
                f"{self.name}: the graph depends on the contents of {tensor.type}, and the limit for that is "
                f"{MOST_CONTENTS} elements."
            )
        return Seen(tensor.dtype, array.ndim, tensor.shape, array.tobytes())
