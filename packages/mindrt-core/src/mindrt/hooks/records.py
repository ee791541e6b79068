"""What the graph hooks and the actor hook register. Wherever order matters, a higher priority goes first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from mindrt.device.context import DeviceContext
from mindrt.ir import Folder, Graph, KernelInfo, Node, Value
from mindrt.ir.signature import Signature
from mindrt.options import Options

if TYPE_CHECKING:
    from mindrt.actors.actor import OpActor
    from mindrt.compiler.building import BuiltGraph
    from mindrt.compiler.pipeline import Compiler


@dataclass(frozen=True)
class CustomOperator:
    """Tells the ONNX front end how to build a node: `build(*inputs, **attributes)` calls operators."""

    domain: str
    name: str
    build: Callable[..., Value | Sequence[Value]]
    since: int = 1
    """The first version of the domain to which it applies."""


@dataclass(frozen=True)
class ImportContext:
    """What a front end is given to build a graph."""

    options: Options = field(default_factory=Options)
    folder: Folder | None = None
    operators: Sequence[CustomOperator] = ()
    overridden: frozenset[str] = frozenset()
    """The names among `Signature.optional` that are to be inputs this time."""


class Source(Protocol):
    """A model that can be built again and again. A Model keeps it in place of the graph, and pickles as it.

    For `load(cache=...)`, it also needs `external_files`: the status of each other file that it has read, from before
    it did, by its path from the model's folder.
    """

    def build(self, context: ImportContext, /) -> tuple[Graph, Signature]: ...


@dataclass(frozen=True)
class FrontEnd:
    """Reads one kind of model."""

    name: str
    open: Callable[[object, Options], Source | None]
    """Takes what was passed to `load`, and returns None if that is not its kind."""
    priority: int = 0


@dataclass(frozen=True)
class PassContext:
    """What a pass may know besides its graph."""

    options: Options
    device: DeviceContext | None = None
    folder: Folder | None = None
    select: Callable[[Node], KernelInfo | None] = lambda node: None
    """Selects a kernel for one node on the Model's device. None means that the device declines it."""
    outermost: bool = False
    """Whether the graph is a Model's own, whose inputs are the feeds, and not a body."""


@dataclass(frozen=True)
class Pass:
    """A function from a graph to a graph with the same inputs and results.

    Core applies it to the bodies of control flow too, each on its own. A pass leaves structural nodes as they are,
    and takes care over their outputs, which may have no type.
    """

    name: str
    run: Callable[[Graph, PassContext], Graph]
    priority: int = 0


@dataclass(frozen=True)
class Part:
    """One structural node, or a straight stretch of kernels on one device."""

    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    """What its actor is given: a structural node's inputs, or what a stretch reads from outside, less the weights."""
    outputs: tuple[Value, ...]
    """What its actor gives: a structural node's outputs, or what is read after the stretch."""
    device: DeviceContext
    program: BuiltGraph
    """The graph that it is a part of, with its prepared kernels and its weights."""
    compiler: Compiler
    """For an actor that holds graphs: `body(graph)` gives the actors for one."""


@dataclass(frozen=True)
class ActorFactory:
    """Factories are asked in order of falling priority. The built-in actors have priority 0."""

    name: str
    create: Callable[[Part], OpActor | None]
    """Returns None to leave the part to the next factory."""
    priority: int = 1
