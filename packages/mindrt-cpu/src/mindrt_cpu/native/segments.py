"""Lets several threads work on one long axis, for a kernel that has too few rows to give each thread its own.

The axis is cut into segments. In one stage each chunk leaves a segment's partial result in shared memory, and a later
stage combines those in order. How the axis is cut decides how sums round, so it follows the shape and never the number
of threads.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mindrt_cpu.native.codegen import BOOL, Index, Value, ceil_divide, clamp, minimum, select
from mindrt_cpu.native.program import KernelCode

MOST_SEGMENTS = 64


@dataclass(frozen=True, eq=False)
class Segments:
    length: Value
    size: Value
    """Of each but the last."""
    count: Value
    is_shared: Value
    """Whether each segment is a chunk of its own. If not, there is only stage 0."""
    stage: Value

    @property
    def chunks(self) -> Value:
        """For each row."""
        return select(self.is_shared, self.count, 1)

    def bounds(self, number: Value) -> tuple[Value, Value]:
        return number * self.size, minimum((number + 1) * self.size, self.length)


@dataclass(frozen=True, eq=False)
class MergedSegments(Segments):
    """Stage 0 leaves at most `MOST_SEGMENTS` partial results. In stage 1, one chunk for each row merges its own."""

    @property
    def is_partial(self) -> Value:
        return self.is_shared & self.stage.equals(0)

    @property
    def is_merging(self) -> Value:
        return self.stage > 0

    @property
    def chunks(self) -> Value:
        return select(self.is_partial, self.count, 1)

    def bounds(self, number: Value) -> tuple[Value, Value]:
        """They are empty while merging, so a kernel passes through its own loop and starts from its identity."""
        start, stop = super().bounds(number)
        return start, select(self.is_merging, start, stop)

    def slot(self, row: Value, number: Value) -> Value:
        return row * self.count + number


def one_segment(k: KernelCode, length: Value) -> MergedSegments:
    """The whole axis, as constants: whatever a kernel does for several segments is then compiled away."""
    return MergedSegments(length, length, k.index(1), k.constant(False, BOOL), k.index(0))


def merged_segments(
    k: KernelCode, rows: Value, length: Value, least: int, *, multiple: int = 1, most: Index = MOST_SEGMENTS
) -> MergedSegments:
    """For a kernel that passes along its axis once. With many `rows`, or without twice the `least`, there is one."""
    parts = _cut(k, length, least, multiple, 2, most=lambda: minimum(MOST_SEGMENTS // rows, most), may_share=rows > 0)
    return MergedSegments(length, *parts)


def swept_segments(k: KernelCode, rows: Value, length: Value, least: int, *, stages: int, most_rows: int) -> Segments:
    """For a kernel that passes along its axis several times, and is fastest if a row stays in one thread's cache.

    They are shared only if a thread would otherwise be idle, so the kernel must do the same arithmetic either way.
    """
    may_share = (rows < k.threads) & (rows <= most_rows)
    return Segments(length, *_cut(k, length, least, 1, stages, lambda: k.index(MOST_SEGMENTS), may_share))


def _cut(
    k: KernelCode,
    length: Value,
    least: int,
    multiple: int,
    stages: int,
    most: Callable[[], Value],
    may_share: Value,
) -> tuple[Value, Value, Value, Value]:
    """The fields of `Segments` after its length. A short axis pays for one comparison."""
    size = k.variable(length)
    count = k.variable(1)
    is_shared = k.variable(k.constant(False, BOOL))
    stage = k.variable(0)
    with k.when(length >= 2 * least, likely=False):
        size.set(ceil_divide(length, clamp(most(), 1, length // least) * multiple) * multiple)
        count.set(ceil_divide(length, size))
        with k.when((count > 1) & may_share):
            k.plan_stages(stages)
            is_shared.set(is_shared.like(True))
            stage.set(k.stage)
    return size.get(), count.get(), is_shared.get(), stage.get()
