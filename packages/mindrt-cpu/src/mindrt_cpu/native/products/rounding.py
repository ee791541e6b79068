"""Rounds rows of floats to bytes at run time. Each row is on its own, so its batch cannot change it.

A NaN or an infinity makes NaN of the scale of the bytes around it, and so of every sum that they enter.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mindrt.backend import Dim
from mindrt_cpu.native.codegen import (
    CACHE_LINE,
    FLOAT32,
    INT32,
    UINT8,
    Value,
    ceil_divide,
    first_lanes,
    maximum,
    minimum,
    multiply_add,
    select,
)
from mindrt_cpu.native.codegen.dots import left_bytes
from mindrt_cpu.native.program import KernelCode, View
from mindrt_cpu.runtime.target import Target

LARGEST_BYTE = 127
_CHUNK_ELEMENTS = 8192
_ELEMENTS_AHEAD = 1024
_LEAST_PEAK = 2.0**-120
"""The reciprocal of a smaller one could overflow."""
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to an integer, which is then in the sum's low bits."""


@dataclass(frozen=True)
class RowsToRound:
    """Rows of floats, and the workspace that has a row for each."""

    shape: tuple[Dim, ...]
    """The batch and the rows."""
    depth: int
    source: View
    target: View

    @contextmanager
    def each(self, k: KernelCode) -> Iterator[Sequence[Value]]:
        """Divide the rows into chunks, and give the position of each in this one."""
        *batch, rows = map(k.size, self.shape)
        height = max(_CHUNK_ELEMENTS // self.depth, 1)
        *position, chunk = k.split(*batch, ceil_divide(rows, height))
        with k.loop(chunk * height, minimum(rows, (chunk + 1) * height)) as row:
            yield (*position, row)

    def load(self, k: KernelCode, position: Sequence[Value], first: Value, lanes: int) -> Value:
        """Floats from `first` on, which is a multiple of `lanes`. Those past the row's end are zeros."""
        start = self.source.at(k, *position, first)
        stride = k.stride(self.source.strides[-1])
        if self.source.strides[-1] == 1:
            for offset in range(0, lanes, CACHE_LINE // start.element.itemsize):
                (start + _ELEMENTS_AHEAD + offset).prefetch()
        if self.depth % lanes == 0:
            return start.load(lanes, stride)
        count = minimum(self.depth - first, lanes)
        return select(first_lanes(count, lanes), start.load(lanes, stride, count), 0)


def byte_offset(target: Target) -> int:
    """What makes int8 the bytes that the target takes as its left operand."""
    return 128 if left_bytes(target) == UINT8 else 0


def magnitudes(floats: Value) -> Value:
    """As integers, which have the same order, and among which NaN is the greatest."""
    return floats.view(INT32) & 0x7FFFFFFF


def scale_and_inverse(magnitudes: Value) -> tuple[Value, Value]:
    """What a byte of 1 stands for if the greatest lane is to be LARGEST_BYTE, and the factor that gives the bytes."""
    peak = magnitudes.folded(maximum).view(FLOAT32)
    # An infinite scale would give infinities of any sign, which a later clamp would turn into plausible numbers.
    return multiply_add(peak, 1 / LARGEST_BYTE, peak - peak), LARGEST_BYTE / maximum(peak, _LEAST_PEAK)


def rounded(floats: Value, factor: Value, offset: int = 0) -> Value:
    """Int32 whose low 16 bits are `floats * factor + offset`, rounded to even."""
    return multiply_add(floats, factor, _ROUNDER + offset).view(INT32)
