"""Copies windows into the rows of a matrix, a cache-sized block at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields

from mindrt_cpu.native.codegen import (
    BFLOAT16,
    INT16,
    INT64,
    Code,
    Pointer,
    Type,
    Value,
    ceil_divide,
    clamp,
    maximum,
    minimum,
    select,
)
from mindrt_cpu.native.products.blocks import BLOCK_DEPTH, BLOCK_ROWS
from mindrt_cpu.native.products.pairs import end_rows
from mindrt_cpu.native.products.product import STAGED_PITCH
from mindrt_cpu.native.products.tile import Rows, sum_type
from mindrt_cpu.native.program import KernelCode, unravel
from mindrt_cpu.native.windows.geometry import Image, Records, Span


@contextmanager
def runs(start: Value, length: Value, run: Value) -> Iterator[tuple[Value, Value, Value]]:
    """A loop over the runs of `run` depths that a block meets. It gives each one's number, first depth and length."""
    with start.code.loop(start // run, ceil_divide(start + length, run)) as number:
        first = maximum(number * run, start)
        yield number, first, minimum(number * run + run, start + length) - first


def depths_in_a_word(copied: Type) -> int:
    """A step of the tile takes 32 bits of each row."""
    return 32 // copied.bits


def copy_patches(
    k: KernelCode,
    image: Image,
    source: Pointer,
    pixels: Records,
    depths: tuple[Value, Value],
    *,
    joined: bool,
    copied: Type,
) -> Rows:
    """For each pixel, part of its window in the order [*taps, channels]. `depths` is that part's start and length.

    The elements become `copied`, and bytes lose their zero. Of 16-bit elements, a row holds pairs.
    """
    staged = k.scratch(sum_type(source.element), BLOCK_ROWS * STAGED_PITCH)
    paired = depths_in_a_word(copied)
    # Short rows lie close together, so that they stay in the level-1 cache.
    pitch = (ceil_divide(depths[1], paired) + 31) & -16
    lanes = k.target.lanes * paired if image.has_adjacent_channels else 1
    routine = _CopyPatches(source.element, copied, len(image.axes), lanes, joined)
    layout = map(k.size, (image.view.strides[0], image.view.strides[-1], image.channels))
    zero = image.zero.at(k).load().to(INT64) if image.zero else 0
    geometry = [getattr(span, field.name) for span in image.spans(k) for field in fields(Span)]
    k.call(routine, staged, pitch * paired, pixels.table, pixels.count, *depths, source, *layout, zero, *geometry)
    if copied == BFLOAT16:
        end_rows(staged.cast(copied), pitch * paired, pixels.count, depths[1])
    return Rows(staged, pitch)


@dataclass(frozen=True)
class _CopyPatches:
    element: Type
    copied: Type
    rank: int
    lanes: int
    joined: bool
    """Whether the taps along the last axis follow each other in memory, and so are copied as one run."""

    def emit(self, k: Code) -> None:
        staged, pitch, table, rows, start, length, source, batch_step, channel_step, channels = k.parameters(10)
        (zero,) = k.parameters(1)
        spans = [Span(*k.parameters(len(fields(Span)))) for _ in range(self.rank)]
        pixels = Records(k.pointer(table, INT64), self.rank + 1)
        pieces = self._list_pieces(k, spans, channels, channel_step, start, length)
        with k.loop(0, rows) as row:
            batch, *pixel = pixels[row]
            corner = [index * span.stride - span.before for index, span in zip(pixel, spans, strict=True)]
            window = k.pointer(source, self.element) + batch * batch_step + _offset(spans, corner)
            patch = k.pointer(staged, self.copied) + row * pitch
            far = [index + (span.window - 1) * span.dilation for index, span in zip(corner, spans, strict=True)]
            with (
                k.when(_all_held(spans, corner) & _all_held(spans, far), likely=True),
                k.loop(0, pieces.count) as piece,
            ):
                place, size, offset, *_ = pieces[piece]
                self._copy(patch + place, window + offset, channel_step, size, zero)
            with k.otherwise(), k.loop(0, pieces.count) as piece:
                place, size, offset, skipped, *tap = pieces[piece]
                with k.loop(0, size, k.target.lanes) as i:
                    (patch + place + i).store(k.constant(0, self.copied.computed.times(k.target.lanes)))
                *outer, last = map(operator.add, corner, tap)
                # Clamped, since a position far out in the padding could overflow.
                first = clamp(last, -spans[-1].window, spans[-1].size) * channels + skipped
                low = maximum(-first, 0)
                high = minimum(spans[-1].size * channels - first, size)
                held = select(_all_held(spans, outer), high - low, 0) if outer else high - low
                self._copy(patch + place + low, window + offset + low * channel_step, channel_step, held, zero)

    def _list_pieces(
        self, k: Code, spans: list[Span], channels: Value, channel_step: Value, start: Value, length: Value
    ) -> Records:
        """For each run: its place in a row, its length, its offset in a window, the depths cut off it, and its tap."""
        windows = [span.window for span in spans]
        run, extents = (channels * windows[-1], [*windows[:-1], k.index(1)]) if self.joined else (channels, windows)
        pieces = Records.with_room(k, BLOCK_DEPTH * depths_in_a_word(self.copied), 4 + self.rank)
        with runs(start, length, run) as (number, first, size):
            tap = [index * span.dilation for index, span in zip(unravel(number, extents), spans, strict=True)]
            skipped = first - number * run
            pieces.append(first - start, size, _offset(spans, tap) + skipped * channel_step, skipped, *tap)
        return pieces

    def _copy(self, target: Pointer, source: Pointer, step: Value, count: Value, zero: Value) -> None:
        k = target.code

        def move(place: Value, lanes: int) -> None:
            value = (source + (place * step if self.lanes == 1 else place)).load(lanes)
            (target + place).store(value if self.element.is_float else value.to(INT16) - zero.to(INT16))

        with ExitStack() as alternatives:
            # A window on the few channels of a picture has runs that fill only a narrower vector.
            for lanes in (it for it in (self.lanes, self.lanes // 2, self.lanes // 4) if it > 1):
                with k.when(count >= lanes, likely=True):
                    # The last vector overlaps its neighbour, so nothing past the run is read.
                    with k.loop(0, count - lanes, lanes) as i:
                        move(i, lanes)
                    move(count - lanes, lanes)
                alternatives.enter_context(k.otherwise())
            with k.loop(0, count) as i:
                move(i, 1)


def _offset(spans: Sequence[Span], position: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, (index * span.step for index, span in zip(position, spans, strict=True)))


def _all_held(spans: Sequence[Span], position: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, map(Span.holds, spans, position))
