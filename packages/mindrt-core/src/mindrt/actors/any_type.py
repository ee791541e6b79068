"""The actor for a graph that cannot be compiled until a run shows its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from mindrt.actors.actor_set import ActorSet, indented
from mindrt.actors.context import Frame, OpContext, Slots
from mindrt.actors.kernels import SuperKernelActor
from mindrt.caching import OnceCache
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError, OperandError, UnsupportedError
from mindrt.ir import Array, Demand, DType, Value
from mindrt.ir.deferral import MOST_CONTENTS
from mindrt.ir.types import format_type

GraphT = TypeVar("GraphT")
CompiledT = TypeVar("CompiledT")
ActorsT = TypeVar("ActorsT", bound=ActorSet)

MOST_VARIANTS = 64


class Seen(NamedTuple):
    """What a run shows of one input, as far as the graph depends on it."""

    dtype: DType
    rank: int
    shape: tuple[int, ...] | None = None
    data: bytes | None = None

    @property
    def contents(self) -> Array | None:
        return None if self.data is None else np.frombuffer(self.data, self.dtype).reshape(self.shape or ())

    def __str__(self) -> str:
        return format_type(self.dtype, "?" * self.rank if self.shape is None else self.shape)


Key = tuple[Seen | None, ...]
"""None for an input whose type was known all along."""


class AnyTypeKernelActor(SuperKernelActor, Generic[ActorsT]):
    """Receives its inputs, finds or builds the actor set for their key, sends them in, and sends the outputs on.

    `transform` clones the template for a key and infers its types, `compile` selects and prepares the kernels, and
    `schedule` links their actors, with copies back to this device from any kernel that fell to another.
    """

    returns_outputs = False

    def __init__(
        self,
        name: str,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        demands: Sequence[Demand],
        transform: Callable[[Key], GraphT],
        compile: Callable[[GraphT], CompiledT],
        schedule: Callable[[CompiledT], ActorsT],
    ) -> None:
        super().__init__(name, inputs, outputs)
        self._demands = [
            None if value.known_type and demand is Demand.RANK else demand
            for value, demand in zip(inputs, demands, strict=True)
        ]
        self._variants = OnceCache[tuple[Key, ActorsT]](MOST_VARIANTS)

        def build(key: Key) -> tuple[Key, ActorsT]:
            try:
                graph = transform(key)
            except OperandError as error:
                # The template fits other types, so it is these inputs that are wrong.
                raise InputError(str(error)) from error
            return key, schedule(compile(graph))

        self._build = build

    def run(self, frame: Frame, inputs: Slots) -> None:
        actors = self.specialise(inputs, frame.context)
        actors.start(frame.context, frame.bindings, inputs, partial(self.send, frame))

    def specialise(self, inputs: Sequence[DeviceTensor], context: OpContext) -> ActorsT:
        pairs = zip(inputs, self._demands, strict=True)
        key = tuple([None if demand is None else self._see(tensor, demand, context) for tensor, demand in pairs])
        return self._variants.get(key, partial(self._build, key), context.check)[1]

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

    def describe(self) -> list[str]:
        lines = [f"any-type graph from {self.name}, compiled when a run shows its types"]
        for key, actors in self._variants.values():
            lines.extend(indented(f"  for {', '.join(str(seen) for seen in key if seen)}:", actors))
        return lines
