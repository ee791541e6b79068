"""The operators that join the world of sizes to the world of tensors, and the one that stands for unbuilt nodes."""

from collections.abc import Callable, Sequence
from enum import IntEnum

from mindrt.ir.dims import Shape
from mindrt.ir.dtypes import DType
from mindrt.ir.expressions import Symbol
from mindrt.ir.graph import Value
from mindrt.ir.operator import Fusion, operator
from mindrt.ir.types import ValueType


@operator(Fusion.GENERATOR)
def sizes(*, elements: Shape, shape: tuple[int, ...], dtype: DType) -> ValueType:
    """A small tensor whose elements are dimensions. It reads no tensor, so it keeps none alive.

    `elements` fill `shape` in row-major order. A device needs no kernel for it: core then uploads the numbers.
    """
    return ValueType(dtype, shape)


@operator(Fusion.STRUCTURAL, reads_values=True)
def read_sizes(x: Value, *, symbols: tuple[Symbol, ...]) -> Sequence[ValueType]:
    """Binds `symbols` to the elements of `x`. All value-dependent inference goes through here."""
    return ()


@operator(Fusion.STRUCTURAL)
def read_shape(x: Value, *, result: ValueType) -> ValueType:
    """`x` itself, after binding the symbols that this node defines from its shape."""
    return result


class Demand(IntEnum):
    """How much must be known of a value before nodes can be built on it. Each level includes those before."""

    RANK = 0
    """Its dtype and rank."""
    SHAPE = 1
    CONTENTS = 2


@operator(Fusion.STRUCTURAL)
def deferred(
    *inputs: Value, build: Callable[..., Sequence[Value]], demands: tuple[Demand, ...], count: int, effects: bool
) -> Sequence[None]:
    """Stands for the nodes that `build` will add, once a run has met the `demands` on its inputs."""
    return [None] * count
