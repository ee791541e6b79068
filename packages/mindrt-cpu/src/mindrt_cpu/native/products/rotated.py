"""A float32 product with constant weights, computed in bytes, as `precision="int8"` asks.

Each row of the input and each column of the weights has one scale. A few large channels, as transformers have, would
then leave all the others only a bit or two. So both sides are first turned by one rotation, which does not change their
product but spreads each channel over a span of its neighbours:

    x @ weights = (x * factors @ hadamard / span) @ (hadamard @ weights / factors)

The factors have random signs, without which a row of equal numbers would gather in one channel. Their sizes share any
imbalance among the weights' rows evenly between the two sides.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from mindrt.backend import Dim
from mindrt_cpu.native.codegen import FLOAT32, INT8, INT32, Pointer, Value, intrinsic, maximum, multiply_add, vector_of
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.products import byte_dots, short_runs
from mindrt_cpu.native.products.blocks import Block, PackedPanels, multiply_block, split_product
from mindrt_cpu.native.products.product import BatchResults
from mindrt_cpu.native.products.rotated_weights import RotatedWeights, loss, rotate
from mindrt_cpu.native.products.rounding import RowsToRound, byte_offset, magnitudes, rounded, scale_and_inverse
from mindrt_cpu.native.products.tile import Rows, multiply_panel
from mindrt_cpu.native.program import ConstantBuffer, Description, KernelCode, View
from mindrt_cpu.native.site import Recipe, Site

_LEAST_SIDE = 32
"""With fewer columns, rounding a row costs more than bytes save. With less depth, the epilogue takes all the time."""
_MOST_DEPTH = 1 << 17
"""So many products of two bytes fit int32."""


@dataclass(frozen=True)
class RotateAndRound:
    rows: RowsToRound
    scales: View
    span: int
    factors: ConstantBuffer

    def emit(self, k: KernelCode) -> None:
        depth, span = self.rows.depth, self.span
        rotated = k.scratch(FLOAT32, depth + span)
        with self.rows.each(k) as position:
            peaks = k.variable(k.constant(0, INT32.times(span)))
            with k.loop(0, depth, span) as first:
                floats = self.rows.load(k, position, first, span) * (k.memory(self.factors) + first).load(span)
                floats = _hadamard(floats)
                (rotated + first).store(floats)
                peaks.set(maximum(peaks, magnitudes(floats)))
            peak = peaks.folded(maximum)
            if not k.target.dot_dtype:
                peak = _raised_for_runs(peak, rotated, depth, span)
            scale, inverse = scale_and_inverse(peak)
            self.scales.at(k, *position).store(scale)
            with k.loop(0, depth, span) as first:
                numbers = rounded((rotated + first).load(span), inverse, byte_offset(k.target))
                self.rows.target.at(k, *position, first).store(numbers.to(INT8))


def _raised_for_runs(peak: Value, row: Pointer, depth: int, span: int) -> Value:
    """The magnitude that is to become the largest byte, if no group of `short_runs` may have too large a norm."""
    k = row.code
    # Relative to the peak, the squares neither overflow nor vanish.
    _, inverse = scale_and_inverse(peak)
    squares = k.variable(k.constant(0, FLOAT32.times(span // 8)))
    with k.loop(0, depth, span) as first:
        squares.set(maximum(squares, short_runs.group_squares((row + first).load(span) * inverse)))
    excess = intrinsic("sqrt", squares.folded(maximum)) * (1 / short_runs.ROW_NORM)
    return magnitudes(peak.view(FLOAT32) * maximum(excess, 1))


def _hadamard(floats: Value) -> Value:
    """The fast transform: at each distance, two lanes become their sum and their difference."""
    k, lanes = floats.code, range(floats.type.lanes)
    for distance in (1 << bit for bit in range(len(lanes).bit_length() - 1)):
        signs = vector_of([k.constant(-1 if lane & distance else 1, FLOAT32) for lane in lanes])
        floats = multiply_add(floats, signs, floats.shuffle(lane ^ distance for lane in lanes))
    return floats


@dataclass(frozen=True)
class RotatedProduct:
    shape: tuple[Dim, ...]
    left: View
    row_scales: View
    weights: RotatedWeights
    epilogue: Epilogue

    def emit(self, k: KernelCode) -> None:
        steps, (*batch, rows, columns) = k.size(self.weights.depth) >> 2, map(k.size, self.shape)
        block = split_product(k, batch, rows, columns, steps)
        results = BatchResults(k, self.epilogue, block.batch, is_whole=self.shape[-1] % k.target.panel_width == 0)
        panels = PackedPanels(k.memory(self.weights.panels), steps)
        tile = multiply_panel if k.target.dot_dtype else short_runs.multiply_runs
        multiply_block(k, block, steps, partial(self._rows, k, block), panels, _Scaled(k, self, results), tile=tile)

    def _rows(self, k: KernelCode, block: Block, start: Value, length: Value) -> Rows:
        words = self.left.at(k, *block.batch, block.first_row).cast(INT32)
        return Rows(words + start, k.size(self.left.strides[-2]) >> 2)


@dataclass(frozen=True, eq=False)
class _Scaled:
    """Turns the sums into floats on their way to the epilogue."""

    k: KernelCode
    product: RotatedProduct
    results: BatchResults

    def prefetch(self, row: Value, column: Value) -> None:
        self.results.prefetch_panel(row, column)

    def finish(self, row: Value, column: Value, sums: Value, count: Value) -> None:
        k, weights = self.k, self.product.weights
        offsets, scales = ((k.memory(it) + column).load(sums.type.lanes) for it in (weights.offsets, weights.scales))
        row_scale = self.product.row_scales.at(k, *self.results.batch, row).load()
        self.results.finish(row, column, (sums - offsets).to(FLOAT32) * scales * row_scale, count)


def _describe(site: Site) -> list[Description]:
    left, right = site.operands[0], site.operands[1].without_repeats()
    depth = right.constant().shape[-2]
    weights = right.once("rotated", lambda matrix: rotate(matrix.reshape(matrix.shape[-2:]), site.packer))
    numbers = site.workspace(INT8, (*site.shape[:-1], depth + -depth % weights.span))
    scales = site.workspace(FLOAT32, site.shape[:-1])
    return [
        RotateAndRound(RowsToRound(site.shape[:-1], depth, left.view, numbers), scales, weights.span, weights.factors),
        RotatedProduct(site.shape, numbers, scales, weights, site.epilogue().roughened()),
    ]


def _objection(site: Site) -> str | None:
    right = site.operands[1]
    if not byte_dots.is_available(site.packer.compiler):
        return "this processor multiplies no bytes"
    if not right.is_constant or any(size != 1 for size in right.shape[:-2]):
        return "its right operand is not one constant matrix"
    weights = right.constant().reshape(right.constant().shape[-2:])
    if min(weights.shape) < _LEAST_SIDE:
        return f"weights with fewer than {_LEAST_SIDE} rows or columns gain nothing from bytes"
    if len(weights) > _MOST_DEPTH:
        return f"sums of more than {_MOST_DEPTH} products of bytes could overflow"
    return right.once("loss", lambda _: loss(weights))


RECIPE = Recipe(_describe, _objection)
