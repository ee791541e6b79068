"""Finds the inputs whose sizes must be those of a padding mask, in a file that gives them other names or none."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

from mindrt import operators as op
from mindrt.ir import Check, Dim, Fusion, Graph, Sizes, Symbol, Value

GivenSizes: TypeAlias = Mapping[tuple[str, int], Dim]
"""By an input's name and axis."""

_MOST_STEPS = 32
"""From a mask to the gather that reads it."""


def like_the_mask(graph: Graph, name: str | None) -> GivenSizes:
    """The sizes of the mask `name`, for the inputs that are to share them. There are none if all do so already."""
    mask = next((it for it in graph.inputs if it.name == name and it.known_type and it.rank == 2), None)
    if mask is None:
        return {}
    found = {}
    for axis, own in enumerate(mask.shape):
        sizes = {it.name: it.shape[axis] for it in graph.inputs if it.known_type and it.rank > axis}
        alike = list(dict.fromkeys([own, *(shape[axis] for shape in _gathered_shapes(graph, mask))]))
        for size in alike:
            for group in (_held_alike(check) for check in graph.checks if size in check.symbols):
                alike += group.intersection(sizes.values()).difference(alike) if size in group else ()
        found |= {(other, axis): own for other, size in sizes.items() if size in alike and len(alike) > 1}
    return found


def _held_alike(check: Check) -> set[Dim]:
    """The sizes that must not differ from the check's others. A length and the same with a past are not among them."""
    alike = dict.fromkeys(check.symbols, 7)
    if not Sizes(alike)[check.condition]:
        return set()
    return {symbol for symbol in alike if not Sizes({**alike, symbol: 5})[check.condition]}


def _gathered_shapes(graph: Graph, mask: Value) -> Iterator[tuple[Dim, ...]]:
    """Transformers reads `mask[sentences, positions]`, with as many of both as its tokens have."""
    reached = [mask]
    for value in reached:
        for node in graph.consumers.get(value, ()):
            if node.operator is op.take and node.inputs[0] is value:
                sizes = tuple(size for size in node.output.shape if size != 1)
                yield from [sizes] if len(sizes) == 2 and all(isinstance(it, Symbol) for it in sizes) else []
            elif node.operator.fusion in (Fusion.VIEW, Fusion.ELEMENTWISE) and len(reached) < _MOST_STEPS:
                reached += [node.output] if node.output.type.size == mask.type.size else []
