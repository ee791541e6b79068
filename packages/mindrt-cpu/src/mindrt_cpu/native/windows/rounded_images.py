"""Rounds images of floats to bytes at run time, spreading the range of each over all 256 values.

A range belongs to one image of the batch, or to one pixel, so no other image can change a result. A NaN or an infinity
makes its scale NaN, and so spoils every sum that is scaled by that.
"""

from __future__ import annotations

from dataclasses import dataclass

from mindrt.backend import Dim
from mindrt_cpu.native.codegen import (
    BOOL,
    FLOAT32,
    INT8,
    INT32,
    UINT32,
    Code,
    Index,
    Pointer,
    Value,
    ceil_divide,
    maximum,
    minimum,
    vector_of,
)
from mindrt_cpu.native.codegen.saturation import round_to_bytes
from mindrt_cpu.native.program import KernelCode, View
from mindrt_cpu.native.windows.byte_images import Encode, copy_run, for_vectors, lines
from mindrt_cpu.native.windows.geometry import Image, product

_CHUNK_ELEMENTS = 1 << 13
_STEPS = 255
_LEAST_SCALE = 2.0**-120
"""The reciprocal of a smaller one could overflow."""


class _Range:
    """The greatest and the least of some floats and 0.

    They are compared as integers, signed for the one and unsigned for the other. NaN is then beyond both infinities.
    """

    def __init__(self, k: Code, lanes: int) -> None:
        self._high = k.variable(k.constant(0, INT32.times(lanes)))
        self._low = k.variable(k.constant(-0.0, FLOAT32.times(lanes)).view(UINT32))

    def include(self, floats: Value) -> None:
        self._high.set(maximum(self._high, floats.view(INT32)))
        self._low.set(maximum(self._low, floats.view(UINT32)))

    def include_run(self, source: Pointer, stride: Index, count: Value) -> None:
        lanes = self._high.type.lanes
        for_vectors(count, lanes, lambda first, part: self.include((source + first * stride).load(lanes, stride, part)))

    def ends(self) -> tuple[Value, Value]:
        return self._low.folded(maximum).view(FLOAT32), self._high.folded(maximum).view(FLOAT32)


@dataclass(frozen=True)
class Grids:
    """The scale and the zero of each image, or of each pixel."""

    scales: View
    zeros: View

    def choose(self, k: KernelCode, found: _Range, place: Value, is_kept: Value) -> tuple[Encode, Value]:
        """The function that rounds floats of this range, and its zero. If it `is_kept`, it is noted at `place`."""
        low, high = found.ends()
        scale = maximum(high * (1 / _STEPS) - low * (1 / _STEPS), _LEAST_SCALE)
        inverse, element = 1 / scale, self.zeros.element
        zero = round_to_bytes(-low * inverse, k.constant(element.limits[0], element))
        with k.when(is_kept):
            # A ReLU would hide a result of -inf.
            self.scales.at(k, place).store(scale + (scale - scale))
            self.zeros.at(k, place).store(zero)
        return lambda floats: round_to_bytes(floats * inverse, zero).view(INT8), zero.view(INT8)


@dataclass(frozen=True)
class MeasureImages:
    """Notes the two ends of the range of each part of each image."""

    source: Image
    is_dense: bool
    """Whether its elements follow each other along a line."""
    parts: Dim
    ends: View

    def emit(self, k: KernelCode) -> None:
        spans, channels, parts = self.source.spans(k), k.size(self.source.channels), k.size(self.parts)
        extents = [span.size for span in spans]
        pixels = product(k.index(1), extents)
        image, part = k.split(k.size(self.source.batch), parts)
        found = _Range(k, 2 * k.target.lanes)
        with lines(extents, pixels * part // parts, pixels * (part + 1) // parts) as (_, position, count):
            line = self.source.view.at(k, image, *position)
            if self.is_dense:
                found.include_run(line, 1, count * channels)
            else:
                with k.loop(0, count) as pixel:
                    found.include_run(line + pixel * spans[-1].step, k.stride(self.source.view.strides[-1]), channels)
        self.ends.at(k, image, part).store(vector_of(found.ends()))


@dataclass(frozen=True)
class RoundedByImage:
    """The `Encoding` that follows `MeasureImages`."""

    parts: Dim
    ends: View
    grids: Grids

    def of_image(self, k: KernelCode, image: Value, is_first: Value) -> tuple[Encode, Value]:
        found = _Range(k, k.target.lanes)
        found.include_run(self.ends.at(k, image), 1, 2 * k.size(self.parts))
        return self.grids.choose(k, found, image, is_first)


@dataclass(frozen=True)
class RoundPixels:
    """For windows of one pixel, each of which can have a grid of its own. The floats then come from memory once."""

    source: Image
    copy: View
    grids: Grids

    def emit(self, k: KernelCode) -> None:
        spans, channels = self.source.spans(k), k.size(self.source.channels)
        extents = [k.size(self.source.batch), *(span.count for span in spans)]
        pixels, height = product(k.index(1), extents), ceil_divide(k.index(_CHUNK_ELEMENTS), channels)
        (part,) = k.split(ceil_divide(pixels, height))
        with (
            lines(extents, part * height, minimum(part * height + height, pixels)) as (first, position, count),
            k.loop(0, count) as pixel,
        ):
            image, *corner = position
            corner[-1] += pixel
            source = self.source.view.at(k, image, *(it * span.stride for it, span in zip(corner, spans, strict=True)))
            found, stride = _Range(k, 2 * k.target.lanes), k.stride(self.source.view.strides[-1])
            found.include_run(source, stride, channels)
            encode, _ = self.grids.choose(k, found, first + pixel, k.constant(True, BOOL))
            copy_run(self.copy.at(k).cast(INT8) + (first + pixel) * channels, source, stride, channels, encode)
