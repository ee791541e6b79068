"""Depthwise convolution of bytes, with the dot products of a matrix product.

A dot product sums neighbouring bytes, but here neighbours are different channels. So the lines under a window are first
interleaved: each word then holds one channel of four lines, and a 3 x 3 window takes three instructions. Where weights
need more than a byte, or the target has no such instruction, a word holds two lines as int16.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mindrt.backend import Array, Dim
from mindrt_cpu.native.codegen import (
    INT8,
    INT16,
    INT32,
    UINT8,
    Index,
    Pointer,
    Value,
    ceil_divide,
    clamp,
    joined,
    minimum,
    select,
)
from mindrt_cpu.native.codegen.dots import add_byte_dots, dot_pairs
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.products.byte_dots import least_left_byte
from mindrt_cpu.native.program import ConstantBuffer, KernelCode
from mindrt_cpu.native.windows.geometry import Image, Span, list_positions, product
from mindrt_cpu.runtime.target import Target

LEAST_CHANNELS = 16
MOST_LINES = 16
"""Under a window. Their code is unrolled."""
MOST_REACH = 400
"""Pixels along the last axis under one segment's windows. Their words must fit the scratch."""
SEGMENT = 64
"""The most results along the last axis whose inputs are interleaved at a time."""
_MOST_SEGMENTS, _MOST_CHANNELS = 64, 1024
"""In a chunk."""
_LEAST_WORK, _MOST_WORK = 100_000, 20_000_000
"""Multiply-adds in a chunk."""
_CHUNKS_PER_THREAD = 4
_MOST_UNROLLED = 14
"""Dot products for one vector of results."""


@dataclass(frozen=True)
class DepthwiseFilters:
    outer_window: tuple[int, ...]
    taps: int
    """Along the last axis."""
    lines_in_a_word: int
    words: ConstantBuffer
    """Their axes are [group of lines, tap, channel]."""
    sums: ConstantBuffer


def pack_depthwise(weights: Array, target: Target) -> DepthwiseFilters:
    """`weights` are [channels, *window], and have lost their zeros."""
    channels, *outer, taps = weights.shape
    dtype = np.dtype(np.int8 if target.dot_dtype and np.array_equal(weights, weights.astype(np.int8)) else np.int16)
    together, lines = 4 // dtype.itemsize, math.prod(outer)
    by_line = np.pad(weights.reshape(channels, lines, taps), ((0, 0), (0, -lines % together), (0, 0)))
    words = np.ascontiguousarray(by_line.reshape(channels, -1, together, taps).transpose(1, 3, 0, 2), dtype)
    sums = by_line.sum((1, 2), np.int32)
    return DepthwiseFilters(tuple(outer), taps, together, ConstantBuffer(words, INT32), ConstantBuffer(sums, INT32))


@dataclass(frozen=True)
class DepthwiseBytes:
    image: Image
    channels: Dim
    width: int
    """The channels in a block, of which there are at least so many."""
    filters: DepthwiseFilters
    epilogue: Epilogue

    @property
    def note(self) -> str:
        return f"depthwise, {'four' if self.filters.lines_in_a_word == 4 else 'two'} lines at a time"

    @property
    def _lines(self) -> int:
        return math.prod(self.filters.outer_window)

    @property
    def _groups(self) -> int:
        return -(-self._lines // self.filters.lines_in_a_word)

    def emit(self, k: KernelCode) -> None:
        (*outer, last), channels, width = self.image.spans(k), k.size(self.channels), self.width
        extents = [k.size(self.image.batch), *(span.count for span in outer), ceil_divide(last.count, SEGMENT)]
        rows = product(k.index(1), extents)
        work = minimum(last.count, SEGMENT) * minimum(channels, _MOST_CHANNELS) * (self._lines * self.filters.taps)
        least, most = (ceil_divide(k.index(it), work) for it in (_LEAST_WORK, _MOST_WORK))
        height = minimum(clamp(rows // (k.threads * _CHUNKS_PER_THREAD), least, most), _MOST_SEGMENTS)
        bands = ceil_divide(rows, height)
        band, part = k.split(bands, ceil_divide(channels, _MOST_CHANNELS))
        first_row, end_row = (rows * it // bands for it in (band, band + 1))
        places = list_positions(k, extents, first_row, end_row - first_row, _MOST_SEGMENTS)

        assert self.image.zero is not None
        zero = self.image.zero.at(k).load()
        words, padding = k.scratch(INT32, self._groups * MOST_REACH * width), k.stack(zero.type, width)
        padding.store(zero.broadcast(width))
        with k.loop(0, places.count) as row:
            batch, *line, segment = places[row]
            first, count = segment * SEGMENT, minimum(last.count - segment * SEGMENT, SEGMENT)
            start, reach = first * last.stride - last.before, (count - 1) * last.stride + 1
            reach += (self.filters.taps - 1) * last.dilation
            lines = self._list_lines(k, outer, batch, line, start)
            with k.loop(part * _MOST_CHANNELS, minimum((part + 1) * _MOST_CHANNELS, channels), width) as block:
                # The last block overlaps its neighbour, so nothing past the channels is touched.
                channel = minimum(block, channels - width)
                self._interleave(k, words, lines, channel, last, (start, reach), padding)
                column_sums = (k.memory(self.filters.sums) + channel).load(width)
                initial = column_sums * -(zero.to(INT32) + self._moved_by(k))
                finish = self.epilogue.for_columns(k, channel, width, None)
                with k.loop(0, count) as pixel:
                    inputs = words + pixel * last.stride * (self._groups * width)
                    finish((batch, *line, first + pixel), self._sum(k, initial, inputs, channel, last))

    def _moved_by(self, k: KernelCode) -> int:
        """What the input's bytes gain in becoming those that the instruction takes. In int16 they are unsigned."""
        least = least_left_byte(k.target) if self.filters.lines_in_a_word == 4 else 0
        return least - int(self.image.view.element.limits[0])

    def _list_lines(
        self, k: KernelCode, outer: Sequence[Span], batch: Value, position: Sequence[Value], start: Value
    ) -> list[tuple[Pointer, Value]]:
        """For each line under the windows, where its pixel `start` lies, and whether the image has that line."""
        lines = []
        for taps in np.ndindex(self.filters.outer_window):
            axes = zip(position, taps, outer, strict=True)
            indices = [index * span.stride + span.dilation * tap - span.before for index, tap, span in axes]
            is_held = k.index(0).equals(0)
            for index, span in zip(indices, outer, strict=True):
                is_held &= span.holds(index)
            lines.append((self.image.view.at(k, batch, *indices, start), is_held))
        return lines

    def _interleave(
        self,
        k: KernelCode,
        words: Pointer,
        lines: Sequence[tuple[Pointer, Value]],
        channel: Value,
        last: Span,
        pixels: tuple[Value, Value],
        padding: Pointer,
    ) -> None:
        """Fill `words`, whose axes are [pixel, group of lines, channel]. `pixels` is their start and their count."""
        (start, reach), width, together = pixels, self.width, self.filters.lines_in_a_word
        low, high = clamp(-start, 0, reach), clamp(last.size - start, 0, reach)
        flip = -abs(self._moved_by(k))

        def write(pixel: Value, group: int, inputs: Sequence[Value]) -> None:
            inputs = [it.view(INT8) ^ flip if flip else it.view(INT8) for it in inputs]
            # Lines that the window lacks have weights of 0, so any bytes will do for them.
            first, second, third, fourth = (inputs * 4)[:4]
            nothing = first.like(0)
            fours = (first, second, third, fourth) if together == 4 else (first, nothing, second, nothing)
            for place, part in enumerate(_as_words(fours)):
                (words + (pixel * self._groups + group) * width + place * part.type.lanes).store(part)

        for group in range(self._groups):
            own = lines[group * together : (group + 1) * together]
            for begin, end in ((k.index(0), low), (high, reach)):
                with k.loop(begin, end) as pixel:
                    write(pixel, group, [padding.load(width)])
            starts = [select(is_held, (line + channel).address, padding.address) for line, is_held in own]
            steps = [select(is_held, last.step, 0) for _, is_held in own]
            cursors = [k.variable(it + low * step) for it, step in zip(starts, steps, strict=True)]
            with k.loop(low, high) as pixel:
                write(pixel, group, [k.pointer(cursor, UINT8).load(width) for cursor in cursors])
                for cursor, step in zip(cursors, steps, strict=True):
                    cursor.set(cursor + step)

    def _sum(self, k: KernelCode, initial: Value, inputs: Pointer, channel: Value, last: Span) -> Value:
        lanes, width, taps = k.target.lanes, self.width, self.filters.taps
        totals = [k.variable(initial.shuffle(range(first, first + lanes))) for first in range(0, width, lanes)]

        def add_tap(tap: Index) -> None:
            for group in range(self._groups):
                words = inputs + (last.dilation * tap * self._groups + group) * width
                weights = k.memory(self.filters.words) + k.size(self.channels) * (tap + group * taps) + channel
                for place, total in enumerate(totals):
                    left, right = ((it + place * lanes).load(lanes) for it in (words, weights))
                    if self.filters.lines_in_a_word == 4:
                        total.set(add_byte_dots(total.get(), left, right))
                    else:
                        total += dot_pairs(left.view(INT16), right.view(INT16))

        if taps * self._groups <= _MOST_UNROLLED:
            for tap in range(taps):
                add_tap(tap)
        else:
            with k.loop(0, taps) as index:
                add_tap(index)
        return joined([total.get() for total in totals])


def _as_words(fours: Sequence[Value]) -> list[Value]:
    """Four vectors, in which the words that have one byte of each of `fours` follow each other.

    Shuffles are cheap within each 128 bits. So each input's words first move to the 128 bits in which they will end.
    """
    blocks = fours[0].type.lanes // 16
    order = [word * blocks + block for block in range(blocks) for word in range(4)]
    first, second, third, fourth = (it.view(INT32).shuffle(order).view(INT8) for it in fours)
    pairs = zip(_zipped(first, second), _zipped(third, fourth), strict=True)
    return [it.view(INT32) for low, high in pairs for it in _zipped(low.view(INT16), high.view(INT16))]


def _zipped(first: Value, second: Value) -> list[Value]:
    """Lanes from the two in turn: first from the low half of each 128 bits, then from the high."""
    lanes, block = first.type.lanes, 128 // first.type.bits
    low = [lane // block * block + lane % block // 2 + lane % 2 * lanes for lane in range(lanes)]
    return [first.shuffle([lane + half for lane in low], second) for half in (0, block // 2)]
