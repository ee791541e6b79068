"""Convolution and pooling, on tensors of shape [batch, channels, *space].

`before` and `after` are the padding of each spatial axis, and may be symbolic. Front ends turn automatic padding and
rounding up into explicit amounts.
"""

from typing import TypedDict, Unpack

from mindrt.ir import Fusion, Shape, Value, ValueType, dims, dtypes, operator, require
from mindrt.operators.elementwise import add, cast, divide, equal, is_nan, less_equal, logical_and, logical_or, widened
from mindrt.operators.indexing import take, take_along_axis
from mindrt.operators.movement import (
    arange,
    broadcast_to,
    expand_dims,
    full,
    iota,
    pad,
    reshape,
    scalar_of,
    squeeze,
    transpose,
)
from mindrt.operators.reductions import argmax, reduce_max
from mindrt.operators.rules import common_dtype, require_shape, same_size

Steps = tuple[int, ...]


class Geometry(TypedDict):
    """How a window moves over the spatial axes."""

    strides: Steps
    dilations: Steps
    before: Shape
    after: Shape


def _require_geometry(x: Value, window: Shape, strides: Steps, dilations: Steps, before: Shape, after: Shape) -> None:
    ranks = {len(part) for part in (window, strides, dilations, before, after)}
    require(x.rank > 2 and ranks == {x.rank - 2}, "the window {} and its settings do not fit {}", window, x.type)
    for step in (*window, *strides, *dilations):
        require(
            dims.less(0, step),
            "the window {}, strides {} and dilations {} must be positive",
            window,
            strides,
            dilations,
        )


def window_counts(x: Value, window: Shape, strides: Steps, dilations: Steps, before: Shape, after: Shape) -> Shape:
    """How many whole windows fit along each padded spatial axis."""
    _require_geometry(x, window, strides, dilations, before, after)
    require_shape((*before, *after))
    counts = []
    for size, extent, stride, dilation, low, high in zip(
        x.shape[2:], window, strides, dilations, before, after, strict=True
    ):
        counts.append((size + low + high - (extent - 1) * dilation - 1) // stride + 1)
        require(dims.less_equal(0, counts[-1]), "the window {} is larger than {} with its padding", window, x.type)
    return tuple(counts)


@operator(Fusion.ANCHOR, factors=2)
def convolution(
    x: Value, weight: Value, *, strides: Steps, dilations: Steps, before: Shape, after: Shape, groups: int = 1
) -> ValueType:
    """Cross-correlation with zero padding. `weight` is [filters, channels / groups, *window]; a bias is an `add`.

    `x` is [batch, channels, *space], and the result [batch, filters, *space]. Both inputs have one dtype, a float or an
    integer. Each of the `groups` has its own neighbouring channels and filters. `strides`, `dilations`, `before` and
    `after` have a number for each spatial axis, and the last two are the padding. An axis of the result has the size
    `(size + before + after - (window - 1) * dilation - 1) // stride + 1`, which may be 0.
    """
    facts = ("the weight {} does not fit {} in {} groups", weight.type, x.type, groups)
    require(weight.rank == x.rank > 2 and groups > 0, *facts)
    same_size(x.shape[1], weight.shape[1] * groups, *facts)
    require(dims.equal(weight.shape[0] % groups, 0), *facts)
    counts = window_counts(x, weight.shape[2:], strides, dilations, before, after)
    return ValueType(common_dtype(x, weight, among=dtypes.NUMBERS), (x.shape[0], weight.shape[0], *counts))


@operator(Fusion.ANCHOR, factors=2)
def transposed_convolution(
    x: Value, weight: Value, *, strides: Steps, dilations: Steps, before: Shape, after: Shape, groups: int = 1
) -> ValueType:
    """Each input element spreads a window over the output. `weight` is [channels, filters / groups, *window].

    `before` and `after` are cut off the full result, and a negative amount adds zeros.

    `x` is [batch, channels, *space], and the result [batch, filters, *space], all of one float dtype. An axis of the
    result has the size `(size - 1) * stride + (window - 1) * dilation + 1 - before - after`.
    """
    facts = ("the weight {} does not fit {} in {} groups", weight.type, x.type, groups)
    require(weight.rank == x.rank > 2 and groups > 0, *facts)
    same_size(x.shape[1], weight.shape[0], *facts)
    require(dims.equal(weight.shape[0] % groups, 0), *facts)
    _require_geometry(x, weight.shape[2:], strides, dilations, before, after)
    axes = zip(x.shape[2:], weight.shape[2:], strides, dilations, before, after, strict=True)
    space = tuple(
        (size - 1) * stride + (extent - 1) * dilation + 1 - low - high
        for size, extent, stride, dilation, low, high in axes
    )
    require_shape(space)
    return ValueType(common_dtype(x, weight, among=dtypes.FLOATS), (x.shape[0], weight.shape[1] * groups, *space))


@operator(Fusion.ANCHOR)
def max_pool(x: Value, *, window: Steps, strides: Steps, dilations: Steps, before: Shape, after: Shape) -> ValueType:
    """The greatest element of each window, or NaN. Padding holds the dtype's lowest value.

    `x` is [batch, channels, *space], of floats or integers. `strides`, `dilations`, `before` and `after` have a number
    for each spatial axis, and the last two are the padding. An axis of the result has the size `(size + before + after
    - (window - 1) * dilation - 1) // stride + 1`, which may be 0.
    """
    counts = window_counts(x, window, strides, dilations, before, after)
    return ValueType(common_dtype(x, among=dtypes.NUMBERS), (*x.shape[:2], *counts))


@operator(Fusion.ANCHOR)
def sum_pool(x: Value, *, window: Steps, strides: Steps, dilations: Steps, before: Shape, after: Shape) -> ValueType:
    """The sum of each window, with zero padding. An average divides it by the count of elements that it wants.

    `x` is [batch, channels, *space], of floats. `strides`, `dilations`, `before` and `after` have a number for each
    spatial axis, and the last two are the padding. An axis of the result has the size `(size + before + after - (window
    - 1) * dilation - 1) // stride + 1`, which may be 0.
    """
    counts = window_counts(x, window, strides, dilations, before, after)
    return ValueType(common_dtype(x, among=dtypes.FLOATS), (*x.shape[:2], *counts))


def overhang(x: Value, window: Shape, **geometry: Unpack[Geometry]) -> Shape:
    """The further padding after each axis that rounds the count of windows up. No window starts in the padding."""
    amounts = []
    for axis, size in enumerate(x.shape[2:]):
        stride, start_of_padding = geometry["strides"][axis], geometry["before"][axis] + size
        room = start_of_padding + geometry["after"][axis] - (window[axis] - 1) * geometry["dilations"][axis] - 1
        last_start = dims.ceil_divide(room, stride) * stride
        amounts.append(dims.select(dims.less(last_start, start_of_padding), last_start - room, 0))
    return tuple(amounts)


def within_reach(space: Steps, window: Steps, dilations: Steps, before: Steps, after: Steps) -> tuple[Steps, Steps]:
    """A pool's `window` and `after`, without the last taps that only ever meet padding. Its results stay the same.

    For kernels that write their padding out: some models pool 7 x 7 pixels in one window of 1,280 x 1,280.
    """
    axes = zip(space, window, dilations, before, after, strict=True)
    cuts = [max(min(taps - 1 - max(low + size - 1, 0) // gap, high // gap), 0) for size, taps, gap, low, high in axes]
    shorter = tuple(taps - cut for taps, cut in zip(window, cuts, strict=True))
    return shorter, tuple(high - cut * gap for high, cut, gap in zip(after, cuts, dilations, strict=True))


def average_pool(
    x: Value, window: Steps, *, count_padding: bool, beyond: Shape | None = None, **geometry: Unpack[Geometry]
) -> Value:
    """The mean of each window. `beyond` is an `overhang`, which never counts, whether or not the padding does."""
    nothing: Shape = (0,) * len(window)
    beyond, before, after = beyond or nothing, geometry["before"], geometry["after"]
    whole = {**geometry, "window": window, "after": tuple(a + b for a, b in zip(after, beyond, strict=True))}
    total = sum_pool(widened(x), **whole)
    if beyond == nothing and (count_padding or before == after == nothing):
        counts = scalar_of(dims.product(window), total.dtype)
    elif count_padding:
        padded = (low + size + high for low, size, high in zip(before, x.shape[2:], after, strict=True))
        counts = sum_pool(full((1, 1, *padded), 1, total.dtype), **{**whole, "before": nothing, "after": beyond})
    else:
        counts = sum_pool(full((1, 1, *x.shape[2:]), 1, total.dtype), **whole)
    return cast(divide(total, counts), x.dtype)


def unfold(x: Value, window: Shape, fill: float = 0, **geometry: Unpack[Geometry]) -> Value:
    """Every window of `x` padded with `fill`, copied out as [batch, channels, taps, *counts]."""
    counts, rank = window_counts(x, window, **geometry), len(window)
    result = pad(x, fill, before=(0, 0, *geometry["before"]), after=(0, 0, *geometry["after"]))
    for axis in reversed(range(rank)):
        taps = expand_dims(arange(0, window[axis], geometry["dilations"][axis]), 1)
        result = take(result, add(taps, arange(0, counts[axis], geometry["strides"][axis])), axis=2 + axis)
    ordered = transpose(result, permutation=(0, 1, *range(2, result.rank, 2), *range(3, result.rank, 2)))
    return reshape(ordered, shape=(*x.shape[:2], dims.product(window), *counts))


def tap_positions(space: Shape, window: Shape, **geometry: Unpack[Geometry]) -> Value:
    """The row-major position in `space` under each tap of each window, as [taps, *counts]. Padding is -1."""
    positions = reshape(iota(size=dims.product(space)), shape=(1, 1, *space))
    return squeeze(unfold(positions, window, -1, **geometry), 0, 1)


def max_pool_positions(x: Value, window: Steps, **geometry: Unpack[Geometry]) -> Value:
    """Where the first greatest element of each window is, as a row-major position among the spatial axes."""
    places = tap_positions(x.shape[2:], window, **geometry)
    windows = unfold(x, window, dtypes.lowest(x.dtype), **geometry)
    # Padding ties with elements that hold the lowest value, and must not win.
    is_best = logical_or(equal(windows, reduce_max(windows, axes=(2,))), is_nan(windows))
    best = argmax(logical_and(is_best, less_equal(0, places)), axis=2)
    return squeeze(take_along_axis(broadcast_to(places, shape=windows.shape), best, axis=2), 2)
