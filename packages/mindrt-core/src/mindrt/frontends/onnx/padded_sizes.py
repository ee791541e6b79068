"""Finds the inputs whose sizes must be those of a padding mask, in a file that gives them other names or none."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

from mindrt import operators as op
from mindrt.ir import Check, Dim, Fusion, Graph, Sizes, Symbol, Value, dims

GivenSizes: TypeAlias = Mapping[tuple[str, int], Dim]
"""By an input's name and axis."""

_ANY_SIZE = 7
"""At which sizes are tried. It is not 1, which broadcasts."""
_MOST_STEPS = 32
"""From a mask to where it is fitted to the tokens."""


def like_the_mask(graph: Graph, name: str | None) -> GivenSizes:
    """The sizes of the mask `name`, for the inputs that are to share them. There are none if all do so already."""
    mask = next((it for it in graph.inputs if it.name == name and it.known_type and it.rank == 2), None)
    if mask is None:
        return {}
    found: dict[tuple[str, int], Dim] = {}
    differs = False
    for axis, own in enumerate(mask.shape):
        sizes = {it.name: it.shape[axis] for it in graph.inputs if it.known_type and it.rank > axis}
        alike = list(dict.fromkeys([own, *(it for fitted in _fitted_sizes(graph, mask) for it in fitted[axis])]))
        for size in alike:
            for group in (_held_alike(check) for check in graph.checks if size in check.symbols):
                alike += group.intersection(sizes.values()).difference(alike) if size in group else ()
        found |= {(other, axis): own for other, size in sizes.items() if size in alike}
        differs |= any(size in alike[1:] for size in sizes.values())
    return found if differs else {}


def _held_alike(check: Check) -> set[Dim]:
    """The sizes that must not differ from the check's others. A length and the same with a past are not among them."""
    alike = dict.fromkeys(check.symbols, _ANY_SIZE)
    if not Sizes(alike)[check.condition]:
        return set()
    return {symbol for symbol in alike if not Sizes({**alike, symbol: _ANY_SIZE - 2})[check.condition]}


def _fitted_sizes(graph: Graph, mask: Value) -> Iterator[list[frozenset[Symbol]]]:
    """Transformers gathers as much of its mask as there are tokens, and ONNX's Attention pads one to its keys."""
    reached = [mask]
    for value in reached:
        for node in graph.consumers.get(value, ()):
            fits = node.operator in (op.take, op.pad) and node.inputs[0] is value
            if not fits and node.operator.fusion not in (Fusion.VIEW, Fusion.ELEMENTWISE):
                continue
            sizes = tuple(size for size in node.output.shape if size != 1)
            if fits and len(sizes) == 2 and all(dims.typical(size, _ANY_SIZE) == _ANY_SIZE for size in sizes):
                yield [dims.symbols_of([size]) for size in sizes]
            if len(sizes) <= 2 and len(reached) < _MOST_STEPS:
                reached.append(node.output)
