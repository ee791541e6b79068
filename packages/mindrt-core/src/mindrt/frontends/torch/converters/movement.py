"""Views, joins and padding. A view is a value like any other here: the graph is functional, so nothing writes to it."""

from collections.abc import Sequence
from typing import Literal

from mindrt import operators as op
from mindrt.frontends.torch.registry import Number, at_least_vector, axis_of, converter, operand, reshaped
from mindrt.ir import Dim, Shape, Value, ValueType, dims, require


@converter("view", "_unsafe_view", "squeeze", "unsqueeze", "prims.squeeze")
def reshape(out: ValueType, x: Value, *how: object) -> Value:
    return reshaped(x, out.shape)


@converter("permute", "prims.transpose")
def permute(out: ValueType | None, x: Value, order: Sequence[int]) -> Value:
    permutation = tuple(axis_of(x, dim) for dim in order)
    if x.producer and x.producer.operator is op.transpose:
        earlier = x.producer.integers("permutation")
        x, permutation = x.producer.inputs[0], tuple(earlier[axis] for axis in permutation)
    return op.transpose(x, permutation=permutation)


@converter("transpose", "t")
def swap_axes(out: ValueType | None, x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return permute(out, x, [swapped.get(axis, axis) for axis in range(x.rank)])


@converter("expand")
def expand(out: ValueType, x: Value, sizes: Shape) -> Value:
    return op.broadcast_to(x, shape=out.shape)


@converter("prims.broadcast_in_dim")
def expand_between(out: ValueType, x: Value, sizes: Shape, kept: Sequence[int]) -> Value:
    spaced = op.expand_dims(x, *(axis for axis in range(len(sizes)) if axis not in kept))
    return op.broadcast_to(spaced, shape=out.shape)


def _first_of_slice(start: Dim | None, size: Dim) -> Dim:
    return 0 if start is None else dims.clamp(_from_front(start, size), 0, size)


def _from_front(index: Dim, size: Dim) -> Dim:
    return dims.select(dims.less(index, 0), index + size, index)


@converter("slice")
def slice_axis(out: ValueType, x: Value, dim: int, start: Dim | None, stop: Dim | None, step: Dim) -> Value:
    general = op.slice_axis(x, axis_of(x, dim), start, stop, step)
    if out.shape[dim] in (-1, general.shape[dim]):
        return general
    # Torch has guarded on how the bounds clamp, so its size is simpler than the general one. A run checks it.
    op.same_size(general.shape[dim], out.shape[dim], "the slice of {} is not {}, as it was when traced", x.type, out)
    return op.narrow(x, axis_of(x, dim), _first_of_slice(start, x.shape[dim]), out.shape[dim], step)


@converter("select")
def select(out: ValueType, x: Value, dim: int, index: Dim) -> Value:
    size = x.shape[dim]
    inside = dims.both(dims.less_equal(-size, index), dims.less(index, size))
    require(inside, "index {} is out of range for axis {} of {}", index, dim, x.type)
    return op.narrow(x, axis_of(x, dim), _from_front(index, size), 1)


@converter("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(out: Sequence[ValueType], x: Value, sizes: object, dim: int) -> list[Value]:
    return op.split(x, axis_of(x, dim), tuple(part.shape[dim] for part in out))


@converter("unbind")
def unbind(out: Sequence[ValueType], x: Value, dim: int) -> list[Value]:
    return op.split(x, axis_of(x, dim), (1,) * len(out))


@converter("cat")
def concatenate(out: ValueType, parts: Sequence[Value], dim: int) -> Value:
    # Torch skips an empty vector, whatever the rank of the others: caches of keys and values start as one.
    kept = [op.cast(part, out.dtype) for part in parts if part.rank == len(out.shape) and part.shape[dim] != 0]
    if len(kept) < 2:
        return kept[0] if kept else op.full(out.shape, 0, out.dtype)
    return op.concat(*kept, axis=axis_of(kept[0], dim))


@converter("stack")
def stack(out: ValueType, parts: Sequence[Value], dim: int) -> Value:
    return op.stack([op.cast(part, out.dtype) for part in parts], dim)


@converter("flip")
def flip(out: ValueType, x: Value, axes: Sequence[int]) -> Value:
    for dim in axes:
        x = op.flip(at_least_vector(x), axis_of(x, dim))
    return x


@converter("repeat")
def repeat(out: ValueType, x: Value, repeats: Sequence[Dim]) -> Value:
    return op.tile(op.expand_dims(x, *range(len(repeats) - x.rank)), tuple(repeats))


@converter("roll")
def roll(out: ValueType, x: Value, shifts: Sequence[Dim], axes: Sequence[int]) -> Value:
    x = at_least_vector(x) if axes else reshaped(x, (x.type.size,))
    for shift, dim in zip(shifts, axes or [0], strict=True):
        axis, size = axis_of(x, dim), x.shape[dim]
        moved = shift % dims.maximum(size, 1)
        head, tail = op.split(x, axis, (size - moved, moved))
        x = op.concat(tail, head, axis=axis)
    return x


def _pad(x: Value, amounts: Sequence[Dim], fill: Number, mode: Literal["constant", "reflect", "edge"]) -> Value:
    """Torch lists the amounts in pairs from the last axis, and a negative one cuts."""
    untouched = [0] * (x.rank - len(amounts) // 2)
    before, after = ((*untouched, *reversed(amounts[side::2])) for side in (0, 1))
    added = [tuple(dims.maximum(amount, 0) for amount in side) for side in (before, after)]
    if any(amount != 0 for side in added for amount in side):
        wide = op.pad(x, operand(fill, x.dtype), before=added[0], after=added[1], mode=mode)
    else:
        wide = x
    starts = tuple(dims.maximum(-amount, 0) for amount in before)
    shape = tuple(low + size + high for low, size, high in zip(before, x.shape, after, strict=True))
    return op.strided_slice(wide, starts=starts, shape=shape, steps=(1,) * x.rank)


converter("constant_pad_nd")(lambda out, x, amounts, fill: _pad(x, amounts, fill, "constant"))
for _rank in (1, 2, 3):
    converter(f"reflection_pad{_rank}d")(lambda out, x, amounts: _pad(x, amounts, 0, "reflect"))
    converter(f"replication_pad{_rank}d")(lambda out, x, amounts: _pad(x, amounts, 0, "edge"))


def _written_over(x: Value, part: Value, axis: int, start: Dim, step: Dim) -> Value:
    """`x` with `part` in place of one slice."""
    size, count, part = x.shape[axis], part.shape[axis], op.cast(part, x.dtype)
    if step == 1:
        head, _, tail = op.split(x, axis, (start, count, size - start - count))
        return concatenate(x.type, [head, part, tail], axis)
    places = op.reshape(op.arange(start, count, step), shape=op.with_size((1,) * x.rank, axis, count))
    return op.scatter_along_axis(x, op.broadcast_to(places, shape=part.shape), part, axis=axis)


@converter("slice_scatter")
def write_slice(out: ValueType, x: Value, part: Value, dim: int, start: Dim | None, stop: object, step: Dim) -> Value:
    return _written_over(x, part, axis_of(x, dim), _first_of_slice(start, x.shape[dim]), step)


@converter("select_scatter")
def write_selection(out: ValueType, x: Value, part: Value, dim: int, index: Dim) -> Value:
    axis = axis_of(x, dim)
    return _written_over(x, op.expand_dims(part, axis), axis, _from_front(index, x.shape[axis]), 1)


def _diagonal_run(x: Value, offset: int, row_dim: int, column_dim: int) -> tuple[list[int], Value, Dim, Dim]:
    """The order that puts the matrices last, `x` with them flattened, and the diagonal's start and step in that."""
    matrix = [axis_of(x, row_dim), axis_of(x, column_dim)]
    order = [*(axis for axis in range(x.rank) if axis not in matrix), *matrix]
    *batch, rows, columns = (x.shape[axis] for axis in order)
    start = dims.minimum(offset if offset >= 0 else -offset * columns, rows * columns)
    return order, reshaped(permute(None, x, order), (*batch, rows * columns)), start, columns + 1


@converter("diagonal")
def diagonal(out: ValueType, x: Value, offset: int, row_dim: int, column_dim: int) -> Value:
    _, flat, start, step = _diagonal_run(x, offset, row_dim, column_dim)
    return op.narrow(flat, flat.rank - 1, start, out.shape[-1], step)


@converter("diagonal_scatter")
def write_diagonal(out: ValueType, x: Value, part: Value, offset: int, row_dim: int, column_dim: int) -> Value:
    order, flat, start, step = _diagonal_run(x, offset, row_dim, column_dim)
    written = reshaped(_written_over(flat, part, flat.rank - 1, start, step), tuple(x.shape[axis] for axis in order))
    return permute(out, written, [order.index(axis) for axis in range(x.rank)])


@converter("unfold")
def unfold(out: ValueType, x: Value, dim: int, size: Dim, step: Dim) -> Value:
    x, axis = at_least_vector(x), axis_of(x, dim)
    starts = op.arange(0, (x.shape[axis] - size) // step + 1, step)
    return op.move_axis(op.take(x, op.add(op.expand_dims(starts, 1), op.iota(size=size)), axis=axis), axis + 1, -1)


def _columns_and_edge(x: Value, offset: Dim) -> tuple[Value, Value]:
    """Each element's column, and the column in which its row meets a diagonal."""
    return op.iota(size=x.shape[-1]), op.expand_dims(op.arange(offset, x.shape[-2]), 1)


@converter("tril")
def lower_triangle(out: ValueType, x: Value, offset: Dim) -> Value:
    return op.where(op.less_equal(*_columns_and_edge(x, offset)), x, 0)


@converter("triu")
def upper_triangle(out: ValueType, x: Value, offset: Dim) -> Value:
    return op.where(op.greater_equal(*_columns_and_edge(x, offset)), x, 0)
