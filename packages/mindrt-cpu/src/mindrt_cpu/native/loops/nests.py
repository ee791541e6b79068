"""The loops of a nest without an anchor: its chunks, the axis that the vectors lie along, and a row's sweeps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice

from mindrt.backend import Dim, LoopNest, dims, loops
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import (
    FLOAT32,
    FLOAT64,
    Index,
    Type,
    Value,
    Variable,
    ceil_divide,
    maximum,
    minimum,
    select,
)
from mindrt_cpu.native.loops.arithmetic import REDUCTIONS
from mindrt_cpu.native.loops.steps import Body, Point, element_of, needed_for
from mindrt_cpu.native.products.panels import copy_transposed
from mindrt_cpu.native.program import KernelCode, Passed, multiple_of, unravel

_CHUNK_ELEMENTS = 8192
"""A few microseconds of work: less would not repay handing it to another thread."""
_WIDEST_VECTOR = 64
_LONGEST_FLOAT32_SUM = 1 << 14
"""Rows that may be longer are summed in float64, since the rounding errors of a running sum grow with its length."""
_WORTH_MASKING = 8
"""Fewer steps are done faster element by element than on part of a vector."""
_TURNED_ROWS, _TURNED_COLUMNS = 64, 128
_MOST_TURNED = 4
_LEAST_PASSED = 32
_WORTH_PARKING = 3
"""So many steps cost more than a store and a load."""


def describe_loops(body: Body) -> Loops | TransposingLoops:
    """Choose the axis for the vectors, and move it to the end of the kept or the reduced axes."""
    nest = body.nest
    axes, kept = range(len(nest.extents)), len(nest.extents) - nest.reduced
    if not nest.reduced:
        for across in axes[:-1]:
            if min(map(dims.typical, (nest.extents[across], nest.extents[-1]))) >= 8 and _crossing_loads(nest, across):
                order = sorted(axes, key=lambda axis: (axis == kept - 1, axis == across))
                return TransposingLoops(_general(body.reordered(order)))
        return Loops(_general(body), lanes_reduced=False)

    def merit(axis: int) -> tuple[bool, int, int]:
        # What is read or written only once for each row costs little, however it lies.
        strides = [it.strides[axis] for it in nest.accesses() if any(stride != 0 for stride in it.strides[kept:])]
        return dims.typical(nest.extents[axis]) > 4, sum(dims.typical(it) == 1 for it in strides), axis

    best = max(axes, key=merit)
    order = sorted(axes, key=lambda axis: (axis >= kept, axis == best))
    return Loops(_general(body.reordered(order)), lanes_reduced=best >= kept)


def _general(body: Body) -> Body:
    """`body` with its large numbers as arguments. The parts of a concatenation, say, then share one kernel."""
    nest, kept = body.nest, len(body.nest.extents) - body.nest.reduced
    lane_axes = kept - 1, len(nest.extents) - 1

    def passed(size: Dim, multiple: int = 1) -> Dim:
        return size if isinstance(size, int) and abs(size) < _LEAST_PASSED else Passed(size, multiple)

    def moved(access: loops.Access) -> loops.Access:
        # A stride along the vectors stays known, since it decides how they are loaded.
        strides = (it if axis in lane_axes else passed(it) for axis, it in enumerate(access.strides))
        return loops.Access(tuple(strides), Passed(access.offset), access.indirect)

    extents = (*(passed(extent, multiple_of(extent)) for extent in nest.extents[:kept]), *nest.extents[kept:])
    steps = tuple(replace(it, access=moved(it.access)) if isinstance(it, loops.Load) else it for it in nest.steps)
    stores = tuple(replace(store, access=moved(store.access)) for store in nest.stores)
    return replace(body, nest=LoopNest(extents, steps, stores, nest.reduced))


@dataclass(frozen=True)
class Loops:
    body: Body
    lanes_reduced: bool
    """Whether the vectors lie along the last reduced axis. Otherwise they lie along the last kept one."""

    def emit(self, k: KernelCode) -> None:
        nest = self.body.nest
        kept = len(nest.extents) - nest.reduced
        extents = [k.size(extent) for extent in nest.extents]
        row_axes, columns = (kept, k.index(1)) if self.lanes_reduced else (kept - 1, extents[kept - 1])
        rows = reduce(Value.__mul__, extents[:row_axes], k.index(1))
        length = reduce(Value.__mul__, extents[kept:], k.index(1))
        if not any(store.per_row for store in nest.stores):
            rows = select(length > 0, rows, 0)
        budget = _CHUNK_ELEMENTS // length
        breadth = maximum(budget & -_WIDEST_VECTOR, _WIDEST_VECTOR)
        height = maximum(budget // minimum(columns, breadth), 1)
        row_block, column_block = k.split(ceil_divide(rows, height), ceil_divide(columns, breadth))
        first_row, first_column = row_block * height, column_block * breadth
        stored = [store.step for store in nest.stores]

        def visit(row: Point) -> None:
            if self.lanes_reduced:
                self._finish_row(row)
            else:
                row.hoist(stored)
                _for_vectors(row, kept - 1, first_column, minimum(first_column + breadth, columns), self._finish_row)

        origin = Point(k, self.body)
        origin.hoist(stored)
        _for_rows(origin, extents[:row_axes], first_row, minimum(first_row + height, rows), visit)

    def _sweep(self, row: Point, wanted: Iterable[int], visit: Callable[[Point], None]) -> None:
        """Visit every element of a row."""
        k, nest = row.k, self.body.nest
        axes = list(range(len(nest.extents) - nest.reduced, len(nest.extents)))
        lane_axis = axes.pop() if self.lanes_reduced else None
        row.hoist(wanted)
        with ExitStack() as nesting:
            for axis in axes:
                row = row.at(axis, nesting.enter_context(k.loop(0, k.size(nest.extents[axis]))))
            if lane_axis is None:
                visit(row)
            else:
                _for_vectors(row, lane_axis, 0, k.size(nest.extents[lane_axis]), visit)

    def _finish_row(self, row: Point) -> None:
        nest = self.body.nest
        parking = _Parking(nest)
        for reductions in _sweeps(nest):
            self._reduce(row, reductions, parking)
        row.store([store for store in nest.stores if store.per_row])
        if stores := [store for store in nest.stores if not store.per_row]:
            self._sweep(row, [store.step for store in stores], lambda point: parking.fetch(point).store(stores))

    def _reduce(self, row: Point, reductions: dict[int, loops.Reduce], parking: _Parking) -> None:
        k, nest = row.k, self.body.nest
        length = dims.product(nest.extents[len(nest.extents) - nest.reduced :])
        widths = _widths(k, nest, len(nest.extents) - 1) if self.lanes_reduced else (row.lanes,)
        totals = {number: _Total(k, step, length, widths) for number, step in reductions.items()}
        operands = [step.operand for step in reductions.values()]
        row.hoist(operands)
        parked = parking.choose(operands, known={*row.known, *reductions})

        def visit(point: Point) -> None:
            parking.fetch(point)
            for number, step in reductions.items():
                totals[number].add(point.value(step.operand).broadcast(point.lanes), point.existing())
            parking.park(point, parked)

        self._sweep(row, operands, visit)
        parking.step = parked
        for number, total in totals.items():
            row.known[number] = total.result(across_lanes=self.lanes_reduced)


@dataclass(frozen=True)
class TransposingLoops:
    """For a nest some of whose loads are dense along the last axis but one. They are turned round a block at a time."""

    body: Body

    def emit(self, k: KernelCode) -> None:
        nest = self.body.nest
        *outer, rows, columns = map(k.size, nest.extents)
        across, pitch = len(outer), _TURNED_COLUMNS + 16
        *position, row_block, column_block = k.split(
            *outer, ceil_divide(rows, _TURNED_ROWS), ceil_divide(columns, _TURNED_COLUMNS)
        )
        top, left = row_block * _TURNED_ROWS, column_block * _TURNED_COLUMNS
        height, breadth = minimum(rows - top, _TURNED_ROWS), minimum(columns - left, _TURNED_COLUMNS)
        plane, turned = Point(k, self.body, dict(enumerate(position))), {}
        for number, load in _crossing_loads(nest, across).items():
            source = plane.at(across, top).at(across + 1, left).address(self.body.inputs[load.input], load.access)
            turned[number] = k.scratch(source.element, _TURNED_ROWS * pitch)
            copy_transposed(turned[number], pitch, source, k.stride(load.access.strides[-1]), height, breadth)

        def visit(point: Point) -> None:
            place = (point.position[across] - top) * pitch + (point.position[across + 1] - left)
            point.known.update({number: (block + place).load(point.lanes) for number, block in turned.items()})
            point.store(nest.stores)

        with k.loop(top, top + height) as index:
            row = plane.at(across, index)
            row.hoist(store.step for store in nest.stores)
            _for_vectors(row, across + 1, left, left + breadth, visit)


def _crossing_loads(nest: LoopNest, axis: int) -> dict[int, loops.Load]:
    """The loads that are dense along `axis` and scattered along the last one."""
    loads = ((number, step) for number, step in enumerate(nest.steps) if isinstance(step, loops.Load))
    crossing = (
        (number, load)
        for number, load in loads
        if load.access.strides[axis] == 1 and load.access.strides[-1] not in (0, 1) and not load.access.indirect
    )
    return dict(islice(crossing, _MOST_TURNED))


def _widths(k: KernelCode, nest: LoopNest, axis: int) -> tuple[int, ...]:
    """The lanes of the main loop along an axis, and of each loop over what those before it leave."""
    lanes, extent = k.target.lanes, nest.extents[axis]
    # A reduction keeps several vectors of totals, so that it does not wait for each sum in turn.
    if nest.reduced and extent % lanes == 0:
        return next(((it,) for it in (4 * lanes, 2 * lanes) if extent % it == 0), (4 * lanes, lanes))
    if nest.reduced and not dims.at_most(extent, 3):
        return (lanes if dims.at_most(extent, lanes) else 2 * lanes,)
    if extent % lanes == 0:
        return (lanes,)
    if dims.at_most(extent, lanes):
        return (next(width for width in (4, 2, 1) if extent % width == 0),)
    return (lanes,) if len(nest.steps) >= _WORTH_MASKING else (lanes, 1)


def _for_vectors(point: Point, axis: int, start: Index, stop: Value, visit: Callable[[Point], None]) -> None:
    k, nest = point.k, point.body.nest
    for width in _widths(k, nest, axis):
        end = stop - ((stop - start) & (width - 1))
        with k.loop(start, end, width) as first:
            visit(point.across(axis, first, width))
        start = end
    if nest.extents[axis] % width != 0:
        with k.when(end < stop):
            visit(point.across(axis, end, width, stop - end))


def _for_rows(
    point: Point, extents: Sequence[Value], start: Value, stop: Value, visit: Callable[[Point], None]
) -> None:
    """Visit a range of a flattened grid. It divides once for each run along the last axis, as rows may be short."""
    k = point.k
    if not extents:
        visit(point)
        return
    row = k.variable(start)
    with k.loop_while(lambda: row < stop):
        *outer, first = unravel(row.get(), extents)
        for axis, index in enumerate(outer):
            point = point.at(axis, index)
        length = minimum(stop - row, extents[-1] - first)
        with k.loop(first, first + length) as index:
            visit(point.at(len(outer), index))
        row += length


def _sweeps(nest: LoopNest) -> list[dict[int, loops.Reduce]]:
    """The reductions in groups, each of which needs only those of earlier groups."""
    depths: list[int] = []
    groups: dict[int, dict[int, loops.Reduce]] = {}
    for number, step in enumerate(nest.steps):
        depths.append(max((depths[operand] for operand in loops.operands_of(step)), default=0))
        if isinstance(step, loops.Reduce):
            depths[-1] += 1
            groups.setdefault(depths[-1], {})[number] = step
    return [groups[depth] for depth in sorted(groups)]


class _Total:
    """A reduction under way, with one running total for each width of vector."""

    def __init__(self, k: KernelCode, step: loops.Reduce, length: Dim, widths: Iterable[int]) -> None:
        self._rule, self._result = REDUCTIONS[step.operator], element_of(step.dtype).computed
        is_long_sum = step.operator is op.reduce_sum and not dims.at_most(length, _LONGEST_FLOAT32_SUM)
        self._type: Type = FLOAT64 if is_long_sum and self._result == FLOAT32 else self._result
        identity = self._rule.identity(self._type)
        self._totals: dict[int, Variable] = {
            width: k.variable(k.constant(identity, self._type.times(width))) for width in widths
        }

    def add(self, value: Value, existing: Value) -> None:
        total, identity = self._totals[value.type.lanes], self._rule.identity(self._result)
        total.set(self._rule.combine(total.get(), select(existing, value, identity).to(self._type)))

    def result(self, across_lanes: bool) -> Value:
        parts = [it.get().folded(self._rule.combine) if across_lanes else it.get() for it in self._totals.values()]
        return reduce(self._rule.combine, parts).to(self._result)


class _Parking:
    """Keeps one costly step in an output between sweeps, as softmax's exponentials, so that it is computed once."""

    def __init__(self, nest: LoopNest) -> None:
        self._nest = nest
        self._place = next((store for store in nest.stores if not store.per_row), None)
        self.step: int | None = None

    def choose(self, operands: Sequence[int], known: set[int]) -> int | None:
        """What to leave parked after a sweep that computes `operands`."""
        nest = self._nest
        if self._place is None or element_of(dtype := nest.steps[self._place.step].dtype).bits < 32:
            return None
        at_hand = known if self.step is None else {*known, self.step}
        computed = needed_for(nest, operands, at_hand)
        later = needed_for(nest, [store.step for store in nest.stores], {*known, *computed})
        reused = {operand for number in later for operand in loops.operands_of(nest.steps[number])}
        reused.update(store.step for store in nest.stores)
        for number in reversed(computed):
            costly = len(needed_for(nest, [number], at_hand)) >= _WORTH_PARKING
            if number in reused and costly and nest.steps[number].dtype == dtype:
                return number
        return self.step

    def park(self, point: Point, step: int | None) -> None:
        if self._place and step is not None and step != self.step:
            point.write(self._place, point.value(step))

    def fetch(self, point: Point) -> Point:
        if self._place and self.step is not None:
            point.known[self.step] = point.read_back(self._place)
        return point
