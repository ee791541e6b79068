"""The loops of a nest without an anchor: its chunks, and the axis that the vectors lie along."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import cast

from mindrt.backend import Dim, DType, LoopNest, dims, loops
from mindrt_cpu.native.codegen import Value, ceil_divide, joined, maximum, minimum, select, vector_of
from mindrt_cpu.native.loops.rows import LongRows, ShortRows
from mindrt_cpu.native.loops.steps import Body, Point
from mindrt_cpu.native.loops.traversal import WIDEST_VECTOR, Visit, for_rows, for_vectors
from mindrt_cpu.native.products.panels import copy_transposed
from mindrt_cpu.native.program import Description, KernelCode, Memory, Passed, multiple_of

_CHUNK_ELEMENTS = 8192
"""A few microseconds of work: less would not repay handing it to another thread."""
_LONG_ROW = 1 << 17
_LONG_ROW_IN_LANES = 1 << 13
"""From so many elements a row is long. The second is for rows that each take a lane of a vector."""
_TURNED_ROWS = 64
_TURNED_COLUMNS = 128
_MOST_TURNED = 4
_LEAST_PASSED = 32
_MOST_INTERLEAVED = 4
_MOST_INTERLEAVED_STEPS = 32
"""Their code is repeated for each of the few."""


def describe_loops(body: Body) -> Loops | TransposingLoops | InterleavingLoops:
    """Choose the axis for the vectors, and move it to the end of the kept or the reduced axes."""
    nest = body.nest
    axes = range(len(nest.extents))
    kept = len(nest.extents) - nest.reduced
    if not nest.reduced:
        if _interleaves(nest):
            return InterleavingLoops(_general(body.reordered((axes[-1], *axes[:-1]))), cast("int", nest.extents[-1]))
        for across in axes[:-1]:
            if min(map(dims.typical, (nest.extents[across], nest.extents[-1]))) >= 8 and _crossing_loads(nest, across):
                order = sorted(axes, key=lambda axis: (axis == kept - 1, axis == across))
                return TransposingLoops(_general(body.reordered(order)))
        return Loops(_general(body), lanes_reduced=False)

    gathering = {axis for it in nest.accesses() for step, _ in it.indirect for axis in nest.varying[step]}

    def merit(axis: int) -> tuple[bool, bool, int, int]:
        # What is read or written only once for each row costs little, however it lies.
        swept = (it for it in nest.accesses() if it.indirect or any(stride != 0 for stride in it.strides[kept:]))
        dense = sum(dims.typical(it.strides[axis]) == 1 for it in swept)
        return dims.typical(nest.extents[axis]) > 4, dense > 0 and axis not in gathering, dense, axis

    best = max(axes, key=merit)
    order = sorted(axes, key=lambda axis: (axis >= kept, axis == best))
    lanes_reduced = best >= kept
    length = dims.product(nest.extents[kept:])
    return Loops(
        _general(body.reordered(order)),
        lanes_reduced,
        may_be_short=not dims.at_most(_long_from(lanes_reduced), length),
        may_be_long=not dims.at_most(length, _long_from(lanes_reduced) - 1),
    )


def describe_copy(dtype: DType, count: Dim, source: Memory, result: Memory) -> Description:
    along = loops.Access((1,))
    nest = LoopNest((count,), (loops.Load(dtype, 0, along),), (loops.Store(0, along, 0),))
    return describe_loops(Body(nest, (source,), (result,)))


def _general(body: Body) -> Body:
    """`body` with its large numbers as arguments. The parts of a concatenation, say, then share one kernel."""
    nest = body.nest
    kept = len(nest.extents) - nest.reduced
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
    may_be_short: bool = True
    may_be_long: bool = False
    """Rows of each kind have their own code, which is left out if their length rules them out."""

    def emit(self, k: KernelCode) -> None:
        nest = self.body.nest
        extents = [k.size(extent) for extent in nest.extents]
        rows = math.prod(extents[: self._row_axes], start=k.index(1))
        columns = k.index(1) if self.lanes_reduced else extents[self._row_axes]
        length = math.prod(extents[len(extents) - nest.reduced :], start=k.index(1))
        if self.may_be_long:
            with k.when(length >= _long_from(self.lanes_reduced)):
                self._emit_long(k, rows, columns)
                k.give()
        if self.may_be_short:
            self._emit_short(k, rows, columns, length)

    @property
    def _row_axes(self) -> int:
        """How many kept axes the vectors do not lie along."""
        return len(self.body.nest.extents) - self.body.nest.reduced - (0 if self.lanes_reduced else 1)

    def _emit_short(self, k: KernelCode, rows: Value, columns: Value, length: Value) -> None:
        if not any(store.per_row for store in self.body.nest.stores):
            rows = select(length > 0, rows, 0)
        budget = _CHUNK_ELEMENTS // length
        breadth = maximum(budget & -WIDEST_VECTOR, WIDEST_VECTOR)
        height = maximum(budget // minimum(columns, breadth), 1)
        row_block, column_block = k.split(ceil_divide(rows, height), ceil_divide(columns, breadth))
        finish = ShortRows(k, self.body.nest, self.lanes_reduced).finish
        self._visit_block(k, _span(row_block, height, rows), _span(column_block, breadth, columns), finish)

    def _emit_long(self, k: KernelCode, rows: Value, columns: Value) -> None:
        blocks = ceil_divide(columns, WIDEST_VECTOR)
        long_rows = LongRows(k, self.body.nest, self.lanes_reduced, rows * blocks)
        row, block, segment = k.split(rows, blocks, long_rows.chunks)
        finish = partial(long_rows.finish_segment, row_number=row * blocks + block, segment=segment)
        self._visit_block(k, (row, row + 1), _span(block, k.index(WIDEST_VECTOR), columns), finish)

    def _visit_block(
        self, k: KernelCode, rows: tuple[Value, Value], columns: tuple[Value, Value], finish: Visit
    ) -> None:
        stored = [store.step for store in self.body.nest.stores]

        def visit(row: Point) -> None:
            if self.lanes_reduced:
                finish(row)
            else:
                row.hoist(stored)
                for_vectors(row, self._row_axes, *columns, finish)

        origin = Point(k, self.body)
        origin.hoist(stored)
        for_rows(origin, range(self._row_axes), *rows, visit)


def _long_from(lanes_reduced: bool) -> int:
    return _LONG_ROW if lanes_reduced else _LONG_ROW_IN_LANES


def _span(block: Value, size: Value, end: Value) -> tuple[Value, Value]:
    return block * size, minimum((block + 1) * size, end)


@dataclass(frozen=True)
class TransposingLoops:
    """For a nest some of whose loads are dense along the last axis but one. They are turned round a block at a time."""

    body: Body

    def emit(self, k: KernelCode) -> None:
        nest = self.body.nest
        *outer, rows, columns = map(k.size, nest.extents)
        across = len(outer)
        pitch = _TURNED_COLUMNS + 16
        *position, row_block, column_block = k.split(
            *outer, ceil_divide(rows, _TURNED_ROWS), ceil_divide(columns, _TURNED_COLUMNS)
        )
        top = row_block * _TURNED_ROWS
        left = column_block * _TURNED_COLUMNS
        height = minimum(rows - top, _TURNED_ROWS)
        breadth = minimum(columns - left, _TURNED_COLUMNS)
        plane = Point(k, self.body, dict(enumerate(position)))
        turned = {}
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
            for_vectors(row, across + 1, left, left + breadth, visit)


def _interleaves(nest: LoopNest) -> bool:
    """Whether it writes dense rows of a few elements, such as colours, from loads that are close along the rows."""
    if len(nest.extents) < 2 or len(nest.steps) > _MOST_INTERLEAVED_STEPS:
        return False
    *_, rows, few = nest.extents
    close = range(_MOST_INTERLEAVED + 1)
    loads = [step.access for step in nest.steps if isinstance(step, loops.Load)]
    return (
        few in close[2:]
        and dims.typical(rows) >= 16
        and all(store.access.strides[-2:] == (few, 1) for store in nest.stores)
        and all(access.strides[-2] in close and not access.indirect for access in loads)
    )


@dataclass(frozen=True)
class InterleavingLoops:
    """For a nest whose first axis has `few` elements, which lie side by side in its outputs.

    The vectors lie along its last axis, and one for each of the few is shuffled into each store.
    """

    body: Body
    few: int

    def emit(self, k: KernelCode) -> None:
        _, *outer, columns = map(k.size, self.body.nest.extents)
        rows = math.prod(outer, start=k.index(1))
        breadth = k.index(_CHUNK_ELEMENTS // 2)
        height = ceil_divide(breadth, columns)
        row_block, column_block = k.split(ceil_divide(rows, height), ceil_divide(columns, breadth))
        start, stop = _span(column_block, breadth, columns)
        end = stop - ((stop - start) & (k.target.lanes - 1))

        def visit(row: Point) -> None:
            row.hoist(store.step for store in self.body.nest.stores)
            for first, last, lanes in ((start, end, k.target.lanes), (end, stop, 1)):
                with k.loop(first, last, lanes) as column:
                    self._store(row.across(len(outer) + 1, column, lanes))

        for_rows(Point(k, self.body), range(1, len(outer) + 1), *_span(row_block, height, rows), visit)

    def _store(self, point: Point) -> None:
        stores = self.body.nest.stores
        point.hoist(store.step for store in stores)
        each = [point.at(0, place) for place in range(self.few)]
        order = [place * point.lanes + lane for lane in range(point.lanes) for place in range(self.few)]
        for store in stores:
            parts = [it.value(store.step).broadcast(point.lanes) for it in each]
            whole = vector_of(parts) if point.lanes == 1 else joined((parts * 2)[:_MOST_INTERLEAVED]).shuffle(order)
            each[0].address(self.body.outputs[store.output], store.access).store(whole)


def _crossing_loads(nest: LoopNest, axis: int) -> dict[int, loops.Load]:
    """The loads that are dense along `axis` and scattered along the last one."""
    loads = ((number, step) for number, step in enumerate(nest.steps) if isinstance(step, loops.Load))
    crossing = (
        (number, load)
        for number, load in loads
        if load.access.strides[axis] == 1 and load.access.strides[-1] not in (0, 1) and not load.access.indirect
    )
    return dict(islice(crossing, _MOST_TURNED))
