"""Copies an image into the form that a tile of bytes reads: the instruction's bytes, channels last, and padded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from mindrt_cpu.native.codegen import INT8, Index, Pointer, Value, ceil_divide, clamp, joined, minimum, select
from mindrt_cpu.native.program import KernelCode, View, unravel
from mindrt_cpu.native.windows.geometry import Image, Span, product

MOST_PLANES = 4
_LEAST_BYTES, _MOST_BYTES = 1 << 13, 1 << 18
"""In a chunk."""
_CHUNKS_PER_THREAD = 2

Encode: TypeAlias = Callable[[Value], Value]


class Encoding(Protocol):
    """How an image's elements become bytes."""

    def of_image(self, k: KernelCode, image: Value, is_first: Value) -> tuple[Encode, Value]:
        """The function for one image of the batch, and the byte for its padding. `is_first` holds in one chunk."""


@dataclass(frozen=True)
class Recoded:
    """Bytes stay the same numbers, or all move by 128 if the instruction takes the other kind."""

    zero: View
    flips: bool

    def of_image(self, k: KernelCode, image: Value, is_first: Value) -> tuple[Encode, Value]:
        def encode(numbers: Value) -> Value:
            return numbers.view(INT8) ^ -128 if self.flips else numbers.view(INT8)

        return encode, encode(self.zero.at(k).load())


@contextmanager
def lines(extents: Sequence[Value], first: Value, end: Value) -> Iterator[tuple[Value, list[Value], Value]]:
    """A loop over some consecutive cells of a grid, as many at a time as lie in one line.

    It gives the number of the first of them, its position, and their count.
    """
    k = first.code
    cell = k.variable(first)
    with k.loop_while(lambda: cell < end):
        position = unravel(cell.get(), extents)
        count = minimum(extents[-1] - position[-1], end - cell)
        yield cell.get(), position, count
        cell += count


@dataclass(frozen=True)
class Copying:
    """Along each axis, pixel `i` of the `count` in the target is the source's `i * stride - before`."""

    source: Image
    target: View
    is_dense: bool
    """Whether the source's elements follow each other along a line, as the target's do."""
    planes: int
    """If each of a few channels has dense lines of its own, their number. Otherwise 0."""

    def encoded(self, encoding: Encoding) -> CopyImage:
        return CopyImage(self.source, self.target, self.is_dense, self.planes, encoding)


@dataclass(frozen=True)
class CopyImage(Copying):
    encoding: Encoding

    def emit(self, k: KernelCode) -> None:
        spans, batch, channels = self.source.spans(k), k.size(self.source.batch), k.size(self.source.channels)
        extents = [span.count for span in spans]
        pixels = product(k.index(1), extents)
        share = clamp(ceil_divide(batch * pixels * channels, k.threads * _CHUNKS_PER_THREAD), _LEAST_BYTES, _MOST_BYTES)
        height = ceil_divide(share, channels)
        image, part = k.split(batch, ceil_divide(pixels, height))
        encode, padding = self.encoding.of_image(k, image, part.equals(0))
        with lines(extents, part * height, minimum(part * height + height, pixels)) as (pixel, position, count):
            target = self.target.at(k).cast(INT8) + (image * pixels + pixel) * channels
            source, low, high = self._held_part(k, spans, image, position, count)
            for start, stop in ((k.index(0), low), (high, count)):
                _fill(target + start * channels, (stop - start) * channels, padding)
            self._copy_pixels(k, target + low * channels, source, high - low, spans[-1], encode)

    def _held_part(
        self, k: KernelCode, spans: list[Span], image: Value, position: list[Value], count: Value
    ) -> tuple[Pointer, Value, Value]:
        """Where the first of a line's pixels that is no padding lies, its number, and that of the next which is."""
        *outer, start = (index * span.stride - span.before for index, span in zip(position, spans, strict=True))
        last, held = spans[-1], count
        for index, span in zip(outer, spans, strict=False):
            held = select(span.holds(index), held, 0)
        low, high = (clamp(ceil_divide(edge - start, last.stride), 0, held) for edge in (k.index(0), last.size))
        return self.source.view.at(k, image, *outer, start + low * last.stride), low, high

    def _copy_pixels(
        self, k: KernelCode, target: Pointer, source: Pointer, count: Value, span: Span, encode: Encode
    ) -> None:
        channels, channel_step = k.size(self.source.channels), k.stride(self.source.view.strides[-1])
        if self.is_dense:
            copy_run(target, source, 1, count * channels, encode)
            return
        lanes, done = 16, k.index(0)
        if self.planes:
            done = count & -lanes
            order = [plane * lanes + pixel for pixel in range(lanes) for plane in range(self.planes)]
            with k.loop(0, done, lanes) as pixel:
                planes = [encode((source + pixel + it * channel_step).load(lanes)) for it in range(self.planes)]
                (target + pixel * self.planes).store(joined((planes * MOST_PLANES)[:MOST_PLANES]).shuffle(order))
        with k.loop(done, count) as pixel:
            copy_run(
                target + pixel * channels, source + pixel * span.stride * span.step, channel_step, channels, encode
            )


def for_vectors(count: Value, lanes: int, visit: Callable[[Value, Value | None], None]) -> None:
    """Visit the start of each vector of `count` elements, with how many lanes it has if those are not all."""
    k, whole, rest = count.code, count & -lanes, count & (lanes - 1)
    with k.loop(0, whole, lanes) as first:
        visit(first, None)
    with k.when(rest.differs(0)):
        visit(whole, rest)


def copy_run(target: Pointer, source: Pointer, stride: Index, count: Value, encode: Encode) -> None:
    lanes = 4 * target.code.target.lanes

    def copy(first: Value, present: Value | None) -> None:
        (target + first).store(encode((source + first * stride).load(lanes, stride, present)), count=present)

    for_vectors(count, lanes, copy)


def _fill(target: Pointer, count: Value, byte: Value) -> None:
    lanes = 4 * target.code.target.lanes
    for_vectors(count, lanes, lambda first, present: (target + first).store(byte.broadcast(lanes), count=present))
