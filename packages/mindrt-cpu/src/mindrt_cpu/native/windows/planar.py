"""Windows with neighbouring pixels in the lanes: for tensors whose channels are too few for a vector, or lie apart.

The lines under a row of results are first copied with their padding, so the sums have no case for the borders. A pool
combines its lines as it copies them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mindrt.backend import Dim, dims
from mindrt_cpu.native.codegen import Pointer, Type, Value, Variable, ceil_divide, clamp, joined, minimum
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.program import ConstantBuffer, KernelCode, unravel
from mindrt_cpu.native.windows.geometry import Image, Span, list_positions, product
from mindrt_cpu.native.windows.sliding import Combine
from mindrt_cpu.runtime.target import Target

MOST_FILTERS = 8
"""In a group. They share each vector of inputs."""
_SEGMENT = 256
"""The most results along the last axis whose inputs are copied at a time. Any block divides it."""
_MOST_STAGED = 250_000
"""Elements. They bound a row's work too, to a few milliseconds."""
_MOST_STRIDE = 4
_LEAST_COUNT = 32
"""Of windows along the last axis. Fewer would leave most of a block's lanes empty."""
_TYPICAL_SIDE = 256
_MOST_ROWS = 64
"""In a chunk."""
_LEAST_WORK = 30_000
_MOST_WORK = 30_000_000
"""Both count the inputs that a chunk copies, and those that it adds to totals."""
_CHUNKS_PER_THREAD = 8


def few_filters(target: Target) -> int:
    """Up to so many would fill only a quarter of a product's panel."""
    return target.panel_width // 4


def suits(count: Dim, window: Dim, stride: Dim, dilation: Dim, *, staged_lines: Dim = 1) -> bool:
    """Whether the last axis has windows that are many and close enough, with inputs that fit the scratch."""
    reach = (_SEGMENT - 1) * stride + (window - 1) * dilation + 1
    fits = dims.at_most(stride, _MOST_STRIDE) and dims.at_most(staged_lines * reach, _MOST_STAGED)
    return fits and dims.typical(count, _TYPICAL_SIDE) >= _LEAST_COUNT


@dataclass(frozen=True)
class Planar:
    image: Image
    """A pool has a group for each channel."""
    groups: Dim
    filters: int
    """In one group."""
    stride: int
    """Along the last axis. It decides how vectors are loaded."""
    combine: Combine
    weights: ConstantBuffer | None
    """Its axes are [group, channel, line, tap, filter]."""
    epilogue: Epilogue
    """Its positions are [batch, filter, *space]."""

    note = "planar"

    @property
    def _element(self) -> Type:
        return self.combine.total_type(self.image.view.element)

    def emit(self, k: KernelCode) -> None:
        *outer, last = spans = self.image.spans(k)
        lines = product(k.size(self.image.channels), (span.window for span in outer))
        block = self._block(k)
        extents = [k.size(self.image.batch), k.size(self.groups), *(span.count for span in outer)]
        extents.append(ceil_divide(last.count, _SEGMENT))
        rows = product(k.index(1), extents)
        width = minimum(last.count, _SEGMENT)
        copied = lines * (width * self.stride + last.window)
        work = copied + width * last.window * (lines * self.filters if self.weights else 1)
        least, most = (ceil_divide(k.index(it), work) for it in (_LEAST_WORK, _MOST_WORK))
        height = minimum(clamp(rows // (k.threads * _CHUNKS_PER_THREAD), least, most), _MOST_ROWS)
        (band,) = k.split(ceil_divide(rows, height))
        places = list_positions(k, extents, band * height, minimum(rows - band * height, height), _MOST_ROWS)

        staged = k.scratch(self._element, _MOST_STAGED + k.target.lanes)
        results = k.stack(self._element, self.filters * block)
        with k.loop(0, places.count) as row:
            batch, group, *line, segment = places[row]
            first = segment * _SEGMENT
            count = minimum(last.count - first, _SEGMENT)
            reach = (((count + block - 1) & -block) - 1) * self.stride + (last.window - 1) * last.dilation + 1
            self._stage(k, staged, spans, (batch, group, *line, first), lines, reach)
            with k.blocks(0, count, block) as (start, length):
                totals = self._sum(k, staged + start * self.stride, last, group, lines, reach)
                for filter, vectors in enumerate(totals):
                    (results + filter * block).store(joined([it.get() for it in vectors]))
                with k.loop(0, self.filters) as number:
                    position = (batch, group * self.filters + number, *line)
                    self._deliver(k, position, first + start, results + number * block, length)

    def _block(self, k: KernelCode) -> int:
        """The results of one filter that are summed together: as many as a product's tile has registers for."""
        registers = k.target.tile_rows * k.target.tile_vectors
        return k.target.lanes * next(it for it in (4, 2, 1) if it * self.filters <= registers)

    def _identity(self, k: KernelCode) -> Value:
        return self.combine.identity(k, self._element.times(k.target.lanes))

    def _stage(
        self, k: KernelCode, staged: Pointer, spans: Sequence[Span], first: Sequence[Value], lines: Value, reach: Value
    ) -> None:
        """Copy `reach` pixels of each line under the window at `first`. A pool leaves one line for all."""
        *outer, last = spans
        batch, group, *position, across = first
        channels = k.size(self.image.channels)
        view = self.image.view
        with k.loop(0, lines * reach if self.weights else reach, k.target.lanes) as place:
            (staged + place).store(self._identity(k))
        start = across * self.stride - last.before
        low = clamp(-start, 0, reach)
        high = clamp(last.size - start, 0, reach)
        line = k.variable(0)
        with k.loop(0, channels) as channel, k.loop(0, product(k.index(1), (it.window for it in outer))) as number:
            taps = zip(position, unravel(number, [span.window for span in outer]), outer, strict=True)
            indices = [index * span.stride + tap * span.dilation - span.before for index, tap, span in taps]
            is_held = low < high
            for index, span in zip(indices, outer, strict=True):
                is_held &= span.holds(index)
            with k.when(is_held):
                source = view.at(k, batch, *indices, start + low, group * channels + channel)
                self._copy(k, staged + (line * reach + low), source, last.step, high - low)
            line += int(self.weights is not None)

    def _copy(self, k: KernelCode, target: Pointer, source: Pointer, step: Value, count: Value) -> None:
        def move(place: Value, value: Value) -> None:
            value = value.to(self._element)
            if not self.weights:
                value = self.combine.add((target + place).load(value.type.lanes), value)
            (target + place).store(value)

        lanes = k.target.lanes
        whole = (count & -lanes) * step.equals(1).to(count.type)
        with k.loop(0, whole, lanes) as place:
            move(place, (source + place).load(lanes))
        with k.loop(whole, count) as place:
            move(place, source[place * step])

    def _sum(
        self, k: KernelCode, staged: Pointer, last: Span, group: Value, lines: Value, reach: Value
    ) -> list[list[Variable]]:
        """For each filter, the vectors of one block."""
        lanes = k.target.lanes
        firsts = range(0, self._block(k), lanes)
        totals = [[k.variable(self._identity(k)) for _ in firsts] for _ in range(self.filters)]
        with k.loop(0, lines if self.weights else 1) as line, k.loop(0, last.window) as tap:
            start = staged + (line * reach + tap * last.dilation)
            inputs = [(start + first * self.stride).load(lanes, self.stride) for first in firsts]
            place = ((group * lines + line) * last.window + tap) * self.filters
            for filter, vectors in enumerate(totals):
                weight = (k.memory(self.weights) + place)[filter] if self.weights else None
                for total, value in zip(vectors, inputs, strict=True):
                    total.set(self.combine.add(total.get(), value, weight))
        return totals

    def _deliver(self, k: KernelCode, line: Sequence[Value], first: Value, results: Pointer, count: Value) -> None:
        lanes = k.target.lanes
        with k.blocks(0, count, lanes) as (start, length):
            vector = (results + start).load(lanes).to(self.image.view.element.computed)
            self.epilogue.finish(k, (*line, first + start), vector, length)
