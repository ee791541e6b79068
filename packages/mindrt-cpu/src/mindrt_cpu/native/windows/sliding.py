"""Windows that are summed where they lie: pools, and convolutions with few channels or few filters in a group.

Pixels are read through a table of addresses, with a line for each tap of the axes before the last. Padding is one more
pixel that the table points to, so the inner loops have no case for the borders.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from mindrt.backend import Dim, Shape, dims
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import (
    FLOAT32,
    INT32,
    INT64,
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    ceil_divide,
    clamp,
    maximum,
    minimum,
    multiply_add,
)
from mindrt_cpu.native.loops.arithmetic import REDUCTIONS
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.program import KernelCode, View, unravel
from mindrt_cpu.native.windows.geometry import (
    ADDRESSES_AT_A_TIME,
    Image,
    Records,
    list_addresses,
    list_positions,
    product,
)

MOST_SHARED_CHANNELS = 16384
"""In an input whose channels each go to several filters, or are summed with others."""
_MOST_ADDRESSES = 200_000
_SEGMENT = 168
"""The most results along the last axis whose inputs are listed at a time. `Sweep.pixels` divides it."""
_MOST_SEGMENTS = 64
"""In a chunk."""
_MOST_UNROLLED = 7
_MOST_UNROLLED_IN_A_POOL = 16
_LEAST_FILTERS = 32
_MOST_FILTERS = 256
_BLOCK_ELEMENTS = 5000
"""About how many inputs one sweep may read for a block of filters, so that they stay in the level-1 cache."""
_LEAST_WORK = 50_000
_CHECKPOINT_WORK = 1 << 23
"""Both count the inputs that are added to a total."""
_CHUNKS_PER_THREAD = 8


class Combine(enum.Enum):
    WEIGHTED_SUM = enum.auto()
    SUM = enum.auto()
    MAXIMUM = enum.auto()

    def total_type(self, source: Type) -> Type:
        """The greatest of some bytes is a byte."""
        return source.computed if self is Combine.MAXIMUM else FLOAT32

    def identity(self, k: KernelCode, type: Type) -> Value:
        return k.constant(type.limits[0] if self is Combine.MAXIMUM else 0, type)

    def add(self, total: Value, value: Value, weight: Value | None = None) -> Value:
        if weight is not None:
            return multiply_add(value, weight, total)
        return REDUCTIONS[op.reduce_max if self is Combine.MAXIMUM else op.reduce_sum].combine(value, total)


@dataclass(frozen=True)
class Lanes:
    """What a vector holds, where each group has so many `channels` and `filters`: neighbouring filters, as a rule.

    They lie within one group, or make up whole ones.
    """

    count: int
    channels: int = 1
    filters: int = 1
    summed: bool = False
    """It holds neighbouring channels of one filter instead, which are added up at the end."""

    @property
    def results(self) -> int:
        return 1 if self.summed else self.count

    def first_channel(self, filter: Value) -> Value:
        return filter / self.filters * self.channels

    def load(self, channel: Pointer) -> Value:
        """The input for each lane, given that of the first."""
        if self.summed or self.channels == self.filters == 1:
            return channel.load(self.count)
        if self.count <= self.filters:
            return channel.load().broadcast(self.count)
        each_group = channel.load(self.count // self.filters, self.channels)
        return each_group.shuffle(lane // self.filters for lane in range(self.count))


@dataclass(frozen=True)
class Sweep:
    """The windows along the last axis. These numbers are compiled in, since they decide which inputs are shared."""

    window: int
    stride: int
    dilation: int
    pixels: int = 1
    """Neighbouring results that are summed together. They share inputs, and hide each other's latency."""

    @property
    def reach(self) -> int:
        """The inputs of `pixels` results."""
        return (self.pixels - 1) * self.stride + (self.window - 1) * self.dilation + 1

    @property
    def pitch(self) -> int:
        """The room that a line of the table needs."""
        return (_SEGMENT - self.pixels) * self.stride + self.reach + ADDRESSES_AT_A_TIME

    def unrolled(self, most: int) -> int:
        """How many taps are taken together."""
        return next(taps for taps in range(most, 0, -1) if self.window % taps == 0)

    def uses(self, taps: int) -> dict[int, list[tuple[int, int]]]:
        """For each input in turn, which of the results read it, and at which of so many taps."""
        found = defaultdict(list)
        for result, tap in itertools.product(range(self.pixels), range(taps)):
            found[result * self.stride + tap * self.dilation].append((result, tap))
        return dict(sorted(found.items()))


def fits_table(window: Shape, stride: int, dilation: int) -> bool:
    if not dims.is_static(window):
        return False
    return math.prod(window[:-1]) * Sweep(window[-1], stride, dilation).pitch <= _MOST_ADDRESSES


@dataclass(frozen=True)
class Sliding:
    image: Image
    filters: Dim
    """In all groups."""
    sweep: Sweep
    lanes: Lanes
    combine: Combine
    weights: View | None
    """Its axes are [line, tap, channel, filter]."""
    epilogue: Epilogue

    note = "sliding"

    def emit(self, k: KernelCode) -> None:
        *outer, last = self.image.spans(k)
        filters = k.size(self.filters)
        sweep = self.sweep
        together = self.lanes.results
        lines = product(k.index(1), (span.window for span in outer))
        depth = lines * (sweep.window * self.lanes.channels)
        breadth = self._breadth(k, lines)
        extents = [k.size(self.image.batch), *(span.count for span in outer), ceil_divide(last.count, _SEGMENT)]
        places, own_filters = self._split(k, extents, minimum(last.count, _SEGMENT) * filters * depth, breadth)

        table = k.scratch(INT64, _MOST_ADDRESSES)
        padding = self._padding(k, minimum(breadth + 2 * self.lanes.filters, filters))
        done = k.variable(0)
        with k.loop(0, places.count) as row, k.blocks(*own_filters, breadth) as (start, length):
            # The last vector overlaps its neighbour, so nothing past the filters is touched.
            start = minimum(start, filters - together)
            length = maximum(length, together)
            *line, segment = places[row]
            channel = self.lanes.first_channel(start)
            first = segment * _SEGMENT
            end = minimum(first + _SEGMENT, last.count)
            self._list_inputs(k, table, lines, [*line, first], end, channel, padding)
            work = depth * length * sweep.pixels
            with k.loop(first, end, sweep.pixels) as pixel:
                k.checkpoint_every(_CHECKPOINT_WORK, done, work)
                done += work
                with k.loop(0, length, together) as offset:
                    filter = start + minimum(offset, length - together)
                    addresses = table + (pixel - first) * sweep.stride
                    further = self.lanes.first_channel(filter) - channel
                    if self.weights:
                        totals = self._sum(k, addresses, lines, self.weights, filter, further)
                    else:
                        totals = self._pool(k, addresses, lines, further)
                    for number, total in enumerate(totals):
                        with k.when(pixel + number < end, likely=True):
                            self.epilogue.finish(k, (*line, pixel + number, filter), self._result(total.get()), None)

    def _split(
        self, k: KernelCode, extents: list[Value], row_work: Value, breadth: Value
    ) -> tuple[Records, tuple[Value, Value]]:
        """This chunk's rows, and its range of the filters: all of them, unless rows are too few for the threads."""
        filters = k.size(self.filters)
        rows = product((filters > 0).to(INT64), extents)
        least = ceil_divide(k.index(_LEAST_WORK), row_work)
        height = clamp(rows // (k.threads * _CHUNKS_PER_THREAD), least, _MOST_SEGMENTS)
        bands = ceil_divide(rows, height)
        blocks = ceil_divide(filters, breadth)
        parts = clamp(row_work // _LEAST_WORK, 1, minimum(ceil_divide(k.threads, maximum(bands, 1)), blocks))
        band, part = k.split(bands, parts)
        start, stop = (minimum(blocks * it // parts * breadth, filters) for it in (part, part + 1))
        places = list_positions(k, extents, band * height, minimum(rows - band * height, height), _MOST_SEGMENTS)
        return places, (start, stop)

    def _breadth(self, k: KernelCode, lines: Value) -> Value:
        """The filters in a block. The table points to its first channel, and the others must follow that directly."""
        if not self.image.has_adjacent_channels:
            return k.index(1)
        filters = k.size(self.filters)
        unit = max(self.lanes.count, 16)
        most = clamp(_BLOCK_ELEMENTS // (lines * self.sweep.reach) & -_LEAST_FILTERS, _LEAST_FILTERS, _MOST_FILTERS)
        return (ceil_divide(filters, ceil_divide(filters, most)) + unit - 1) & -unit

    def _padding(self, k: KernelCode, filters: Value) -> Pointer:
        """A pixel that changes no total, with the channels of so many filters."""
        zero = self.image.zero
        lanes = k.target.lanes
        padding = k.scratch(self.image.view.element, MOST_SHARED_CHANNELS + lanes)
        least = self.combine.identity(k, padding.element.computed)
        neutral = zero.at(k).load() if zero else least
        with k.loop(0, self.lanes.first_channel(filters), lanes) as i:
            (padding + i).store(neutral.broadcast(lanes))
        return padding

    def _list_inputs(
        self, k: KernelCode, table: Pointer, lines: Value, first: list[Value], end: Value, channel: Value, pad: Pointer
    ) -> None:
        """For the results from the position `first` to `end` along the last axis."""
        spans = self.image.spans(k)
        batch, *position = first
        view = self.image.view
        sweep = self.sweep
        image = view.at(k, batch) + channel * k.stride(view.strides[-1])
        count = (end - position[-1] - 1) / sweep.pixels * sweep.pixels * sweep.stride + sweep.reach
        with k.loop(0, lines) as line:
            taps = [*unravel(line, [span.window for span in spans[:-1]]), k.index(0)]
            axes = zip(position, taps, spans, strict=True)
            start = [index * span.stride + tap * span.dilation - span.before for index, tap, span in axes]
            list_addresses(table + line * sweep.pitch, image, spans, start, 1, count, pad)

    def _sum(
        self, k: KernelCode, table: Pointer, lines: Value, weights: View, filter: Value, offset: Value
    ) -> list[Variable]:
        """One sweep's totals for a vector, whose channels start `offset` after those that the table points to."""
        sweep = self.sweep
        lanes = self.lanes
        taps = sweep.unrolled(_MOST_UNROLLED)
        zero = self.image.zero.at(k).load().to(FLOAT32) if self.image.zero else None
        lane_stride = k.stride(weights.strides[2 if lanes.summed else 3])
        totals = [k.variable(k.constant(0, FLOAT32.times(lanes.count))) for _ in range(sweep.pixels)]
        with (
            k.loop(0, lines) as line,
            _loop(k, sweep.window, taps) as first,
            _loop(k, lanes.channels, lanes.count if lanes.summed else 1) as channel,
        ):
            places = (weights.at(k, line, first + tap, channel, filter) for tap in range(taps))
            factors = [place.load(lanes.count, lane_stride) for place in places]
            addresses = table + line * sweep.pitch + first * sweep.dilation
            # Each input is loaded once, and goes to every total whose window holds it.
            for place, uses in sweep.uses(taps).items():
                value = lanes.load(k.pointer(addresses[place], self.image.view.element) + offset + channel)
                value = value.to(FLOAT32) if zero is None else value.to(FLOAT32) - zero
                for result, tap in uses:
                    totals[result].set(multiply_add(value, factors[tap], totals[result].get()))
        return totals

    def _pool(self, k: KernelCode, table: Pointer, lines: Value, offset: Value) -> list[Variable]:
        """As `_sum`, without weights. Each column is combined down its lines once, for all the windows that hold it."""
        sweep = self.sweep
        taps = sweep.unrolled(_MOST_UNROLLED_IN_A_POOL)
        uses = sweep.uses(taps)
        element = self.combine.total_type(self.image.view.element)
        identity = self.combine.identity(k, element.times(self.lanes.count))
        totals = [k.variable(identity) for _ in range(sweep.pixels)]

        def load(address: Value) -> Value:
            return self.lanes.load(k.pointer(address, self.image.view.element) + offset).to(element)

        with _loop(k, sweep.window, taps) as first:
            addresses = table + first * sweep.dilation
            # So many columns at a time leave the totals in their registers.
            for start in range(0, len(uses), sweep.pixels):
                places = list(uses)[start : start + sweep.pixels]
                columns = {place: k.variable(load(addresses[place])) for place in places}
                with k.loop(1, lines) as line:
                    for place, column in columns.items():
                        column.set(self.combine.add(column.get(), load(addresses[line * sweep.pitch + place])))
                for place, column in columns.items():
                    for result, _ in uses[place]:
                        totals[result].set(self.combine.add(totals[result].get(), column.get()))
        return totals

    def _result(self, total: Value) -> Value:
        total = total.folded(Value.__add__) if self.lanes.summed else total
        return total.to(INT32 if self.image.zero else self.image.view.element.computed)


def _loop(k: KernelCode, stop: int, step: int) -> AbstractContextManager[Index]:
    """LLVM is not asked to remove a loop of one turn."""
    return k.loop(0, stop, step) if stop > step else nullcontext(0)
