"""Converters for the operators that read or write at positions held in tensors, or that find such positions."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from mindrt import operators as op
from mindrt.frontends.onnx.converters.operands import dim_of, flattened, require_lengths
from mindrt.frontends.onnx.ranges import Natural
from mindrt.frontends.onnx.registry import converter
from mindrt.ir import Value, constant, dims, dtypes, require, static
from mindrt.operators.unique import distinct

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINE = {"none": "replace", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@converter("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = op.positive_axis(axis, x.rank)
    if indices.rank == 0 and indices.dtype in dtypes.INTEGERS and indices.scalar is not None:
        return op.pick(x, axis, int(indices.scalar))
    return op.take(x, indices, axis=axis)


@converter("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return op.take_along_axis(x, indices, axis=op.positive_axis(axis, x.rank))


def _as_rows(x: Value, indices: Value, batch_axes: int = 0) -> tuple[Value, Value]:
    """`x` with the axes that the tuples in `indices` address made into one, and each tuple's position along that."""
    facts = ("the indices {} do not fit {}", indices.type, x.type)
    require(indices.rank > 0, *facts)
    require(
        batch_axes < min(indices.rank, x.rank + 1),
        "batch_dims is {}, too many for {} and {}",
        batch_axes,
        x.type,
        indices.type,
    )
    count = static(indices.shape[-1], indices)
    addressed = batch_axes + count
    require(addressed <= x.rank, *facts)
    coordinates = []
    for axis in range(batch_axes):
        require(dims.can_broadcast(x.shape[axis], indices.shape[axis]), *facts)
        along = op.with_size((1,) * (indices.rank - 1), axis, x.shape[axis])
        coordinates.append(op.reshape(op.iota(size=x.shape[axis]), shape=along))
    coordinates += [op.pick(indices, indices.rank - 1, index) for index in range(count)]
    positions = op.broadcast_to(op.flat_positions(x.shape[:addressed], coordinates), shape=indices.shape[:-1])
    return op.reshape(x, shape=(dims.product(x.shape[:addressed]), *x.shape[addressed:])), positions


@converter("GatherND")
def gather_tuples(x: Value, indices: Value, *, batch_dims: Natural = 0) -> Value:
    return op.take(*_as_rows(x, indices, batch_dims), axis=0)


@converter("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    axis = op.positive_axis(axis, x.rank)
    if reduction != "mean":
        if x.dtype == dtypes.BOOL:
            reduction = "max" if reduction == "add" else "min" if reduction == "mul" else reduction
        return op.scatter_along_axis(x, indices, updates, axis=axis, combine=_COMBINE[reduction])
    # Sums are kept wide, since the mean of numbers that fit a dtype fits it too, and their sum may not.
    dtype = op.common_dtype(x, updates, among=dtypes.NUMBERS)
    wide = dtypes.FLOAT64 if dtype in dtypes.FLOATS else dtypes.UINT64 if dtype in dtypes.UNSIGNED else dtypes.INT64

    def added(start: Value, more: Value) -> Value:
        return op.scatter_along_axis(start, indices, more, axis=axis, combine="add")

    counts = added(op.full(x.shape, 1, wide), op.full(updates.shape, 1, wide))
    own, others, shares = op.cast(x, wide), op.cast(updates, wide), op.take_along_axis(counts, indices, axis=axis)
    if dtype in dtypes.FLOATS:
        return op.cast(added(op.divide(own, counts), op.divide(others, shares)), dtype)
    quotients = added(op.divide(own, counts), op.divide(others, shares))
    rests = added(op.fmod(own, counts), op.fmod(others, shares))
    return op.cast(op.add(quotients, op.divide(op.subtract(rests, op.remainder(rests, counts)), counts)), dtype)


@converter("ScatterND")
def scatter_tuples(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    rows, positions = _as_rows(x, indices)
    expected = (*positions.shape, *rows.shape[1:])
    facts = ("the updates are {}, but the indices {} call for the shape {}", updates.type, indices.type, expected)
    require(updates.rank == len(expected), *facts)
    for given, wanted in zip(updates.shape, expected, strict=True):
        op.same_size(given, wanted, *facts)
    count, width = positions.type.size, dims.product(rows.shape[1:])
    targets = op.broadcast_to(op.reshape(positions, shape=(count, 1)), shape=(count, width))
    table, changes = op.reshape(rows, shape=(rows.shape[0], width)), op.reshape(updates, shape=(count, width))
    return op.reshape(scatter_elements(table, targets, changes, reduction=reduction), shape=x.shape)


@converter("TensorScatter")
def scatter_into_cache(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = op.positive_axis(axis, cache.rank)
    require(axis > 0 and update.rank == cache.rank, "cannot write {} into axis {} of {}", update.type, axis, cache.type)
    ones = (1,) * cache.rank
    positions = op.reshape(op.iota(size=update.shape[axis]), shape=op.with_size(ones, axis, update.shape[axis]))
    if starts is not None:
        positions = op.add(positions, op.reshape(starts, shape=op.with_size(ones, 0, cache.shape[0])))
    if mode == "circular":
        positions = op.remainder(positions, op.scalar_of(cache.shape[axis]))
    return op.scatter_along_axis(cache, op.broadcast_to(positions, shape=update.shape), update, axis=axis)


@converter("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1, opset: int) -> Value:
    axis, classes = op.positive_axis(axis, indices.rank + 1), dim_of(op.cast(depth, dtypes.INT64))
    require(dims.less_equal(0, classes), "the depth cannot be negative, but is {}", classes)
    chosen = op.expand_dims(op.cast(indices, dtypes.INT64), axis)
    if opset >= 11:
        chosen = op.where(op.less(chosen, 0), op.add(chosen, op.scalar_of(classes)), chosen)
    along = op.reshape(op.iota(size=classes), shape=op.with_size((1,) * chosen.rank, axis, classes))
    off, on = op.split(op.reshape(values, shape=(2,)), 0, (1, 1))
    return op.where(op.equal(chosen, along), on, off)


@converter("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0) -> Value:
    require(batch_axis != time_axis, "batch_axis and time_axis must differ")
    require(x.rank >= 2, "{} needs one axis for the batch and one for time", x.type)
    require_lengths(lengths, x.shape[time_axis])
    ones = (1,) * x.rank
    times = op.reshape(op.iota(size=x.shape[time_axis]), shape=op.with_size(ones, time_axis, x.shape[time_axis]))
    ends = op.reshape(lengths, shape=op.with_size(ones, batch_axis, x.shape[batch_axis]))
    sources = op.where(op.less(times, ends), op.subtract(op.subtract(ends, 1), times), times)
    return op.take_along_axis(x, op.broadcast_to(sources, shape=x.shape), axis=time_axis)


@converter("NonZero")
def nonzero(x: Value) -> Value:
    if x.dtype == dtypes.STRING:
        x = op.logical_not(op.equal_strings(x, dtypes.zero(x.dtype)))
    positions = op.nonzero(flattened(x))
    if x.rank == 0:
        return op.full((0, *positions.shape), 0, dtypes.INT64)
    coordinates: list[Value] = []
    for size in reversed(x.shape[1:]):
        coordinates.insert(0, op.remainder(positions, op.scalar_of(size)))
        positions = op.divide(positions, op.scalar_of(size))
    return op.stack([positions, *coordinates], 0)


@converter("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    source, axis = (flattened(x), 0) if axis is None else (x, op.positive_axis(axis, x.rank))
    return op.take(source, op.nonzero(op.slice_axis(condition, 0, stop=source.shape[axis])), axis=axis)


@converter("TopK")
def top_by_attribute(x: Value, *, k: int, axis: int = -1) -> Sequence[Value]:
    return top(x, constant(k, dtypes.INT64), axis=axis)


@converter("TopK", since=10)
def top(x: Value, k: Value, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> Sequence[Value]:
    axis, count = op.positive_axis(axis, x.rank), dim_of(k)
    fits = dims.both(dims.less_equal(0, count), dims.less_equal(count, x.shape[axis]))
    require(fits, "cannot take k = {} elements from axis {} of {}", count, axis, x.type)
    return op.top_k.many(x, axis=axis, count=count, descending=largest)


@converter("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: bool = True) -> Sequence[Value]:
    source, axis = (flattened(x), 0) if axis is None else (x, op.positive_axis(axis, x.rank))
    count = source.shape[axis]
    rows = op.reshape(op.move_axis(source, axis, 0), shape=(count, dims.product(op.with_size(source.shape, axis, 1))))
    rows = op.rank_strings(rows) if x.dtype == dtypes.STRING else rows
    order = _lexical_order(rows)
    ranks = op.iota(size=count)
    row, previous = (op.take(rows, op.take(order, at, axis=0), axis=0) for at in (ranks, op.subtract(ranks, 1)))
    same = op.logical_or(op.equal(row, previous), op.logical_and(op.is_nan(row), op.is_nan(previous)))
    is_first = op.logical_or(op.equal(ranks, 0), op.logical_not(op.squeeze(op.reduce_min(same, axes=(1,)), 1)))
    firsts, inverse, counts = distinct(order, is_first)
    if not sorted:
        firsts, by_appearance = op.sort.many(firsts, axis=0)
        counts = op.take(counts, by_appearance, axis=0)
        inverse = op.take(op.sort.many(by_appearance, axis=0)[1], inverse, axis=0)
    return op.take(source, firsts, axis=axis), firsts, inverse, counts


def _lexical_order(rows: Value) -> Value:
    """The order of a matrix's rows, by stable sorts from the last column to the first."""
    count, width = rows.shape
    if width == 1:
        return op.sort.many(flattened(rows), axis=0)[1]

    def by_one_column(trip: Value, going: Value, order: Value) -> Sequence[Value]:
        keys = op.take(op.take(rows, op.subtract(-1, trip), axis=1), order, axis=0)
        return going, op.take(order, op.sort.many(keys, axis=0)[1], axis=0)

    return op.loop(op.scalar_of(width), constant(True), [op.iota(size=count)], by_one_column)[0]
