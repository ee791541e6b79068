"""Values, nodes and graphs: the plain data that every step of the compiler reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, cast

from mindrt.ir import dims
from mindrt.ir.dims import Shape
from mindrt.ir.dtypes import Array, DType
from mindrt.ir.expressions import Dim, Symbol
from mindrt.ir.kernel_info import KernelInfo
from mindrt.ir.types import ValueType

if TYPE_CHECKING:
    from mindrt.ir.operator import Operator
    from mindrt.program.rows import OpRuntimeInfo

T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """A node as the user knows it. Origins survive decomposition and fusion, so that errors can name them."""

    kind: str
    name: str = ""
    inputs: tuple[str, ...] = ()
    location: str = ""
    """A file and line of the user's code, where there is one."""

    def __str__(self) -> str:
        place = f"{self.kind} node {self.name!r}" if self.name else self.kind
        return f"{place} at {self.location}" if self.location else place


def name_origins(origins: Sequence[Origin]) -> str:
    if len(origins) <= 3:
        return ", ".join(map(str, origins)) or "the graph"
    return f"the {len(origins)} nodes from {origins[0]} to {origins[-1]}"


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor in a graph: an input, a constant, or an output of a node."""

    known_type: ValueType | None
    """None where the dtype or the rank is known only at run time."""
    name: str = ""
    producer: Node | None = None
    constant: Array | None = None

    @property
    def type(self) -> ValueType:
        if self.known_type is None:
            raise TypeError("this value has no type until the graph runs; use it within `defer`")
        return self.known_type

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def scalar(self) -> float | None:
        """The only element of a constant that has just one."""
        return self.constant.item() if self.constant is not None and self.constant.size == 1 else None

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.known_type or 'any'}>"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One use of an operator. Passes make new nodes; only `info` and `runtime_info` are filled in later."""

    operator: Operator
    inputs: tuple[Value, ...]
    attributes: Mapping[str, object]
    """Hashable, and named and typed by the keyword arguments of the operator's type rule."""
    outputs: tuple[Value, ...] = ()
    origins: tuple[Origin, ...] = ()
    defines: tuple[Symbol, ...] = ()
    """The symbols that are bound once this node has run."""
    info: KernelInfo | None = None
    runtime_info: OpRuntimeInfo | None = None

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def place(self) -> str:
        return name_origins(self.origins) if self.origins else self.operator.name

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that must be bound before this node runs."""
        types = [value.known_type for value in (*self.inputs, *self.outputs)]
        return dims.symbols_of([*types, *self.attributes.values()]).difference(self.defines)

    @property
    def bodies(self) -> dict[str, Graph]:
        return {name: body for name, body in self.attributes.items() if isinstance(body, Graph)}

    @property
    def has_effects(self) -> bool:
        """Whether this node must run, and in order, even if nothing reads its outputs."""
        own = self.operator.effects or bool(self.attributes.get("effects"))
        return own or any(body.has_effects for body in self.bodies.values())

    def attribute(self, name: str, kind: type[T]) -> T:
        found = self.attributes[name]
        if not isinstance(found, kind):
            raise TypeError(f"{self.operator.name}: the attribute {name!r} is {found!r}, not {kind.__name__}")
        return found

    def integers(self, name: str) -> tuple[int, ...]:
        return cast("tuple[int, ...]", self.attributes[name])

    def dims(self, name: str) -> Shape:
        return cast("Shape", self.attributes[name])

    def clone(self, inputs: Iterable[Value], **attributes: object) -> Node:
        """A node like this one, of the same output types, that reads `inputs`."""
        copy = Node(self.operator, tuple(inputs), {**self.attributes, **attributes}, (), self.origins, self.defines)
        copy.outputs = tuple(Value(output.known_type, output.name, copy) for output in self.outputs)
        copy.info = self.info
        return copy

    def __repr__(self) -> str:
        return f"<{self.operator.name} of {self.place}>"


class Renaming(dict[Value, Value]):
    """What each value has become while a graph is copied. One that is not listed stays itself."""

    def of(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple([self.get(value, value) for value in values])

    def replace_outputs(self, node: Node, results: Iterable[Value]) -> None:
        self.update(zip(node.outputs, results, strict=True))

    def clone(self, node: Node) -> Node:
        """A copy of `node` that reads the new values, and whose outputs take the place of its own."""
        copy = node.clone(self.of(node.inputs))
        self.replace_outputs(node, copy.outputs)
        return copy


@dataclass(frozen=True)
class Check:
    """A condition on sizes that a type rule could not decide. A run fails unless it holds.

    Checks belong to the graph, so they outlive nodes that are folded away or fused.
    """

    condition: Dim
    message: str
    """A format string whose fields are `facts`."""
    facts: tuple[object, ...] = ()
    origins: tuple[Origin, ...] = ()

    @property
    def symbols(self) -> frozenset[Symbol]:
        return dims.symbols_of([self.condition])


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Nodes in an order in which they can run. A body reads outer values through its inputs only."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    checks: tuple[Check, ...] = ()
    defines: frozenset[Symbol] = field(default_factory=frozenset)
    """The symbols that are bound from the inputs' shapes on entry."""
    padding: tuple[str, ...] = ()
    """For `explain()`: what a pass has found out about the padding of its inputs."""

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that an enclosing graph must bind."""
        types = [value.known_type for value in (*self.inputs, *self.outputs)]
        used = dims.symbols_of([*types, *self.nodes, *self.checks])
        return used.difference(self.defines, *(node.defines for node in self.nodes))

    @cached_property
    def has_effects(self) -> bool:
        return any(node.has_effects for node in self.nodes)

    @cached_property
    def consumers(self) -> Mapping[Value, Sequence[Node]]:
        """The nodes that read each value, once for each time that they read it."""
        found = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
        return found

    def __repr__(self) -> str:
        from mindrt.ir.printer import format_graph

        return format_graph(self)


def origins_of(nodes: Iterable[Node]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))
