"""Chooses the kernel for a convolution or a pool, and brings constant weights into the form that it reads.

Every size is `Passed`, so the layers of a network share a handful of compiled kernels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from mindrt.backend import Dim, Layout, Shape, dims, dtypes
from mindrt.backend import View as Strided
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import FLOAT32
from mindrt_cpu.native.packing import allocate_weights
from mindrt_cpu.native.product import SUMMED_IN_FLOAT32
from mindrt_cpu.native.program import Description, Held, Passed, View
from mindrt_cpu.native.site import Recipe, Site
from mindrt_cpu.native.steps import Epilogue
from mindrt_cpu.native.windows.channelwise import MOST_ADDRESSES, Channelwise, Combine, Sweep
from mindrt_cpu.native.windows.costs import choose_tilings, is_shallow
from mindrt_cpu.native.windows.direct import DirectConvolution, Patches, pack_filters, transposed_taps
from mindrt_cpu.native.windows.geometry import Axis, Image, Outlet
from mindrt_cpu.native.windows.winograd import WinogradConvolution, transform_filters

_POOLS = {op.max_pool: Combine.MAXIMUM, op.sum_pool: Combine.SUM}
_LARGEST_STEP = 1 << 24
"""Of a stride or a dilation. Products of these with sizes then stay far from overflowing."""
_MOST_PHASES = 4096


def _describe(site: Site) -> list[Description]:
    if site.operator in _POOLS:
        return [_channelwise(site, _POOLS[site.operator], None)]
    return [_depthwise(site) or _winograd(site) or _direct(site)]


def _objection(site: Site) -> str | None:
    if site.operands[0].dtype not in SUMMED_IN_FLOAT32:
        return "native windows work in float32"
    if max(*_setting(site, "strides"), *_setting(site, "dilations")) > _LARGEST_STEP:
        return "the strides or dilations are too large for native code"
    if site.operator in _POOLS and not _sweep(site):
        return "the window is too large for a native pool"
    if _is_transposed(site) and np.prod(_setting(site, "strides"), dtype=float) > _MOST_PHASES:
        return "the strides are too large for a native transposed convolution"
    return None


RECIPE = Recipe(_describe, _objection)


# What a site says


def _setting(site: Site, name: str) -> tuple[int, ...]:
    return cast("tuple[int, ...]", site.attributes[name])


def _groups(site: Site) -> int:
    return cast("int", site.attributes.get("groups", 1))


def _is_transposed(site: Site) -> bool:
    return site.operator is op.transposed_convolution


def _axes(site: Site) -> list[Axis]:
    window = _setting(site, "window") if site.operator in _POOLS else site.operands[1].shape[2:]
    settings = (_setting(site, name) for name in ("strides", "dilations", "before"))
    return list(map(Axis, site.operands[0].shape[2:], site.shape[2:], window, *settings))


def _channel_step(site: Site) -> Dim:
    source = site.operands[0]
    return 1 if source.shape[1] == 1 else source.strides[1]


def _pixel_steps(site: Site) -> Shape:
    """The input's strides but that of its channels. An axis of size 1 has any, so it gets that of a dense image."""
    source, steps = site.operands[0], []
    dense = source.shape[1] * _channel_step(site)
    for axis in reversed([0, *range(2, len(source.shape))]):
        steps.append(dense if source.shape[axis] == 1 else source.strides[axis])
        dense = steps[-1] * source.shape[axis]
    return tuple(reversed(steps))


def _passed_strides(strides: Sequence[Dim]) -> Shape:
    return tuple(stride if stride == 1 else Passed(stride) for stride in strides)


def _image(site: Site, channels: Dim) -> Image:
    view = site.operands[0].view
    strides = (*map(Passed, _pixel_steps(site)), *_passed_strides([_channel_step(site)]))
    axes = tuple(Axis(*map(Passed, vars(axis).values())) for axis in _axes(site))
    return Image(View(view.memory, Passed(view.offset), strides), Passed(site.shape[0]), Passed(channels), axes)


def _outlet(site: Site, run: Dim) -> Outlet:
    """For results that come in runs of so many channels."""
    rank = len(site.shape)
    body = site.epilogue(Layout.channels_last(rank).axes(rank)).body
    # Equal strides share an argument, and so the arithmetic on it.
    passed = functools.cache(lambda stride: stride if stride in (0, 1) else Passed(stride))
    nest = body.nest.with_axes((0,) * rank, lambda strides: tuple(map(passed, strides)))
    return Outlet(Epilogue(replace(body, nest=nest)), ragged=run % site.target.lanes != 0)


# Channel by channel


def _sweep(site: Site, adjacent: bool = False) -> Sweep | None:
    """None where the windows are too large for the table of addresses, or are not known yet."""
    window = tuple(axis.window for axis in _axes(site))
    if not dims.is_static(window):
        return None
    # The sums and one line's weights share 16 registers. Two vectors of channels use all of each cache line at once.
    lanes, pixels = site.target.lanes, 7 if window[-1] == 7 else 8
    shapes = [*[(2 * lanes, 4)] * (window[-1] <= 3), (lanes, pixels)] if adjacent else []
    shape = next((it for it in shapes if dims.at_most(it[0], site.shape[1])), (1, pixels))
    sweep = Sweep(window[-1], _setting(site, "strides")[-1], _setting(site, "dilations")[-1], *shape)
    return sweep if math.prod(window[:-1]) * sweep.pitch <= MOST_ADDRESSES else None


def _channelwise(site: Site, combine: Combine, weights: View | None) -> Channelwise:
    sweep = _sweep(site, adjacent=_channel_step(site) == 1 and (weights is None or weights.strides[1] == 1))
    assert sweep
    return Channelwise(_image(site, site.shape[1]), sweep, combine, weights, _outlet(site, site.shape[1]).epilogue)


def _depthwise(site: Site) -> Channelwise | None:
    weights, channels = site.operands[1], _groups(site)
    if _is_transposed(site) or weights.shape[:2] != (channels, 1) or not _sweep(site):
        return None
    if weights.is_constant:
        by_tap = weights.constant().reshape(channels, -1).T
        # An odd number of cache lines between taps spreads them over the cache's sets.
        pitch = (-(-channels // 16) | 1) * 16
        held = Held(allocate_weights((len(by_tap), pitch), dtypes.FLOAT32), FLOAT32)
        held.array[:, :channels] = by_tap
        return _channelwise(site, Combine.WEIGHTED_SUM, View(held, 0, (Passed(pitch), 1)))
    flat = Strided(weights.shape, weights.strides).reshape((channels, dims.product(weights.shape[2:])))
    view = flat and replace(weights.view, strides=_passed_strides(flat.strides[::-1]))
    return view and _channelwise(site, Combine.WEIGHTED_SUM, view)


# As matrix products


def _winograd(site: Site) -> WinogradConvolution | None:
    is_plain = not _is_transposed(site) and _groups(site) == 1 and set(_setting(site, "strides")) == {1}
    if not (is_plain and site.options.device_options.get("winograd", True)):
        return None
    if not (site.operands[1].is_constant and _channel_step(site) == 1):
        return None
    weights = site.operands[1].constant()
    tilings = choose_tilings(weights.shape, site.shape[0], site.shape[2:], _setting(site, "dilations"))
    if tilings is None or not np.isfinite(weights).all():
        return None
    filters, channels, *_ = weights.shape
    held = transform_filters(weights, tilings, site.target)
    return WinogradConvolution(_image(site, channels), Passed(filters), tilings, held, _outlet(site, filters))


def _direct(site: Site) -> DirectConvolution:
    groups, weights = _groups(site), _grouped_weights(site)
    channels, filters = site.operands[0].shape[1] // groups, site.shape[1] // groups
    outlet = _outlet(site, filters)
    # The packed weights' axes are [groups, phases, panels, depth, ...].
    shallow = isinstance(weights, Held) and is_shallow(weights.array.shape[3], site.shape[0], site.shape[2:])
    return DirectConvolution(
        _image(site, channels),
        Passed(groups),
        Passed(filters),
        weights,
        _is_transposed(site),
        _patches(site, channels),
        shallow and outlet.takes_whole_vectors,
        outlet,
    )


def _grouped_weights(site: Site) -> Held | View:
    """The weights with the axes [groups, filters, channels, *window], and packed if they are constant."""
    weights, groups, transposed = site.operands[1], _groups(site), _is_transposed(site)
    order = (0, 2, 1) if transposed else (0, 1, 2)
    if not weights.is_constant:
        strides = (weights.strides[0] * (weights.shape[0] // groups), *weights.strides)
        return replace(weights.view, strides=_passed_strides([*(strides[axis] for axis in order), *strides[3:]]))
    array = weights.constant()
    grouped = array.reshape(groups, len(array) // groups, *array.shape[1:]).transpose(*order, *range(3, array.ndim + 1))
    axes = zip(array.shape[2:], _setting(site, "strides"), _setting(site, "dilations"), strict=True)
    return pack_filters(grouped, site.packer, [transposed_taps(*it) if transposed else [range(it[0])] for it in axes])


def _patches(site: Site, channels: Dim) -> Patches:
    source, axes = site.operands[0], _axes(site)
    if _channel_step(site) != 1:
        return Patches.TAP_BY_TAP
    pixels = Strided((source.shape[0], *source.shape[2:]), _pixel_steps(site))
    step = pixels.strides[-1]
    is_matrix = pixels.strides == tuple(step * rows for rows in Strided.dense(pixels.shape).strides)
    is_pointwise = all((it.window, it.stride, it.before, it.count) == (1, 1, 0, it.size) for it in axes)
    if is_pointwise and is_matrix and source.dtype == dtypes.FLOAT32:
        return Patches.IN_PLACE
    return Patches.JOINED if axes[-1].dilation == 1 and step == channels else Patches.TAP_BY_TAP
