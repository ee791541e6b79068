"""Which method a dense convolution takes, and in which tiles.

Weights are transformed at load, so this is decided once, on a guess at the sizes that are not known yet.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from mindrt.backend import Dim, Shape, Sizes, dims
from mindrt_cpu.native.windows.shallow import DEEPEST
from mindrt_cpu.native.windows.toom_cook import POINT_COUNTS, Tiling
from mindrt_cpu.native.windows.winograd import MOST_CHANNELS, MOST_POINTS

_LEAST_CHANNELS = 16
"""The transforms work on whole vectors of channels, and this fills the widest."""
_TYPICAL_BATCH = 1
_TYPICAL_SIDE = 256
"""The guesses for a symbol in the batch size, and for one in a spatial size: a request is usually one image."""

# Costs count multiply-adds. They only have to rank the methods, so the figures are estimates and not measured rates.
_ROWS_PER_FETCH = 14
"""A weight takes as long to come from memory as to be multiplied by so many rows."""
_WIDTH_PER_ROW = 2000
"""Transformed weights are larger, and wide layers hold most of a model's memory. So for every so many weights in a
tap, each weight counts as one more row's work."""
_LEAST_FILTERS = 16
"""A tile multiplies a whole panel however few filters fill it, and most targets' panels have so many columns."""
_COPY_COST = 2
"""Of a channel at one tap of one window, which the direct method copies into its row: a load and a store."""
_TRANSFORM_COST = 5
"""Of a channel or a filter at one point of one tile."""
_FIRST_GAIN = 1.25
"""How many times cheaper Winograd's method must be than the direct one, since it costs accuracy."""
GAIN_OVER_PAIRS = 1.5
"""The same against the direct method in bfloat16. On Zen 5, the two took equal times where the estimate was 1.6."""
_FURTHER_GAIN = 1.05
"""The same for a tile of more points, against one of fewer."""
_ROWS_PER_SHALLOW_DEPTH = 2
"""A tile of its own repays its compilation only in a product with so many rows for each step of its depth."""


def choose_tilings(
    weights: tuple[int, ...], batch: Dim, counts: Shape, dilations: Sequence[int], gain: float = _FIRST_GAIN
) -> tuple[Tiling, ...] | None:
    """For `weights` of that shape and `counts` results along each axis. None means that the direct method is faster."""
    filters, channels, *window = weights
    if not _LEAST_CHANNELS <= channels <= MOST_CHANNELS or 0 in window:
        return None
    images = _guess(batch, _TYPICAL_BATCH)
    sides = [_guess(count, _TYPICAL_SIDE) for count in counts]

    def cost(rows: int, points: int, overhead: float) -> float:
        each_weight = math.hypot(rows, _ROWS_PER_FETCH) + channels * filters / _WIDTH_PER_ROW
        return points * (each_weight * channels * max(filters, _LEAST_FILTERS) + rows * overhead)

    best = None
    least = cost(images * math.prod(sides), math.prod(window), _COPY_COST * channels)
    for points, tilings in sorted(_candidates(window), key=lambda candidate: candidate[0]):
        tiles = (-(-side // (it.results * gap)) * gap for side, it, gap in zip(sides, tilings, dilations, strict=True))
        estimate = cost(images * math.prod(tiles), points, _TRANSFORM_COST * (channels + filters))
        if estimate * (_FURTHER_GAIN if best else gain) < least:
            best = tilings
            least = estimate
    return best


def is_shallow(depth: Dim, batch: Dim, counts: Shape) -> bool:
    """Whether a product of that depth deserves a tile of its own, which takes longer to compile."""
    rows = _guess(batch, _TYPICAL_BATCH) * math.prod(_guess(count, _TYPICAL_SIDE) for count in counts)
    return dims.at_most(depth, min(DEEPEST, rows // _ROWS_PER_SHALLOW_DEPTH))


def _candidates(window: Sequence[int]) -> Iterator[tuple[int, tuple[Tiling, ...]]]:
    """Rounding errors multiply across axes, so the limit on a tile's points is also one on those errors."""
    if min(POINT_COUNTS) ** sum(taps > 1 for taps in window) > MOST_POINTS:
        return
    choices = [
        [Tiling(1, 1)] if taps == 1 else [Tiling(points + 1 - taps, taps) for points in POINT_COUNTS if points > taps]
        for taps in window
    ]
    for tilings in itertools.product(*choices):
        points = math.prod(it.points for it in tilings)
        # Axes of one window are tiled alike, which keeps the compiled transforms few.
        if 1 < points <= MOST_POINTS and len(set(tilings)) == len(set(window)):
            yield points, tilings


def _guess(size: Dim, symbol: int) -> int:
    return max(Sizes(dict.fromkeys(dims.symbols_of([size]), symbol))[size], 1)
