"""Attention for a few queries, as in a step of decoding, and the choice between the two kernels of attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from mindrt.backend import Dim, dims, dtypes
from mindrt_cpu.native.codegen import (
    FLOAT32,
    INT32,
    Index,
    Pointer,
    Value,
    first_lanes,
    maximum,
    minimum,
    select,
)
from mindrt_cpu.native.codegen.elementary import exp_of_negative
from mindrt_cpu.native.products.attention import LARGEST_HEAD, Attention, Band
from mindrt_cpu.native.products.pairs import why_no_pairs
from mindrt_cpu.native.products.panels import copy_rows
from mindrt_cpu.native.products.product import not_float32
from mindrt_cpu.native.products.rowwise import multiply_row
from mindrt_cpu.native.products.running_softmax import PartialSoftmaxes, shift_for
from mindrt_cpu.native.products.tile import Rows
from mindrt_cpu.native.program import Description, KernelCode
from mindrt_cpu.native.segments import merged_segments
from mindrt_cpu.native.site import Recipe, Site

_BLOCK_KEYS = 128
_CHECKPOINT_KEYS = 1 << 12
_LEAST_SEGMENT = 256
"""Keys."""


@dataclass(frozen=True)
class ThinAttention:
    """Each query by itself, with its keys in the lanes.

    Where keys are many, all the queries that share them take each block in turn, so that it is fetched only once.
    """

    whole: Attention

    def emit(self, k: KernelCode) -> None:
        it = self.whole
        lanes = k.target.lanes
        heads = k.size(it.heads)
        queries = select(it.is_thin(k), k.size(it.queries), 0)
        sharing = it.group(k) * queries
        rows = k.size(it.batch) * heads * queries
        segments = merged_segments(k, rows, k.size(it.keys), _LEAST_SEGMENT, multiple=_BLOCK_KEYS)
        together = select(k.size(it.keys) >= 2 * _LEAST_SEGMENT, sharing, 1)
        batch, key_head, part, segment = k.split(
            k.size(it.batch), k.size(it.key_heads), sharing // together, segments.chunks
        )
        present = self._enter(k, batch)
        pitch = it.size + -it.size % lanes
        copies = k.scratch(FLOAT32, it.most_thin_queries * pitch)
        states = k.scratch(FLOAT32, it.most_thin_queries * _Softmax.size_for(it.value_size, lanes))
        scores = k.scratch(FLOAT32, _BLOCK_KEYS)

        @contextmanager
        def each_query() -> Iterator[tuple[list[Value], Pointer, _Softmax]]:
            with k.loop(0, together) as member:
                head, query = divmod(key_head * sharing + part * together + member, queries)
                state = states + member * _Softmax.size_for(it.value_size, lanes)
                with k.when(query < present):
                    yield [batch, head, query], copies + member * pitch, _Softmax(state, it.value_size)

        with each_query() as (position, row, softmax):
            copy_rows(row, 0, Rows(it.query.at(k, *position), 0, k.stride(it.query.strides[3])), 1, it.size)
            softmax.begin()
        start, stop = segments.bounds(segment)
        with k.blocks(start, minimum(it.visible_keys(k, queries - 1), stop), _BLOCK_KEYS) as (first, most):
            k.checkpoint_every(_CHECKPOINT_KEYS, first, _BLOCK_KEYS)
            keys, values = (view.at(k, batch, key_head, first) for view in (it.key, it.value))
            with each_query() as (position, row, softmax):
                count = minimum(it.visible_keys(k, position[2]) - first, most)
                with k.when(count > 0):
                    _update(scores, count, lambda old: old.like(0))
                    across, down = map(k.stride, it.key.strides[2:])
                    multiply_row(scores, row, keys, (down, across), (it.size, count))
                    softmax.add(scores, count, self._finish_scores(k, scores, position, first, count))
                    down, across = map(k.stride, it.value.strides[2:])
                    multiply_row(softmax.sums, scores, values, (down, across), (count, it.value_size))
        with each_query() as (position, _, softmax):
            number = (batch * heads + position[1]) * queries + position[2]
            PartialSoftmaxes(k, segments, number, segment).leave_or_merge(softmax)
            with k.when(~segments.is_partial):
                self._deliver(k, softmax, position)

    def _enter(self, k: KernelCode, batch: Value) -> Value:
        """Begin on one sequence of the batch, and give the number of its queries."""
        return k.size(self.whole.queries)

    def _deliver(self, k: KernelCode, softmax: _Softmax, position: list[Value]) -> None:
        it = self.whole
        lanes = k.target.lanes
        divisor = softmax.totals.load(lanes).folded(Value.__add__)
        factor = select((k.size(it.keys).equals(0) | it.zero_masked_rows) & divisor.equals(0), 0, 1 / divisor)
        with k.blocks(0, k.index(it.value_size), lanes) as (first, count):
            existing = None if it.value_size % lanes == 0 else count
            it.epilogue.finish(k, (*position, first), (softmax.sums + first).load(lanes) * factor, existing)

    def _finish_scores(
        self, k: KernelCode, scores: Pointer, position: list[Value], first: Value, count: Value
    ) -> Value:
        """Scale and mask a block of scores in place, fill its last vector with -inf, and give the greatest."""
        it = self.whole
        lanes = k.target.lanes
        peak = k.variable(k.constant(-math.inf, FLOAT32.times(lanes)))
        if it.band:
            start, end = it.band.bounds(k, position, first, count)
        with k.blocks(0, count, lanes) as (key, present):
            mask = None
            if it.mask:
                mask = it.mask.at(k, *position, first + key).load(lanes, k.stride(it.mask.strides[3]), present)
            if it.band and mask is not None:
                view = it.band.outside
                outside = view.at(k, *position, first + key).load(lanes, k.stride(view.strides[3]), present)
                places = (k.lane_numbers(lanes) + key).to(INT32)
                mask = select((places >= start) & (places < end), mask, outside)
            score = it.masked((scores + key).load(lanes), mask)
            score = select(first_lanes(present, lanes), score, -math.inf)
            (scores + key).store(score)
            peak.set(maximum(peak, score))
        return peak.get().folded(maximum)


class _Softmax:
    """One query's. Its memory has the greatest score in every lane, a total weight for each lane, and `size` sums."""

    def __init__(self, memory: Pointer, size: int) -> None:
        self.lanes = memory.code.target.lanes
        self.vectors = self.size_for(size, self.lanes) // self.lanes
        self.memory = memory
        self.totals = self.memory + self.lanes
        self.sums = self.totals + self.lanes

    @staticmethod
    def size_for(size: int, lanes: int) -> int:
        return 2 * lanes + size + -size % lanes

    def begin(self) -> None:
        self.memory.store(self.memory.code.constant(-math.inf, FLOAT32.times(self.lanes)))
        _update(self.totals, (self.vectors - 1) * self.lanes, lambda old: old.like(0))

    def add(self, scores: Pointer, count: Value, block_peak: Value) -> None:
        """Turn `count` scores into weights, and rescale what earlier blocks summed."""
        k = scores.code
        earlier = self.memory.load()
        peak = maximum(earlier, block_peak)
        shift = shift_for(peak)
        decay = exp_of_negative(earlier - shift)
        self.memory.store(peak.broadcast(self.lanes))
        _update(self.totals, (self.vectors - 1) * self.lanes, lambda sums: sums * decay)
        totals = k.variable(self.totals.load(self.lanes))
        with k.loop(0, count, self.lanes) as key:
            weights = exp_of_negative((scores + key).load(self.lanes) - shift)
            (scores + key).store(weights)
            totals += weights
        self.totals.store(totals)


def _update(numbers: Pointer, count: Index, change: Callable[[Value], Value]) -> None:
    """Change `count` numbers in place, and the rest of their last vector."""
    k = numbers.code
    with k.loop(0, count, k.target.lanes) as first:
        (numbers + first).store(change((numbers + first).load(k.target.lanes)))


def _sharing_queries(site: Site) -> Dim:
    """How many queries there are for each head of keys."""
    query, key, *_ = site.operands
    return query.shape[2] * (query.shape[1] // key.shape[1])


def _most_thin_queries(site: Site) -> int:
    query, key, value, *_ = site.operands
    most = site.target.panel_width // 2 if 1 in key.strides[2:] and 1 in value.strides[2:] else 0
    group = query.shape[1] // key.shape[1]
    # The two kernels round differently, and bytes magnify that. A short sentence must not change by being padded.
    return min(most, group) if site.options.precision == "int8" and isinstance(group, int) else most


def _describe(site: Site) -> list[Description]:
    query, key, value, *masks = site.operands
    batch, heads, queries, size = query.shape
    keys = key.shape[2]
    views = [it.broadcast_to((batch, heads, queries, keys)).view for it in masks]
    most_thin = _most_thin_queries(site)
    attention = Attention(
        batch=batch,
        heads=heads,
        key_heads=key.shape[1],
        queries=queries,
        keys=keys,
        size=cast("int", size),
        value_size=cast("int", value.shape[3]),
        query=query.view,
        key=key.view,
        value=value.view,
        mask=views[0] if views else None,
        band=Band(*views[1:]) if views[1:] else None,
        scale=cast("float", site.attributes["scale"]),
        causal_offset=cast("Dim | None", site.attributes["causal_offset"]),
        zero_masked_rows=bool(site.attributes["zero_masked_rows"]),
        epilogue=site.epilogue(),
        most_thin_queries=most_thin,
        in_pairs=site.compute_dtype == dtypes.BFLOAT16,
    )
    sharing = _sharing_queries(site)
    if not most_thin or dims.at_most(most_thin + 1, sharing):
        return [attention]
    return [ThinAttention(attention)] if dims.at_most(sharing, most_thin) else [ThinAttention(attention), attention]


def _objection(site: Site) -> str | None:
    query, _, value, *_ = site.operands
    if not all(isinstance(size, int) and size <= LARGEST_HEAD for size in (query.shape[3], value.shape[3])):
        return f"native attention needs heads of a fixed size, up to {LARGEST_HEAD}"
    return not_float32(site)


def _objection_to_pairs(site: Site) -> str | None:
    if reason := why_no_pairs(site.packer.compiler) or _objection(site):
        return reason
    if dims.at_most(_sharing_queries(site), _most_thin_queries(site)):
        return "so few queries gain nothing from bfloat16"
    return None


RECIPE = Recipe(_describe, _objection)
PAIRED_RECIPE = Recipe(_describe, _objection_to_pairs)
