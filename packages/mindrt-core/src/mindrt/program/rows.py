"""The row of a program: what a launch needs to know of a node, gathered once so that no launch walks a graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from mindrt.device.tensor import DeviceTensor
from mindrt.ir import Dim, DType, Fusion, Graph, KernelInfo, Layout, Node, Origin, Symbol, Value, ValueType
from mindrt.ir.graph import name_origins

if TYPE_CHECKING:
    from mindrt.program.table import Program

Slot: TypeAlias = int
"""The number of a tensor within one program."""


class RunKernel(NamedTuple):
    kernel: int
    """Its key in `Program.kernels`."""
    is_view: bool = False
    """Whether the result may be the first input's memory."""
    overwrites: bool = False
    """Whether the result is the first input, changed in place."""


class Branch(NamedTuple):
    if_true: Program
    if_false: Program
    equals: int | None
    """If given, the condition is an integer, and holds if it is this one."""


class Repeat(NamedTuple):
    body: Program
    carried: int


class Transfer(NamedTuple):
    source: str


class ReadSizes(NamedTuple):
    """Binds what the row defines to its input's elements."""


class ReadShape(NamedTuple):
    """Binds what the row defines to its input's sizes."""


class FindTokens(NamedTuple):
    """Reads a padding mask, and binds what the row defines to the number of tokens that are to be computed."""

    read: tuple[int, ...]
    keeps_empty: bool
    only_ends: bool


class Specialise(NamedTuple):
    template: int
    """Its key in `Program.templates`."""


class CallPython(NamedTuple):
    function: int
    """Its key in `Program.functions`."""
    on_device: bool


class PluginActor(NamedTuple):
    maker: int
    """The key in `Program.functions` of what makes the actor."""
    description: tuple[str, ...]


Action: TypeAlias = (
    RunKernel | Branch | Repeat | Transfer | ReadSizes | ReadShape | FindTokens | Specialise | CallPython | PluginActor
)


@dataclass(frozen=True, slots=True, eq=False)
class OpRuntimeInfo:
    """It holds no node, no tensor and no function. The look-ups take the tensors of a given run, by slot."""

    operator: str
    action: Action | None
    """None for a structural node, until the compiler has compiled its bodies or found a plugin for it."""
    device: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    output_types: tuple[ValueType, ...]
    """Empty for a structural node, whose outputs may have no type."""
    output_formats: tuple[Layout, ...]
    output_sizes: tuple[Dim, ...]
    """In bytes."""
    workspace_sizes: tuple[Dim, ...] = ()
    symbols: frozenset[Symbol] = frozenset()
    """What must be bound before it runs."""
    defines: tuple[Symbol, ...] = ()
    """The sizes that are known only once it has run."""
    effects: bool = False
    origins: tuple[Origin, ...] = ()
    compute_dtype: DType | None = None
    note: str = ""
    """Why it fell back, or stays float32."""
    members: tuple[OpRuntimeInfo, ...] = ()
    """For a recorded launch, the rows that the device walks."""

    @staticmethod
    def of(
        node: Node, slots: Mapping[Value, Slot], action: Action | None = None, workspace_sizes: tuple[Dim, ...] = ()
    ) -> OpRuntimeInfo:
        info = node.info or KernelInfo.plain(node, "")
        types = () if node.operator.fusion is Fusion.STRUCTURAL else tuple(value.type for value in node.outputs)
        return OpRuntimeInfo(
            operator=node.operator.name,
            action=action,
            device=info.device,
            inputs=tuple(map(slots.__getitem__, node.inputs)),
            outputs=tuple(map(slots.__getitem__, node.outputs)),
            output_types=types,
            output_formats=info.output_layouts,
            output_sizes=tuple(type.byte_size for type in types),
            workspace_sizes=workspace_sizes,
            symbols=node.symbols,
            defines=node.defines,
            effects=node.has_effects,
            origins=node.origins,
            compute_dtype=info.compute_dtype,
            note=info.note,
        )

    @staticmethod
    def cache_graph(graph: Graph, workspace_sizes: Mapping[Node, tuple[Dim, ...]]) -> dict[Value, Slot]:
        """Attach its row to every node of a built graph, and return the slot of every value.

        `workspace_sizes` has the nodes that kernels run. A node's place in it is its kernel's key.
        """
        within = (value for node in graph.nodes for value in (*node.inputs, *node.outputs))
        slots = {value: slot for slot, value in enumerate(dict.fromkeys((*graph.inputs, *within, *graph.outputs)))}
        keys = {node: key for key, node in enumerate(workspace_sizes)}
        for node in graph.nodes:
            is_view = node.operator.fusion is Fusion.VIEW
            action = RunKernel(keys[node], is_view, node.operator.overwrites) if node in keys else None
            node.runtime_info = OpRuntimeInfo.of(node, slots, action, workspace_sizes.get(node, ()))
        return slots

    @property
    def place(self) -> str:
        return name_origins(self.origins) if self.origins else self.operator

    @property
    def input_count(self) -> int:
        return len(self.inputs)

    @property
    def output_count(self) -> int:
        return len(self.outputs)

    @property
    def workspace_count(self) -> int:
        return len(self.workspace_sizes)

    def output_dtype(self, index: int) -> DType:
        return self.output_types[index].dtype

    def input_tensor(self, index: int, tensors: Mapping[Slot, DeviceTensor]) -> DeviceTensor:
        return tensors[self.inputs[index]]

    def output_tensor(self, index: int, tensors: Mapping[Slot, DeviceTensor]) -> DeviceTensor:
        return tensors[self.outputs[index]]

    def input_tensors(self, tensors: Mapping[Slot, DeviceTensor]) -> list[DeviceTensor]:
        return [tensors[slot] for slot in self.inputs]
