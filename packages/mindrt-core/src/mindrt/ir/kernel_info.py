"""What kernel selection decides for a node. A device is only a name here."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from mindrt.ir.dtypes import DType
from mindrt.ir.types import DEFAULT_LAYOUT, Layout

if TYPE_CHECKING:
    from mindrt.ir.graph import Node, Value

STAYS_FLOAT32 = "stays float32: "
"""Starts a remark in a note that is about `precision`, and no fallback. Semicolons part the remarks."""


class Narrowing(Enum):
    """How a float32 node comes to be computed in the narrower dtype that `precision` asks for."""

    OPERANDS = auto()
    """Core converts a product's operands to 16 bits and its result back, so the kernel is an ordinary 16-bit one."""
    COPIES = auto()
    """The same, but an operand that a residual sum reads too is also kept in float32, for that sum."""
    IN_KERNEL = auto()
    """The kernel reads and writes the model's own float32 tensors, and narrows them itself."""

    @property
    def converts_operands(self) -> bool:
        return self is not Narrowing.IN_KERNEL


@dataclass(frozen=True)
class KernelInfo:
    """Where a node runs, how its tensors lie, and the dtype in which it computes."""

    device: str = ""
    input_layouts: tuple[Layout, ...] = ()
    output_layouts: tuple[Layout, ...] = ()
    compute_dtype: DType | None = None
    """The dtype in which the kernel computes what is float32 in the model. None keeps the model's."""
    note: str = ""
    """Why the node fell back, or stays float32, for `explain()`."""
    narrowing: Narrowing | None = None
    """How the operands come to have the `compute_dtype`."""

    @staticmethod
    def plain(node: Node, device: str, note: str = "") -> KernelInfo:
        inputs = (DEFAULT_LAYOUT,) * len(node.inputs)
        outputs = (DEFAULT_LAYOUT,) * len(node.outputs)
        return KernelInfo(device, inputs, outputs, note=note)


def layout_of(value: Value) -> Layout:
    """The layout in which a value is produced. Inputs and constants have the default one."""
    producer = value.producer
    if producer is None or producer.info is None or not producer.info.output_layouts:
        return DEFAULT_LAYOUT
    return producer.info.output_layouts[producer.outputs.index(value)]
