"""Takes arrays out of nested tuples, lists, dicts and slices, and puts others back in their places."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


@dataclass(frozen=True)
class Fixed:
    """Anything that is no leaf and no container. The key tells 1 from 1.0 and True, and 0.0 from -0.0."""

    key: Hashable
    value: object = field(compare=False)


class Container(NamedTuple):
    kind: type
    names: tuple[object, ...]
    children: tuple[Structure, ...]


Structure: TypeAlias = Fixed | Container | None
"""All but the leaves, each of which is None. It is hashable if the fixed parts are."""


def flatten(tree: object, is_leaf: Callable[[object], bool]) -> tuple[list[object], Structure]:
    leaves: list[object] = []

    def visit(part: object) -> Structure:
        if is_leaf(part):
            leaves.append(part)
            return None
        if isinstance(part, tuple | list):
            return Container(type(part), (), tuple(map(visit, part)))
        if isinstance(part, dict):
            return Container(dict, tuple(part), tuple(map(visit, part.values())))
        if isinstance(part, slice):
            return Container(slice, (), (visit(part.start), visit(part.stop), visit(part.step)))
        return Fixed((type(part), part.hex() if isinstance(part, float) else part), part)

    return leaves, visit(tree)


def rebuild(structure: Structure, leaves: Iterator[object]) -> object:
    if structure is None:
        return next(leaves)
    if isinstance(structure, Fixed):
        return structure.value
    kind, children = structure.kind, [rebuild(child, leaves) for child in structure.children]
    if kind is dict:
        return dict(zip(structure.names, children, strict=True))
    return kind(*children) if kind is slice or hasattr(kind, "_fields") else kind(children)
