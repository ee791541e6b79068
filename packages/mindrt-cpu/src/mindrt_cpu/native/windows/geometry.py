"""Where windows lie: as a description holds it, and as values of the generated code."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mindrt.backend import Dim
from mindrt_cpu.native.codegen import INT64, UINT64, Code, Index, Pointer, Value, select
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.program import KernelCode, View, unravel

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
    zero: View | None = None
    """The integer that stands for 0, in an input of bytes."""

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

    @property
    def has_adjacent_channels(self) -> bool:
        """Whether each of its loads and stores is one instruction, so that a kernel may hold many copies of it."""
        return all(access.strides[-1] in (0, 1) for access in self.epilogue.body.nest.accesses())

    @property
    def counts_pixels(self) -> bool:
        """Whether the position of a pixel is its number among all, and not an index for each axis."""
        return len(self.epilogue.body.nest.extents) == 2

    def prefetch(self, k: KernelCode, pixel: Sequence[Value], channel: Value) -> None:
        self.epilogue.prefetch(k, (*pixel, channel))

    def deliver(self, k: KernelCode, pixel: Sequence[Value], channel: Value, results: Pointer, count: Value) -> None:
        """`results` has `count` channels from `channel` on, and room up to a whole vector."""
        lanes = k.target.lanes
        with k.blocks(0, count, lanes) as (first, length):
            vector = (results + first).load(lanes)
            self.epilogue.finish(k, (*pixel, channel + first), vector, length if self.ragged else None)


def product(first: Value, others: Iterable[Value]) -> Value:
    return functools.reduce(Value.__mul__, others, first)


class Records:
    """A table on the stack whose rows hold a few words each."""

    def __init__(self, table: Pointer, words: int) -> None:
        self.table, self._words = table, words
        self.count = table.code.variable(0)
        """How many have been appended."""

    @classmethod
    def with_room(cls, k: Code, most: int, words: int) -> Records:
        return cls(k.stack(INT64, most * words), words)

    def append(self, *words: Index) -> None:
        row = self.table + self.count * self._words
        for place, word in enumerate(words):
            row[place] = word
        self.count += 1

    def __getitem__(self, row: Value) -> list[Value]:
        return [self.table[row * self._words + place] for place in range(self._words)]


@dataclass(frozen=True, eq=False)
class Numbers:
    """Stands for the `Records` of consecutive positions in a grid of one axis."""

    first: Value

    def __getitem__(self, row: Value) -> list[Value]:
        return [self.first + row]


def list_positions(k: Code, extents: Sequence[Value], first: Value, count: Value, most: int) -> Records:
    """The positions of some consecutive cells of a grid, counted out once so that no inner loop divides."""
    positions, position = Records.with_room(k, most, len(extents)), [k.variable(it) for it in unravel(first, extents)]
    with k.loop(0, count):
        positions.append(*position)
        carry = k.index(1)
        for index, extent in zip(position[::-1], extents[::-1], strict=True):
            wraps = (index + carry).equals(extent)
            index.set(select(wraps, 0, index + carry))
            carry = wraps.to(INT64)
    return positions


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
