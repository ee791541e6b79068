"""Positions in a tensor as linear functions of loop indices, and how they pass through views."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from mindrt.ir import Dim, Node, Shape, View, dims
from mindrt.loops.description import Access


class Unfit(Exception):
    """The nodes cannot be written as loops. The message says why."""


class Split(Exception):
    """The nodes fit only if one loop becomes two, of which the inner has the extent `inner`."""

    def __init__(self, axis: int, inner: Dim) -> None:
        self.axis, self.inner = axis, inner


class Linear(NamedTuple):
    """`offset` plus a multiple of some indices. Index `n >= 0` is that of loop `n`; `~n` is the checked step `n`."""

    terms: tuple[tuple[int, Dim], ...] = ()
    offset: Dim = 0

    def access(self, loops: int) -> Access:
        strides = dict(self.terms)
        indirect = tuple((~index, stride) for index, stride in self.terms if index < 0)
        return Access(tuple(strides.get(axis, 0) for axis in range(loops)), self.offset, indirect)


ZERO = Linear()
Coordinates: TypeAlias = tuple[Linear, ...]
"""A position in a tensor. Along an axis of size 1 it is always `ZERO`."""


def combine(parts: Iterable[Linear], strides: Iterable[Dim], offset: Dim = 0) -> Linear:
    """`offset` plus each part times its stride."""
    terms: dict[int, Dim] = {}
    for part, stride in zip(parts, strides, strict=True):
        if stride == 0:
            continue
        if part.offset != 0:
            offset += part.offset * stride
        for index, times in part.terms:
            term = stride if times == 1 else times * stride
            terms[index] = terms[index] + term if index in terms else term
    return Linear(tuple(sorted(term for term in terms.items() if term[1] != 0)), offset)


def flatten(at: Coordinates, shape: Shape) -> Linear:
    return combine(at, View.dense(shape).strides)


def before_broadcast(at: Coordinates, shape: Shape, source: Shape) -> Coordinates:
    """The position in `source` that broadcasting brings to `at` in `shape`."""
    if shape == source:
        return at
    skipped = len(shape) - len(source)
    return tuple(
        part if size == target else combine([part], [0 if size == 1 else 1 - dims.equal(size, 1)])
        for part, size, target in zip(at[skipped:], source, shape[skipped:], strict=True)
    )


def before_view(at: Coordinates, node: Node, extents: Mapping[int, Dim]) -> Coordinates:
    """The position in a view operator's input that appears at `at` in its output."""
    rule, shape = node.operator.view_rule, node.inputs[0].shape
    found = []
    for axis, size in enumerate(shape):
        # Seen through the view, a tensor that holds each element's index along `axis` tells where elements came from.
        ruler = View(shape, tuple(int(other == axis) for other in range(len(shape))))
        seen = rule(ruler, **node.attributes) if rule else None
        if seen is None:
            return reshaped(at, node.output.shape, shape, extents)
        found.append(ZERO if size == 1 else combine(at, seen.strides, seen.offset))
    return tuple(found)


def reshaped(at: Coordinates, shape: Shape, target: Shape, extents: Mapping[int, Dim]) -> Coordinates:
    """The position in `target` that has the row-major rank of `at` in `shape`. `extents` bounds each index."""
    if shape == target:
        return at
    # Where the trailing axes of the two shapes hold equally many elements, those before are independent of them.
    cuts = {size: axis for axis, size in _trailing_sizes(shape)}
    found: list[Linear] = []
    end, target_end = len(shape), len(target)
    for target_start, size in _trailing_sizes(target):
        start = min(cuts.get(size, end), end) if target_start else 0
        if start < end or not target_start:
            flat = flatten(at[start:end], shape[start:end])
            found[:0] = _unflatten(flat, target[target_start:target_end], extents)
            end, target_end = start, target_start
    return tuple(found)


def _trailing_sizes(shape: Shape) -> Iterable[tuple[int, Dim]]:
    """Each axis, the last first, with the count of elements in it and those after it."""
    return zip(reversed(range(len(shape))), accumulate(reversed(shape), lambda a, b: a * b), strict=True)


def _unflatten(flat: Linear, shape: Shape, extents: Mapping[int, Dim]) -> Sequence[Linear]:
    found = [ZERO] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes):
        flat, found[axis] = (ZERO, flat) if axis == axes[0] else _divide(flat, shape[axis], extents)
    return found


def _divide(flat: Linear, size: Dim, extents: Mapping[int, Dim]) -> tuple[Linear, Linear]:
    """The quotient and the remainder, where both are linear."""
    whole = tuple((index, times // size) for index, times in flat.terms if _is_multiple(times, size))
    rest = tuple((index, times) for index, times in flat.terms if not _is_multiple(times, size))
    reaches = [times * (extents[index] - 1) for index, times in rest]
    rises = [dims.at_most(0, times) for _, times in rest]
    low = sum((reach for reach, up in zip(reaches, rises, strict=True) if not up), flat.offset)
    exact = _is_multiple(low, size) or dims.is_static((low, size))
    carried = low // size if exact else 0
    signs_known = all(up or dims.at_most(times, 0) for (_, times), up in zip(rest, rises, strict=True))
    high = sum((reach for reach, up in zip(reaches, rises, strict=True) if up), flat.offset)
    if signs_known and dims.at_most(carried * size, low) and dims.at_most(high + 1, (carried + 1) * size):
        return Linear(whole, carried), Linear(rest, flat.offset - carried * size)
    for index, times in rest:
        if index >= 0 and dims.at_most(0, times) and _is_multiple(size, times):
            inner = size // times
            if inner not in (1, extents[index]) and _is_multiple(extents[index], inner):
                raise Split(index, inner)
    raise Unfit("a reshape mixes axes in a way that strides cannot follow")


def _is_multiple(dim: Dim, divisor: Dim) -> bool:
    return divisor != 0 and dim // divisor * divisor == dim
