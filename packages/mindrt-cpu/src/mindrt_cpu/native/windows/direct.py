"""Convolution as a matrix product: a row for each result pixel, a column for each filter, the window as the depth.

A transposed convolution of stride `s` is `s` ordinary ones, its phases. Each has some of the taps and gives every
`s`th result, so nothing is multiplied by an inserted zero and nothing is added to memory twice.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mindrt.backend import Array, Dim
from mindrt_cpu.native.blocks import BLOCK_DEPTH, BLOCK_ROWS, Block, PackedPanels, Panels, multiply_block, split_product
from mindrt_cpu.native.codegen import FLOAT32, Pointer, Value, ceil_divide, minimum, select
from mindrt_cpu.native.packing import Packer
from mindrt_cpu.native.program import Held, KernelCode, View, unravel
from mindrt_cpu.native.tile import Rows
from mindrt_cpu.native.windows.geometry import Image, Outlet, Records, Span, list_positions, product
from mindrt_cpu.native.windows.patches import copy_patches, runs
from mindrt_cpu.native.windows.shallow import multiply_shallow, split_shallow

_PANELS_FOR_A_COPY = 8


class Patches(enum.Enum):
    """How windows become rows."""

    IN_PLACE = enum.auto()
    """Each is one pixel of a dense image, which is the matrix already."""
    JOINED = enum.auto()
    """They are copied, and the taps along the last axis are one run in memory."""
    TAP_BY_TAP = enum.auto()


@dataclass(frozen=True)
class DirectConvolution:
    image: Image
    groups: Dim
    filters: Dim
    """In one group."""
    weights: Held | View
    """What `pack_filters` gave, or a view whose axes are [groups, filters, channels, *window]."""
    transposed: bool
    """If so, tap `j` of the input at `i` adds to the result at `i * stride + j * dilation - before`."""
    patches: Patches
    shallow: bool
    outlet: Outlet

    @property
    def note(self) -> str:
        return "direct, in registers" if self.shallow else "direct"

    def emit(self, k: KernelCode) -> None:
        image, spans = self.image, self.image.spans(k)
        batch, channels, filters, groups = map(k.size, (image.batch, image.channels, self.filters, self.groups))
        periods = [span.stride if self.transposed else k.index(1) for span in spans]
        most_rows = product(batch, map(ceil_divide, (span.count for span in spans), periods))
        most_depth = product(channels, (_most_taps(span) if self.transposed else span.window for span in spans))
        block = self._split(k, product(groups, periods), most_rows, filters, most_depth)
        group, *residues = unravel(block.batch[0], [groups, *periods])

        phases = list(map(_Phase.at_residue, spans, residues) if self.transposed else map(_Phase.whole, spans))
        spans = [phase.span for phase in phases]
        extents, depth = [batch, *(span.count for span in spans)], product(channels, (span.window for span in spans))
        source = image.view.at(k) + group * channels * k.stride(image.view.strides[-1])
        right: Panels
        if isinstance(self.weights, Held):
            columns = ceil_divide(filters, k.target.panel_width) * k.target.panel_width
            right = PackedPanels(k.memory(self.weights) + block.batch[0] * columns * most_depth, most_depth)
        else:
            right = _CopiedFilters(k, self.weights, group, channels, phases)

        end = minimum(block.first_row + block.rows, product(batch, extents[1:]))
        with k.blocks(block.first_row, end, BLOCK_ROWS) as (first_row, rows):
            block = replace(block, first_row=first_row, rows=rows)
            pixels = list_positions(k, extents, first_row, rows, BLOCK_ROWS)
            results = _Results(k, self.outlet, pixels, first_row, phases, group * filters)

            def left(start: Value, length: Value) -> Rows:
                if self.patches is Patches.IN_PLACE:
                    return Rows(source + start, spans[-1].step).after(first_row)
                joined = self.patches is Patches.JOINED
                return copy_patches(k, image, source, spans, pixels, rows, (start, length), joined)

            if self.shallow:
                multiply_shallow(k, block, depth, left(k.index(0), depth), right, self.outlet, results.place_of)
            else:
                multiply_block(k, block, depth, left, right, results)

    def _split(self, k: KernelCode, matrices: Value, rows: Value, columns: Value, depth: Value) -> Block:
        if self.shallow:
            return split_shallow(k, matrices, rows, columns, depth)
        if self.patches is Patches.IN_PLACE:
            return split_product(k, [matrices], rows, columns, depth)
        # Each chunk copies its rows, so it takes many columns, as long as that leaves every thread a chunk.
        sharers = ceil_divide(k.threads, matrices * ceil_divide(rows, BLOCK_ROWS))
        least_panels = minimum(ceil_divide(columns, sharers * k.target.panel_width), _PANELS_FOR_A_COPY)
        return split_product(k, [matrices], rows, columns, depth, least_panels)


def pack_filters(filters: Array, packer: Packer, phase_taps: Sequence[Sequence[Sequence[int]]]) -> Held:
    """Filters [groups, filters, channels, *window] as one packed matrix for each group and phase.

    `phase_taps[axis][residue]` lists a phase's taps in the order of the inputs that they meet.
    """
    groups, count, channels, *_ = filters.shape
    by_tap = np.moveaxis(filters, (1, 2), (-1, -2))
    phases = list(itertools.product(*phase_taps))
    depth = max(channels * int(np.prod(list(map(len, taps)))) for taps in phases)
    matrices = np.zeros((groups, len(phases), depth, count), filters.dtype)
    for number, taps in enumerate(phases):
        matrix = by_tap[:, *np.ix_(*taps)].reshape(groups, -1, count)
        matrices[:, number, : matrix.shape[1]] = matrix
    return packer.pack(matrices)


def transposed_taps(window: int, stride: int, dilation: int) -> list[list[int]]:
    """Each phase's taps along one axis, as `_Phase.at_residue` finds them."""
    return [[tap for tap in reversed(range(window)) if tap * dilation % stride == residue] for residue in range(stride)]


def _most_taps(span: Span) -> Value:
    """No phase has more taps than that of residue 0."""
    return _Phase.at_residue(span, span.size.like(0)).span.window


@dataclass(frozen=True, eq=False)
class _Phase:
    """An ordinary convolution along one axis, with evenly spaced taps of the filter and results of the whole."""

    span: Span
    first_tap: Value
    tap_step: Value
    first_result: Value
    result_step: Value

    @staticmethod
    def whole(span: Span) -> _Phase:
        zero, one = span.size.like(0), span.size.like(1)
        return _Phase(span, zero, one, zero, one)

    @staticmethod
    def at_residue(span: Span, residue: Value) -> _Phase:
        """The part of a transposed convolution that has the taps with `tap * dilation % stride == residue`."""
        k = residue.code
        taps, last, gap = k.variable(0), k.variable(0), k.variable(0)
        with k.loop(0, span.window) as tap, k.when((tap * span.dilation % span.stride).equals(residue)):
            gap.set(select(taps > 0, tap - last, 0))
            last.set(tap)
            taps += 1
        first = (residue - span.before) % span.stride
        part = replace(
            span,
            count=ceil_divide(span.count - first, span.stride),
            window=taps.get(),
            stride=k.index(1),
            dilation=gap * span.dilation // span.stride,
            before=(last * span.dilation - first - span.before) // span.stride,
        )
        return _Phase(part, last.get(), -gap, first, span.stride)


@dataclass(frozen=True, eq=False)
class _CopiedFilters:
    """Weights that come at run time, of which each panel is copied just before its use."""

    k: KernelCode
    weights: View
    group: Value
    channels: Value
    phases: Sequence[_Phase]

    def panel(self, column: Value, count: Value, start: Value, length: Value) -> Pointer:
        k, width = self.k, self.k.target.panel_width
        panel, (across, down) = k.scratch(FLOAT32, BLOCK_DEPTH * width), map(k.stride, self.weights.strides[1:3])
        with runs(start, length, self.channels) as (number, first, size):
            indices = unravel(number, [phase.span.window for phase in self.phases])
            tap = [phase.first_tap + index * phase.tap_step for phase, index in zip(self.phases, indices, strict=True)]
            corner = self.weights.at(k, self.group, column, first - number * self.channels, *tap)
            with k.loop(0, size) as i:
                (panel + (first - start + i) * width).store((corner + i * down).load(width, across, count))
        return panel

    def origin(self, column: Value, start: Value) -> None:
        return None


@dataclass(frozen=True, eq=False)
class _Results:
    """Turns the product's rows and columns back into pixels and channels."""

    k: KernelCode
    outlet: Outlet
    pixels: Records
    first_row: Value
    phases: Sequence[_Phase]
    first_channel: Value

    def place_of(self, row: Value) -> list[Value]:
        """The position of a row's first result."""
        batch, *indices = self.pixels[row - self.first_row]
        pixel = (it.first_result + index * it.result_step for it, index in zip(self.phases, indices, strict=True))
        return [batch, *pixel, self.first_channel]

    def prefetch(self, row: Value, column: Value) -> None:
        *pixel, channel = self.place_of(row)
        self.outlet.prefetch(self.k, pixel, channel + column)

    def finish(self, row: Value, column: Value, sums: Value, count: Value) -> None:
        k, lanes, (*pixel, channel) = self.k, self.k.target.lanes, self.place_of(row)
        for first in range(0, sums.type.lanes, lanes):
            with k.when(count > first):
                vector = sums.shuffle(range(first, first + lanes))
                length = minimum(count - first, lanes) if self.outlet.ragged else None
                self.outlet.epilogue.finish(k, (*pixel, channel + column + first), vector, length)
