"""A transposed convolution with few filters or a long stride, such as an inverse STFT, as an ordinary one.

Results that lie a stride apart are one *phase*, and use the same taps. Each phase becomes filters of its own, so that
one product has columns enough to fill its tiles, and their results are then interleaved.
"""

import math

import numpy as np

from mindrt.backend import Array, Node, Value, constant, dims
from mindrt.backend import operators as op
from mindrt_graphkernel.rewrites.matching import MatchContext, Rules

PHASES = rules = Rules()

_FEW_FILTERS = 8
"""So many would fill at most a quarter of a tile."""
_LEAST_PHASES = 4
_MANY_PHASES = 256
"""Beyond so many, a kernel for each phase has too little to do, however many its filters."""


@rules.on(op.transposed_convolution)
def phases_as_filters(node: Node, context: MatchContext) -> Value | None:
    x, weight = node.inputs
    if weight.constant is None or not _gains(node, weight.constant):
        return None
    strides = node.integers("strides")
    # Zeros for the phases that have a tap fewer would carry a NaN further than it goes, so those are a layer apart.
    window = weight.constant.shape[2:]
    longer = window[-1] % strides[-1]
    after = tuple((taps - 1) // stride for taps, stride in zip(window, strides, strict=True))
    runs = [range(longer), range(longer, strides[-1])]
    parts = [_some_phases(x, weight.constant, strides, run, after) for run in runs if run]
    rank = len(strides)
    phased = op.concat(*parts, axis=rank) if longer else parts[0]
    order = (0, rank + 1, *(place for axis in range(rank) for place in (rank + 2 + axis, 1 + axis)))
    space = (count * stride for count, stride in zip(phased.shape[-rank:], strides, strict=True))
    return _cropped(op.reshape(op.transpose(phased, permutation=order), shape=(*node.output.shape[:2], *space)), node)


def _gains(node: Node, weights: Array) -> bool:
    strides = node.integers("strides")
    window = weights.shape[2:]
    phases = math.prod(strides)
    if phases < _LEAST_PHASES or (weights.shape[1] > _FEW_FILTERS and phases <= _MANY_PHASES):
        return False
    is_plain = node.attributes["groups"] == 1 and set(node.integers("dilations")) == {1} and weights.size > 0
    divides = window[-1] >= strides[-1] and not any(np.remainder(window[:-1], strides[:-1]))
    is_known = dims.is_static((*node.dims("before"), *node.dims("after")))
    # An infinite weight would meet the padding.
    return is_plain and divides and is_known and bool(np.isfinite(weights).all())


def _some_phases(x: Value, weights: Array, strides: op.Steps, run: range, after: op.Steps) -> Value:
    """Those of `run` along the last axis, and all along the others, as [batch, *phases, filters, *space]."""
    rank = len(strides)
    channels, filters, *window = weights.shape
    lasts = np.add.outer(np.arange(0, window[-1] - run.start, strides[-1]), run)
    pairs = (size for taps, stride in zip(window[:-1], strides, strict=False) for size in (taps // stride, stride))
    split = weights[..., lasts].reshape(channels, filters, *pairs, *lasts.shape)
    by_phase = split.transpose(*range(3, split.ndim, 2), 1, 0, *range(2, split.ndim, 2))
    taps = by_phase.shape[-rank:]
    # The last tap meets the first input.
    flipped = np.flip(by_phase, tuple(range(-rank, 0))).reshape(-1, channels, *taps)
    ones = (1,) * rank
    before = tuple(count - 1 for count in taps)
    y = op.convolution(x, constant(flipped), strides=ones, dilations=ones, before=before, after=after)
    return op.reshape(y, shape=(y.shape[0], *by_phase.shape[: rank + 1], *y.shape[2:]))


def _cropped(full: Value, node: Node) -> Value:
    """Negative amounts add zeros."""
    before, after = ((0, 0, *node.integers(side)) for side in ("before", "after"))
    if min(*before, *after) < 0:
        low, high = (tuple(max(-amount, 0) for amount in side) for side in (before, after))
        full = op.pad(full, constant(0, full.dtype), before=low, after=high)
    starts = tuple(max(amount, 0) for amount in before)
    return op.strided_slice(full, starts=starts, shape=node.output.shape, steps=(1,) * full.rank)
