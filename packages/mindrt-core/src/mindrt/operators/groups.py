"""The node that stands for a fused group."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mindrt.ir import Graph, Value, ValueType, inline, operator

if TYPE_CHECKING:
    from mindrt.loops.description import LoopNest


@operator()
def fused(*inputs: Value, body: Graph, loops: "tuple[LoopNest, ...]" = ()) -> Sequence[ValueType]:
    """Several nodes as one kernel. `loops` says how to compute them; a backend that compiles graphs reads `body`."""
    return [value.type for value in body.outputs]


@fused.decomposes
def _(*inputs: Value, body: Graph, loops: "tuple[LoopNest, ...]") -> Sequence[Value]:
    return inline(body, *inputs)
