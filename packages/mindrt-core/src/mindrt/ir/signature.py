"""A model's inputs and outputs as its user sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from mindrt.ir import dtypes
from mindrt.ir.caches import Cache
from mindrt.ir.dtypes import DType
from mindrt.ir.expressions import Symbol
from mindrt.ir.types import ValueType, format_type


@dataclass(frozen=True, repr=False)
class TensorType:
    """A size is a number, a name, or None where it has neither. The shape or the dtype is None where it is unknown."""

    dtype: DType | None
    shape: tuple[int | str | None, ...] | None

    @staticmethod
    def of(type: ValueType | None) -> TensorType:
        if type is None:
            return TensorType(None, None)
        sizes = (
            size if isinstance(size, int) else size.name if isinstance(size, Symbol) else None for size in type.shape
        )
        return TensorType(type.dtype, tuple(sizes))

    def __repr__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else size for size in self.shape]
        return format_type("any" if self.dtype is None else self.dtype, sizes)


class ContainerType(TensorType):
    """An input or output that is no tensor, and so has neither a dtype nor a shape.

    A "sequence" is a list of what `content` describes, a "map" is a dict from `key` to it, and an "optional" is it or
    None.
    """

    kind: Literal["sequence", "map", "optional"]
    content: TensorType
    key: DType | None

    def __init__(
        self, kind: Literal["sequence", "map", "optional"], content: TensorType, key: DType | None = None
    ) -> None:
        # No dataclass of its own, since making one would add a millisecond to every start.
        vars(self).update(dtype=None, shape=None, kind=kind, content=content, key=key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ContainerType) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.kind, self.content, self.key))

    def __repr__(self) -> str:
        key = "" if self.key is None else f"{dtypes.name(self.key)}, "
        return f"{self.kind}({key}{self.content})"


def is_optional(type: TensorType) -> bool:
    return isinstance(type, ContainerType) and type.kind == "optional"


@dataclass(frozen=True)
class Signature:
    """Names and types, in the order of the graph's inputs and outputs."""

    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    optional: Mapping[str, TensorType] = field(default_factory=dict)
    """Weights that a run may feed. They are constants, until one is fed and the graph is built again for that."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    operators: Mapping[str, int] = field(default_factory=dict)
    """How many of the model's own nodes are of each kind, if its front end counts them."""
    description: Mapping[str, str | int] = field(default_factory=dict)
    """What else the file says of itself, such as its producer's name."""
    written_shapes: Mapping[str, tuple[int | str | None, ...]] = field(default_factory=dict)
    """Of the inputs and outputs as the file has them, right or wrong. A size that it names "?" is still "?"."""
    caches: tuple[Cache, ...] = ()
    """The inputs that a state can extend in place."""
