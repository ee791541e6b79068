"""`x[...]`, and the functions that read at positions."""

from collections.abc import Sequence

from mindrt import operators as op
from mindrt.frontends.python.definition import array_function
from mindrt.frontends.python.promotion import Operand, axis_of, converted, lifted, size_of
from mindrt.ir import Dim, Expression, Value, ValueType, dims, dtypes, require

__all__ = ["nonzero", "take", "take_along_axis"]


def _positions(indices: Operand) -> Value:
    value = lifted(indices)
    empty_list = indices in ([], ()) if isinstance(indices, list | tuple) else False
    require(value.dtype in dtypes.INTEGERS or empty_list, "indices must be integers, not {}", value.type)
    # The cap keeps a huge unsigned index from wrapping round to a valid negative one.
    return op.cast(op.minimum(value, 2**62) if value.dtype == dtypes.UINT64 else value, dtypes.INT64)


@array_function
def take(x: Operand, indices: Operand, /, axis: int | None = None) -> Value:
    value = lifted(x)
    if axis is None:
        return op.take(op.reshape(value, shape=(value.type.size,)), _positions(indices), axis=0)
    return op.take(value, _positions(indices), axis=axis_of(value, axis))


@array_function
def take_along_axis(x: Operand, indices: Operand, /, axis: int = -1) -> Value:
    value, positions = lifted(x), _positions(indices)
    along = axis_of(value, axis)
    require(value.rank == positions.rank, "the indices {} do not fit {}", positions.type, value.type)
    others = op.broadcast_shapes(op.with_size(value.shape, along, 1), op.with_size(positions.shape, along, 1))
    value, positions = (
        op.broadcast_to(each, shape=op.with_size(others, along, each.shape[along])) for each in (value, positions)
    )
    return op.take_along_axis(value, positions, axis=along)


@array_function
def nonzero(x: Operand, /) -> tuple[Value, ...]:
    value = converted(x, dtypes.BOOL)
    require(value.rank > 0, "expected a tensor with axes, not {}", value.type)
    flat = op.nonzero(op.reshape(value, shape=(value.type.size,)))
    strides = [dims.product(value.shape[axis + 1 :]) for axis in range(value.rank)]
    pairs = zip(strides, value.shape, strict=True)
    return tuple(op.remainder(op.divide(flat, op.scalar_of(stride)), op.scalar_of(size)) for stride, size in pairs)


def _subscript(x: Value, index: object) -> Value:
    """NumPy's indexing: integers, slices, None, the ellipsis, and arrays of integers or bools."""
    parts = [_part_of(part) for part in (index if isinstance(index, tuple) else (index,))]
    used = sum(map(_axes_used_by, parts))
    require(used <= x.rank, "{} has too few axes for {} indices", x.type, used)
    require(sum(part is ... for part in parts) <= 1, "an index can have only one ellipsis")
    gathers = any(isinstance(part, Value) for part in parts)
    axis, whole = 0, x.type
    gathered: dict[int, Value] = {}
    places: list[int] = []
    for place, part in enumerate(parts):
        if part is ...:
            axis += x.rank - used
        elif part is None:
            x, axis, used = op.expand_dims(x, axis), axis + 1, used + 1
        elif isinstance(part, slice):
            start, stop, step = (None if it is None else size_of(it) for it in (part.start, part.stop, part.step))
            x, axis = op.slice_axis(x, axis, start, stop, 1 if step is None else step), axis + 1
        elif isinstance(part, Value) and part.dtype == dtypes.BOOL:
            x, gathered[axis] = _masked(x, axis, part)
            axis, used, places = axis + 1, used + 1 - part.rank, [*places, place]
        elif isinstance(part, Value) or gathers:
            gathered[axis] = _positions(part)
            axis, places = axis + 1, [*places, place]
        else:
            x, used = _picked(x, axis, size_of(part), whole), used - 1
    if not gathered:
        return x
    return _gather(x, gathered, adjacent=places[-1] - places[0] == len(places) - 1)


def _part_of(part: object) -> object:
    if part is None or part is ... or isinstance(part, slice | Expression) or type(part) is int:
        return part
    return _positions(part) if isinstance(part, list | tuple) and not part else lifted(part)


def _axes_used_by(part: object) -> int:
    if isinstance(part, Value) and part.dtype == dtypes.BOOL:
        return part.rank
    return 0 if part is None or part is ... else 1


def _picked(x: Value, axis: int, index: Dim, whole: ValueType) -> Value:
    """`whole` is the type before any part of the index was applied, which is the one that the user knows."""
    size, original_axis = x.shape[axis], len(whole.shape) - (x.rank - axis)
    if not isinstance(index, int):
        return op.take(x, op.scalar_of(index), axis=axis)
    within = dims.less(index if index >= 0 else -index - 1, size)
    require(within, "index {} is out of range for axis {} of {}", index, original_axis, whole)
    return op.pick(x, axis, index)


def _masked(x: Value, axis: int, mask: Value) -> tuple[Value, Value]:
    """`x` with the axes under `mask` as one, and the positions along it that the mask selects."""
    covered = x.shape[axis : axis + mask.rank]
    for size, wanted in zip(covered, mask.shape, strict=True):
        require(dims.equal(size, wanted), "the mask {} does not fit {} at axis {}", mask.type, x.type, axis)
    merged = op.reshape(x, shape=(*x.shape[:axis], dims.product(covered), *x.shape[axis + mask.rank :]))
    return merged, op.nonzero(op.reshape(mask, shape=(mask.type.size,)))


def _gather(x: Value, indices: dict[int, Value], adjacent: bool) -> Value:
    """The indices broadcast together. Their axes stay in place if they were neighbours, and else come first."""
    axes: Sequence[int] = list(indices)
    if len(axes) == 1:
        return op.take(x, indices[axes[0]], axis=axes[0])
    rest = [axis for axis in range(x.rank) if axis not in indices]
    place = axes[0] if adjacent else 0
    moved = op.transpose(x, permutation=(*rest[:place], *axes, *rest[place:]))
    sizes = tuple(x.shape[axis] for axis in axes)
    merged = op.reshape(moved, shape=(*moved.shape[:place], dims.product(sizes), *moved.shape[place + len(axes) :]))
    return op.take(merged, op.flat_positions(sizes, list(indices.values())), axis=place)


subscript = array_function(_subscript, "indexing")
