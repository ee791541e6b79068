"""Builds the nodes that take tensors from a padded batch to its real tokens, and back.

A packed tensor keeps its rank. It has one sentence, whose positions are all the tokens.
"""

from __future__ import annotations

from collections.abc import Sequence

from mindrt.backend import Dim, Value, constant, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.padding.places import Place, Source
from mindrt_graphkernel.padding.regions import stretched


class Tokens:
    def __init__(self, mask: Value, numbers: Sequence[Value], **rule: object) -> None:
        """The arguments are those of `find_tokens`."""
        self._batch, self._length = mask.shape
        found = op.find_tokens.many(mask, *numbers, **rule)
        self._positions, self.slots, self.starts = found
        self.count = self._positions.shape[0]

    def pack(self, value: Value, place: Place) -> Value:
        value = stretched(value, place.sizes(self._batch, self._length))
        if place.batch is None:
            return op.take(value, self._positions, axis=place.length)
        axis = place.length - (place.batch < place.length)
        adjacent = op.move_axis(value, place.batch, axis)
        outer, inner = adjacent.shape[:axis], adjacent.shape[axis + 2 :]
        rows = op.reshape(adjacent, shape=(*outer, self._batch * self._length, *inner))
        return op.move_axis(op.take(rows, op.expand_dims(self._positions, 0), axis=axis), axis, place.batch)

    def spread(self, value: Value, source: Source, place: Place, rank: int) -> Value:
        """For each token, the row of a tensor that varies only by position or by sentence, and broadcasts to `rank`."""
        value = op.expand_dims(value, *range(rank - value.rank))
        length = op.scalar_of(self._length)
        if source.length is not None:
            columns = op.remainder(self._positions, length)
            return op.take(stretched(value, {place.length: self._length}), columns, axis=place.length)
        assert place.batch is not None
        rows = op.take(
            stretched(value, {place.batch: self._batch}), op.divide(self._positions, length), axis=place.batch
        )
        swap = {place.batch: place.length, place.length: place.batch}
        return op.transpose(rows, permutation=tuple(swap.get(axis, axis) for axis in range(rank)))

    def unpack(self, packed: Value, place: Place, slots: Value) -> Value:
        """The tokens that `slots` name, for some positions of each sentence. Those that were left out are any."""
        if place.batch is None:
            return op.take(packed, op.reshape(slots, shape=(slots.type.size,)), axis=place.length)
        axis = place.length - (place.batch < place.length)
        return op.move_axis(op.take(op.squeeze(packed, place.batch), slots, axis=axis), axis, place.batch)

    def real_first(self, mask: Value, axis: int) -> Value:
        """An operand of attention's mask, with each sentence's tokens moved to the front of its queries or keys."""
        mask = op.expand_dims(mask, *range(4 - mask.rank))
        if mask.shape[axis] == 1:
            return mask
        numbers = op.add(op.expand_dims(op.narrow(self.starts, 0, 0, self._batch), 1), op.iota(size=self._length))
        flat = op.take(self._positions, op.minimum(numbers, op.scalar_of(self.count - 1)), axis=0)
        order = laid_on(op.remainder(flat, op.scalar_of(self._length)), Place(0, axis), 4)
        whole = stretched(mask, {0: self._batch, axis: self._length})
        return op.take_along_axis(whole, op.broadcast_to(order, shape=whole.shape), axis=axis)

    def count_before(self, bounds: Value) -> Value:
        """How many of each sentence's tokens lie before the positions `bounds`, which are those of a band of keys."""
        counts = op.cumulative_sum(op.cast(self.are_kept(self.slots), dtypes.INT64), axis=1)
        before = laid_on(op.pad(counts, constant(0, dtypes.INT64), before=(0, 1), after=(0, 0)), Place(0, 3), 4)
        places = stretched(op.clip(bounds, 0, op.scalar_of(self._length)), {0: self._batch})
        return op.take_along_axis(stretched(before, dict(enumerate(places.shape[:3]))), places, axis=3)

    @staticmethod
    def are_kept(slots: Value) -> Value:
        return op.less_equal(0, slots)


def laid_on(each: Value, place: Place, rank: int) -> Value:
    """A tensor [sentences, positions], so that it broadcasts along the other axes of one that has its tokens there."""
    sizes = place.sizes(*each.shape)
    shape: list[Dim] = [sizes.get(axis, 1) for axis in range(rank)]
    is_swapped = place.batch is not None and place.batch > place.length
    return op.reshape(op.matrix_transpose(each) if is_swapped else each, shape=tuple(shape))


def zero_unless(kept: Value, value: Value, place: Place) -> Value:
    return op.where(laid_on(kept, place, value.rank), value, constant(0, value.dtype))
