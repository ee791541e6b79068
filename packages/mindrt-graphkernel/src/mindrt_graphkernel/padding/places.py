"""Says along which axes each tensor has the sentences and the positions of a mask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mindrt.backend import Dim, Fusion, Graph, Node, Shape, Value, dims
from mindrt.backend import operators as op
from mindrt_graphkernel.padding.axes import rule_for, sources_of
from mindrt_graphkernel.padding.regions import ATTENTIONS


class Place(NamedTuple):
    """The axes of a tensor's sentences and positions. Without the first, the second runs through all the sentences."""

    batch: int | None
    length: int

    def sizes(self, batch: Dim, length: Dim) -> dict[int, Dim]:
        """Those of these axes, for so many sentences of that length."""
        return {self.length: batch * length} if self.batch is None else {self.batch: batch, self.length: length}


class Source(NamedTuple):
    """The axes of an input that stand for a `Place` of its node's result. It is the same along one that it lacks."""

    batch: int | None
    length: int | None
    place: Place | None
    """Where it has all that the result has."""


class Places:
    """These are guesses from sizes and from the way that axes take. `follow` is what shows that rows stay apart."""

    def __init__(self, graph: Graph, mask: Value) -> None:
        self.mask = mask
        self.batch, self.length = mask.shape
        self.of_mask = self.at(0, 1)
        self._found: dict[Value, Place] = {}
        self._lengthened: dict[Value, Place] = {}
        """Tensors with further positions, such as those before a convolution."""
        for value in graph.inputs:
            if value.known_type and value.shape[:2] == mask.shape:
                self._found[value] = self.of_mask
            else:
                self._guess(value, None)
        for node in graph.nodes:
            for value in node.outputs:
                self._guess(value, node)

    def get(self, value: Value) -> Place | None:
        return self._found.get(value)

    def at(self, batch: int, length: int) -> Place:
        """A batch that is always of one sentence needs no axis: any of size 1 would do for it."""
        return Place(None if self.batch == 1 else batch, length)

    def fits(self, shape: Shape, place: Place) -> bool:
        sizes = place.sizes(self.batch, self.length)
        return all(axis < len(shape) and shape[axis] == size for axis, size in sizes.items())

    def follow(self, node: Node, place: Place) -> list[Source] | None:
        """None unless the node computes each token from that token alone."""
        if node.operator is op.reshape and (merged := self._through_merging(node, place)):
            return [Source(*merged, merged)]
        lengths = sources_of(node, place.length)
        if lengths is None:
            return None
        batches = (None,) * len(lengths) if place.batch is None else sources_of(node, place.batch)
        if batches is None:
            return None
        sources = []
        for batch, length in zip(batches, lengths, strict=True):
            is_whole = length is not None and (batch is None) == (place.batch is None)
            sources.append(Source(batch, length, Place(batch, length) if is_whole and length is not None else None))
        return sources

    def _through_merging(self, reshape: Node, place: Place) -> Place | None:
        """For a reshape that makes one axis of the sentences and their positions, or two of that one."""
        source = reshape.inputs[0].shape
        outer = _tokens_outside(reshape.output.shape, place)
        for found in self._candidates(source) if outer is not None else ():
            if (found.batch is None) != (place.batch is None) and _tokens_outside(source, found) == outer:
                return found
        return None

    def _candidates(self, shape: Shape) -> Iterator[Place]:
        if self.batch != 1:
            for length in (axis for axis, size in enumerate(shape) if size == self.length):
                yield from (Place(it, length) for it, size in enumerate(shape) if size == self.batch and it != length)
        yield from (Place(None, axis) for axis, size in enumerate(shape) if size == self.batch * self.length)

    def _guess(self, value: Value, node: Node | None) -> None:
        candidates = list(self._candidates(value.shape)) if value.known_type else []
        telling = [it for it in candidates if self._is_told_by_sizes(it)]
        found = telling[0] if len(telling) == len(candidates) == 1 else None
        if found is None and value.known_type and node and value is node.outputs[0]:
            found = self._followed(node, candidates) or self._mixed(node, candidates)
        if found := found or next(iter(telling), None):
            self._found[value] = found

    def _is_told_by_sizes(self, place: Place) -> bool:
        """An axis may have a fixed length by chance. One that holds all the tokens may have them in another order."""
        return not isinstance(self.length, int) and (place.batch is not None or self.batch == 1)

    def _followed(self, node: Node, candidates: list[Place]) -> Place | None:
        for place in candidates:
            sources = zip(self.follow(node, place) or (), node.inputs, strict=False)
            if any(source.place and source.place == self.get(value) for source, value in sources):
                return place
        return None

    def _mixed(self, node: Node, candidates: list[Place]) -> Place | None:
        """Positions that mix, as in a softmax along them, mostly stay where they are.

        A product's axes are new ones, and those of a body's result may be.
        """
        result = node.outputs[0]
        if node.bodies:
            return None
        if node.operator.fusion is Fusion.ANCHOR and rule_for(node) and node.operator not in ATTENTIONS:
            return None
        for value in node.inputs[: 1 if node.operator in ATTENTIONS else None]:
            place = self.get(value) or self._lengthened.get(value)
            if place and value.rank == result.rank:
                if place in candidates:
                    return place
                if dims.at_most(self.length + 1, result.shape[place.length]):
                    self._lengthened[result] = place
            elif place and rule_for(node) is None and result.rank > value.rank and len(candidates) == 1:
                return candidates[0]
        return None


def _tokens_outside(shape: Shape, place: Place) -> Dim | None:
    """How often the tokens repeat in row-major order, if they follow each other sentence by sentence."""
    if place.batch is None:
        return dims.product(shape[: place.length])
    are_adjacent = place.batch < place.length and dims.product(shape[place.batch + 1 : place.length]) == 1
    return dims.product(shape[: place.batch]) if are_adjacent else None
