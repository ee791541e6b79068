"""Building on what is not known yet: sizes held in tensors, and values whose rank only a run reveals."""

from collections.abc import Callable, Sequence

from mindrt.errors import UnsupportedError
from mindrt.ir import dims, dtypes, intrinsics
from mindrt.ir.builder import MOST_ELEMENTS, elements_of, require
from mindrt.ir.dims import Shape
from mindrt.ir.dtypes import Array
from mindrt.ir.expressions import Dim
from mindrt.ir.graph import Value
from mindrt.ir.intrinsics import Demand
from mindrt.ir.scope import current

MOST_CONTENTS = 4096
"""The elements of a tensor that may become sizes, or part of an any-type key."""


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
    if value.constant is None:
        raise NotYetKnown(Demand.CONTENTS, value)
    return value.constant


def dims_of(value: Value) -> Shape:
    """The elements of a small integer or bool tensor, flattened. Those that come at run time are new symbols."""
    require(value.dtype in dtypes.BITS, "expected integers, not {}", value.type)
    count = static(value.type.size, value)
    require(
        count <= MOST_CONTENTS, "{} is too large to hold sizes: the limit is {} elements", value.type, MOST_CONTENTS
    )
    known = elements_of(value) if value.constant is None else value.constant
    if known is None:
        return current().read(value, count) if count else ()
    return tuple(known.flat) if value.constant is None else tuple(map(int, known.flat))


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
    small = value.constant is None and dims.at_most(value.type.size, MOST_ELEMENTS)
    return Demand.CONTENTS if small else Demand.RANK
