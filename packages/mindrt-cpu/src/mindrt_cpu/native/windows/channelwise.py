"""Windows that keep the channels apart: depthwise convolution and pooling. The channels are a vector's lanes."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from mindrt.backend import operators
from mindrt_cpu.native.arithmetic import REDUCTIONS
from mindrt_cpu.native.codegen import (
    FLOAT32,
    INT64,
    Code,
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
from mindrt_cpu.native.program import KernelCode, View, unravel
from mindrt_cpu.native.windows.geometry import (
    ADDRESSES_AT_A_TIME,
    Image,
    Outlet,
    list_addresses,
    list_positions,
)

MOST_ADDRESSES = 200_000
SEGMENT = 128
"""The most results along the last axis whose inputs are listed at a time."""
_PIXELS = 8
"""Neighbouring results that are summed together. They share inputs, and hide each other's latency."""
_MOST_UNROLLED = 7
_BLOCK_CHANNELS = 256
_BLOCK_ELEMENTS = 5000
"""About how many inputs the windows of `_PIXELS` results may hold, so that they stay in the level-1 cache."""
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
    """A routine that combines the windows of `_PIXELS` results, for a run of channels.

    It reads pixels through a table of addresses, which has a line for each tap of the axes before the last.
    """

    combine: Combine
    element: Type
    weight_element: Type
    lanes: int
    """1 where channels are too few for a vector, or do not lie side by side."""
    window: int
    stride: int
    dilation: int
    """These three are those of the last axis."""

    def reach(self, results: int) -> int:
        """The addresses that a line needs for so many results, with room for whole vectors of them."""
        return (results - 1) * self.stride + (self.window - 1) * self.dilation + ADDRESSES_AT_A_TIME

    def emit(self, k: Code) -> None:
        results, table, lines, pitch, first_weight, tap_step, weight_step, channel_step, channels = k.parameters(9)
        unrolled = self.window if self.window <= _MOST_UNROLLED else 1
        with k.loop(0, channels, self.lanes) as first:
            # The last vector overlaps its neighbour, so nothing past the channels is read.
            channel = minimum(first, channels - self.lanes)
            totals = [k.variable(k.constant(self.combine.identity, FLOAT32.times(self.lanes))) for _ in range(_PIXELS)]
            with k.loop(0, lines) as line, k.loop(0, self.window, unrolled) as tap:
                addresses = k.pointer(table, INT64) + line * pitch + tap * self.dilation
                taps = k.pointer(first_weight, self.weight_element) + channel * weight_step
                taps += (line * self.window + tap) * tap_step
                offset = channel * channel_step if self.lanes == 1 else channel
                self._add_taps(totals, addresses, offset, [taps + tap_step * it for it in range(unrolled)])
            for pixel, total in enumerate(totals):
                (k.pointer(results, FLOAT32) + channel + pixel * _BLOCK_CHANNELS).store(total)

    def _add_taps(self, totals: Sequence[Variable], addresses: Pointer, offset: Value, taps: Sequence[Pointer]) -> None:
        """Each input is loaded once, and goes to every total whose window holds it."""
        weights = [tap.load(self.lanes) for tap in taps] if self.combine is Combine.WEIGHTED_SUM else []
        uses = sorted(
            (pixel * self.stride + tap * self.dilation, pixel, tap)
            for pixel in range(_PIXELS)
            for tap in range(len(taps))
        )
        load = functools.cache(
            lambda place: (offset.code.pointer(addresses[place], self.element) + offset).load(self.lanes)
        )
        reduction = REDUCTIONS[operators.reduce_max if self.combine is Combine.MAXIMUM else operators.reduce_sum]
        for place, pixel, tap in uses:
            total = totals[pixel]
            total.set(
                multiply_add(load(place), weights[tap], total) if weights else reduction.combine(load(place), total)
            )


@dataclass(frozen=True)
class Channelwise:
    image: Image
    sweep: Sweep
    weights: View | None
    """Its axes are [taps, channels]."""
    outlet: Outlet

    note = "channel by channel"

    def emit(self, k: KernelCode) -> None:
        spans, channels, sweep = self.image.spans(k), k.size(self.image.channels), self.sweep
        *outer, last = spans
        extents = [k.size(self.image.batch), *(span.count for span in outer)]
        lines = functools.reduce(operator.mul, (span.window for span in outer), k.index(1))
        breadth = clamp(_BLOCK_ELEMENTS // (lines * sweep.reach(_PIXELS)) & -32, 32, _BLOCK_CHANNELS)
        blocks = ceil_divide(channels, breadth)
        breadth = ceil_divide(ceil_divide(channels, blocks), 16) * 16
        blocks, segments = ceil_divide(channels, breadth), ceil_divide(last.count, SEGMENT)
        rows = functools.reduce(operator.mul, extents) * segments
        least = ceil_divide(k.index(_LEAST_WORK), minimum(last.count, SEGMENT) * channels * lines * sweep.window)
        height = clamp(rows // (k.threads * _CHUNKS_PER_THREAD), least, 64)
        (band,) = k.split(ceil_divide(rows, height) * (channels > 0).to(INT64))
        count = minimum(rows - band * height, height)
        places = list_positions(k, [*extents, segments], band * height, count, 64)

        element, lanes, channel_step = self.image.view.element, k.target.lanes, k.stride(self.image.view.strides[-1])
        table, pitch = k.scratch(INT64, MOST_ADDRESSES), sweep.reach(SEGMENT)
        results, padding = (
            k.scratch(FLOAT32, _PIXELS * _BLOCK_CHANNELS + lanes),
            k.scratch(element, _BLOCK_CHANNELS + lanes),
        )
        with k.loop(0, breadth + lanes, lanes) as i:
            (padding + i).store(k.constant(sweep.combine.identity, FLOAT32.times(lanes)))
        with k.loop(0, count) as row, k.blocks(0, channels, breadth) as (start, length):
            batch, *position, segment = places[row]
            channel = minimum(start, channels - sweep.lanes)
            length = maximum(length, sweep.lanes)
            first, end = segment * SEGMENT, minimum(segment * SEGMENT + SEGMENT, last.count)
            image = self.image.view.at(k, batch) + channel * channel_step
            listed = (
                ((end - first + _PIXELS - 1 & -_PIXELS) - 1) * sweep.stride + (sweep.window - 1) * sweep.dilation + 1
            )
            with k.loop(0, lines) as line:
                taps = [*unravel(line, [span.window for span in outer]), k.index(0)]
                corner = [
                    index * it.stride + tap * it.dilation - it.before
                    for index, tap, it in zip([*position, first], taps, spans, strict=True)
                ]
                list_addresses(table + line * pitch, image, spans, corner, 1, listed, padding)
            weights = (
                (self.weights.at(k, 0, channel), *map(k.size, self.weights.strides)) if self.weights else (0, 0, 0)
            )
            with k.blocks(first, end, _PIXELS) as (pixel, pixels):
                addresses = table + (pixel - first) * sweep.stride
                k.call(sweep, results, addresses, lines, pitch, *weights, channel_step, length)
                with k.loop(0, pixels) as i:
                    self.outlet.deliver(
                        k, (batch, *position, pixel + i), channel, results + i * _BLOCK_CHANNELS, length
                    )
