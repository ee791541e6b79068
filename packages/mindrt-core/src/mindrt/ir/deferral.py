"""Building on what is not known yet: sizes held in tensors, and values whose rank only a run reveals."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mindrt.errors import UnsupportedError
from mindrt.ir import dims, dtypes, intrinsics
from mindrt.ir.builder import MOST_ELEMENTS, as_size, assumed_constant, elements_of, require
from mindrt.ir.dims import Shape
from mindrt.ir.dtypes import Array
from mindrt.ir.expressions import Dim
from mindrt.ir.graph import Node, Value
from mindrt.ir.intrinsics import Demand
from mindrt.ir.operator import Fusion
from mindrt.ir.scope import current

MOST_CONTENTS = 4096
"""The elements of a tensor that may become sizes, or part of an any-type key."""
_MOST_MOVES = 16


class NotYetKnown(UnsupportedError):
    """Raised while building nodes that need more of `value` than is known. `defer` catches it."""

    def __init__(self, demand: Demand, value: Value | None = None) -> None:
        what = "the contents of an input" if demand is Demand.CONTENTS else "a size"
        super().__init__(f"{current().place}: {what} must be known when the graph is compiled.")
        self.demand = demand
        self.value = value


def static(size: Dim, of: Value | None = None) -> int:
    """A size as a number. Where it is symbolic this costs a compilation for each shape, so it is a last resort."""
    if not isinstance(size, int):
        raise NotYetKnown(Demand.SHAPE, of)
    return size


def contents(value: Value) -> Array:
    """A small tensor's contents. Where they come at run time this costs a compilation for each value."""
    if (known := assumed_constant(value)) is None:
        raise NotYetKnown(Demand.CONTENTS, value)
    return known


def dims_of(value: Value) -> Shape:
    """The elements of a small integer or bool tensor, flattened. Those that come at run time are new symbols."""
    require(value.dtype in dtypes.BITS, "expected integers, not {}", value.type)
    count = static(value.type.size, value)
    require(
        count <= MOST_CONTENTS, "{} is too large to hold sizes: the limit is {} elements", value.type, MOST_CONTENTS
    )
    if value.constant is not None:
        return tuple(map(int, value.constant.flat))
    return tuple(map(as_size, _elements(value, {}, _MOST_MOVES).flat)) if count else ()


def _elements(value: Value, seen: dict[Value, Array], moves: int) -> Array:
    """Only the unknown parts are read, so a shape that is joined from one such size and constants keeps those."""
    if value not in seen:
        known, shape = elements_of(value), dims.Sizes().of(value.shape)
        if known is None and value.producer and moves:
            known = rearranged(value.producer, lambda part: _elements(part, seen, moves - 1))
        if known is None:
            known = np.array(current().read(value, math.prod(shape)) if all(shape) else (), object).reshape(shape)
        seen[value] = known
    return seen[value]


def rearranged(node: Node, elements: Callable[[Value], Array]) -> Array | None:
    """A node's result from the `elements` of its inputs, if it only moves those of small tensors about."""
    rule, operator = node.operator.element_rule, node.operator
    if rule is None or operator.fusion not in (Fusion.VIEW, Fusion.OPAQUE) or node.symbols:
        return None
    if not all(dims.at_most(value.type.size, MOST_ELEMENTS) for value in (*node.inputs, node.output)):
        return None
    moved = rule(*map(elements, node.inputs), **node.attributes)
    return None if moved is None else np.asarray(moved, object)


def defer(
    build: Callable[..., Sequence[Value]], inputs: Sequence[Value], count: int, *, effects: bool = False
) -> Sequence[Value]:
    """`build(*inputs)`: now if enough is known of the inputs, otherwise when a run supplies the rest.

    `build` returns `count` values, and reads no value but its arguments and constants. Deferred outputs have no type.
    """
    demands = [Demand.RANK] * len(inputs)
    if all(value.known_type for value in inputs):
        try:
            return build(*inputs)
        except NotYetKnown as unknown:
            demands = [_demand_on(value, inputs, unknown) for value in inputs]
            if not any(demands):
                raise
    return intrinsics.deferred.many(*inputs, build=build, demands=tuple(demands), count=count, effects=effects)


def _demand_on(value: Value, inputs: Sequence[Value], unknown: NotYetKnown) -> Demand:
    """What to ask of one input. If the need arose deeper in, ask for all shapes first and for contents last."""
    if unknown.value in inputs:
        return unknown.demand if value is unknown.value else Demand.RANK
    if not all(dims.is_static(other.shape) for other in inputs):
        return Demand.RANK if dims.is_static(value.shape) else Demand.SHAPE
    small = value.constant is None and not value.dtype.hasobject and dims.at_most(value.type.size, MOST_ELEMENTS)
    return Demand.CONTENTS if small else Demand.RANK
