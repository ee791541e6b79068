"""The state of a softmax that sees its scores a block at a time, and how threads merge those of their segments."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from mindrt_cpu.native.codegen import FLOAT32, Pointer, Value, maximum, select
from mindrt_cpu.native.codegen.elementary import exp_of_negative
from mindrt_cpu.native.program import KernelCode
from mindrt_cpu.native.segments import MOST_SEGMENTS, MergedSegments


class Softmax(Protocol):
    """Its memory is vectors: the greatest score so far, and then sums whose weights are relative to that."""

    @property
    def memory(self) -> Pointer: ...

    @property
    def lanes(self) -> int: ...

    @property
    def vectors(self) -> int: ...


@dataclass(frozen=True, eq=False)
class PartialSoftmaxes:
    """Those of one `row`, of which this chunk has the `segment`."""

    k: KernelCode
    segments: MergedSegments
    row: Value
    segment: Value

    @property
    def bounds(self) -> tuple[Value, Value]:
        return self.segments.bounds(self.segment)

    def exchange(self, softmax: Softmax) -> None:
        """If the keys are shared, leave this segment's state and end the chunk, or in the next stage take in all."""
        self.leave_or_merge(softmax)
        with self.k.when(self.segments.is_partial, likely=False):
            self.k.give()

    def leave_or_merge(self, softmax: Softmax) -> None:
        """As `exchange`, but the chunk goes on."""
        k = self.k
        lanes = softmax.lanes
        size = softmax.vectors * lanes
        states = k.shared(FLOAT32, MOST_SEGMENTS * size)
        with k.when(self.segments.is_partial, likely=False):
            state = states + self.segments.slot(self.row, self.segment) * size
            with k.loop(0, size, lanes) as first:
                (state + first).store((softmax.memory + first).load(lanes))
        with k.when(self.segments.is_merging, likely=False), k.loop(0, self.segments.count) as segment:
            both = (softmax.memory, states + self.segments.slot(self.row, segment) * size)
            peak = maximum(*(it.load(lanes) for it in both))
            decays = [exp_of_negative(it.load(lanes) - shift_for(peak)) for it in both]
            softmax.memory.store(peak)
            with k.loop(lanes, size, lanes) as first:
                ours, theirs = ((it + first).load(lanes) * decay for it, decay in zip(both, decays, strict=True))
                (softmax.memory + first).store(ours + theirs)


def shift_for(peak: Value) -> Value:
    """While all scores are -inf their weights are 0, and not the NaN of -inf minus -inf."""
    return select(peak.equals(-math.inf), 0, peak)


class RunningSoftmax:
    """Softmax over blocks of scores. Weights are relative to the greatest score so far, so `exp` cannot overflow.

    Its memory is a panel: each lane's greatest score, its total weight, and `size` weighted sums.
    """

    def __init__(self, memory: Pointer, size: int) -> None:
        self._k = memory.code
        self.memory = memory
        self.lanes = memory.code.target.panel_width
        self.vectors = size + 2
        self._peak, self._total, self.sums = (memory + row * self.lanes for row in range(3))

    @property
    def peak(self) -> Value:
        return self._peak.load(self.lanes)

    def begin(self) -> None:
        zeros = self._k.constant(0, FLOAT32.times(self.lanes))
        self._peak.store(zeros.like(-math.inf))
        self._update(lambda _: zeros)

    def add(
        self,
        scores: Pointer,
        count: Value,
        block_peak: Value,
        *,
        keep: Callable[[Pointer, Value, Value], None],
        meanwhile: Callable[[Value], None],
    ) -> None:
        """Turn `count` scores into weights, and rescale what earlier blocks summed.

        `keep(scores, key, weights)` stores the weights of two keys in the place of their scores, or before it.
        """
        k = self._k
        width = self.lanes
        earlier = self.peak
        peak = maximum(earlier, block_peak)
        shift = shift_for(peak)
        with k.when((earlier.differs(peak) & earlier.differs(-math.inf)).any()):
            decay = exp_of_negative(earlier - shift)
            self._update(lambda sums: sums * decay)
        self._peak.store(peak)
        # Two keys at a time give the processor enough to do while it waits for each step of the polynomial.
        (scores + count * width).store(shift.like(-math.inf))
        shifts = shift.shuffle([*range(width)] * 2)
        totals = k.variable(k.constant(0, FLOAT32.times(2 * width)))
        with k.loop(0, count, 2) as key:
            meanwhile(key >> 1)
            weights = exp_of_negative((scores + key * width).load(2 * width) - shifts)
            keep(scores, key, weights)
            totals += weights
        total = totals.shuffle(range(width)) + totals.shuffle(range(width, 2 * width))
        self._total.store(self._total.load(width) + total)

    def normalise(self, zero_if_hidden: Value) -> None:
        total = self._total.load(self.lanes)
        factor = select(zero_if_hidden & total.equals(0), 0, 1 / total)
        self._update(lambda sums: sums * factor)

    def _update(self, change: Callable[[Value], Value]) -> None:
        """Change the total and the sums."""
        with self._k.loop(0, self.vectors - 1) as row:
            numbers = self._total + row * self.lanes
            numbers.store(change(numbers.load(self.lanes)))
