"""Converters for the operators on sequences and optionals. Their tensors may have no type yet."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from mindrt import operators as op
from mindrt.frontends.onnx.bodies import Body
from mindrt.frontends.onnx.containers import (
    Boxed,
    Listed,
    Map,
    Maybe,
    Stacked,
    boxed,
    concat_padded,
    stacked,
    to_tensors,
    when_typed,
)
from mindrt.frontends.onnx.converters.control import repeat
from mindrt.frontends.onnx.converters.operands import dim_of, flattened
from mindrt.frontends.onnx.registry import converter
from mindrt.ir import Dim, Value, constant, defer, dims, dims_of, dtypes, from_elements, require
from mindrt.ir.signature import TensorType

Tensors: TypeAlias = Listed | Stacked | Boxed

_MOST_LISTED = 256
"""A split into more parts than this costs less as one tensor than as a node for each."""


@converter("SequenceEmpty", containers=True)
def empty(*, dtype: int = 1) -> Listed:
    return Listed(())


@converter("SequenceConstruct", containers=True)
def construct(first: Value, *others: Value) -> Listed:
    return Listed((first, *others))


@converter("SequenceLength", containers=True)
def length(sequence: Tensors) -> Value:
    if isinstance(sequence, Listed):
        return op.scalar_of(len(sequence.elements))
    if isinstance(sequence, Boxed):
        return when_typed(op.box_length, sequence.box)
    return when_typed(lambda shapes: op.scalar_of(shapes.shape[0]), sequence.shapes)


def _index(position: Dim, count: Dim, *, past_end: bool = False) -> Dim:
    inside = dims.both(dims.less_equal(-count, position), dims.less(position, count + past_end))
    require(inside, "position {} is out of range for a sequence of length {}", position, count)
    return position + count * dims.less(position, 0)


def _known_index(sequence: Listed, position: Value, *, past_end: bool = False) -> int | None:
    if position.scalar is None:
        return None
    index = _index(dim_of(position), len(sequence.elements), past_end=past_end)
    return index if isinstance(index, int) else None


@converter("SequenceAt", containers=True)
def element_at(sequence: Tensors, position: Value) -> Value:
    if isinstance(sequence, Listed):
        index = _known_index(sequence, position)
        return when_typed(_choose, position, *sequence.elements) if index is None else sequence.elements[index]
    if isinstance(sequence, Boxed):
        return op.unbox_any(when_typed(op.box_element, sequence.box, position))
    if sequence.shortcut:
        return sequence.shortcut(position)
    return when_typed(_unpadded, sequence.data, sequence.shapes, position)


def _choose(position: Value, *elements: Value) -> Value:
    sequence = stacked(Listed(elements))
    if len({element.shape for element in elements}) == 1:
        return op.take(sequence.data, op.scalar_of(_index(dim_of(position), len(elements))), axis=0)
    return _unpadded(sequence.data, sequence.shapes, position)


def _unpadded(data: Value, shapes: Value, position: Value) -> Value:
    index = op.scalar_of(_index(dim_of(position), data.shape[0]))
    element = op.take(data, index, axis=0)
    for axis, size in enumerate(dims_of(op.reshape(op.take(shapes, index, axis=0), shape=(element.rank,)))):
        element = op.narrow(element, axis, 0, dims.clamp(size, 0, element.shape[axis]))
    return element


@converter("SequenceInsert", containers=True)
def insert(sequence: Tensors, x: Value, position: Value | None = None) -> Tensors:
    if isinstance(sequence, Boxed):
        element = TensorType(x.dtype if x.known_type else sequence.element.dtype, None)
        return Boxed(when_typed(op.box_inserted, sequence.box, x, *filter(None, [position])), element)
    if isinstance(sequence, Listed):
        index = _known_index(sequence, position, past_end=True) if position else len(sequence.elements)
        if index is not None:
            return Listed((*sequence.elements[:index], x, *sequence.elements[index:]))
    sequence = stacked(sequence)
    data, shapes = defer(_inserted, [sequence.data, sequence.shapes, x, *filter(None, [position])], 2)
    return Stacked(data, shapes)


def _inserted(data: Value, shapes: Value, x: Value, position: Value | None = None) -> Sequence[Value]:
    count, single = data.shape[0], stacked(Listed((x,)))
    index = _index(dim_of(position), count, past_end=True) if position else count
    if (data.dtype, data.rank) != (x.dtype, x.rank + 1):
        require(dims.equal(count, 0), "cannot add {} to a sequence whose elements have another dtype or rank", x.type)
        return single.data, single.shapes

    def spliced(old: Value, new: Value) -> Value:
        tail = [op.narrow(old, 0, index, count - index)] if position else []
        return concat_padded([op.narrow(old, 0, 0, index), new, *tail])

    return spliced(data, single.data), spliced(op.reshape(shapes, shape=(count, x.rank)), single.shapes)


@converter("SequenceErase", containers=True)
def erase(sequence: Tensors, position: Value | None = None) -> Tensors:
    position = position or constant(-1, dtypes.INT64)
    if isinstance(sequence, Boxed):
        return Boxed(when_typed(op.box_erased, sequence.box, position), sequence.element)
    if isinstance(sequence, Listed) and (index := _known_index(sequence, position)) is not None:
        return Listed((*sequence.elements[:index], *sequence.elements[index + 1 :]))
    sequence = stacked(sequence)
    return Stacked(when_typed(_without, sequence.data, position), when_typed(_without, sequence.shapes, position))


def _without(x: Value, position: Value) -> Value:
    index = _index(dim_of(position), x.shape[0])
    return op.concat(op.slice_axis(x, 0, stop=index), op.slice_axis(x, 0, start=index + 1), axis=0)


@converter("SplitToSequence", containers=True)
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: bool = True) -> Tensors:
    keep, lengths = keepdims or split is not None, split or constant(1, dtypes.INT64)
    if x.known_type and lengths.known_type:
        along = op.positive_axis(axis, x.rank)
        count = lengths.shape[0] if lengths.rank else _chunk_count(x.shape[along], dim_of(lengths))
        if isinstance(count, int) and count <= _MOST_LISTED:
            if lengths.rank:
                return Listed(tuple(op.split(x, along, dims_of(lengths))))
            return Listed(tuple(_chunk(axis, keep, x, lengths, op.scalar_of(index)) for index in range(count)))
    data, shapes = defer(partial(_all_chunks, axis, keep), [x, lengths], 2)
    by_chunk_size = lengths.known_type is not None and lengths.rank == 0
    return Stacked(
        data, shapes, partial(when_typed, partial(_chunk, axis, keep), x, lengths) if by_chunk_size else None
    )


def _chunk_count(total: Dim, size: Dim) -> Dim:
    require(dims.less(0, size), "cannot split into parts of size {}", size)
    return dims.ceil_divide(total, size)


def _chunk(axis: int, keep: bool, x: Value, length: Value, position: Value) -> Value:
    axis, size = op.positive_axis(axis, x.rank), dim_of(length)
    start = _index(dim_of(position), _chunk_count(x.shape[axis], size)) * size
    chunk = op.narrow(x, axis, start, 1) if size == 1 else op.slice_axis(x, axis, start, start + size)
    return chunk if keep else op.squeeze(chunk, axis)


def _all_chunks(axis: int, keep: bool, x: Value, lengths: Value) -> Sequence[Value]:
    axis, lengths = op.positive_axis(axis, x.rank), op.cast(lengths, dtypes.INT64)
    total = op.scalar_of(x.shape[axis])
    if lengths.rank:
        facts = ("cannot split axis {} of {} into the given lengths", axis, x.type)
        require(dims.equal(dim_of(op.reduce_sum(lengths, axes=(0,))), x.shape[axis]), *facts)
        require(dims.less_equal(0, dim_of(op.reduce_min(lengths, axes=(0,)))), *facts)
        starts = op.subtract(op.cumulative_sum(lengths, axis=0), lengths)
        widest = dims.maximum(dim_of(op.reduce_max(lengths, axes=(0,))), 0)
    else:
        size = dim_of(lengths)
        starts = op.arange(0, _chunk_count(x.shape[axis], size), size)
        lengths = op.minimum(op.subtract(total, starts), lengths)
        widest = size if size == 1 else dims.minimum(size, x.shape[axis])
    positions = op.minimum(op.add(op.expand_dims(starts, 1), op.iota(size=widest)), op.subtract(total, 1))
    data = op.move_axis(op.take(x, positions, axis=axis), axis, 0)
    if not keep:
        data = op.squeeze(data, axis + 1)
        return data, op.broadcast_to(from_elements(data.shape[1:]), shape=(data.shape[0], data.rank - 1))
    return data, op.where(op.equal(op.iota(size=x.rank), axis), op.expand_dims(lengths, 1), from_elements(x.shape))


@converter("ConcatFromSequence", containers=True)
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: bool = False) -> Value:
    if isinstance(sequence, Boxed):
        return op.unbox_any(when_typed(partial(op.box_joined, axis=axis, new_axis=new_axis), sequence.box))
    if isinstance(sequence, Stacked):
        return when_typed(partial(_concat_stacked, axis, new_axis), sequence.data, sequence.shapes)
    require(len(sequence.elements) > 0, "there is nothing to concatenate")

    def joined(*parts: Value) -> Value:
        return op.stack(parts, axis) if new_axis else op.concat(*parts, axis=op.positive_axis(axis, parts[0].rank))

    return when_typed(joined, *sequence.elements)


def _concat_stacked(axis: int, new_axis: bool, data: Value, shapes: Value) -> Value:
    count, rank = data.shape[0], data.rank - 1
    require(dims.less(0, count), "there is nothing to concatenate")
    axis, shapes = op.positive_axis(axis, rank + new_axis), op.reshape(shapes, shape=(count, rank))
    least, most = dims_of(op.reduce_min(shapes, axes=(0,))), dims_of(op.reduce_max(shapes, axes=(0,)))
    for other in range(rank):
        if new_axis or other != axis:
            facts = ("the elements' sizes on axis {} range from {} to {}", other, least[other], most[other])
            require(dims.equal(least[other], most[other]), *facts)
            data = op.narrow(data, other + 1, 0, dims.clamp(most[other], 0, data.shape[other + 1]))
    moved = op.move_axis(data, 0, axis)
    if new_axis:
        return moved
    width = moved.shape[axis + 1]
    used = op.less(op.iota(size=width), op.narrow(shapes, 1, axis, 1))
    joined = op.reshape(moved, shape=(*moved.shape[:axis], count * width, *moved.shape[axis + 2 :]))
    return op.take(joined, op.nonzero(flattened(used)), axis=axis)


@converter("SequenceMap", containers=True)
def map_sequence(first: Tensors, *others: Value | Tensors, body: Body) -> Sequence[object]:
    def extended(position: Value, sequences: Sequence[Tensors]) -> list[Tensors]:
        results = body(*(x if isinstance(x, Value) else element_at(x, position) for x in (first, *others)))
        tensors = to_tensors(results, [position] * len(results))
        return [insert(sequence, x) for sequence, x in zip(sequences, tensors, strict=True)]

    lengths = [length(x) for x in (first, *others) if not isinstance(x, Value)]
    count = when_typed(_common_length, *lengths) if lengths[1:] else lengths[0]
    nothing = boxed(Listed(())) if isinstance(first, Boxed) else Listed(())
    outputs: Sequence[Tensors] = [nothing] * len(body.graph.outputs)
    if not isinstance(first, Listed):
        return repeat(count, constant(True), outputs, lambda trip, going, *x: [going, *extended(trip, x)])
    for index in range(len(first.elements)):
        outputs = extended(op.scalar_of(index), outputs)
    return outputs


def _common_length(first: Value, *others: Value) -> Value:
    count = dim_of(first)
    for other in map(dim_of, others):
        require(dims.equal(count, other), "its sequences have {} and {} elements", count, other)
    return first


@converter("Optional", containers=True)
def optional(content: Value | Tensors | Map | None = None, *, type: str = "") -> Maybe:
    if content is None:
        return Maybe(constant(False), Listed(()) if type == "sequence_type" else constant([], dtypes.FLOAT32))
    return Maybe(constant(True), content)


@converter("OptionalHasElement", containers=True)
def has_element(x: object | None = None) -> Value:
    return x.present if isinstance(x, Maybe) else constant(x is not None)


@converter("OptionalGetElement", containers=True)
def get_element(x: object) -> object:
    if not isinstance(x, Maybe):
        return x
    require(dim_of(x.present), "the optional is empty")
    return x.content
