"""Ensembles of trees, as tables that eight walks go down side by side.

A processor guesses a tree's branches wrongly about half the time. So a step here is arithmetic, `first child + (value >
threshold)`, and the eight walks hide each other's waits for memory. They are eight rows in one tree, or many trees for
one row where rows are few. Values and thresholds are integers that sort as the floats do, which makes a step four
loads, a comparison and an addition, and turns a missing value into the least or the greatest of all.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import cast

import numpy as np

from mindrt.backend import Array, Dim, dtypes
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import (
    BOOL,
    CACHE_LINE,
    FLOAT64,
    INT32,
    INT64,
    TYPES,
    UINT8,
    UINT32,
    Index,
    Pointer,
    Value,
    ceil_divide,
    clamp,
    minimum,
    select,
    vector_of,
)
from mindrt_cpu.native.loops.arithmetic import ELEMENTWISE
from mindrt_cpu.native.program import ConstantBuffer, Description, KernelCode, Passed, View
from mindrt_cpu.native.site import Recipe, Site
from mindrt_cpu.runtime.pool import SCRATCH_BYTES

_WALKS = 8
"""As many as x86-64 has registers for. So many rows are a group."""
_FEW_ROWS = 4
"""Up to this, a group would be mostly empty."""
_TREES_AT_ONCE = 32
"""For one of few rows. Each node is then read once, from a far cache, so more waits are worth more than registers."""
_MOST_GROUPS = 256
"""In a chunk, which takes all its rows through one tree before the next, while that tree is in the cache."""
_LINES_AHEAD = 8
"""Cache lines of the next tree that are fetched with each group."""
_CHUNK_STEPS = 1 << 15
"""Some 10 microseconds: less is not worth waking another thread for."""
_CHECKPOINT_STEPS = 1 << 22
_ROOM = SCRATCH_BYTES // 4
"""Bytes for a chunk's values, and as many for its totals."""
_MOST_LANES = 8
_MOST_NODES = 1 << 27
"""A word's position must fit 31 bits."""


class _Word(IntEnum):
    """Two siblings share 8 words, in which each field of the right one follows that of the left."""

    THRESHOLD = 0
    COLUMN = 2
    """Where its value lies among a group's. It is 0 only for a leaf."""
    CHILD = 4
    """The position of its left child. A leaf has its own, and a threshold that nothing exceeds."""
    LEAF = 6


_PAIR_WORDS = 8


@dataclass(frozen=True)
class Forest:
    rows: Dim
    x: View
    result: View
    nodes: ConstantBuffer
    """The roots come first, in pairs like siblings."""
    columns: ConstantBuffer
    """For each kind of value that branches test, its feature and what stands for NaN."""
    votes: ConstantBuffer
    first_targets: ConstantBuffer | None
    """None where each leaf votes for all the targets."""
    trees: Dim
    tree_bytes: Dim
    """Of an average tree's nodes."""
    depth: Dim
    column_count: Dim
    targets: Dim
    width: Dim
    """Of a leaf's votes, in whole vectors."""
    pitch: Dim
    """Of a row's totals, with room for the last vector."""
    groups: Dim
    """The most that a chunk has room for."""
    lanes: int
    combine: op.Tally

    def emit(self, k: KernelCode) -> None:
        rows, trees, pitch = k.size(self.rows), k.size(self.trees), k.size(self.pitch)
        tree_steps = k.size(self.depth) + k.size(self.width)
        least = ceil_divide(k.index(_CHUNK_STEPS // _WALKS), trees * tree_steps)
        shared_out = ceil_divide(rows, 4 * _WALKS * k.threads)
        height = _WALKS * clamp(shared_out, least, k.size(self.groups))
        (chunk,) = k.split(ceil_divide(rows, height))
        first = chunk * height
        count = minimum(rows - first, height)
        values = k.scratch(self.nodes.element, _ROOM // self.nodes.element.itemsize)
        totals = k.scratch(FLOAT64, _ROOM // FLOAT64.itemsize)
        group_words = _WALKS * (k.size(self.column_count) + 1)
        self._read_rows(k, first, count, values, group_words)
        with k.loop(0, ceil_divide(count, _WALKS) * _WALKS * pitch) as place:
            totals[place] = op.no_votes(self.combine, dtypes.FLOAT64)
        done = k.variable(0)
        with k.when(count <= _FEW_ROWS), k.loop(0, count) as row, k.loop(0, trees, _TREES_AT_ONCE) as tree:
            k.checkpoint_every(_CHECKPOINT_STEPS, done, _TREES_AT_ONCE * tree_steps)
            done += _TREES_AT_ONCE * tree_steps
            roots = [k.index(_root(tree)) + _root(walk) for walk in range(_TREES_AT_ONCE)]
            self._vote(k, self._walk(k, roots, [values + row] * len(roots)), [totals + row * pitch] * len(roots))
        with k.otherwise(), k.loop(0, trees) as tree:
            k.checkpoint_every(_CHECKPOINT_STEPS, done, count * tree_steps)
            done += count * tree_steps
            with k.loop(0, ceil_divide(count, _WALKS)) as group:
                self._fetch_part(k, tree + 1, group)
                own = [values + group * group_words + walk for walk in range(_WALKS)]
                reached = self._walk(k, [_root(tree)] * _WALKS, own)
                self._vote(k, reached, [totals + (group * _WALKS + walk) * pitch for walk in range(_WALKS)])
        with k.loop(0, count) as row, k.loop(0, k.size(self.targets)) as target:
            self.result.at(k, first + row)[target] = totals[row * pitch + target].to(self.result.element)

    def _read_rows(self, k: KernelCode, first: Value, count: Value, values: Pointer, group_words: Value) -> None:
        """Each group's values by column, as integers. A group that is not full repeats its last row."""
        columns, word = k.memory(self.columns), self.nodes.element
        with k.loop(0, ceil_divide(count, _WALKS)) as group:
            rows = [self.x.at(k, first + minimum(group * _WALKS + walk, count - 1)) for walk in range(_WALKS)]
            own = values + group * group_words
            own.store(k.constant(0, word.times(_WALKS)))
            with k.loop(0, k.size(self.column_count)) as column:
                floats = vector_of([row[columns[2 * column].to(INT64)] for row in rows])
                bits = floats.view(word)
                ordered = select(bits < 0, -(bits & word.limits[1]), bits)
                (own + _WALKS * (column + 1)).store(select(floats.differs(floats), columns[2 * column + 1], ordered))

    def _fetch_part(self, k: KernelCode, tree: Value, part: Value) -> None:
        """Exporters list a tree's branches together, and walks would meet their lines in no order."""
        offset = part * (_LINES_AHEAD * CACHE_LINE)
        with k.when(offset < k.size(self.tree_bytes)):
            nodes = k.memory(self.nodes)
            start = (nodes + _unsigned((nodes + _root(tree))[_Word.CHILD])).cast(UINT8) + offset
            for line in range(_LINES_AHEAD):
                (start + line * CACHE_LINE).prefetch(level=2)

    def _walk(self, k: KernelCode, roots: Sequence[Index], values: Sequence[Pointer]) -> list[Value]:
        """The numbers of the leaves that are reached. A walk that has ended stays where it is."""
        nodes = k.memory(self.nodes)
        positions = [k.variable(root) for root in roots]
        steps_left = k.variable(k.size(self.depth))
        goes_on = k.variable(k.constant(True, BOOL))
        with k.loop_while(goes_on.get):
            columns = []
            for position, own in zip(positions, values, strict=True):
                node = nodes + position.get()
                columns.append(_unsigned(node[_Word.COLUMN]))
                goes_right = own[columns[-1]] > node[_Word.THRESHOLD]
                position.set(_unsigned(node[_Word.CHILD]) + goes_right.to(INT64))
            steps_left += -1
            goes_on.set((steps_left > 0) & functools.reduce(Value.__or__, columns).differs(0))
        return [_unsigned((nodes + position.get())[_Word.LEAF]) for position in positions]

    def _vote(self, k: KernelCode, leaves: Sequence[Value], totals: Sequence[Pointer]) -> None:
        combine, width = ELEMENTWISE[getattr(op, self.combine)], k.size(self.width)
        with k.loop(0, width, self.lanes) as target:
            for leaf, total in zip(leaves, totals, strict=True):
                place = total + target
                if self.first_targets:
                    place += _unsigned(k.memory(self.first_targets)[leaf])
                votes = (k.memory(self.votes) + leaf * width + target).load(self.lanes)
                place.store(combine(place.load(self.lanes), votes.to(FLOAT64)))


def _root(tree: Index) -> Index:
    return (tree >> 1) * _PAIR_WORDS + (tree & 1)


def _unsigned(word: Value) -> Value:
    return word if word.type == INT64 else word.to(UINT32).to(INT64)


def _ordered(floats: Array) -> Array:
    """As `Forest._read_rows` makes them. NaN is below -inf, and above a missing value that goes left."""
    bits = np.ascontiguousarray(floats).view(f"i{floats.itemsize}")
    limits = np.iinfo(bits.dtype)
    return np.where(np.isnan(floats), limits.min + 1, np.where(bits < 0, -(bits & limits.max), bits))


def _pack_nodes(roots: Array, columns: Array, thresholds: Array, children: Array) -> Array:
    """A pair for each two roots, and then one for each branch's children. A shared child is in several."""
    places = np.concatenate([roots.reshape(-1, 2), children])
    is_leaf, branches = places < 0, np.maximum(places, 0)
    own = np.arange(len(places))[:, None] * _PAIR_WORDS + np.arange(2)
    nodes = np.empty((len(places), _PAIR_WORDS), thresholds.dtype)
    for word, of_leaf, of_branch in (
        (_Word.THRESHOLD, np.iinfo(nodes.dtype).max, thresholds[branches]),
        (_Word.COLUMN, 0, _WALKS * (columns[branches] + 1)),
        (_Word.CHILD, own, _PAIR_WORDS * (len(roots) // 2 + branches)),
        (_Word.LEAF, -1 - places, 0),
    ):
        nodes[:, word : word + 2] = np.where(is_leaf, of_leaf, of_branch)
    return nodes


def _kinds(site: Site) -> Array:
    """For each branch, its feature and where a missing value goes, as one number."""
    return 2 * site.operands[2].constant().astype(np.int64) + site.operands[4].constant()


def _vectors(site: Site) -> tuple[int, int, int]:
    """The lanes of a vector of votes, a leaf's votes in whole vectors, and the room for a row's totals."""
    width, targets = cast("tuple[int, int]", (site.operands[7].shape[1], site.attributes["targets"]))
    lanes = min(1 << (width - 1).bit_length(), _MOST_LANES)
    padding = -width % lanes
    return lanes, width + padding, targets + padding


def _groups(site: Site, columns: int) -> int:
    row_bytes = max((columns + 1) * site.operands[0].dtype.itemsize, _vectors(site)[2] * FLOAT64.itemsize)
    return min(_ROOM // (_WALKS * row_bytes), _MOST_GROUPS)


def _describe(site: Site) -> list[Description]:
    x, *tables = site.operands
    roots, _, thresholds, _, children, first_targets, votes = (table.constant() for table in tables)
    combine, targets = cast("tuple[op.Tally, int]", (site.attributes["combine"], site.attributes["targets"]))
    lanes, width, pitch = _vectors(site)
    # One more leaf, which has no votes, makes up the trees to a multiple of those walked at once.
    padded_roots = np.pad(roots, (0, -len(roots) % _TREES_AT_ONCE), constant_values=-1 - len(votes))
    padded_votes = np.pad(votes, ((0, 1), (0, width - votes.shape[1])), constant_values=op.no_votes(combine, x.dtype))
    kinds, columns = np.unique(_kinds(site), return_inverse=True)
    nodes = _pack_nodes(padded_roots, columns, _ordered(thresholds), children)
    limits, word = np.iinfo(nodes.dtype), TYPES[nodes.dtype.name]
    described = np.stack([kinds >> 1, np.where(kinds & 1, limits.min, limits.max)], axis=1).astype(nodes.dtype)
    forest = Forest(
        rows=x.shape[0],
        x=x.view,
        result=site.output(0),
        nodes=ConstantBuffer(nodes, word),
        columns=ConstantBuffer(described, word),
        votes=ConstantBuffer(padded_votes, x.view.element),
        first_targets=ConstantBuffer(np.pad(first_targets, (0, 1)), INT32) if first_targets.any() else None,
        trees=Passed(len(roots)),
        tree_bytes=Passed(nodes.nbytes // max(len(roots), 1)),
        depth=Passed(cast("int", site.attributes["depth"])),
        column_count=Passed(len(kinds)),
        targets=targets,
        width=width,
        pitch=pitch,
        groups=Passed(_groups(site, len(kinds))),
        lanes=lanes,
        combine=combine,
    )
    return [forest]


def _objection(site: Site) -> str | None:
    if not all(table.is_constant for table in site.operands[1:]):
        return "native code needs constant trees"
    if len(kinds := _kinds(site)) + len(site.operands[1].constant()) > _MOST_NODES:
        return "the trees are too large for native code"
    if not _groups(site, len(np.unique(kinds))):
        return "the trees have too many features or targets for native code"
    return site.not_row_major()


RECIPE = Recipe(_describe, _objection)
