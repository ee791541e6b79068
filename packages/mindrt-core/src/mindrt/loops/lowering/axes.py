"""Gives a nest as few loops as its strides allow, in the order that suits memory."""

from collections.abc import Sequence
from dataclasses import replace

from mindrt import operators as op
from mindrt.ir import Dim, Shape, View, dims
from mindrt.loops.description import Anchor, LoopNest

Run = tuple[Dim, int | None]
"""Neighbouring loops as one: its extent, and the loop whose strides it has. None stands for a loop that is made up."""

_SIDES = {
    op.matmul: ((0,), (1,)),
    op.integer_matmul: ((0, 2), (1, 3)),
    op.block_matmul: ((0,), ()),
    op.rounded_block_matmul: ((0,), ()),
}
"""For each product, the operands that have its rows, and those that have its columns and its batch."""

_AMPLE = 1 << 16
"""A guess at each symbol for which a count of long windows is still above 1, so that the strides differ."""


def tidy(nest: LoopNest) -> LoopNest:
    if nest.anchor:
        return _with_most_rows(_fold_batch(nest, nest.anchor)) if nest.anchor.operator in _SIDES else nest
    strides = [access.strides for access in nest.accesses()]
    count = len(nest.extents) - nest.reduced
    # A whole row's store says how the reduced axes lie; failing that, the first access that walks along them does.
    guides = [store.access.strides for store in nest.stores if not store.per_row] + strides
    row_guide = next((guide for guide in guides if all(stride != 0 for stride in guide[count:])), guides[0])
    outer = _runs(nest.extents, _in_memory_order(range(count), nest.stores[0].access.strides), strides)
    row = _runs(nest.extents, _in_memory_order(range(count, len(nest.extents)), row_guide), strides)
    reduces = nest.reduced > 0 or any(store.per_row for store in nest.stores)
    return replace(_with_runs(nest, outer + row * reduces), reduced=len(row) * reduces)


def _in_memory_order(axes: range, strides: Shape) -> Sequence[int]:
    return sorted(axes, key=lambda axis: -abs(dims.typical(strides[axis], _AMPLE))) if len(axes) > 1 else axes


def _runs(extents: Shape, axes: Sequence[int], accesses: Sequence[Shape]) -> list[Run]:
    """`axes` with those merged that follow each other in every access. There is always at least one."""
    runs: list[tuple[Dim, int]] = []
    for axis in axes:
        if extents[axis] == 1:
            continue
        if runs and all(strides[runs[-1][1]] == strides[axis] * extents[axis] for strides in accesses):
            runs[-1] = (runs[-1][0] * extents[axis], axis)
        else:
            runs.append((extents[axis], axis))
    return [*runs] or [(1, None)]


def _select(strides: Shape, runs: Sequence[Run]) -> Shape:
    return tuple(0 if axis is None else strides[axis] for _, axis in runs)


def _with_runs(nest: LoopNest, runs: Sequence[Run]) -> LoopNest:
    return nest.with_axes(tuple(extent for extent, _ in runs), lambda strides: _select(strides, runs))


def _fold_batch(nest: LoopNest, anchor: Anchor) -> LoopNest:
    """A batch of products with one right operand is one product with more rows, which reads that operand less often."""
    *batch, rows, columns = nest.extents
    last = len(batch)
    lefts, rights = (
        {place: _as_matrices(anchor.operands[place].view, batch) for place in side} for side in _SIDES[anchor.operator]
    )
    lefts = {place: x.broadcast_to((*batch, rows, x.shape[-1])) for place, x in lefts.items()}
    # The right side does not move along the rows, so only axes along which it stays can join them.
    accesses = [*(x.strides for x in lefts.values()), *((*x.strides[:last], 0) for x in rights.values())]
    runs = _runs(nest.extents, range(last + 1), [*accesses, *(access.strides for access in nest.accesses())])
    if rows == 1 and any(_select(x.strides, runs[-1:]) != (0,) for x in rights.values()):
        runs.append((1, None))
    sizes = tuple(extent for extent, _ in runs)
    views = {
        place: View((*sizes, x.shape[-1]), (*_select(x.strides, runs), x.strides[-1]), x.offset)
        for place, x in lefts.items()
    } | {
        place: View((*sizes[:-1], *x.shape[-2:]), (*_select(x.strides, runs[:-1]), *x.strides[-2:]), x.offset)
        for place, x in rights.items()
    }
    operands = tuple(replace(x, view=views.get(place, x.view)) for place, x in enumerate(anchor.operands))
    return replace(_with_runs(nest, [*runs, (columns, last + 1)]), anchor=replace(anchor, operands=operands))


def _with_most_rows(nest: LoopNest) -> LoopNest:
    """Where a transposition keeps the last batch axis from joining the rows, the longer of the two is taken as those.

    `[length, batch, width]` would otherwise be many products of one row. The choice is a size, so each run makes it.
    """
    assert nest.anchor
    lefts, rights = ([nest.anchor.operands[place].view for place in side] for side in _SIDES[nest.anchor.operator])
    if len(nest.extents) < 3 or any(view.strides[-3] != 0 for view in rights):
        return nest
    every = [*(view.strides for view in lefts), *(access.strides for access in nest.accesses())]
    if not any(0 < dims.typical(strides[-3]) < dims.typical(strides[-2]) for strides in every):
        return nest
    swaps = dims.less(nest.extents[-2], nest.extents[-3])

    def swapped(sizes: Shape) -> Shape:
        *outer, batch, rows, last = sizes
        return (*outer, dims.select(swaps, rows, batch), dims.select(swaps, batch, rows), last)

    extents = swapped(nest.extents)
    operands = list(nest.anchor.operands)
    left_places, right_places = _SIDES[nest.anchor.operator]
    for place, view in zip(left_places, lefts, strict=True):
        operands[place] = replace(operands[place], view=View(swapped(view.shape), swapped(view.strides), view.offset))
    for place, view in zip(right_places, rights, strict=True):
        operands[place] = replace(operands[place], view=replace(view, shape=(*extents[:-2], *view.shape[-2:])))
    return replace(nest.with_axes(extents, swapped), anchor=replace(nest.anchor, operands=tuple(operands)))


def _as_matrices(view: View, batch: Sequence[Dim]) -> View:
    return view.broadcast_to((*batch, *(1, 1, *view.shape)[-2:]))
