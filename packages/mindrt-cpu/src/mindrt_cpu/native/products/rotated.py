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

import numpy as np

from mindrt.backend import Array, Dim, dtypes
from mindrt_cpu.native.codegen import FLOAT32, INT8, INT32, Value, maximum, multiply_add, vector_of
from mindrt_cpu.native.codegen.dots import PAIR_BOUND
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.products import byte_dots
from mindrt_cpu.native.products.blocks import Block, PackedPanels, multiply_block, split_product
from mindrt_cpu.native.products.packing import Packer
from mindrt_cpu.native.products.product import BatchResults
from mindrt_cpu.native.products.rounding import LARGEST_BYTE, RowsToRound, magnitudes, rounded, scale_and_inverse
from mindrt_cpu.native.products.tile import FOUR_BYTES, Rows
from mindrt_cpu.native.program import Description, Held, KernelCode, View
from mindrt_cpu.native.site import Recipe, Site

_SPANS = (64, 32, 16)
"""A span of 128 was no more accurate on MiniLM, DistilBERT or SmolLM2."""
_LEAST_SIDE = 32
"""With fewer columns, rounding a row costs more than bytes save. With less depth, the epilogue takes all the time."""
_MOST_DEPTH = 1 << 17
"""So many products of two bytes fit int32."""
_LARGEST_WEIGHT = 2.0**64
_MOST_IMBALANCE = 16
"""The variance of the error grows by the imbalance, if the inputs of small weights are large to match."""
_LEAST_SHARE = 1 / 32
"""Of the inputs, on which a typical column draws. Gaussian weights draw on a third."""
_SAMPLED_COLUMNS = 32
_SLAB_ELEMENTS = 1 << 17
"""NumPy works on so many weights at a time, which stay in the cache."""


@dataclass(frozen=True)
class RotatedWeights:
    span: int
    depth: int
    """A multiple of the span."""
    factors: Held
    panels: Held
    offsets: Held
    """What each column's sums gain if the rows' bytes are made unsigned."""
    scales: Held


@dataclass(frozen=True)
class RotateAndRound:
    rows: RowsToRound
    scales: View
    span: int
    factors: Held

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
            scale, inverse = scale_and_inverse(peaks)
            self.scales.at(k, *position).store(scale)
            with k.loop(0, depth, span) as first:
                numbers = rounded((rotated + first).load(span), inverse, byte_dots.least_left_byte(k.target) + 128)
                self.rows.target.at(k, *position, first).store(numbers.to(INT8))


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
        steps, (*batch, rows, columns) = k.index(self.weights.depth // 4), map(k.size, self.shape)
        block = split_product(k, batch, rows, columns, steps)
        results = BatchResults(k, self.epilogue, block.batch, is_whole=self.shape[-1] % k.target.panel_width == 0)
        panels = PackedPanels(k.memory(self.weights.panels), steps)
        multiply_block(k, block, steps, partial(self._rows, k, block), panels, _Scaled(k, self, results))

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
        self.results.prefetch(row, column)

    def finish(self, row: Value, column: Value, sums: Value, count: Value) -> None:
        k, weights = self.k, self.product.weights
        offsets, scales = ((k.memory(it) + column).load(sums.type.lanes) for it in (weights.offsets, weights.scales))
        row_scale = self.product.row_scales.at(k, *self.results.batch, row).load()
        self.results.finish(row, column, (sums - offsets).to(FLOAT32) * scales * row_scale, count)


def _row_sizes(weights: Array) -> Array:
    """The mean magnitude of each row."""
    step = max(_SLAB_ELEMENTS // weights.shape[1], 16)
    with np.errstate(all="ignore"):
        return np.concatenate([np.abs(weights[top : top + step]).mean(1) for top in range(0, len(weights), step)])


def _rotate(weights: Array, packer: Packer) -> RotatedWeights:
    depth, columns = weights.shape
    span = next((it for it in _SPANS if -depth % it <= depth // 8), _SPANS[-1])
    padded, sizes = depth + -depth % span, _row_sizes(weights)
    factors = np.zeros(padded, np.float32)
    factors[:depth] = np.sqrt(sizes) / np.sqrt(sizes.max()) * np.random.default_rng(0).choice((-1, 1), depth)
    inverses = np.divide(1, factors, np.zeros_like(factors), where=factors != 0).reshape(-1, 1, span)
    lanes = np.arange(span)
    hadamard = np.prod([1 - 2 * ((lanes[:, None] & lanes) >> bit & 1) for bit in range(span.bit_length())], axis=0)
    rotations = hadamard.astype(np.float32) * inverses

    numbers, scales = np.empty((padded, columns), np.int8), np.empty(columns, np.float32)
    step = max(_SLAB_ELEMENTS // padded, 16)
    for slab in (slice(first, first + step) for first in range(0, columns, step)):
        spans = np.pad(weights[:, slab], ((0, padded - depth), (0, 0))).reshape(len(rotations), span, -1)
        rotated = (rotations @ spans).reshape(padded, -1)
        scales[slab] = np.abs(rotated).max(0) / LARGEST_BYTE
        if not packer.target.dot_dtype:
            # Each of the two may be rounded up by a half.
            scales[slab] = np.maximum(scales[slab], np.abs(byte_dots.pair_sums(rotated)).max(0) / (PAIR_BOUND - 1))
        scales[slab] = np.maximum(scales[slab], np.finfo(np.float32).tiny)
        numbers[:, slab] = np.rint(rotated / scales[slab])

    offsets = numbers.sum(0, np.int32) * (byte_dots.least_left_byte(packer.target) + 128)
    return RotatedWeights(
        span,
        padded,
        Held(factors / span, FLOAT32),
        Held(packer.as_panels(numbers, dtypes.INT8, paired=4).array, FOUR_BYTES),
        packer.as_panels(offsets[None], dtypes.INT32),
        packer.as_panels(scales[None], dtypes.FLOAT32),
    )


def _describe(site: Site) -> list[Description]:
    left, right = site.operands[0], site.operands[1].without_repeats()
    depth = right.constant().shape[-2]
    weights = right.once("rotated", lambda matrix: _rotate(matrix.reshape(matrix.shape[-2:]), site.packer))
    numbers, scales = site.workspace(INT8, (*site.shape[:-1], weights.depth)), site.workspace(FLOAT32, site.shape[:-1])
    return [
        RotateAndRound(RowsToRound(site.shape[:-1], depth, left.view, numbers), scales, weights.span, weights.factors),
        RotatedProduct(site.shape, numbers, scales, weights, site.epilogue()),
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
    return right.once("loss", lambda _: _loss(weights))


def _loss(weights: Array) -> str | None:
    """Why bytes would lose too much. Nothing is known of the inputs but what the weights suggest."""
    sizes = _row_sizes(weights).astype(np.float64)
    if not (sizes < _LARGEST_WEIGHT).all():
        return "a weight is huge or not finite"
    sample = weights[:, :: max(weights.shape[1] // _SAMPLED_COLUMNS, 1)].astype(np.float64)
    squares = sample[:, sample.any(0)] ** 2
    if not squares.size or np.median(squares.sum(0) ** 2 / (squares**2).sum(0)) < max(len(weights) * _LEAST_SHARE, 2):
        return "each result draws on few inputs, and would take on the rounding errors of the others"
    used = sizes[sizes > 0]
    if used.mean() * (1 / used).mean() > _MOST_IMBALANCE:
        return "the weights of some inputs are far smaller than those of others"
    return None


RECIPE = Recipe(_describe, _objection)
