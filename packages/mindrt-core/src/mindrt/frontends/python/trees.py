"""Takes arrays out of nested tuples, lists, dicts and slices, and puts others back in their places."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias, cast


class Fixed(NamedTuple):
    """Anything that is no leaf and no container."""

    value: object
    kind: type
    """Tells 1 from 1.0 and True."""
    spelling: str
    """Tells 0.0 from -0.0."""

    @staticmethod
    def of(value: object) -> Fixed:
        return Fixed(value, type(value), value.hex() if isinstance(value, float) else "")


class Container(NamedTuple):
    kind: type
    names: tuple[object, ...]
    children: tuple[Structure, ...]


Structure: TypeAlias = Fixed | Container | None
"""All but the leaves, each of which is None. It is hashable if the fixed parts are."""


def flatten(tree: object, is_leaf: Callable[[object], bool]) -> tuple[list[object], Structure]:
    leaves: list[object] = []
    return leaves, _visit(tree, is_leaf, leaves)


def _visit(part: object, is_leaf: Callable[[object], bool], leaves: list[object]) -> Structure:
    kind: type
    names: tuple[object, ...] = ()
    children: Iterable[object]
    if isinstance(part, tuple | list):
        kind, children = type(part), part
    elif isinstance(part, dict):
        kind, names, children = dict, tuple(part), part.values()
    elif isinstance(part, slice):
        kind, children = slice, (part.start, part.stop, part.step)
    elif is_leaf(part):
        leaves.append(part)
        return None
    else:
        return Fixed.of(part)
    return Container(kind, names, tuple([_visit(child, is_leaf, leaves) for child in children]))


def rebuild(structure: Structure, leaves: Iterator[object]) -> object:
    if structure is None:
        return next(leaves)
    if isinstance(structure, Fixed):
        return structure.value
    kind, children = structure.kind, [rebuild(child, leaves) for child in structure.children]
    if kind is dict:
        return dict(zip(structure.names, children, strict=True))
    return kind(*children) if kind is slice or hasattr(kind, "_fields") else kind(children)


def rebuild_call(structure: Structure, leaves: Iterable[object]) -> tuple[tuple[object, ...], dict[str, object]]:
    """`rebuild`, for the structure of a pair of arguments and keywords."""
    return cast("tuple[tuple[object, ...], dict[str, object]]", rebuild(structure, iter(leaves)))
