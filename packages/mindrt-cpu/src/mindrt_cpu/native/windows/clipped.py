"""Pools whose windows are wide or few. Each result has loops of its own, over only the taps that lie in the image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mindrt_cpu.native.codegen import Pointer, Value, Variable, ceil_divide, clamp, maximum, minimum
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.program import KernelCode, unravel
from mindrt_cpu.native.windows.geometry import Image, Span, product
from mindrt_cpu.native.windows.sliding import Combine

_VECTORS = 2
_CHUNK_TAPS = 2048
_RUN = 1024
"""Taps that are totalled on their own. That keeps a long sum accurate, and gives a place for checkpoints."""
_CHECKPOINT_TAPS = 1 << 16


@dataclass(frozen=True)
class ClippedPool:
    image: Image
    combine: Combine
    epilogue: Epilogue

    note = "clipped"

    def emit(self, k: KernelCode) -> None:
        spans = self.image.spans(k)
        channels = k.size(self.image.channels)
        lanes = _VECTORS * k.target.lanes
        extents = [k.size(self.image.batch), *(span.count for span in spans), ceil_divide(channels, lanes)]
        tasks = product(k.index(1), extents)
        per_chunk = maximum(_CHUNK_TAPS // product(k.index(1), (minimum(it.window, it.size) for it in spans)), 1)
        (chunk,) = k.split(ceil_divide(tasks, per_chunk))
        identity = self.combine.identity(k, self.combine.total_type(self.image.view.element).times(lanes))
        done = k.variable(0)
        with k.loop(chunk * per_chunk, minimum((chunk + 1) * per_chunk, tasks)) as task:
            batch, *pixel, block = unravel(task, extents)
            count = minimum(channels - block * lanes, lanes)
            corner = self.image.view.at(k, batch, *[0] * len(spans), block * lanes)
            total = self._total(k, corner, list(zip(spans, pixel, strict=True)), count, identity, done)
            self.epilogue.finish(k, (batch, *pixel, block * lanes), total, count)

    def _total(
        self,
        k: KernelCode,
        corner: Pointer,
        axes: Sequence[tuple[Span, Value]],
        count: Value,
        identity: Value,
        done: Variable,
    ) -> Value:
        """Over these axes, each with the number of its window, for `count` channels from `corner` on."""
        if not axes:
            return corner.load(identity.type.lanes, k.stride(self.image.view.strides[-1]), count).to(identity.type)
        (span, number), *inner = axes
        start = number * span.stride - span.before
        low, high = (clamp(ceil_divide(edge - start, span.dilation), 0, span.window) for edge in (0, span.size))
        total = k.variable(identity)
        with k.blocks(low, high, _RUN) as (first, length):
            k.checkpoint_every(_CHECKPOINT_TAPS, done.get(), length)
            done += length
            part = k.variable(identity)
            with k.loop(first, first + length) as tap:
                place = corner + (start + tap * span.dilation) * span.step
                part.set(self.combine.add(part.get(), self._total(k, place, inner, count, identity, done)))
            total.set(self.combine.add(total.get(), part.get()))
        return total.get()
