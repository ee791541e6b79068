"""The loops that carry a point along a nest's axes: a row at a time, or a vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from mindrt.backend import LoopNest, dims
from mindrt_cpu.native.codegen import Index, Value, minimum
from mindrt_cpu.native.loops.steps import Point
from mindrt_cpu.native.program import KernelCode, unravel

Visit: TypeAlias = Callable[[Point], None]

WIDEST_VECTOR = 64
_LONG_AXIS = 1024
"""Along so many elements, a last vector that is mostly empty costs little."""
_WORTH_MASKING = 8
"""Fewer steps are done faster element by element than on part of a vector."""


def vector_widths(k: KernelCode, nest: LoopNest, axis: int) -> tuple[int, ...]:
    """The lanes of the main loop along an axis, and of each loop over what those before it leave."""
    lanes = k.target.lanes
    extent = nest.extents[axis]
    # A reduction keeps several vectors of totals, so that it does not wait for each sum in turn.
    if nest.reduced and extent % lanes == 0:
        return next(((it,) for it in (4 * lanes, 2 * lanes) if extent % it == 0), (4 * lanes, lanes))
    if nest.reduced and dims.at_most(_LONG_AXIS, extent):
        return (4 * lanes,)
    if nest.reduced and not dims.at_most(extent, 3):
        return (lanes if dims.at_most(extent, lanes) else 2 * lanes,)
    if extent % lanes == 0:
        return (lanes,)
    if dims.at_most(extent, lanes):
        return (next(width for width in (4, 2, 1) if extent % width == 0),)
    return (lanes,) if len(nest.steps) >= _WORTH_MASKING else (lanes, 1)


def for_vectors(point: Point, axis: int, start: Index, stop: Value, visit: Visit) -> None:
    k = point.k
    nest = point.body.nest
    for width in vector_widths(k, nest, axis):
        end = stop - ((stop - start) & (width - 1))
        with k.loop(start, end, width) as first:
            visit(point.across(axis, first, width))
        start = end
    if nest.extents[axis] % width != 0:
        with k.when(end < stop):
            visit(point.across(axis, end, width, stop - end))


def for_rows(point: Point, axes: Sequence[int], start: Value, stop: Value, visit: Visit) -> None:
    """Visit a range of a flattened grid. It divides once for each run along the last axis, as rows may be short."""
    k = point.k
    extents = [k.size(point.body.nest.extents[axis]) for axis in axes]
    if not axes:
        visit(point)
        return
    row = k.variable(start)
    with k.loop_while(lambda: row < stop):
        *outer, first = unravel(row.get(), extents)
        for axis, index in zip(axes, outer, strict=False):
            point = point.at(axis, index)
        length = minimum(stop - row, extents[-1] - first)
        with k.loop(first, first + length) as index:
            visit(point.at(axes[-1], index))
        row += length
