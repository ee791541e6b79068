"""What a launch needs to know of a node, gathered once so that no launch walks the graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from mindrt.device.tensor import DeviceTensor
from mindrt.ir import DEFAULT_LAYOUT, Dim, DType, Graph, Layout, Node, Symbol, Value, ValueType


@dataclass(frozen=True, slots=True)
class OpRuntimeInfo:
    """Holds no tensor: the look-ups take the tensors of a given run. An index out of range raises IndexError."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    output_types: tuple[ValueType, ...]
    output_formats: tuple[Layout, ...]
    output_sizes: tuple[Dim, ...]
    """In bytes."""
    workspace_sizes: tuple[Dim, ...]
    defines: tuple[Symbol, ...] = ()
    """The sizes of outputs that are known only after the launch."""

    @staticmethod
    def of(node: Node, workspace_sizes: tuple[Dim, ...] = ()) -> OpRuntimeInfo:
        types = tuple(value.known_type for value in node.outputs if value.known_type)
        formats = node.info.output_layouts if node.info else (DEFAULT_LAYOUT,) * len(types)
        sizes = tuple(type.byte_size for type in types)
        return OpRuntimeInfo(node.inputs, node.outputs, types, formats, sizes, workspace_sizes, node.defines)

    @staticmethod
    def cache_graph(graph: Graph, workspace_sizes: Mapping[Node, tuple[Dim, ...]]) -> None:
        """Attach its info to every node of a graph whose kernels have been selected."""
        for node in graph.nodes:
            node.runtime_info = OpRuntimeInfo.of(node, workspace_sizes.get(node, ()))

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

    def input_tensor(self, index: int, tensors: Mapping[Value, DeviceTensor]) -> DeviceTensor:
        return tensors[self.inputs[index]]

    def output_tensor(self, index: int, tensors: Mapping[Value, DeviceTensor]) -> DeviceTensor:
        return tensors[self.outputs[index]]

    def input_tensors(self, tensors: Mapping[Value, DeviceTensor]) -> list[DeviceTensor]:
        return [tensors[value] for value in self.inputs]
