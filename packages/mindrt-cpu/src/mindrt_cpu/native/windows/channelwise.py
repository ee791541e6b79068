"""Windows that keep the channels apart: depthwise convolution and pooling. The channels are a vector's lanes.

Pixels are read through a table of addresses, with a line for each tap of the axes before the last. Padding is one more
pixel that the table points to, so the inner loops have no case for the borders.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass

from mindrt.backend import operators as op
from mindrt_cpu.native.arithmetic import REDUCTIONS
from mindrt_cpu.native.codegen import (
    FLOAT32,
    INT64,
    Pointer,
    Value,
    Variable,
    ceil_divide,
    clamp,
    maximum,
    minimum,
    multiply_add,
)
from mindrt_cpu.native.program import KernelCode, View, unravel
from mindrt_cpu.native.steps import Epilogue
from mindrt_cpu.native.windows.geometry import ADDRESSES_AT_A_TIME, Image, list_addresses, list_positions, product

MOST_ADDRESSES = 200_000
_SEGMENT = 168
"""The most results along the last axis whose inputs are listed at a time. `Sweep.pixels` divides it."""
_MOST_SEGMENTS = 64
"""In a chunk."""
_MOST_UNROLLED = 7
_LEAST_CHANNELS, _MOST_CHANNELS = 32, 256
_BLOCK_ELEMENTS = 5000
"""About how many inputs the windows of one sweep may hold, so that they stay in the level-1 cache."""
_LEAST_WORK = 50_000
_CHUNKS_PER_THREAD = 8


class Combine(enum.Enum):
    WEIGHTED_SUM = enum.auto()
    SUM = enum.auto()
    MAXIMUM = enum.auto()

    @property
    def identity(self) -> float:
        return -math.inf if self is Combine.MAXIMUM else 0


@dataclass(frozen=True)
class Sweep:
    """The windows along the last axis. These numbers are compiled in, since they decide which inputs are shared."""

    window: int
    stride: int
    dilation: int
    lanes: int
    """The channels in a vector: 1 where they are too few for one, or do not lie side by side."""
    pixels: int
    """Neighbouring results that are summed together. They share inputs, and hide each other's latency."""

    @property
    def reach(self) -> int:
        """The inputs of `pixels` results."""
        return (self.pixels - 1) * self.stride + (self.window - 1) * self.dilation + 1

    @property
    def pitch(self) -> int:
        """The room that a line of the table needs."""
        return (_SEGMENT - self.pixels) * self.stride + self.reach + ADDRESSES_AT_A_TIME

    def uses(self, taps: int) -> dict[int, list[tuple[int, int]]]:
        """For each input in turn, which of `pixels` results read it, and at which of their first `taps`."""
        found = defaultdict(list)
        for result, tap in itertools.product(range(self.pixels), range(taps)):
            found[result * self.stride + tap * self.dilation].append((result, tap))
        return dict(sorted(found.items()))


@dataclass(frozen=True)
class Channelwise:
    image: Image
    sweep: Sweep
    combine: Combine
    weights: View | None
    """Its axes are [taps, channels]."""
    epilogue: Epilogue

    note = "channel by channel"

    def emit(self, k: KernelCode) -> None:
        (*outer, last), channels = self.image.spans(k), k.size(self.image.channels)
        lines, segments = product(k.index(1), (span.window for span in outer)), ceil_divide(last.count, _SEGMENT)
        extents = [k.size(self.image.batch), *(span.count for span in outer), segments]
        rows = product((channels > 0).to(INT64), extents)
        least = ceil_divide(k.index(_LEAST_WORK), minimum(last.count, _SEGMENT) * channels * lines * self.sweep.window)
        height = clamp(rows // (k.threads * _CHUNKS_PER_THREAD), least, _MOST_SEGMENTS)
        (band,) = k.split(ceil_divide(rows, height))
        places = list_positions(k, extents, band * height, minimum(rows - band * height, height), _MOST_SEGMENTS)

        most = clamp(_BLOCK_ELEMENTS // (lines * self.sweep.reach) & -_LEAST_CHANNELS, _LEAST_CHANNELS, _MOST_CHANNELS)
        breadth = (ceil_divide(channels, ceil_divide(channels, most)) + 15) & -16
        table, padding = k.scratch(INT64, MOST_ADDRESSES), k.scratch(self.image.view.element, _MOST_CHANNELS)
        with k.loop(0, breadth, k.target.lanes) as i:
            (padding + i).store(k.constant(self.combine.identity, FLOAT32.times(k.target.lanes)))
        with k.loop(0, places.count) as row, k.blocks(0, channels, breadth) as (start, length):
            # The last vector overlaps its neighbour, so nothing past the channels is touched.
            channel, length = minimum(start, channels - self.sweep.lanes), maximum(length, self.sweep.lanes)
            *line, segment = places[row]
            first, end = segment * _SEGMENT, minimum(segment * _SEGMENT + _SEGMENT, last.count)
            self._list_inputs(k, table, lines, [*line, first], end, channel, padding)
            with k.loop(first, end, self.sweep.pixels) as pixel, k.loop(0, length, self.sweep.lanes) as offset:
                offset = minimum(offset, length - self.sweep.lanes)
                totals = self._combine(k, table + (pixel - first) * self.sweep.stride, lines, channel, offset)
                for number, total in enumerate(totals):
                    with k.when(pixel + number < end, likely=True):
                        self.epilogue.finish(k, (*line, pixel + number, channel + offset), total.get(), None)

    def _list_inputs(
        self, k: KernelCode, table: Pointer, lines: Value, first: list[Value], end: Value, channel: Value, pad: Pointer
    ) -> None:
        """For the results from the position `first` to `end` along the last axis."""
        spans, (batch, *position), view = self.image.spans(k), first, self.image.view
        image = view.at(k, batch) + channel * k.stride(view.strides[-1])
        count = (end - position[-1] - 1) // self.sweep.pixels * self.sweep.pixels * self.sweep.stride + self.sweep.reach
        with k.loop(0, lines) as line:
            taps = [*unravel(line, [span.window for span in spans[:-1]]), k.index(0)]
            axes = zip(position, taps, spans, strict=True)
            start = [index * span.stride + tap * span.dilation - span.before for index, tap, span in axes]
            list_addresses(table + line * self.sweep.pitch, image, spans, start, 1, count, pad)

    def _combine(self, k: KernelCode, table: Pointer, lines: Value, channel: Value, offset: Value) -> list[Variable]:
        """A sweep's results, for the vector of channels that lies `offset` after those of the table."""
        sweep = self.sweep
        unrolled = sweep.window if sweep.window <= _MOST_UNROLLED else 1
        totals = [
            k.variable(k.constant(self.combine.identity, FLOAT32.times(self.sweep.lanes)))
            for _ in range(self.sweep.pixels)
        ]
        groups = nullcontext(0) if unrolled == sweep.window else k.loop(0, sweep.window)
        with k.loop(0, lines) as line, groups as first:
            taps = [line * sweep.window + first + tap for tap in range(unrolled)]
            weights = [self.weights.at(k, tap, channel + offset).load(self.sweep.lanes) for tap in taps if self.weights]
            addresses = table + line * sweep.pitch + first * sweep.dilation
            # Each input is loaded once, and goes to every total whose window holds it.
            for place, uses in sweep.uses(unrolled).items():
                pixel = k.pointer(addresses[place], self.image.view.element)
                value = (pixel + offset * k.stride(self.image.view.strides[-1])).load(self.sweep.lanes)
                for result, tap in uses:
                    totals[result].set(self._add(totals[result].get(), value, weights[tap] if weights else None))
        return totals

    def _add(self, total: Value, value: Value, weight: Value | None) -> Value:
        if weight is not None:
            return multiply_add(value, weight, total)
        return REDUCTIONS[op.reduce_max if self.combine is Combine.MAXIMUM else op.reduce_sum].combine(value, total)
