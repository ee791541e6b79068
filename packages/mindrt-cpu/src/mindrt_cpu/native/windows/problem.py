"""A convolution or a pool in the one form that all methods take: channels last, groups apart, nothing transposed.

A transposed convolution of stride `s` is `s` ordinary ones, its phases. Each has some of the taps and gives every
`s`th result, so nothing is multiplied by an inserted zero and nothing is added to memory twice.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from mindrt.backend import Array, Dim, Layout, Shape, dims, loops
from mindrt.backend import View as Strided
from mindrt.backend import operators as op
from mindrt_cpu.native.loops.steps import Body, Epilogue
from mindrt_cpu.native.program import Passed, View
from mindrt_cpu.native.site import Site
from mindrt_cpu.native.windows.geometry import Axis, Image, Outlet


@dataclass(frozen=True, eq=False)
class Problem:
    site: Site
    source: Image
    groups: int
    filters: Dim
    """In one group."""
    weights: Array | View | None
    """Their axes are [groups, filters, channels, *window]. An array of bytes has lost its zero. A pool has none."""
    body: Body
    """The epilogue's."""

    @property
    def window(self) -> Shape:
        return tuple(axis.window for axis in self.source.axes)

    @property
    def counts(self) -> Shape:
        return tuple(axis.count for axis in self.source.axes)

    def image(self) -> Image:
        """The source with every size `Passed`, so that the layers of a network share a handful of compiled kernels."""
        source = self.source
        *steps, channel_step = source.view.strides
        view = View(source.view.memory, Passed(source.view.offset), (*map(Passed, steps), _unless_one(channel_step)))
        axes = tuple(Axis(*map(Passed, vars(axis).values())) for axis in source.axes)
        return Image(view, Passed(source.batch), Passed(source.channels), axes, source.zero)

    def group(self, number: int) -> Problem:
        """One group as a convolution of its own. It has no weights."""
        view = self.source.view
        view = replace(view, offset=view.offset + number * self.source.channels * view.strides[-1])
        body = _with_accesses(self.body, lambda it: (it.strides, it.offset + number * self.filters * it.strides[-1]))
        return Problem(self.site, replace(self.source, view=view), 1, self.filters, None, body)

    def with_one_axis_of_pixels(self) -> Problem:
        """In the epilogue, where its strides allow that. It saves the arithmetic on each pixel's position."""
        nest = self.body.nest
        grid = (self.source.batch, *self.counts)
        pixels = (dims.product(grid),)
        merged = {it.strides: Strided(grid, it.strides[:-1]).reshape(pixels) for it in nest.accesses()}
        if not all(merged.values()):
            return self

        def strides(old: Shape) -> Shape:
            return (*cast("Strided", merged[old]).strides, old[-1])

        return replace(self, body=replace(self.body, nest=nest.with_axes((*pixels, nest.extents[-1]), strides)))

    def outlet(self) -> Outlet:
        # Equal strides share an argument, and so the arithmetic on it.
        passed = functools.cache(lambda size: size if size in (0, 1) else Passed(size))
        body = _with_accesses(self.body, lambda it: (tuple(map(passed, it.strides)), passed(it.offset)))
        return Outlet(Epilogue(body), ragged=self.filters % self.site.target.lanes != 0)


def passed_view(view: View) -> View:
    return View(view.memory, Passed(view.offset), tuple(map(_unless_one, view.strides)))


def _unless_one(stride: Dim) -> Dim:
    return 1 if stride == 1 else Passed(stride)


def setting(site: Site, name: str) -> tuple[int, ...]:
    return cast("tuple[int, ...]", site.attributes[name])


def window_of(site: Site) -> Shape:
    return setting(site, "window") if "window" in site.attributes else site.operands[1].shape[2:]


def problems_of(site: Site, body: Body) -> list[Problem]:
    source = site.operands[0]
    is_pool = len(site.operands) == 1
    groups = cast("int", site.attributes.get("groups", 1))
    settings = (setting(site, name) for name in ("strides", "dilations", "before"))
    axes = tuple(map(Axis, source.shape[2:], site.shape[2:], window_of(site), *settings))
    zero = site.operands[2].view if site.operator is op.integer_convolution else None
    image = Image(replace(source.view, strides=_steps(site)), site.shape[0], source.shape[1] // groups, axes, zero)
    problems = [
        Problem(site, image, groups, site.shape[1] // groups, None if is_pool else _weights(site, groups), body)
    ]
    if site.operator is op.transposed_convolution:
        for number, axis in enumerate(axes):
            problems = [_phase(it, number, residue) for it in problems for residue in range(cast("int", axis.stride))]
    return problems


def _steps(site: Site) -> Shape:
    """The input's strides, with the channels' last. An axis of size 1 may have any, and gets that of a dense image."""
    source = site.operands[0]
    steps: list[Dim] = []
    dense: Dim = 1
    for axis in reversed(Layout.channels_last(len(source.shape)).axes(len(source.shape))):
        steps.append(dense if source.shape[axis] == 1 else source.strides[axis])
        dense = steps[-1] * source.shape[axis]
    return tuple(reversed(steps))


def _weights(site: Site, groups: int) -> Array | View:
    weights = site.operands[1]
    leading = (0, 2, 1) if site.operator is op.transposed_convolution else (0, 1, 2)
    order = (*leading, *range(3, len(weights.shape) + 1))
    if not all(it.is_constant for it in site.operands[1::2]):
        strides = (weights.strides[0] * (weights.shape[0] // groups), *weights.strides)
        return replace(weights.view, strides=tuple(strides[axis] for axis in order))
    array = weights.constant()
    if site.operator is op.integer_convolution:
        array = np.subtract(array, site.operands[3].constant(), dtype=np.int16)
    return array.reshape(groups, len(array) // groups, *array.shape[1:]).transpose(order)


def _phase(whole: Problem, number: int, residue: int) -> Problem:
    """The part of a transposed convolution that has the taps with `tap * dilation % stride == residue` on one axis."""
    axes = whole.source.axes
    weights = whole.weights
    axis = axes[number]
    window, stride, dilation = cast("tuple[int, int, int]", (axis.window, axis.stride, axis.dilation))
    # The last tap meets the first input.
    taps = [tap for tap in reversed(range(window)) if tap * dilation % stride == residue]
    last = max(taps, default=0)
    gap = stride // math.gcd(stride, dilation)
    first = (residue - axis.before) % stride
    count = dims.ceil_divide(axis.count - first, stride)
    before = (last * dilation - first - axis.before) // stride
    part = Axis(axis.size, count, len(taps), 1, gap * dilation // stride, before)
    if isinstance(weights, View):
        step = weights.strides[3 + number]
        weights = View(
            weights.memory, weights.offset + last * step, op.with_size(weights.strides, 3 + number, -gap * step)
        )
    elif weights is not None:
        weights = weights.take(np.array(taps, int), 3 + number)

    def spread(access: loops.Access) -> tuple[Shape, Dim]:
        step = access.strides[1 + number]
        return op.with_size(access.strides, 1 + number, step * stride), access.offset + first * step

    source = replace(whole.source, axes=(*axes[:number], part, *axes[number + 1 :]))
    return replace(whole, source=source, weights=weights, body=_with_accesses(whole.body, spread))


def _with_accesses(body: Body, change: Callable[[loops.Access], tuple[Shape, Dim]]) -> Body:
    """`body` with other strides and offsets. An epilogue reads no extents, so they are left out of a kernel's key."""

    def moved(access: loops.Access) -> loops.Access:
        return loops.Access(*change(access), access.indirect)

    nest = body.nest
    steps = (
        replace(it, access=moved(it.access)) if isinstance(it, loops.Load | loops.Position) else it for it in nest.steps
    )
    stores = (replace(store, access=moved(store.access)) for store in nest.stores)
    return replace(body, nest=replace(nest, extents=(0,) * len(nest.extents), steps=tuple(steps), stores=tuple(stores)))
