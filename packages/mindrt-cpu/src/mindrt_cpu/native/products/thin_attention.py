"""Attention for a few queries, as in a step of decoding, and the choice between the two kernels of attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from mindrt.backend import Dim, dims
from mindrt_cpu.native.codegen import (
    FLOAT32,
    INT32,
    Index,
    Pointer,
    Value,
    first_lanes,
    maximum,
    select,
)
from mindrt_cpu.native.codegen.elementary import exp_of_negative
from mindrt_cpu.native.products.attention import LARGEST_HEAD, Attention, Band
from mindrt_cpu.native.products.panels import copy_rows
from mindrt_cpu.native.products.product import not_float32
from mindrt_cpu.native.products.rowwise import multiply_row
from mindrt_cpu.native.products.tile import Rows
from mindrt_cpu.native.program import Description, KernelCode
from mindrt_cpu.native.site import Recipe, Site

_BLOCK_KEYS = 512


@dataclass(frozen=True)
class ThinAttention:
    """One query a chunk, with its keys in the lanes."""

    whole: Attention

    def emit(self, k: KernelCode) -> None:
        it, lanes = self.whole, k.target.lanes
        queries = select(it.is_thin(k), k.size(it.queries), 0)
        position = batch, head, query = k.split(k.size(it.batch), k.size(it.heads), queries)
        source = Rows(it.query.at(k, *position), 0, k.stride(it.query.strides[3]))
        row = copy_rows(k.scratch(FLOAT32, LARGEST_HEAD), 0, source, 1, it.size).start
        scores, results = k.scratch(FLOAT32, _BLOCK_KEYS), k.scratch(FLOAT32, LARGEST_HEAD)
        zeros = k.constant(0, FLOAT32.times(lanes))
        peak, total = k.variable(k.constant(-math.inf, FLOAT32)), k.variable(zeros)
        _update(results, it.value_size, lambda _: zeros)
        with k.blocks(0, it.visible_keys(k, query), _BLOCK_KEYS) as (first, count):
            keys, values = (view.at(k, batch, head // it.group(k), first) for view in (it.key, it.value))
            _update(scores, count, lambda _: zeros)
            multiply_row(
                scores, row, keys, (k.stride(it.key.strides[3]), k.stride(it.key.strides[2])), (it.size, count)
            )
            greatest = maximum(peak, self._finish_scores(k, scores, position, first, count))
            shift = select(greatest.equals(-math.inf), 0, greatest)
            decay = exp_of_negative(peak - shift)
            _update(results, it.value_size, lambda sums: sums * decay)
            total.set(total * decay)
            peak.set(greatest)
            with k.loop(0, count, lanes) as key:
                (scores + key).store(weights := exp_of_negative((scores + key).load(lanes) - shift))
                total += weights
            down, across = map(k.stride, it.value.strides[2:])
            multiply_row(results, scores, values, (down, across), (count, it.value_size))
        divisor = total.get().folded(Value.__add__)
        factor = select((k.size(it.keys).equals(0) | it.zero_masked_rows) & divisor.equals(0), 0, 1 / divisor)
        with k.blocks(0, k.index(it.value_size), lanes) as (first, count):
            existing = None if it.value_size % lanes == 0 else count
            it.epilogue.finish(k, (*position, first), (results + first).load(lanes) * factor, existing)

    def _finish_scores(
        self, k: KernelCode, scores: Pointer, position: list[Value], first: Value, count: Value
    ) -> Value:
        """Scale and mask a block of scores in place, fill its last vector with -inf, and give the greatest."""
        it, lanes = self.whole, k.target.lanes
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


def _update(numbers: Pointer, count: Index, change: Callable[[Value], Value]) -> None:
    """Change `count` numbers in place, and the rest of their last vector."""
    k = numbers.code
    with k.loop(0, count, k.target.lanes) as first:
        (numbers + first).store(change((numbers + first).load(k.target.lanes)))


def _describe(site: Site) -> list[Description]:
    query, key, value, *masks = site.operands
    batch, heads, queries, size = query.shape
    keys, attributes = key.shape[2], site.attributes
    views = [it.broadcast_to((batch, heads, queries, keys)).view for it in masks]
    attention = Attention(
        batch,
        heads,
        key.shape[1],
        queries,
        keys,
        cast("int", size),
        cast("int", value.shape[3]),
        query.view,
        key.view,
        value.view,
        views[0] if views else None,
        Band(*views[1:]) if views[1:] else None,
        cast("float", attributes["scale"]),
        cast("Dim | None", attributes["causal_offset"]),
        bool(attributes["zero_masked_rows"]),
        site.epilogue(),
        most_thin := site.target.panel_width // 2 if 1 in key.strides[2:] and 1 in value.strides[2:] else 0,
    )
    sharing = queries * (heads // key.shape[1])
    if not most_thin or dims.at_most(most_thin + 1, sharing):
        return [attention]
    return [ThinAttention(attention)] if dims.at_most(sharing, most_thin) else [ThinAttention(attention), attention]


def _objection(site: Site) -> str | None:
    query, _, value, *_ = site.operands
    if not all(isinstance(size, int) and size <= LARGEST_HEAD for size in (query.shape[3], value.shape[3])):
        return f"native attention needs heads of a fixed size, up to {LARGEST_HEAD}"
    return not_float32(site)


RECIPE = Recipe(_describe, _objection)
