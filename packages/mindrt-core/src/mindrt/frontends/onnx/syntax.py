"""A model as plain records: checked, sorted and free of protobuf, but not yet typed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from mindrt.frontends.onnx.weights import Stored
from mindrt.ir import Array
from mindrt.ir.signature import TensorType

Opsets = Mapping[str, int]
"""The version of each domain."""


@dataclass(frozen=True, slots=True)
class Reference:
    """An attribute of a node within a function, which takes its value from the call's attribute `name`."""

    name: str


@dataclass(frozen=True, slots=True)
class OnnxNode:
    """An empty name among the inputs or outputs is one that is omitted."""

    domain: str
    kind: str
    overload: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, object]
    bodies: tuple[OnnxGraph, ...]
    """The graphs among its attributes."""
    captures: tuple[str, ...]
    """The outer values that its bodies read."""

    @property
    def operator(self) -> str:
        return f"{self.domain}.{self.kind}" if self.domain else self.kind

    @property
    def location(self) -> str:
        """What tells an unnamed node from the others."""
        return "" if self.name or not self.outputs else f"the output {self.outputs[-1]!r}"

    def __str__(self) -> str:
        return f"node {self.name!r}" if self.name else f"the node at {self.location or 'no output'}"


@dataclass(frozen=True, slots=True)
class OnnxGraph:
    """Nodes in an order in which they can run. Declared types are promises that nothing has checked."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[OnnxNode, ...]
    initializers: Mapping[str, Array | Stored]
    captures: tuple[str, ...]
    """The names that it reads and does not define."""
    declared_inputs: tuple[TensorType, ...] = ()
    declared_outputs: tuple[TensorType, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class OnnxFunction:
    body: OnnxGraph
    opsets: Opsets
    defaults: Mapping[str, object]


@dataclass(frozen=True, slots=True)
class Description:
    """What a model says about itself, under the names that onnxruntime's `get_modelmeta` uses."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class OnnxModel:
    graph: OnnxGraph
    opsets: Opsets
    functions: Mapping[tuple[str, str, str], OnnxFunction]
    """By domain, name and overload."""
    description: Description
    written_shapes: Mapping[str, tuple[int | str | None, ...]]
    """Of the inputs and outputs, with the names that stand for no name."""
