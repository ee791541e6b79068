"""What the graph hooks and the actor hook register. Wherever order matters, a higher priority goes first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mindrt.device.context import DeviceContext
from mindrt.ir import Folder, Graph, KernelInfo, Node, Value
from mindrt.ir.signature import Signature
from mindrt.options import Options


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
    """A model that can be built again and again. A Model keeps it in place of the graph, and pickles as it."""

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


@dataclass(frozen=True)
class Pass:
    """A function from a graph to a graph with the same inputs and results.

    Core applies it to the bodies of control flow too, each on its own. A pass leaves structural nodes as they are,
    and takes care over their outputs, which may have no type.
    """

    name: str
    run: Callable[[Graph, PassContext], Graph]
    priority: int = 0
