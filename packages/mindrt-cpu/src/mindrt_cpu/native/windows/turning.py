"""Results that go to separate planes, as a graph's outputs do, are written channels-last first and then turned round.

An epilogue would put each channel of a pixel into another cache line. Planes tend to lie a power of two apart, so all
those lines would share one set of the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from mindrt.backend import Layout, LoopNest, dims, loops
from mindrt.backend import View as Strided
from mindrt_cpu.native.loops.nests import describe_loops
from mindrt_cpu.native.loops.steps import Body
from mindrt_cpu.native.program import Description, View
from mindrt_cpu.native.site import Site
from mindrt_cpu.native.windows.problem import Problem, problems_of

_LEAST_CHANNELS = 16
"""A set of the level-1 cache holds about half as many lines."""
_LEAST_PLANE = 256
_TYPICAL_SIDE = 256


def describe_windows(site: Site, method: Callable[[Problem], Sequence[Description]]) -> list[Description]:
    """What `method` gives for each of a layer's problems, and then the copies that turn their results."""
    rank = len(site.shape)
    body = site.epilogue(Layout.channels_last(rank).axes(rank)).body
    # A pool of planes has its vectors along them.
    is_planar = len(site.operands) == 1 and site.operands[0].strides[1] != 1
    stores = list(body.nest.stores)
    outputs = list(body.outputs)
    copies: list[Description] = []
    for number, store in enumerate(stores):
        if not is_planar and _is_scattered(body.nest, store):
            room = site.workspace(outputs[store.output].element, body.nest.extents)
            copies.append(describe_loops(_copy(body, store, room)))
            stores[number] = loops.Store(len(outputs), loops.Access(room.strides), store.step)
            outputs.append(room.memory)
    if copies:
        body = replace(body, nest=replace(body.nest, stores=tuple(stores)), outputs=tuple(outputs))
    return [*(description for problem in problems_of(site, body) for description in method(problem)), *copies]


def _is_scattered(nest: LoopNest, store: loops.Store) -> bool:
    *_, pixel_step, channel_step = store.access.strides
    is_wide = dims.typical(nest.extents[-1]) >= _LEAST_CHANNELS
    return is_wide and pixel_step == 1 and dims.typical(channel_step, _TYPICAL_SIDE) >= _LEAST_PLANE


def _copy(body: Body, store: loops.Store, room: View) -> Body:
    """From `room` to where `store` wanted its values, along whole planes if they are dense."""
    batch, *space, channels = body.nest.extents
    source = Strided(tuple(space), room.strides[1:-1])
    target = Strided(tuple(space), store.access.strides[1:-1])
    if plane := target.reshape((dims.product(space),)):
        source = Strided(plane.shape, (channels,))
        target = plane
    read = loops.Access((room.strides[0], 1, *source.strides))
    written = loops.Access((store.access.strides[0], store.access.strides[-1], *target.strides), store.access.offset)
    load = loops.Load(body.nest.steps[store.step].dtype, 0, read)
    nest = LoopNest((batch, channels, *target.shape), (load,), (loops.Store(0, written, 0),))
    return Body(nest, (room.memory,), (body.outputs[store.output],))
