"""Scattering: a copy of the tensor, and then each update in turn, so that the last of equal indices wins."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import cast

from mindrt.backend import Operator, Shape, dims, dtypes, loops
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import INT64, UINT64, Value, ceil_divide, clamp, maximum, minimum, select
from mindrt_cpu.native.loops.arithmetic import ELEMENTWISE
from mindrt_cpu.native.loops.nests import describe_copy
from mindrt_cpu.native.program import Description, KernelCode, View, unravel
from mindrt_cpu.native.site import Recipe, Site

_CHUNK_UPDATES = 4096
_LONG_ROW = 1 << 16
"""A row of so many updates may be shared, and has a checkpoint after each so many."""
_LEAST_COLUMNS = 256
"""Threads that had fewer would fetch each other's cache lines."""
_COMBINERS = {it.name: it for it in (op.add, op.multiply, op.maximum, op.minimum)}


@dataclass(frozen=True)
class Scatter:
    """Updates that differ before `axis` never meet, so those axes are shared among the threads.

    Nor do those that differ after it, so the last axis is shared too if threads would be idle. The updates of one line
    stay on one thread: they must keep their order, and finding another thread's costs as much as applying them.
    """

    shape: Shape
    """That of the updates."""
    axis: int
    check: loops.CheckedIndex
    indices: View
    updates: View
    result: View
    combine: Operator | None

    def emit(self, k: KernelCode) -> None:
        extents = [k.size(it) for it in self.shape]
        outer = extents[: self.axis]
        inner = extents[self.axis :]
        rows, length = (math.prod(it, start=k.index(1)) for it in (outer, inner))
        with k.when(length >= _LONG_ROW):
            self._emit_long(k, outer, inner, rows)
            k.give()
        height = maximum(_CHUNK_UPDATES // length, 1)
        (chunk,) = k.split(ceil_divide(select(length > 0, rows, 0), height))
        with k.loop(chunk * height, minimum((chunk + 1) * height, rows)) as row, ExitStack() as nesting:
            self._update(k, [*unravel(row, outer), *(nesting.enter_context(k.loop(0, it)) for it in inner)])

    def _emit_long(self, k: KernelCode, outer: list[Value], inner: list[Value], rows: Value) -> None:
        parts = clamp(inner[-1] // _LEAST_COLUMNS, 1, ceil_divide(k.threads, maximum(rows, 1))) if inner[1:] else 1
        row, part = k.split(rows, parts)
        start, stop = (inner[-1] * it // parts for it in (part, part + 1))
        done = k.variable(0)
        with ExitStack() as nesting:
            position = [*unravel(row, outer), *(nesting.enter_context(k.loop(0, it)) for it in inner[:-1])]
            with k.blocks(start, stop, _LONG_ROW) as (first, count):
                k.checkpoint_every(_LONG_ROW, done, count)
                done += count
                with k.loop(first, first + count) as column:
                    self._update(k, [*position, column])

    def _update(self, k: KernelCode, position: list[Value]) -> None:
        size = k.size(self.check.size)
        index = self.indices.at(k, *position).load().to(INT64)
        update = self.updates.at(k, *position).load()
        position[self.axis] = select(index < 0, index + size, index)
        with k.when(position[self.axis].to(UINT64) >= size.to(UINT64), likely=False):
            k.fail(0, index)
        target = self.result.at(k, *position)
        target.store(ELEMENTWISE[self.combine](target.load(), update) if self.combine else update)


def _describe(site: Site) -> list[Description]:
    x, indices, updates = site.operands
    axis = cast("int", site.attributes["axis"])
    result = site.output(0)
    check = loops.CheckedIndex(0, x.shape[axis])
    combine = _COMBINERS.get(str(site.attributes["combine"]))
    return [
        describe_copy(x.dtype, dims.product(x.shape), x.view.memory, result.memory),
        Scatter(indices.shape, axis, check, indices.view, updates.view, result, combine),
    ]


def _objection(site: Site) -> str | None:
    if site.attributes["combine"] in ("add", "multiply") and site.operands[0].dtype in {*dtypes.HALVES, dtypes.BOOL}:
        return "native code would round after each update"
    return site.not_row_major()


RECIPE = Recipe(_describe, _objection)
