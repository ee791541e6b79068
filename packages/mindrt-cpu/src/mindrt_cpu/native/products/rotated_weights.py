"""The weights' side of `rotated`: whether bytes would do them justice, and their rotation and rounding at load."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from mindrt.backend import Array, Dim, dtypes
from mindrt_cpu.native.codegen import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    Pointer,
    Value,
    ceil_divide,
    intrinsic,
    maximum,
    minimum,
    multiply_add,
    select,
)
from mindrt_cpu.native.codegen.dots import PAIR_BOUND
from mindrt_cpu.native.products.packing import Packer, allocate_weights, view_of
from mindrt_cpu.native.products.panels import gather_panel
from mindrt_cpu.native.products.rounding import LARGEST_BYTE, byte_offset, rounded
from mindrt_cpu.native.products.short_runs import RUN_STEPS, WEIGHT_NORM
from mindrt_cpu.native.products.tile import FOUR_BYTES
from mindrt_cpu.native.program import ConstantBuffer, KernelCode, Passed, View

_SPANS = (64, 32, 16)
"""A span of 128 was no more accurate on MiniLM, DistilBERT or SmolLM2."""
_LARGEST_WEIGHT = 2.0**64
_LEAST_SCALE = 2.0**-126
_MOST_IMBALANCE = 16
"""The variance of the error grows by the imbalance, if the inputs of small weights are large to match."""
_LEAST_SHARE = 1 / 32
"""Of the inputs, on which a typical column draws. Gaussian weights draw on a third."""
_SAMPLED_COLUMNS = 32
_SLAB_ELEMENTS = 1 << 16
"""NumPy works on so many weights at a time, which stay in the cache."""


@dataclass(frozen=True)
class RotatedWeights:
    span: int
    depth: Dim
    """A multiple of the span."""
    factors: ConstantBuffer
    """For the rows, with the division by the span."""
    panels: ConstantBuffer
    offsets: ConstantBuffer
    """What each column's sums gain from the `byte_offset` of the rows."""
    scales: ConstantBuffer


def loss(weights: Array) -> str | None:
    """Why bytes would lose too much. Nothing is known of the inputs but what the weights suggest."""
    sizes = _row_sizes(weights).astype(np.float64)
    if not (sizes < _LARGEST_WEIGHT).all():
        return "a weight is huge or not finite"
    sample = weights[:, :: max(weights.shape[1] // _SAMPLED_COLUMNS, 1)].astype(np.float64)
    squares = sample[:, sample.any(0)] ** 2
    inputs_drawn_on = squares.sum(0) ** 2 / (squares**2).sum(0)
    if not squares.size or np.median(inputs_drawn_on) < max(len(weights) * _LEAST_SHARE, 2):
        return "each result draws on few inputs, and would take on the rounding errors of the others"
    used = sizes[sizes > 0]
    if not used.size or used.mean() * (1 / used).mean() > _MOST_IMBALANCE:
        return "the weights of some inputs are far smaller than those of others"
    return None


def rotate(weights: Array, packer: Packer) -> RotatedWeights:
    depth, columns = weights.shape
    span = next((it for it in _SPANS if -depth % it <= depth // 8), _SPANS[-1])
    padded_depth = depth + -depth % span
    padded_columns = columns + -columns % packer.target.panel_width
    roots = np.sqrt(_row_sizes(weights))
    factors = np.zeros(padded_depth, np.float32)
    factors[:depth] = roots / roots.max() * np.random.default_rng(0).choice((-1, 1), depth)
    inverses = np.divide(1, factors, np.zeros_like(factors), where=factors != 0)
    result = RotatedWeights(
        span,
        Passed(padded_depth),
        ConstantBuffer(factors / span, FLOAT32),
        ConstantBuffer(allocate_weights((padded_columns, padded_depth), dtypes.INT8), FOUR_BYTES),
        ConstantBuffer(allocate_weights((padded_columns,), dtypes.INT32), INT32),
        ConstantBuffer(allocate_weights((padded_columns,), dtypes.FLOAT32), FLOAT32),
    )
    packer.run(_Rotate(Passed(depth), Passed(columns), view_of(weights), ConstantBuffer(inverses, FLOAT32), result))
    return result


def _row_sizes(weights: Array) -> Array:
    """The mean magnitude of each row."""
    depth, columns = weights.shape
    with np.errstate(all="ignore"):
        if weights.strides[0] < weights.strides[1]:
            step = max(_SLAB_ELEMENTS // depth, 1)
            sums = np.sum([np.abs(weights[:, it : it + step]).sum(1) for it in range(0, columns, step)], axis=0)
        else:
            step = max(_SLAB_ELEMENTS // columns, 1)
            sums = np.concatenate([np.abs(weights[it : it + step]).sum(1) for it in range(0, depth, step)])
    return np.asarray(sums / columns)


@dataclass(frozen=True)
class _Rotate:
    """A chunk is a panel. It is rotated twice, to find its scales and then to round it, so any depth fits."""

    depth: Dim
    columns: Dim
    source: View
    inverses: ConstantBuffer
    result: RotatedWeights

    def emit(self, k: KernelCode) -> None:
        width, result = k.target.panel_width, self.result
        (panel,) = k.split(ceil_divide(k.size(self.columns), width))
        column = panel * width
        scales = k.variable(k.constant(_LEAST_SCALE, FLOAT32.times(width)))
        groups = [k.variable(k.constant(0, FLOAT64.times(width))) for _ in range(2)]
        with self._steps(k, column) as (step, four):
            for floats in four:
                scales.set(maximum(scales, abs(floats) / LARGEST_BYTE))
            if not k.target.dot_dtype:
                for squares, first, second in zip(groups, four[::2], four[1::2], strict=True):
                    # Each of a pair may be rounded up by a half.
                    scales.set(maximum(scales, abs(first + second) / (PAIR_BOUND - 1)))
                    squares.set(select((step % RUN_STEPS).equals(0), 0, squares))
                    for wide in (first.to(FLOAT64), second.to(FLOAT64)):
                        squares.set(multiply_add(wide, wide, squares))
                    scales.set(maximum(scales, intrinsic("sqrt", squares).to(FLOAT32) / WEIGHT_NORM))
        (k.memory(result.scales) + column).store(scales)
        inverse, sums = 1 / scales, k.variable(k.constant(0, INT32.times(width)))
        words = (k.memory(result.panels).cast(INT8) + column * k.size(result.depth)).cast(INT32)
        with self._steps(k, column) as (step, four):
            word = k.constant(0, INT32)
            for place, floats in enumerate(four):
                numbers = rounded(floats, inverse)
                word |= (numbers & 255) << 8 * place
                sums += numbers << 24 >> 24
            (words + step * width).store(word)
        (k.memory(result.offsets) + column).store(sums * byte_offset(k.target))

    @contextmanager
    def _steps(self, k: KernelCode, column: Value) -> Iterator[tuple[Value, list[Value]]]:
        """A loop over the steps of a panel, which gives each one's number and its four rotated depths."""
        width, span = k.target.panel_width, self.result.span
        staged = k.scratch(FLOAT32, span * width)
        with k.blocks(0, k.size(self.depth), span) as (start, length):
            self._fetch(k, staged, column, start, length)
            for distance in (1 << bit for bit in range(span.bit_length() - 1)):
                with k.loop(0, span // 2) as pair:
                    low = staged + (pair + (pair & -distance)) * width
                    high = low + distance * width
                    first, second = low.load(width), high.load(width)
                    low.store(first + second)
                    high.store(first - second)
            with k.loop(0, span, 4) as i:
                yield (start + i) >> 2, [(staged + (i + place) * width).load(width) for place in range(4)]

    def _fetch(self, k: KernelCode, staged: Pointer, column: Value, start: Value, length: Value) -> None:
        """A span of a panel, divided by the factors, and filled up with zeros."""
        width, (down, across) = k.target.panel_width, map(k.stride, self.source.strides)
        corner, pitch, count = self.source.at(k, start, column), down, minimum(k.size(self.columns) - column, width)
        if self.source.strides[1] != 1:
            gather_panel(staged, corner, lambda j: j * across, count, down, length)
            corner, pitch = staged, width
        with k.loop(0, length) as i:
            floats = (corner + i * pitch).load(width, count=count)
            (staged + i * width).store(floats * k.memory(self.inverses)[start + i])
        with k.loop(length, self.result.span) as i:
            (staged + i * width).store(k.constant(0, FLOAT32.times(width)))
