"""How a part of a compiled graph gets its actor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from mindrt.actors.actor import OpActor
from mindrt.actors.actor_set import ActorSet
from mindrt.device.context import DeviceContext
from mindrt.device.step import Step
from mindrt.device.tensor import DeviceTensor
from mindrt.ir import Folder, Graph, Node, Value
from mindrt.options import Options


class GraphCompiler(Protocol):
    """What an actor that holds graphs needs of the compiler."""

    options: Options
    folder: Folder | None

    def compile(self, graph: Graph) -> Program: ...

    def schedule(self, program: Program) -> ActorSet: ...

    def body(self, graph: Graph) -> ActorSet:
        """Compile and schedule a control-flow body, once."""


@dataclass(frozen=True)
class Program:
    """A graph whose kernels are prepared and whose weights are on their devices."""

    graph: Graph
    steps: Mapping[Node, Step]
    """For every node that is not structural."""
    weights: Mapping[Value, DeviceTensor]
    """For every constant. The array is None where all the kernels that read it have absorbed it."""
    input_devices: tuple[DeviceContext, ...] = ()
    """Where each input must arrive. One without a type goes to the host if this device cannot store it."""


@dataclass(frozen=True)
class Part:
    """One structural node, or a straight stretch of kernels on one device."""

    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    """What its actor is given: a structural node's inputs, or what a stretch reads from outside, less the weights."""
    outputs: tuple[Value, ...]
    """What its actor gives: a structural node's outputs, or what is read after the stretch."""
    device: DeviceContext
    program: Program
    compiler: GraphCompiler


@dataclass(frozen=True)
class ActorFactory:
    """Factories are asked in order of falling priority. The built-in ones have priority 0."""

    name: str
    create: Callable[[Part], OpActor | None]
    """Returns None to leave the part to the next factory."""
    priority: int = 1
