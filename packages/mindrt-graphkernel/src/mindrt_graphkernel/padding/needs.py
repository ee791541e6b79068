"""Finds the tensors of which only the real tokens matter, going back from a graph's outputs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from mindrt.backend import Fusion, Graph, Node, PassContext, Value, dims, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.padding.axes import broadcasts, is_whole
from mindrt_graphkernel.padding.places import Place, Places, Source
from mindrt_graphkernel.padding.ranges import Facts, Range, Ranges, hull
from mindrt_graphkernel.padding.regions import ATTENTIONS
from mindrt_graphkernel.rewrites.positions import linear

_SURE_GAP = 1e8
"""A key whose mask is so far below that of a real one gets no weight, as the rewrites of attention take it too."""
_USUAL_GAP = 5e3
"""Enough for any trained model, and for the -10000 of older exports. Only the user's word makes it a padding mask."""


class Obstacle(NamedTuple):
    """Why the padded rows of a tensor are needed."""

    node: Node | None
    """None for an output of the graph."""
    reason: str


_OUTPUT = Obstacle(None, "has a result for every position")


class Needs:
    """A tensor with an entry in `obstacles` is needed in full. Any other's padded rows may be anything finite."""

    def __init__(self, graph: Graph, places: Places, context: PassContext, *, is_asked: bool) -> None:
        """`is_asked` says that the outputs are not wanted at the padding."""
        self._places = places
        self.ranges = Ranges(places, context.folder)
        self.is_asked = is_asked
        self.obstacles: dict[Value, Obstacle] = {
            it: _OUTPUT for it in graph.outputs if not (is_asked and places.get(it))
        }
        self.rowwise: dict[Node, list[Source]] = {}
        """The nodes that can run on the real tokens alone, and where their inputs have those."""
        self.attentions: dict[Node, bool] = {}
        """Those that give no weight to padded keys, and whether their queries are the real tokens too."""
        self.reads: dict[Node, int] = {}
        """The slices that take one position of each sentence. A negative one counts from the end."""
        for node in reversed(graph.nodes):
            self._visit(node)

    def _visit(self, node: Node) -> None:
        place = self._places.get(node.outputs[0]) if len(node.outputs) == 1 else None
        inherited = self.obstacles.get(node.outputs[0]) if place else None
        obstacle = Obstacle(node, "mixes positions")
        spared: dict[int, Place | None] = {}
        if node.operator in ATTENTIONS:
            if not inherited and not (flaw := self._flaw_of_attention(node, packs_queries=bool(place))):
                self.attentions[node] = bool(place)
                spared = dict.fromkeys(range(0 if place else 1, 3), self._places.at(0, 2))
            else:
                obstacle = inherited or Obstacle(node, flaw)
        elif place and (sources := self._places.follow(node, place)) is not None and _can_gather(node, sources):
            obstacle = inherited or obstacle
            if inherited:
                spared = dict(self._masked_operands(node, place))
            else:
                self.rowwise[node] = sources
                spared = {index: source.place for index, source in enumerate(sources)}
                # Unless the user has said so, an index that is out of range must fail the run in the padding too.
                if node.operator.fusion is Fusion.GATHER and not self.is_asked:
                    del spared[1]
                    obstacle = Obstacle(node, "must check its indices in the padding too")
        elif node.operator is op.strided_slice and (position := self._position_read(node)) is not None:
            self.reads[node] = position
            spared = {0: self._places.get(node.inputs[0])}
        elif node.operator is op.matmul:
            spared = dict(self._pooled_operands(node))
        for index, value in enumerate(node.inputs):
            if not spared.get(index) or spared[index] != self._places.get(value):
                self.obstacles.setdefault(value, obstacle)

    def _masked_operands(self, node: Node, place: Place) -> Iterator[tuple[int, Place | None]]:
        """At most one: that which the mask multiplies by zero, or does not choose."""
        if node.operator not in (op.multiply, op.where):
            return
        sources = self._places.follow(node, place) or []
        for index in (0,) if node.operator is op.where else (0, 1):
            known = self.ranges.of_input(node, index, Facts.padded(place))
            if known and node.operator is op.where and known.point is not None:
                yield (other := 2 if known.point else 1), sources[other].place
            elif known == Range(0, 0):
                yield 1 - index, sources[1 - index].place
                return

    def _pooled_operands(self, product: Node) -> Iterator[tuple[int, Place]]:
        """The side of a product that sums over positions, if the other is zero at the padding."""
        left, right = product.inputs
        first, second = map(self._places.get, product.inputs)
        if not first or not second or (first.length, second.length) != (left.rank - 1, right.rank - 2):
            return
        batches = {None if it.batch is None else it.batch - x.rank for it, x in ((first, left), (second, right))}
        if len(batches) == 1:
            if self.ranges.of(left, Facts.padded(first)) == Range(0, 0):
                yield 1, second
            elif self.ranges.of(right, Facts.padded(second)) == Range(0, 0):
                yield 0, first

    def _position_read(self, cut: Node) -> int | None:
        place, length = self._places.get(cut.inputs[0]), self._places.length
        if (
            not place
            or cut.inputs[0].shape[place.length] != length
            or not dims.at_most(cut.output.shape[place.length], 1)
        ):
            return None
        if place.batch is not None and not is_whole(cut, place.batch):
            return None
        start = cut.dims("starts")[place.length]
        if start == dims.maximum(length - 1, 0):
            return -1
        if isinstance(start, int):
            return start if start == 0 or cut.output.shape[place.length] == 1 else None
        return from_end if isinstance(from_end := start - length, int) and from_end < 0 else None

    def _flaw_of_attention(self, node: Node, packs_queries: bool) -> str:
        """Why it cannot do without the padded keys, or else nothing."""
        places, tokens = self._places, self._places.at(0, 2)
        query, key, value, *masks = node.inputs
        is_own = not packs_queries or places.get(node.output) == tokens
        if not (is_own and all(it.shape[::2] == places.mask.shape for it in (key, value, query)[: 2 + packs_queries])):
            return "does not attend to the mask's positions"
        is_causal = node.attributes["causal_offset"] is not None
        if query.shape[0] != places.batch or (
            is_causal and not (packs_queries and node.attributes["causal_offset"] == 0)
        ):
            return "sees keys by their distance from other positions"

        def lowering(mask: Value, number: int, *, of_own_key: bool = False) -> Range | None:
            numbers = _aligned([(places.at(0, 3), number), *[(tokens, 1)] * packs_queries], mask)
            diagonal = (mask.rank - 2, mask.rank - 1) if of_own_key and mask.rank >= 2 else None
            return _as_bias(self.ranges.of(mask, Facts(numbers, diagonal)), mask)

        hidden = hull([lowering(mask, 0) for mask in masks[:2]]) if masks else None
        if hidden and hidden.high == -math.inf:
            return ""
        # A finite mask hides keys only from a query that sees a better one: any real key, or else its own.
        seen = masks[: 1 if packs_queries and len(masks) == 4 and _holds_own_key(*masks[2:]) else 2]
        visible = hull([lowering(mask, 1, of_own_key=packs_queries) for mask in seen]) if hidden else None
        gap = visible.low - hidden.high if hidden and visible else 0
        if gap >= (_USUAL_GAP if self.is_asked else _SURE_GAP):
            return ""
        return f"lowers padded keys by only {gap:.0f}" if gap > 0 else "is not known to hide the padded keys"


def _can_gather(node: Node, sources: list[Source]) -> bool:
    """Only broadcasting can repeat an input that has the sentences alone, or the positions, for each token."""
    is_partial = any(it.place is None and (it.batch, it.length) != (None, None) for it in sources)
    return all(value.dtype in dtypes.ALL for value in node.inputs) and (broadcasts(node) or not is_partial)


def _aligned(facts: list[tuple[Place, int]], mask: Value) -> tuple[tuple[Place, int], ...]:
    """Facts about the scores, as those about a mask that may have fewer axes, or be the same along some."""
    missing = 4 - mask.rank
    moved = [(Place(it.batch, it.length - missing), number) for it, number in facts if it.batch is None or not missing]
    return tuple((it, number) for it, number in moved if it.length >= 0 and mask.shape[it.length] != 1)


def _as_bias(found: Range | None, mask: Value) -> Range | None:
    return Range(*(0 if it else -math.inf for it in found)) if found and mask.dtype == dtypes.BOOL else found


def _holds_own_key(starts: Value, ends: Value) -> bool:
    """Whether `starts <= query < ends`, for every query."""
    lines = []
    for bounds in (starts, ends):
        if (view := linear(bounds)) is None:
            return False
        steps = [0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True)]
        *others, by_query, _ = (0, 0, *steps)
        if any(step != 0 for step in others):
            return False
        lines.append((view.offset, by_query))
    (first, first_step), (last, last_step) = lines
    return all(dims.at_most(a, b) for a, b in ((first, 0), (first_step, 1), (1, last), (1, last_step)))
