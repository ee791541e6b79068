"""Chooses the kernels for a convolution of bytes, on targets that multiply bytes without widening them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import cast

import numpy as np

from mindrt.backend import Array, Dim, dims
from mindrt.backend import View as Strided
from mindrt_cpu.native.codegen import CACHE_LINE, UINT8
from mindrt_cpu.native.codegen.dots import left_bytes
from mindrt_cpu.native.products import byte_dots
from mindrt_cpu.native.program import Description, Passed, View
from mindrt_cpu.native.site import Site
from mindrt_cpu.native.windows import byte_depthwise
from mindrt_cpu.native.windows.byte_convolution import MOST_RUNS, ByteConvolution, Scales
from mindrt_cpu.native.windows.byte_filters import BYTES_IN_A_STEP, pack_filters
from mindrt_cpu.native.windows.byte_images import MOST_PLANES, Copying, Recoded
from mindrt_cpu.native.windows.geometry import Axis, Image, Outlet
from mindrt_cpu.native.windows.problem import Problem, setting

_MOST_PADDING = 256
"""Pixels on one side. The padding is written to memory, so a layer with more takes a method that does not."""


def fits(site: Site) -> bool:
    """Whether a `ByteConvolution` can serve a layer with constant weights."""
    weights, padding = site.operands[1].constant(), (*setting(site, "before"), *setting(site, "after"))
    if weights.size == 0 or math.prod(weights.shape[2:]) > MOST_RUNS:
        return False
    return all(dims.at_most(it, _MOST_PADDING) for it in padding) and byte_dots.is_available(site.packer.compiler)


def has_padding(site: Site) -> bool:
    return any(it != 0 for it in (*setting(site, "before"), *setting(site, "after")))


def describe(problem: Problem) -> list[Description] | None:
    """None where the other methods serve better, which widen the bytes."""
    source = problem.source
    if source.zero is None:
        return None
    if cast("Array", problem.weights).shape[1:3] == (1, 1):
        return _depthwise(problem)
    if not fits(problem.site):
        return None
    flips = source.view.element != left_bytes(problem.site.target)
    problem = _with_larger_groups(problem)
    if not flips and _is_readable_in_place(problem):
        return [convolution(problem)]
    copied, copy = with_copied_source(problem)
    return [copy.encoded(Recoded(source.zero, flips)), convolution(copied)]


def _depthwise(problem: Problem) -> list[Description] | None:
    weights, source, target = cast("Array", problem.weights)[:, 0, 0], problem.source, problem.site.target
    last, channels = source.axes[-1], len(weights)
    reach = _reach(replace(last, count=byte_depthwise.SEGMENT))
    if channels < byte_depthwise.LEAST_CHANNELS or not source.has_adjacent_channels:
        return None
    if math.prod(weights.shape[1:-1]) > byte_depthwise.MOST_LINES or not dims.at_most(reach, byte_depthwise.MOST_REACH):
        return None
    if target.dot_dtype and not byte_dots.is_available(problem.site.packer.compiler):
        return None
    width = min(4 * target.lanes, 1 << channels.bit_length() - 1)
    filters, epilogue = byte_depthwise.pack_depthwise(weights, target), problem.outlet().epilogue
    return [byte_depthwise.DepthwiseBytes(problem.image(), Passed(channels), width, filters, epilogue)]


def with_copied_source(problem: Problem) -> tuple[Problem, Copying]:
    """The same convolution on a dense copy of its image that has the padding, and the way to that copy."""
    source, site = problem.source, problem.site
    # What a pointwise axis steps over is left out.
    strides = [axis.stride if axis.window == 1 else 1 for axis in source.axes]
    sizes = [_reach(axis) if axis.window != 1 else axis.count for axis in source.axes]
    channels = source.channels * problem.groups
    shape = (source.batch, *sizes, channels)
    # A run's last step may read past the last pixel. The weights are 0 there.
    room = site.workspace(UINT8, (dims.product(shape) + CACHE_LINE,))
    copy = View(room.memory, 0, Strided.dense(shape).strides)

    axes = zip(source.axes, sizes, strides, strict=True)
    copied = tuple(Axis(axis.size, size, 1, stride, 1, axis.before) for axis, size, stride in axes)
    *_, pixel_step, channel_step = source.view.strides
    is_dense = channel_step == 1 and pixel_step * strides[-1] == channels
    planes = channels if pixel_step * strides[-1] == 1 and channels in range(2, MOST_PLANES + 1) else 0
    whole = replace(problem, source=replace(source, channels=channels, axes=copied, zero=None)).image()

    axes = zip(source.axes, sizes, strides, strict=True)
    padded = tuple(replace(axis, size=size, stride=axis.stride // stride, before=0) for axis, size, stride in axes)
    copying = Copying(whole, room, is_dense, cast("int", planes))
    return replace(problem, source=replace(source, view=copy, axes=padded)), copying


def _with_larger_groups(problem: Problem) -> Problem:
    """Neighbouring groups that would each fill part of a panel become one, whose weights are mostly 0."""
    weights = cast("Array", problem.weights)
    groups, filters, channels, *window = weights.shape
    most = max(problem.site.target.panel_width // filters, 1)
    together = next(it for it in range(min(most, groups), 0, -1) if groups % it == 0)
    merged = weights
    if together > 1:
        merged = np.zeros((groups // together, together, filters, together, channels, *window), weights.dtype)
        for place in range(together):
            merged[:, place, :, place] = weights[place::together]
        merged = merged.reshape(groups // together, together * filters, together * channels, *window)
    source = replace(problem.source, channels=together * channels)
    return replace(problem, source=source, groups=len(merged), filters=together * filters, weights=merged)


def _reach(axis: Axis) -> Dim:
    """How many pixels all the windows span."""
    return dims.maximum((axis.count - 1) * axis.stride + (axis.window - 1) * axis.dilation + 1, 0)


def _is_joined(source: Image) -> bool:
    return source.axes[-1].dilation == 1 and source.view.strides[-2] == source.channels


def _is_readable_in_place(problem: Problem) -> bool:
    source = problem.source
    run = source.channels * (source.axes[-1].window if _is_joined(source) else 1)
    return source.has_adjacent_channels and run % BYTES_IN_A_STEP == 0 and not has_padding(problem.site)


def convolution(problem: Problem, scales: Scales | None = None) -> ByteConvolution:
    weights, joined = cast("Array", problem.weights), _is_joined(problem.source)
    groups, filters, channels, *window = weights.shape
    by_run = np.moveaxis(weights, 2, -1).reshape(groups, filters, -1, channels * (window[-1] if joined else 1))
    packed = pack_filters(by_run, problem.site.target)
    outlet = Outlet(problem.with_one_axis_of_pixels().outlet().epilogue, ragged=filters % packed.width != 0)
    return ByteConvolution(problem.image(), Passed(groups), Passed(filters), packed, joined, outlet, scales)
