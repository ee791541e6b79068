"""Chooses the kernel for a convolution or a pool, and brings constant weights into the form that it reads."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from mindrt.backend import Array, Dim, dims, dtypes
from mindrt.backend import View as Strided
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import BFLOAT16, FLOAT32, INT16, Type
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.products.packing import allocate_weights
from mindrt_cpu.native.products.pairs import pack_pairs
from mindrt_cpu.native.products.product import SUMMED_IN_FLOAT32
from mindrt_cpu.native.program import ConstantBuffer, Description, Passed, View
from mindrt_cpu.native.site import Recipe, Site
from mindrt_cpu.native.windows import byte_methods, planar, sliding
from mindrt_cpu.native.windows.clipped import ClippedPool
from mindrt_cpu.native.windows.costs import choose_tilings, is_shallow
from mindrt_cpu.native.windows.direct import DirectConvolution, Patches
from mindrt_cpu.native.windows.patches import depths_in_a_word
from mindrt_cpu.native.windows.problem import Problem, passed_view, setting, window_of
from mindrt_cpu.native.windows.sliding import Combine, Lanes, Sliding, Sweep
from mindrt_cpu.native.windows.turning import describe_windows
from mindrt_cpu.native.windows.winograd import WinogradConvolution, transform_filters

_POOLS = {op.max_pool: Combine.MAXIMUM, op.sum_pool: Combine.SUM}

_LARGEST_STEP = 1 << 24
"""Of a stride or a dilation. Products of these with sizes then stay far from overflowing."""
_MOST_PHASES = 512
# Up to these, a matrix product would spend more on copying windows and on empty lanes than on its sums.
_FEW_CHANNELS = 4
FEW_FILTERS = 4
_SMALL_GROUP = 16
"""Channels, and filters."""
_NARROW_STEM = 32
"""Filters on a few channels."""
_LEAST_SUMMED_LANES = 8
_MOST_WINOGRAD_GROUPS = 32
"""Each is a kernel of its own on the tape."""


def _method(problem: Problem) -> list[Description]:
    if problem.source.zero and isinstance(problem.weights, View):
        weights, _, zeros = problem.site.operands[1:]
        return [replace(direct(problem, INT16), zeros=zeros.broadcast_to(weights.shape).view)]
    if problem.source.zero and (described := byte_methods.describe(problem)):
        return described
    slid = _sliding(problem)
    # A sweep along an axis of one window would keep only one of its results.
    if problem.weights is None and (slid is None or problem.counts[-1] == 1):
        has_vectors = problem.source.has_adjacent_channels and dims.at_most(_FEW_CHANNELS + 1, problem.source.channels)
        clipped = ClippedPool(problem.image(), _POOLS[problem.site.operator], problem.outlet().epilogue)
        return [clipped if has_vectors else _planar(problem) or clipped]
    if slid:
        return [(_planar(problem) or slid) if slid.lanes.count == 1 else slid]
    staged = INT16 if problem.source.zero else FLOAT32
    return _winograd(problem) or [(_fills_little(problem) and _planar(problem)) or direct(problem, staged)]


def _objection(site: Site) -> str | None:
    source = site.operands[0]
    window = window_of(site)
    strides = setting(site, "strides")
    dilations = setting(site, "dilations")
    takes_bytes = site.operator in (op.integer_convolution, op.max_pool) and source.dtype.itemsize == 1
    if source.dtype not in SUMMED_IN_FLOAT32 and not takes_bytes:
        return "native windows work in float32"
    if max(*strides, *dilations) > _LARGEST_STEP:
        return "the strides or dilations are too large for native code"
    if site.operator is op.transposed_convolution and (math.prod(strides) > _MOST_PHASES or not dims.is_static(window)):
        return f"a native transposed convolution has a known window and at most {_MOST_PHASES} phases"
    return None


RECIPE = Recipe(partial(describe_windows, method=_method), _objection)


def _sliding(problem: Problem) -> Sliding | None:
    last = problem.source.axes[-1]
    combine = _POOLS.get(problem.site.operator, Combine.WEIGHTED_SUM)
    window, stride, dilation = cast("tuple[int, int, int]", (last.window, last.stride, last.dilation))
    lanes = _lanes(problem)
    if lanes is None or 0 in problem.window or not sliding.fits_table(problem.window, stride, dilation):
        return None
    weights = problem.weights
    if isinstance(weights, np.ndarray):
        if problem.source.zero and not _sums_fit_float32(weights):
            return None
        weights = _by_tap(weights, lanes)
    elif weights and not (weights := _live_by_tap(problem, weights)):
        return None
    # The sums and one line's weights share 16 registers.
    pixels = 4 if lanes.count > problem.site.target.lanes else 7 if window == 7 else 8
    sweep = Sweep(window, stride, dilation, pixels)
    filters = Passed(problem.filters * problem.groups)
    return Sliding(problem.image(), filters, sweep, lanes, combine, weights, problem.outlet().epilogue)


def _sums_fit_float32(weights: Array) -> bool:
    """Whether every sum of these integers' products with bytes is exact."""
    return bool(np.abs(weights).sum(tuple(range(2, weights.ndim))).max() * 255 < 2**24)


def _lanes(problem: Problem) -> Lanes | None:
    """None where the groups are better served by a matrix product."""
    source = problem.source
    weights = problem.weights
    vector = problem.site.target.lanes
    # Two vectors use all of each cache line at once, if the registers allow.
    widths = [2 * vector, vector] if dims.at_most(source.axes[-1].window, 3) else [vector]
    if weights is None and source.view.element.itemsize == 1:
        widths = [4 * vector, 2 * vector, vector]
    total = problem.filters * problem.groups
    widths = [it for it in widths if source.has_adjacent_channels and dims.at_most(it, total)]
    if weights is None or source.channels == problem.filters == 1:
        return Lanes(max(widths, default=1))
    if isinstance(weights, View) or not source.has_adjacent_channels:
        return None

    groups, filters, channels, *window = weights.shape
    if not 0 < groups * channels <= sliding.MOST_SHARED_CHANNELS:
        return None
    if filters <= FEW_FILTERS and (lanes := math.gcd(channels, vector)) >= min(vector, _LEAST_SUMMED_LANES):
        return Lanes(lanes, channels, filters, summed=True)
    if groups != 1:
        # A vector that spans groups gathers their inputs, which two vectors would do too slowly.
        widths = [it for it in widths if filters % it == 0 or (it % filters == 0 and (it == vector or channels == 1))]
    if is_small(groups, filters, channels, math.prod(window)) and (widths or filters <= FEW_FILTERS):
        return Lanes(max(widths, default=1), channels, filters)
    return None


def is_small(groups: int, filters: Dim, channels: Dim, taps: Dim) -> bool:
    """Whether groups with so many filters and channels are too small for a matrix product."""
    if groups != 1:
        return dims.at_most(channels, _SMALL_GROUP) and dims.at_most(filters, _SMALL_GROUP)
    return dims.at_most(channels, _FEW_CHANNELS) and dims.at_most(filters, FEW_FILTERS if taps == 1 else _NARROW_STEM)


def _by_tap(weights: Array, lanes: Lanes) -> View:
    """Constant weights with the axes [line, tap, channel, filter], in which those of one vector lie side by side."""
    groups, filters, channels, *outer, window = weights.shape
    by_tap = weights.reshape(groups * filters, channels, math.prod(outer), window).transpose(2, 3, 1, 0)
    by_tap = by_tap.swapaxes(2, 3) if lanes.summed else by_tap
    # An odd number of cache lines between vectors spreads them over the cache's sets.
    held = allocate_weights((*by_tap.shape[:3], (-(-by_tap.shape[3] // 16) | 1) * 16), dtypes.FLOAT32)
    held[..., : by_tap.shape[3]] = by_tap
    strides = (held.swapaxes(2, 3) if lanes.summed else held).strides
    return passed_view(View(ConstantBuffer(held, FLOAT32), 0, tuple(stride // held.itemsize for stride in strides)))


def _live_by_tap(problem: Problem, weights: View) -> View | None:
    """Depthwise weights that come at run time, with the axes that `_by_tap` gives."""
    outer = problem.window[:-1]
    lines = Strided(outer, weights.strides[3:-1]).reshape((dims.product(outer),))
    if lines is None:
        return None
    return passed_view(replace(weights, strides=(*lines.strides, weights.strides[-1], 0, weights.strides[0])))


def _fills_little(problem: Problem) -> bool:
    """Whether its filters would leave most of a panel empty, and its lines are dense or worth copying."""
    is_narrow = dims.at_most(problem.filters, planar.few_filters(problem.site.target))
    reuses_inputs = dims.at_most(3 * problem.source.axes[-1].stride, problem.window[-1])
    return is_narrow and (reuses_inputs or problem.source.view.strides[-2] == 1)


def _planar(problem: Problem) -> planar.Planar | None:
    source = problem.source
    weights = problem.weights
    last = source.axes[-1]
    lines = 1 if weights is None else source.channels * dims.product(problem.window[:-1])
    if source.zero or isinstance(weights, View) or 0 in (lines, last.window):
        return None
    if not planar.suits(last.count, last.window, last.stride, last.dilation, staged_lines=lines):
        return None
    stride = cast("int", last.stride)
    rank = len(source.axes)
    epilogue = Epilogue(problem.outlet().epilogue.body.reordered((0, rank + 1, *range(1, rank + 1))))
    if weights is None:
        image = replace(problem.image(), channels=1)
        return planar.Planar(image, Passed(source.channels), 1, stride, _POOLS[problem.site.operator], None, epilogue)
    groups, filters, *_ = weights.shape
    if not 0 < filters <= planar.MOST_FILTERS:
        return None
    held = ConstantBuffer(np.ascontiguousarray(np.moveaxis(weights, 1, -1), np.float32), FLOAT32)
    return planar.Planar(problem.image(), Passed(groups), filters, stride, Combine.WEIGHTED_SUM, held, epilogue)


def _winograd(problem: Problem) -> list[Description]:
    """One for each group, or none."""
    source = problem.source
    weights = problem.weights
    site = problem.site
    is_plain = (
        problem.groups <= _MOST_WINOGRAD_GROUPS
        and source.has_adjacent_channels
        and all(axis.stride == 1 for axis in source.axes)
    )
    if not (is_plain and isinstance(weights, np.ndarray) and site.options.device_options.get("winograd", True)):
        return []
    dilations = [cast("int", axis.dilation) for axis in source.axes]
    tilings = choose_tilings(weights.shape[1:], source.batch, problem.counts, dilations)
    if tilings is None or source.zero or not np.isfinite(weights).all():
        return []
    held = (transform_filters(it, tilings, site.target) for it in weights)
    groups = zip(map(problem.group, range(problem.groups)), held, strict=True)
    return [WinogradConvolution(it.image(), Passed(it.filters), tilings, own, it.outlet()) for it, own in groups]


def direct(problem: Problem, factors: Type) -> DirectConvolution:
    source = problem.source
    weights = problem.weights
    outlet = problem.with_one_axis_of_pixels().outlet()
    assert weights is not None
    depth = source.channels * dims.product(problem.window)
    steps = dims.ceil_divide(depth, depths_in_a_word(factors))
    shallow = not source.zero and outlet.has_adjacent_channels and is_shallow(steps, source.batch, problem.counts)
    width = problem.site.target.panel_width
    matrices: ConstantBuffer | View
    if isinstance(weights, View):
        matrices = passed_view(weights)
        shallow = False
    else:
        by_tap = np.moveaxis(weights, (1, 2), (-1, -2))
        by_depth = by_tap.reshape(len(by_tap), weights[0, 0].size, by_tap.shape[-1])
        packer = problem.site.packer
        matrices = pack_pairs(by_depth, packer) if factors == BFLOAT16 else packer.pack(by_depth)
    return DirectConvolution(
        image=problem.image(),
        groups=Passed(problem.groups),
        filters=Passed(problem.filters),
        weights=matrices,
        factors=factors,
        patches=_patches(problem, factors),
        shallow=shallow,
        ends_early=shallow and problem.filters % width in range(1, width // 2 + 1),
        # A shallow layer masks its last panel in any case, so it shares its code with all others.
        outlet=replace(outlet, ragged=True) if shallow else outlet,
    )


def _patches(problem: Problem, factors: Type) -> Patches:
    source = problem.source
    *steps, _ = source.view.strides
    if not source.has_adjacent_channels:
        return Patches.TAP_BY_TAP
    rows = Strided.dense((source.batch, *(axis.size for axis in source.axes))).strides
    is_pointwise = all((it.window, it.stride, it.before, it.count) == (1, 1, 0, it.size) for it in source.axes)
    is_in_words = all(size % depths_in_a_word(factors) == 0 for size in (source.channels, steps[-1]))
    if is_pointwise and steps == [steps[-1] * it for it in rows] and source.view.element == factors and is_in_words:
        return Patches.IN_PLACE
    return Patches.JOINED if source.axes[-1].dilation == 1 and steps[-1] == source.channels else Patches.TAP_BY_TAP
