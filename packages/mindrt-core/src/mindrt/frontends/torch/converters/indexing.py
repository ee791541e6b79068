"""Reading and writing at positions held in tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mindrt import operators as op
from mindrt.frontends.torch.converters.elementwise import promoted
from mindrt.frontends.torch.converters.movement import permute
from mindrt.frontends.torch.registry import (
    Number,
    Unconvertible,
    at_least_vector,
    axis_of,
    converter,
    operand,
    reshaped,
)
from mindrt.ir import Dim, Shape, Value, ValueType, dims, dtypes, require
from mindrt.ir.expressions import bounds_of

_LONGEST_SEARCHED = 2**32
"""Each doubling costs every search one more step."""

Indices = Sequence[Value | None]

_COMBINES: dict[str | None, op.Combine] = {
    None: "replace",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "multiply",
    "prod": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}


def _from_front_only(indices: Value, size: Dim) -> Value:
    """Most of Torch's operators refuse a negative index, which the IR would count from the end: put it out of range."""
    wide = op.cast(indices, dtypes.INT64)
    return op.where(op.less(wide, 0), op.subtract(wide, op.scalar_of(size)), wide)


@converter("index_select")
def index_select(out: ValueType | None, x: Value, dim: int, indices: Value) -> Value:
    x = at_least_vector(x)
    return op.take(x, _from_front_only(indices, x.shape[dim]), axis=axis_of(x, dim))


converter("embedding")(lambda out, table, indices, *for_gradients: index_select(out, table, 0, indices))


converter("take")(lambda out, x, indices: op.take(reshaped(x, (x.type.size,)), indices, axis=0))


@converter("gather")
def gather(out: ValueType, x: Value, dim: int, indices: Value) -> Value:
    if indices.type.size == 0:
        return op.full(out.shape, 0, out.dtype)
    x, indices = at_least_vector(x), at_least_vector(indices)
    return op.take_along_axis(x, _from_front_only(indices, x.shape[dim]), axis=axis_of(x, dim))


def _scatter(x: Value, indices: Value, updates: Value, axis: int, combine: op.Combine) -> Value:
    if x.dtype == dtypes.BOOL:
        logical: dict[op.Combine, op.Combine] = {"add": "maximum", "multiply": "minimum"}
        combine = logical.get(combine, combine)
    return op.scatter_along_axis(x, indices, updates, axis=axis, combine=combine)


@converter("scatter")
def scatter(out: ValueType, x: Value, dim: int, indices: Value, source: Number, reduce: str | None = None) -> Value:
    if indices.type.size == 0:
        return x
    x, indices, updates = at_least_vector(x), at_least_vector(indices), operand(source, x.dtype)
    if updates.rank:
        updates = op.strided_slice(updates, starts=(0,) * x.rank, shape=indices.shape, steps=(1,) * x.rank)
    checked = _from_front_only(indices, x.shape[dim])
    return _scatter(x, checked, op.broadcast_to(updates, shape=indices.shape), axis_of(x, dim), _COMBINES[reduce])


converter("scatter_add")(lambda out, x, dim, indices, source: scatter(out, x, dim, indices, source, "add"))


@converter("scatter_reduce")
def scatter_reduce(
    out: ValueType, x: Value, dim: int, indices: Value, source: Value, reduce: str, *, include_self: bool
) -> Value:
    if not include_self:
        identities = {"prod": 1, "amax": dtypes.lowest(x.dtype), "amin": dtypes.highest(x.dtype)}
        x = scatter(out, x, dim, indices, identities.get(reduce, 0))
    total = scatter(out, x, dim, indices, source, reduce)
    if reduce != "mean":
        return total
    if x.dtype not in dtypes.FLOATS:
        raise Unconvertible("it takes a mean of integers")
    counts = scatter(out, op.full(x.shape, include_self, dtypes.INT64), dim, indices, 1, "add")
    return op.divide(total, op.cast(op.maximum(counts, 1), total.dtype))


@converter("index_reduce")
def index_reduce(
    out: ValueType, x: Value, dim: int, indices: Value, source: Value, reduce: str, *, include_self: bool
) -> Value:
    source = at_least_vector(source)
    along = reshaped(indices, op.with_size((1,) * source.rank, axis_of(x, dim), indices.type.size))
    spread = op.broadcast_to(along, shape=source.shape)
    return scatter_reduce(out, x, dim, spread, source, reduce, include_self=include_self)


@converter("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    out: ValueType,
    table: Value,
    indices: Value,
    offsets: Value,
    scale_gradients: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    offsets_have_end: bool,
    padding: int,
) -> list[Value]:
    rows, bags = index_select(None, table, 0, indices), out.shape[0]
    rows = op.multiply(rows, op.expand_dims(weights, 1)) if weights else rows
    bag = op.subtract(_ranks(op.cast(offsets, dtypes.INT64), op.iota(size=rows.shape[0]), op.less_equal), 1)
    # Padding goes into one more bag, which is dropped.
    bag = op.expand_dims(op.where(op.equal(indices, padding), op.scalar_of(bags), bag), 1)
    zeros, spread = op.full((bags + 1, rows.shape[1]), 0, rows.dtype), op.broadcast_to(bag, shape=rows.shape)
    totals = scatter_reduce(out, zeros, 0, spread, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return [op.narrow(totals, 0, 0, bags)]


def _ranks(ordered: Value, values: Value, precedes: Callable[[Value, Value], Value]) -> Value:
    """How many elements along the last axis of `ordered` precede each value, by a binary search without branches."""
    size, axis = ordered.shape[-1], ordered.rank - 1
    read = op.take_along_axis if axis else op.take
    count = op.full(values.shape, 0, dtypes.INT64)
    require(
        dims.less_equal(size, _LONGEST_SEARCHED),
        "cannot search {}: the limit is {:,} elements",
        ordered.type,
        _LONGEST_SEARCHED,
    )
    for bit in reversed(range(min(bounds_of(size)[1], _LONGEST_SEARCHED).bit_length())):
        tried = op.minimum(op.add(count, 1 << bit), op.scalar_of(size))
        count = op.where(precedes(read(ordered, op.subtract(tried, 1), axis=axis), values), tried, count)
    return count


@converter("searchsorted")
def search_sorted(
    out: ValueType,
    ordered: Value,
    values: Number,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    ordered, wanted = promoted(gather(ordered.type, ordered, -1, sorter) if sorter else ordered, values)
    # Negated comparisons put NaN last, as Torch does.
    follows = op.greater if right or side == "right" else op.greater_equal
    return _ranks(ordered, wanted, lambda element, value: op.logical_not(follows(element, value)))


converter("bucketize")(lambda out, values, boundaries, **how: search_sorted(out, boundaries, values, **how))


def _true_positions(mask: Value) -> Value:
    return op.nonzero(reshaped(op.cast(mask, dtypes.BOOL), (mask.type.size,)))


def _coordinates(mask: Value) -> list[Value]:
    """Where `mask` is true, as one vector for each axis."""
    positions, coordinates = _true_positions(mask), []
    for size in reversed(mask.shape[1:]):
        coordinates.append(op.fmod(positions, op.scalar_of(size)))
        positions = op.divide(positions, op.scalar_of(size))
    return [positions, *reversed(coordinates)]


@converter("nonzero")
def nonzero(out: ValueType, x: Value) -> Value:
    return op.narrow(op.stack(_coordinates(x), 1), 1, 0, x.rank)


@converter("masked_select")
def masked_select(out: ValueType, x: Value, mask: Value) -> Value:
    shape = op.broadcast_shapes(x.shape, mask.shape)
    flat = reshaped(op.broadcast_to(x, shape=shape), (dims.product(shape),))
    return op.take(flat, _true_positions(op.broadcast_to(mask, shape=shape)), axis=0)


@converter("masked_scatter")
def masked_scatter(out: ValueType, x: Value, mask: Value, source: Value) -> Value:
    chosen = reshaped(op.broadcast_to(mask, shape=out.shape), (out.size,))
    # Elements that are not chosen read a zero put before the source, which may be empty.
    places = op.where(chosen, op.cumulative_sum(op.cast(chosen, dtypes.INT64), axis=0), 0)
    supply = op.pad(reshaped(source, (source.type.size,)), 0, before=(1,), after=(0,))
    return op.where(mask, reshaped(op.take(supply, places, axis=0), out.shape), x)


@dataclass(frozen=True)
class _Selection:
    """Advanced indexing, as `positions` along one axis of `merged`, which stands for all the indexed axes."""

    order: list[int]
    """The order of axes that brings the indexed ones together, where the result has them."""
    merged: Value
    axis: int
    positions: Value

    @staticmethod
    def of(x: Value, indices: Indices) -> "_Selection":
        expanded: list[Value | None] = []
        for index in indices:
            if index is None or not _is_mask(index):
                expanded.append(index and op.cast(index, dtypes.INT64))
                continue
            covered = x.shape[len(expanded) :][: index.rank]
            for own, size in zip(index.shape, covered, strict=True):
                op.same_size(own, size, "the mask {} does not fit {}", index.type, x.type)
            expanded += _coordinates(index)
        given = {axis: index for axis, index in enumerate(expanded) if index is not None}
        others = [axis for axis in range(x.rank) if axis not in given]
        first = min(given) if max(given) - min(given) < len(given) else 0
        order = [*others[:first], *given, *others[first:]]
        sizes, rest = tuple(x.shape[axis] for axis in given), [x.shape[axis] for axis in others]
        merged = reshaped(permute(None, x, order), (*rest[:first], dims.product(sizes), *rest[first:]))
        coordinates = list(given.values())
        positions = coordinates[0] if len(given) == 1 else op.flat_positions(sizes, coordinates)
        return _Selection(order, merged, first, positions)

    def shape_with(self, middle: Shape) -> Shape:
        return (*self.merged.shape[: self.axis], *middle, *self.merged.shape[self.axis + 1 :])


def _is_mask(index: Value) -> bool:
    return index.dtype in (dtypes.BOOL, dtypes.UINT8)


@converter("index", "_unsafe_index")
def index(out: ValueType, x: Value, indices: Indices) -> Value:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if _is_grid(given):
        for axis, index in reversed(given.items()):
            x = op.take(x, reshaped(op.cast(index, dtypes.INT64), (index.type.size,)), axis=axis)
        return x
    selection = _Selection.of(x, indices)
    return op.take(selection.merged, selection.positions, axis=selection.axis)


def _is_grid(given: dict[int, Value]) -> bool:
    """Whether neighbouring axes each have a vector of their own, as in resizing, and so can be read one by one."""
    return max(given) - min(given) < len(given) and all(
        not _is_mask(index) and index.shape[1:] == (1,) * (max(given) - axis) and index.rank
        for axis, index in given.items()
    )


@converter("index_put", "_unsafe_index_put")
def index_put(out: ValueType, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    values = op.cast(values, x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(given[0][1]) and values.type.size == 1 and not accumulate:
        ((axis, mask),) = given
        mask = reshaped(op.cast(mask, dtypes.BOOL), (*mask.shape, *[1] * (x.rank - axis - mask.rank)))
        return op.where(mask, reshaped(values, ()), x)
    selection = _Selection.of(x, indices)
    positions, axis = selection.positions, selection.axis
    selected, flat = selection.shape_with(positions.shape), selection.shape_with((positions.type.size,))
    values = reshaped(values, values.shape[max(values.rank - len(selected), 0) :])
    updates = reshaped(op.broadcast_to(values, shape=selected), flat)
    places = op.broadcast_to(reshaped(positions, op.with_size((1,) * len(flat), axis, flat[axis])), shape=flat)
    written = _scatter(selection.merged, places, updates, axis, "add" if accumulate else "replace")
    unmerged = reshaped(written, tuple(x.shape[axis] for axis in selection.order))
    return permute(out, unmerged, [selection.order.index(axis) for axis in range(x.rank)])
