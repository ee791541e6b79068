"""Where windows lie: as a description holds it, and as values of the generated code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mindrt.backend import Dim
from mindrt_cpu.native.codegen import INT64, UINT64, Code, Index, Pointer, Value, select
from mindrt_cpu.native.program import KernelCode, View, unravel
from mindrt_cpu.native.steps import Epilogue

ADDRESSES_AT_A_TIME = 4


@dataclass(frozen=True)
class Axis:
    """A spatial axis, along which tap `j` of window `i` reads the input at `i * stride + j * dilation - before`."""

    size: Dim
    count: Dim
    """Of windows, and so of results."""
    window: Dim
    stride: Dim
    dilation: Dim
    before: Dim


@dataclass(frozen=True, eq=False)
class Span:
    """An `Axis` in generated code."""

    size: Value
    count: Value
    window: Value
    stride: Value
    dilation: Value
    before: Value
    step: Value
    """Elements in memory between two neighbours of the input."""

    def holds(self, index: Value) -> Value:
        """Whether `index` is in the input and not in its padding."""
        return index.to(UINT64) < self.size.to(UINT64)


@dataclass(frozen=True)
class Image:
    """An input, and the windows on it."""

    view: View
    """Its axes are [batch, *space, channels], as are the positions that an epilogue is given."""
    batch: Dim
    channels: Dim
    """In one group."""
    axes: tuple[Axis, ...]

    @property
    def has_adjacent_channels(self) -> bool:
        return self.view.strides[-1] == 1

    def spans(self, k: KernelCode) -> list[Span]:
        return [
            Span(*map(k.size, (it.size, it.count, it.window, it.stride, it.dilation, it.before, step)))
            for it, step in zip(self.axes, self.view.strides[1:], strict=False)
        ]


@dataclass(frozen=True)
class Outlet:
    """Hands an epilogue the channels of one pixel at a time."""

    epilogue: Epilogue
    ragged: bool
    """Whether a run of channels may end within a vector. If none does, the code for that is left out."""

    def prefetch(self, k: KernelCode, pixel: Sequence[Value], channel: Value) -> None:
        self.epilogue.prefetch(k, (*pixel, channel))

    def deliver(self, k: KernelCode, pixel: Sequence[Value], channel: Value, results: Pointer, count: Value) -> None:
        """`results` has `count` channels from `channel` on, and room up to a whole vector."""
        lanes = k.target.lanes
        with k.blocks(0, count, lanes) as (first, length):
            vector = (results + first).load(lanes)
            self.epilogue.finish(k, (*pixel, channel + first), vector, length if self.ragged else None)


class Positions:
    """The positions of some consecutive cells of a grid, counted out once so that no inner loop divides."""

    def __init__(self, table: Pointer, rank: int) -> None:
        self.table, self._rank = table, rank

    @classmethod
    def count_out(cls, k: Code, extents: Sequence[Value], first: Value, count: Value, most: int) -> Positions:
        rank = len(extents)
        table, position = k.stack(INT64, most * rank), [k.variable(it) for it in unravel(first, extents)]
        with k.loop(0, count) as cell:
            carry = k.index(1)
            for axis in reversed(range(rank)):
                table[cell * rank + axis] = position[axis]
                following = position[axis] + carry
                wraps = following.equals(extents[axis])
                position[axis].set(select(wraps, 0, following))
                carry = wraps.to(INT64)
        return cls(table, rank)

    def __getitem__(self, cell: Value) -> list[Value]:
        return [self.table[cell * self._rank + axis] for axis in range(self._rank)]


def list_addresses(
    table: Pointer,
    image: Pointer,
    spans: Sequence[Span],
    start: Sequence[Value],
    every: Index,
    count: Index,
    pad: Pointer,
) -> None:
    """Note where `count` pixels lie, from `start` on along the last axis and `every` apart. Those outside lie at `pad`.

    Loops that read through such a table need no case for the borders. It is written in whole vectors.
    """
    k, line, inside = table.code, image, table.code.index(0).equals(0)
    for span, index in zip(spans[:-1], start, strict=False):
        line, inside = line + index * span.step, inside & span.holds(index)
    last, numbers = spans[-1], k.lane_numbers(ADDRESSES_AT_A_TIME)
    step, size = last.step * image.element.itemsize, select(inside, last.size, 0)
    indices, addresses = numbers * every + start[-1], numbers * (step * every) + (line.address + start[-1] * step)
    with k.loop(0, count, ADDRESSES_AT_A_TIME) as first:
        moved = indices + first * every
        (table + first).store(select((moved >= 0) & (moved < size), addresses + first * every * step, pad.address))
