"""The positions of the elements that are not zero. The tape is walked twice: to count them, and to write them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mindrt.backend import Dim, dims
from mindrt_cpu.native.codegen import INT64, UINT64, Pointer, Value, ceil_divide, intrinsic, minimum, select
from mindrt_cpu.native.program import Description, KernelCode, Memory, Passed
from mindrt_cpu.native.site import Recipe, Site

_CHUNK_ELEMENTS = 1 << 15


@dataclass(frozen=True)
class Nonzero:
    length: Dim
    source: Memory
    tally: Memory
    """The count of all, which is negative until it is known. Then where each chunk's positions start, and their end."""
    result: Memory

    def emit(self, k: KernelCode) -> None:
        tally = k.memory(self.tally)
        starts = tally + 1
        chunks = ceil_divide(k.size(self.length), _CHUNK_ELEMENTS)
        is_counting = tally[0] < 0
        k.plan_stages(select(is_counting, 2, 1))
        (chunk,) = k.split(select(k.stage > 0, 1, chunks))
        with k.when(k.stage > 0):
            starts[0] = 0
            with k.loop(0, chunks) as number:
                starts[number + 1] += starts[number]
            tally[0] = starts[chunks]
            k.give()
        with k.when(is_counting):
            count = k.variable(0)
            with self._words(k, chunk) as (_, bits):
                count += _count(bits)
            starts[chunk + 1] = count
        with k.otherwise():
            self._write(k, chunk, starts)

    @contextmanager
    def _words(self, k: KernelCode, chunk: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over a chunk, 64 elements at a time. It gives the first one's position, and a bit for each."""
        start = chunk * _CHUNK_ELEMENTS
        with k.blocks(start, minimum(start + _CHUNK_ELEMENTS, k.size(self.length)), 64) as (first, count):
            bits = (k.memory(self.source) + first).load(64, count=count).differs(0).view(UINT64)
            yield first, bits & (bits.like(-1) >> (64 - count).to(UINT64))

    def _write(self, k: KernelCode, chunk: Value, starts: Pointer) -> None:
        place = k.variable(starts[chunk])
        end = starts[chunk + 1]
        with self._words(k, chunk) as (first, bits):
            left = k.variable(bits)
            # Another thread may have changed the caller's array since it was counted.
            with k.loop_while(lambda: left.differs(0) & (place < end)):
                k.memory(self.result)[place] = first + _count(~left & (left - 1))
                left.set(left & (left - 1))
                place += 1
        with k.loop(place.get(), end) as rest:
            k.memory(self.result)[rest] = 0


def _count(bits: Value) -> Value:
    return intrinsic("ctpop", bits).to(INT64)


def _describe(site: Site) -> list[Description]:
    (x,) = site.operands
    (length,) = x.shape
    tally = site.workspace(INT64, (dims.ceil_divide(length, _CHUNK_ELEMENTS) + 2,))
    return [Nonzero(Passed(length), x.view.memory, tally.memory, site.output(0).memory)]


RECIPE = Recipe(_describe, Site.not_row_major)
