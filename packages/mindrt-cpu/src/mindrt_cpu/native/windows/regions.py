"""Resamples regions of images, as RoiAlign does, with the channels in the lanes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from mindrt.backend import Dim, dims, dtypes, loops
from mindrt_cpu.native.codegen import FLOAT32, INT64, UINT64, Pointer, Value, ceil_divide, minimum, multiply_add, select
from mindrt_cpu.native.products.panels import copy_transposed
from mindrt_cpu.native.program import Description, KernelCode, View
from mindrt_cpu.native.site import Recipe, Site

_CHUNK_PIXELS = 256
_CHUNK_CHANNELS = 256
_MOST_BINS = 64
"""Along each axis of a region."""
_VECTORS = 2
_CHECKPOINT_PIXELS = 1 << 14


@dataclass(frozen=True)
class _ToChannelsLast:
    batch: Dim
    channels: Dim
    pixels: Dim
    source: View
    result: View

    def emit(self, k: KernelCode) -> None:
        channels = k.size(self.channels)
        pixels = k.size(self.pixels)
        image, chunk = k.split(k.size(self.batch), ceil_divide(pixels, _CHUNK_PIXELS))
        first = chunk * _CHUNK_PIXELS
        count = minimum(pixels - first, _CHUNK_PIXELS)
        source = self.source.at(k, image) + first
        copy_transposed(self.result.at(k, image) + first * channels, channels, source, pixels, count, channels)


@dataclass(frozen=True)
class ResampleRegions:
    """Each bin is a weighted sum over the few pixels between the first and last of its weights that are not zero."""

    regions: Dim
    channels: Dim
    height: Dim
    width: Dim
    rows: int
    columns: int
    check: loops.CheckedIndex
    pixels: View
    """`[batch, height, width, channels]`."""
    images: View
    down: View
    across: View
    result: View

    def emit(self, k: KernelCode) -> None:
        channels = k.size(self.channels)
        region, chunk = k.split(k.size(self.regions), ceil_divide(channels, _CHUNK_CHANNELS))
        batch = k.size(self.check.size)
        index = self.images.at(k, region).load().to(INT64)
        image = select(index < 0, index + batch, index)
        with k.when(image.to(UINT64) >= batch.to(UINT64), likely=False):
            k.fail(0, index)
        row_spans = _spans(k, self.down, region, self.rows, k.size(self.height))
        column_spans = _spans(k, self.across, region, self.columns, k.size(self.width))
        lanes = _VECTORS * k.target.lanes
        bins = self.rows * self.columns
        sums = k.scratch(FLOAT32, bins * lanes)
        done = k.variable(0)
        start = chunk * _CHUNK_CHANNELS
        with k.blocks(start, minimum(start + _CHUNK_CHANNELS, channels), lanes) as (first, count):
            with k.loop(0, self.rows) as row, k.loop(0, self.columns) as column:
                left = column_spans[2 * column]
                right = column_spans[2 * column + 1]
                total = k.variable(k.constant(0, FLOAT32.times(lanes)))
                with k.loop(row_spans[2 * row], row_spans[2 * row + 1]) as y:
                    k.checkpoint_every(_CHECKPOINT_PIXELS, done.get(), right - left)
                    done += right - left
                    down = self.down.at(k, region, row, y).load()
                    with k.loop(left, right) as x:
                        weight = down * self.across.at(k, region, column, x).load()
                        pixel = self.pixels.at(k, image, y, x, first).load(lanes, count=count)
                        total.set(multiply_add(weight, pixel, total))
                (sums + (row * self.columns + column) * lanes).store(total.get())
            copy_transposed(self.result.at(k, region, first), bins, sums, lanes, count, bins)


def _spans(k: KernelCode, weights: View, region: Value, bins: int, size: Value) -> Pointer:
    """For each bin, the first of its weights that is not zero, and one past the last."""
    spans = k.stack(INT64, 2 * _MOST_BINS)
    lanes = k.target.lanes
    with k.loop(0, bins) as number:
        start = k.variable(0)
        stop = k.variable(0)
        with k.blocks(0, size, lanes) as (first, count):
            is_used = weights.at(k, region, number, first).load(lanes, count=count).differs(0).any()
            with (
                k.when(is_used),
                k.loop(first, first + count) as place,
                k.when(weights.at(k, region, number, place).load().differs(0)),
            ):
                start.set(select(stop > 0, start.get(), place))
                stop.set(place + 1)
        spans[2 * number] = start.get()
        spans[2 * number + 1] = stop.get()
    return spans


def _describe(site: Site) -> list[Description]:
    x, images, down, across = site.operands
    batch, channels, height, width = x.shape
    pixels = site.workspace(FLOAT32, (batch, height, width, channels))
    resample = ResampleRegions(
        regions=images.shape[0],
        channels=channels,
        height=height,
        width=width,
        rows=cast("int", down.shape[1]),
        columns=cast("int", across.shape[1]),
        check=loops.CheckedIndex(0, batch),
        pixels=pixels,
        images=images.view,
        down=down.view,
        across=across.view,
        result=site.output(0),
    )
    return [_ToChannelsLast(batch, channels, height * width, x.view, pixels), resample]


def _objection(site: Site) -> str | None:
    if site.operands[0].dtype != dtypes.FLOAT32:
        return "native regions are float32"
    if not (dims.is_static(site.shape[2:]) and all(dims.at_most(size, _MOST_BINS) for size in site.shape[2:])):
        return f"native regions have a fixed size, of up to {_MOST_BINS} each way"
    return site.not_row_major()


RECIPE = Recipe(_describe, _objection)
