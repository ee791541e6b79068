"""A float32 convolution with constant weights, computed in bytes, as `precision="int8"` asks."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from mindrt.backend import Array, dims, dtypes
from mindrt_cpu.native.codegen import FLOAT32
from mindrt_cpu.native.codegen.dots import left_bytes
from mindrt_cpu.native.products import byte_dots
from mindrt_cpu.native.products.rounding import LARGEST_BYTE
from mindrt_cpu.native.program import Description, Passed
from mindrt_cpu.native.site import Recipe, Site
from mindrt_cpu.native.windows import byte_methods, methods
from mindrt_cpu.native.windows.byte_convolution import Scales
from mindrt_cpu.native.windows.byte_filters import for_each_column, panel_width
from mindrt_cpu.native.windows.problem import Problem, passed_view
from mindrt_cpu.native.windows.rounded_images import Grids, MeasureImages, RoundedByImage, RoundPixels
from mindrt_cpu.native.windows.turning import describe_windows

_LEAST_CHANNELS, _LEAST_FILTERS, _LEAST_DEPTH = 16, 32, 128
"""In a group. On ResNet-50, shallower layers made over half of the error, and their time goes to moving floats."""
_MOST_DEPTH = 1 << 16
"""So many products of a weight with the difference of two bytes fit int32."""
_PART_ELEMENTS = 1 << 15
_LARGEST_WEIGHT = 2.0**64
_DEAD = 2.0**-16
"""Of the mean weight. Training leaves some channels with smaller ones, and with inputs that are no larger for that."""
_MOST_IMBALANCE = 16
"""The variance of the error grows by the imbalance, if the inputs of small weights are large to match."""


def _method(problem: Problem) -> list[Description]:
    site = problem.site
    weights = cast("Array", problem.weights)
    groups, filters, channels, *_ = weights.shape
    peaks = np.abs(weights).max(tuple(range(2, weights.ndim)), keepdims=True)
    scales = np.maximum(peaks / LARGEST_BYTE, np.finfo(np.float32).tiny)
    numbers = np.rint(weights / scales).astype(np.int8)
    problem = replace(problem, source=replace(problem.source, channels=channels), filters=filters, weights=numbers)
    filter_scales = for_each_column(scales.reshape(groups, filters), panel_width(filters, site.target))

    source, by_pixel = problem.source, set(problem.window) == {1} and not byte_methods.has_padding(site)
    count = source.batch * (dims.product(problem.counts) if by_pixel else 1)
    element = left_bytes(site.target)
    assert element
    grids = Grids(site.workspace(FLOAT32, (count,)), site.workspace(element, (count,)))
    copied, copy = byte_methods.with_copied_source(problem)
    copied = replace(copied, source=replace(copied.source, zero=grids.zeros))
    convolution = byte_methods.convolution(copied, Scales(grids.scales, filter_scales, by_pixel))
    if by_pixel:
        return [RoundPixels(copy.source, copy.target, grids), convolution]
    measure = _measure(problem)
    return [measure, copy.encoded(RoundedByImage(measure.parts, measure.ends, grids)), convolution]


def _measure(problem: Problem) -> MeasureImages:
    source = replace(problem.source, channels=problem.source.channels * problem.groups)
    parts = dims.ceil_divide(dims.product(axis.size for axis in source.axes) * source.channels, _PART_ELEMENTS)
    ends = passed_view(problem.site.workspace(FLOAT32, (source.batch, parts, 2)))
    is_dense = source.view.strides[-2:] == (source.channels, 1)
    return MeasureImages(replace(problem, source=source).image(), is_dense, Passed(parts), ends)


def _objection(site: Site) -> str | None:
    weights, groups = site.operands[1], cast("int", site.attributes.get("groups", 1))
    if not byte_dots.is_available(site.packer.compiler):
        return "this processor multiplies no bytes"
    if not weights.is_constant or weights.dtype != dtypes.FLOAT32:
        return "its weights are not constant"
    filters, channels, *_ = weights.constant().shape
    depth = weights.constant()[:1].size
    if channels < _LEAST_CHANNELS:
        return f"groups of fewer than {_LEAST_CHANNELS} channels gain little from bytes, or hold a raw signal"
    if filters // groups < _LEAST_FILTERS or depth < _LEAST_DEPTH:
        return f"fewer than {_LEAST_FILTERS} filters, or than {_LEAST_DEPTH} weights in each, gain little from bytes"
    if depth > _MOST_DEPTH:
        return f"sums of more than {_MOST_DEPTH} products of bytes could overflow"
    if not byte_methods.fits(site):
        return "its window or its padding is too large for the kernels of bytes"
    return methods.RECIPE.unless(site) or weights.once("loss in a window", lambda array: _loss(array, groups))


def _loss(weights: Array, groups: int) -> str | None:
    """Why bytes would lose too much. Nothing is known of the inputs but what the weights suggest."""
    by_channel = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    with np.errstate(all="ignore"):
        sizes = np.abs(by_channel).mean(1).mean(-1, np.float64)
    if not (sizes < _LARGEST_WEIGHT).all():
        return "a weight is huge or not finite"
    squares = sizes[sizes > sizes.mean() * _DEAD] ** 2
    if squares.size and squares.mean() * (1 / squares).mean() > _MOST_IMBALANCE:
        return "the weights of some channels are far smaller than those of others"
    return None


RECIPE = Recipe(partial(describe_windows, method=_method), _objection)
