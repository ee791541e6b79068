"""Attention as one kernel, in memory that does not grow with the number of keys.

It works transposed, with one query in each lane of a panel: scores are `keys @ queries.T`, and results
`values.T @ weights`. So keys and values are left operands, which the tile reads where they lie; the scores come out as
the panel that the second product needs; and softmax runs down the lanes without ever combining them.

The query heads that share a head of keys also share the lanes, so one token's step reads each key once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mindrt.backend import Dim
from mindrt_cpu.native.codegen import (
    BOOL,
    CACHE_LINE,
    FLOAT32,
    INT32,
    INT64,
    Index,
    Pointer,
    Value,
    ceil_divide,
    clamp,
    maximum,
    minimum,
    multiply_add,
    select,
)
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.products import pairs
from mindrt_cpu.native.products.attention_factors import FloatFactors, PairedFactors
from mindrt_cpu.native.products.panels import gather_panel
from mindrt_cpu.native.products.running_softmax import PartialSoftmaxes, RunningSoftmax
from mindrt_cpu.native.products.tile import Rows
from mindrt_cpu.native.program import KernelCode, View
from mindrt_cpu.native.segments import merged_segments, one_segment

LARGEST_HEAD = 512
"""The most elements in a query, key or value, so that a block of each fits the scratch."""
_BLOCK_KEYS = 132
_MOST_PANELS = 8
_CHUNKS_PER_THREAD = 6
_CHECKPOINT_KEYS = 1024
_LEAST_SEGMENT = 2048
"""Keys."""
_PREFETCHED = 64
_HIDING = -1e30
"""A mask this low leaves a key no weight. Exporters use the lowest float for that as often as -inf."""


@dataclass(frozen=True)
class Band:
    """The rest of `banded_attention`'s mask, as views `[batch, heads, queries, keys]`."""

    outside: View
    starts: View
    ends: View

    def bounds(self, k: KernelCode, position: Sequence[Value], first: Value, count: Value) -> list[Value]:
        """Where one query's band starts and ends, among the `count` keys from `first`."""
        found = (view.at(k, *position).load() for view in (self.starts, self.ends))
        return [(clamp(bound, first, first + count) - first).to(INT32) for bound in found]


@dataclass(frozen=True)
class Attention:
    """`attention` on views `[batch, heads, length, size]`. The mask's is `[batch, heads, queries, keys]`."""

    batch: Dim
    heads: Dim
    key_heads: Dim
    queries: Dim
    keys: Dim
    size: int
    value_size: int
    query: View
    key: View
    value: View
    mask: View | None
    band: Band | None
    """If there is one, `mask` holds within it."""
    scale: float
    causal_offset: Dim | None
    zero_masked_rows: bool
    epilogue: Epilogue
    most_thin_queries: int
    """Up to so many queries for each head of keys would leave most lanes empty, and are left to `ThinAttention`."""
    in_pairs: bool = False
    """Whether both products round their factors to bfloat16."""

    @property
    def note(self) -> str:
        return pairs.NOTE if self.in_pairs else ""

    def group(self, k: KernelCode) -> Value:
        return k.size(self.heads) // maximum(k.size(self.key_heads), 1)

    def is_thin(self, k: KernelCode) -> Value:
        return k.size(self.queries) * self.group(k) <= self.most_thin_queries

    def emit(self, k: KernelCode) -> None:
        width = k.target.panel_width
        chunk, partials = self._split(k)
        factors = (PairedFactors if self.in_pairs else FloatFactors)(_BLOCK_KEYS)
        queries = k.scratch(FLOAT32, _MOST_PANELS * width * self.size)
        states = k.scratch(FLOAT32, _MOST_PANELS * width * (self.value_size + 2))
        scores, masks = (k.scratch(FLOAT32, (_BLOCK_KEYS + 1) * width) for _ in range(2))

        @contextmanager
        def each_panel() -> Iterator[tuple[_Lanes, Pointer, RunningSoftmax]]:
            with k.blocks(0, chunk.count, width) as (first, count):
                softmax = RunningSoftmax(states + first * (self.value_size + 2), self.value_size)
                yield replace(chunk, first=chunk.first + first, count=count), queries + first * self.size, softmax

        with each_panel() as (lanes, panel, softmax):
            lanes.gather(panel, self.query, k.index(0), k.index(self.size))
            factors.prepare_queries(panel, self.size)
            softmax.begin()
        # All the panels take a block of keys in turn, so it is fetched once.
        start, stop = partials.bounds
        all_keys = minimum(self.visible_keys(k, chunk.query(chunk.count - 1)), stop)
        with k.blocks(start, all_keys, _BLOCK_KEYS) as (first, most):
            k.checkpoint_every(_CHECKPOINT_KEYS, first, _BLOCK_KEYS)
            keys = factors.keys(k, chunk.rows(self.key, first), most, self.size)
            values = factors.transposed_values(k, chunk.rows(self.value, first), most, self.value_size)
            with each_panel() as (lanes, panel, softmax):
                count = clamp(self.visible_keys(k, lanes.query(lanes.count - 1)) - first, 0, most)
                is_first = lanes.first.equals(chunk.first)
                if self.mask and self.band:
                    self._fetch_band(k, self.mask, self.band, masks, lanes, first, most, is_first)
                elif self.mask:
                    self._fetch_mask(k, self.mask, masks, lanes, first, most, is_first)
                with k.when(self._has_weight(k, masks, count, softmax.peak)):
                    factors.multiply(scores, keys, panel, (count, self.size), accumulate=0)
                    peak = self._finish_scores(k, scores, masks, lanes, first, count)
                    prefetch = self._prefetcher(k, chunk, lanes, first, all_keys)
                    softmax.add(scores, count, peak, keep=factors.keep_weights, meanwhile=prefetch)
                    factors.multiply(softmax.sums, values, scores, (self.value_size, count), accumulate=1)
        with each_panel() as (lanes, _, softmax):
            partials.exchange(softmax)
            # Without any key the formula's sum is empty, and so zero.
            softmax.normalise(zero_if_hidden=k.size(self.keys).equals(0) | self.zero_masked_rows)
            self._deliver(k, softmax.sums, lanes)

    def _split(self, k: KernelCode) -> tuple[_Lanes, PartialSoftmaxes]:
        """A chunk is a few panels of queries that share a head of keys: as many as leave each thread several chunks.

        Where panels are few and keys many, it is one panel and a segment of the keys.
        """
        width = k.target.panel_width
        group = self.group(k)
        total_lanes = select(self.is_thin(k), 0, k.size(self.queries) * group)
        panels = ceil_divide(total_lanes, width)
        heads = k.size(self.batch) * k.size(self.key_heads)
        # Keys under a finite mask are skipped only once a better one has been seen, which a later segment has not.
        if self.mask and self.mask.element != BOOL:
            segments = one_segment(k, k.size(self.keys))
        else:
            segments = merged_segments(k, panels * heads, k.size(self.keys), _LEAST_SEGMENT, multiple=_BLOCK_KEYS)
        most_panels = select(segments.is_shared, 1, _MOST_PANELS)
        blocks = ceil_divide(panels, clamp(panels * heads // (k.threads * _CHUNKS_PER_THREAD), 1, most_panels))
        segment, batch, key_head, block = k.split(segments.chunks, k.size(self.batch), k.size(self.key_heads), blocks)
        start, stop = (minimum(panels * it // blocks * width, total_lanes) for it in (block, block + 1))
        number = (batch * k.size(self.key_heads) + key_head) * blocks + block
        return _Lanes(k, batch, key_head, group, start, stop - start), PartialSoftmaxes(k, segments, number, segment)

    def _prefetcher(
        self, k: KernelCode, chunk: _Lanes, lanes: _Lanes, first: Value, all_keys: Value
    ) -> Callable[[Value], None]:
        """Asks for a panel's share of the next keys, or else of the next head.

        Too many requests at once are dropped, so it is called for each pair of keys in the present block.
        """
        is_last = first + _BLOCK_KEYS >= all_keys
        head = chunk.key_head + is_last.to(INT64)
        upcoming = select(is_last, 0, first + _BLOCK_KEYS)
        panels = ceil_divide(chunk.count, k.target.panel_width)
        turn = (lanes.first - chunk.first) // k.target.panel_width

        def fetch(view: View, size: int, *position: Index) -> None:
            for offset in range(0, min(size, _PREFETCHED), CACHE_LINE // view.element.itemsize):
                (view.at(k, chunk.batch, *position) + offset).prefetch(level=2)

        def prefetch(step: Value) -> None:
            with k.when((key := step * panels + turn) < _BLOCK_KEYS):
                fetch(self.key, self.size, head, upcoming + key)
                fetch(self.value, self.value_size, head, upcoming + key)
            lane = step - _BLOCK_KEYS // 4
            with k.when(is_last & (lane >= 0) & (lane < lanes.count)):
                fetch(self.query, self.size, lanes.head(lane) + lanes.group, lanes.query(lane))
                for column in range(0, min(self.value_size, _PREFETCHED), k.target.panel_width):
                    self.epilogue.prefetch(k, (chunk.batch, lanes.head(lane), lanes.query(lane), k.index(column)))

        return prefetch

    def visible_keys(self, k: KernelCode, query: Value) -> Value:
        keys = k.size(self.keys)
        return keys if self.causal_offset is None else clamp(query + k.size(self.causal_offset) + 1, 0, keys)

    def masked(self, scores: Value, mask: Value | None) -> Value:
        """Scaled scores under the mask's elements, which may have become floats on their way."""
        if self.mask is None or mask is None:
            return scores * self.scale
        if self.mask.element == BOOL:
            return select(mask.to(BOOL), scores * self.scale, -math.inf)
        return multiply_add(scores, self.scale, mask)

    def _fetch_mask(
        self, k: KernelCode, mask: View, panel: Pointer, lanes: _Lanes, first: Value, count: Value, is_first: Value
    ) -> None:
        """Lay a block of the mask out like the scores. One that all lanes share serves the chunk's later panels too."""
        width = k.target.panel_width
        _, by_head, by_query, by_key = map(k.size, mask.strides)
        with k.when((by_head.equals(0) | lanes.group.equals(1)) & by_query.equals(0)):
            shared = mask.at(k, lanes.batch, lanes.head(k.index(0)), 0, first)
            with k.when(is_first), k.loop(0, count) as key:
                (panel + key * width).store(shared[key * by_key].to(FLOAT32).broadcast(width))
        with k.otherwise():
            lanes.gather(panel, mask, first, count)

    def _fetch_band(
        self,
        k: KernelCode,
        mask: View,
        band: Band,
        panel: Pointer,
        lanes: _Lanes,
        first: Value,
        count: Value,
        is_first: Value,
    ) -> None:
        """As `_fetch_mask`, choosing for each lane and key between the two masks."""
        width = k.target.panel_width
        inside, outside = (k.scratch(FLOAT32, (_BLOCK_KEYS + 1) * width) for _ in range(2))
        self._fetch_mask(k, mask, inside, lanes, first, count, is_first)
        self._fetch_mask(k, band.outside, outside, lanes, first, count, is_first)
        starts, ends = (k.stack(INT32, width) for _ in range(2))
        with k.loop(0, width) as lane:
            present = minimum(lane, lanes.count - 1)
            position = (lanes.batch, lanes.head(present), lanes.query(present))
            starts[lane], ends[lane] = band.bounds(k, position, first, count)
        start = starts.load(width)
        end = ends.load(width)
        with k.loop(0, count) as key:
            within = (start <= key.to(INT32)) & (end > key.to(INT32))
            row = key * width
            (panel + row).store(select(within, (inside + row).load(width), (outside + row).load(width)))

    def _has_weight(self, k: KernelCode, masks: Pointer, count: Value, peak: Value) -> Value:
        """False for a block that is hidden from all the queries, as much of a causal mask is.

        A finite mask hides keys only from a query that has seen a better one.
        """
        if self.mask is None:
            return count > 0
        width = k.target.panel_width
        hidden = 0 if self.mask.element == BOOL else select(peak > _HIDING / 2, peak.like(_HIDING), -math.inf)
        matters = k.variable(k.constant(False, BOOL))
        key = k.variable(0)
        with k.loop_while(lambda: ~matters & (key < count)):
            matters.set((~((masks + key * width).load(width) <= hidden)).any())
            key += 1
        return matters.get()

    def _finish_scores(
        self, k: KernelCode, scores: Pointer, masks: Pointer, lanes: _Lanes, first: Value, count: Value
    ) -> Value:
        """Scale and mask a block of scores in place, and give each lane's greatest."""
        width = k.target.panel_width
        peak = k.variable(k.constant(-math.inf, FLOAT32.times(width)))
        if self.causal_offset is not None:
            visible = k.stack(INT32, width)
            with k.loop(0, width) as lane:
                visible[lane] = clamp(self.visible_keys(k, lanes.query(lane)) - first, 0, count).to(INT32)
        with k.loop(0, count) as key:
            score = self.masked((scores + key * width).load(width), (masks + key * width).load(width))
            if self.causal_offset is not None:
                score = select(visible.load(width) > key.to(INT32), score, -math.inf)
            (scores + key * width).store(score)
            peak.set(maximum(peak, score))
        return peak.get()

    def _deliver(self, k: KernelCode, results: Pointer, lanes: _Lanes) -> None:
        """Turn the results back into one row for each query, a square at a time."""
        width = k.target.panel_width
        square = k.scratch(FLOAT32, width * width)
        with k.blocks(0, k.index(self.value_size), width) as (first, count):
            existing = None if self.value_size % width == 0 else count
            gather_panel(square, results + first * width, lambda row: row * width, count, 1, width)
            with k.loop(0, lanes.count) as lane:
                position = (lanes.batch, lanes.head(lane), lanes.query(lane), first)
                self.epilogue.finish(k, position, (square + lane * width).load(width), existing)


@dataclass(frozen=True, eq=False)
class _Lanes:
    """A chunk's or a panel's `count` pairs of a query and one of a group's heads, from pair number `first`."""

    k: KernelCode
    batch: Value
    key_head: Value
    group: Value
    first: Value
    count: Value

    def query(self, lane: Value) -> Value:
        return (self.first + lane) // self.group

    def head(self, lane: Value) -> Value:
        return self.key_head * self.group + (self.first + lane) % self.group

    def rows(self, view: View, first: Value) -> Rows:
        """The keys or the values of the lanes' head, from number `first` on."""
        return Rows(view.at(self.k, self.batch, self.key_head, first), *map(self.k.stride, view.strides[2:]))

    def gather(self, panel: Pointer, view: View, start: Value, length: Value) -> None:
        """Fill a panel with each lane's row of `view`, from element `start` on."""
        _, by_head, by_query, along = map(self.k.stride, view.strides)
        origin = view.at(self.k, self.batch, 0, 0, start)
        gather_panel(
            panel, origin, lambda j: self.head(j) * by_head + self.query(j) * by_query, self.count, along, length
        )
