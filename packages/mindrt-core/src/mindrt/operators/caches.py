"""Operators on a decoder's cache of keys and values."""

from mindrt.ir import Dim, Value, ValueType, dims, dtypes, operator, require
from mindrt.operators.elementwise import less, minimum, relu, subtract, where
from mindrt.operators.indexing import take_along_axis
from mindrt.operators.movement import arange, broadcast_to, concat, expand_dims, full, reshape, scalar_of
from mindrt.operators.rules import common_dtype, require_axes, same_size, with_size


def _with_rows(cache: Value, rows: Value, starts: Value, axis: int, length: Dim) -> ValueType:
    require_axes(cache, axis)
    facts = ("the rows {} do not fit the cache {} along axis {}", rows.type, cache.type, axis)
    require(cache.rank == rows.rank, *facts)
    pairs = zip(with_size(cache.shape, axis, length), with_size(rows.shape, axis, length), strict=True)
    shape = tuple(same_size(a, b, *facts) for a, b in pairs)
    common_dtype(starts, among={dtypes.INT64})
    is_one_each = starts.rank == 1 and axis > 0 and dims.equal(starts.shape[0], shape[0])
    require(starts.rank == 0 or is_one_each, "{} is not one start, nor one for each of {}", starts.type, cache.type)
    return ValueType(common_dtype(cache, rows), shape)


@operator()
def continue_cache(past: Value, rows: Value, starts: Value, *, length: Dim) -> ValueType:
    """For each sequence its `past` up to its start, then its new `rows`, then zeros, to `length` in all.

    The tensors are [batch, heads, length, size], of any one dtype. `starts` is int64, with one number for all or one
    for each sequence, from 0 to the length of the past. `length` is at least that of the past.
    """
    require(past.rank == 4, "the past must have four axes, not be {}", past.type)
    require(dims.less_equal(past.shape[2], length), "the past {} is longer than {}", past.type, length)
    return _with_rows(past, rows, starts, 2, length)


@continue_cache.decomposes
def _(past: Value, rows: Value, starts: Value, *, length: Dim) -> Value:
    batch, heads, count, size = rows.shape
    padded = concat(rows, full((batch, heads, 1, size), 0, rows.dtype), axis=2)
    firsts = reshape(starts, shape=(starts.type.size, 1, 1, 1))

    def after_start(first: Dim, many: Dim) -> Value:
        return subtract(expand_dims(arange(first, many), 1), firsts)

    def new_rows(places: Value) -> Value:
        chosen = minimum(relu(places), scalar_of(count))
        return take_along_axis(padded, broadcast_to(chosen, shape=(batch, heads, places.shape[2], size)), axis=2)

    known = past.shape[2]
    if known == 0:
        return new_rows(after_start(0, length))
    # Only the few new rows are gathered, so the past is read once, on its way into the result.
    within = after_start(0, known)
    return concat(where(less(within, 0), past, new_rows(within)), new_rows(after_start(known, length - known)), axis=2)


@operator(overwrites=True)
def write_rows(room: Value, rows: Value, starts: Value, *, axis: int) -> ValueType:
    """`room` with `rows` in the place of its own, from `starts` on along `axis`. The kernel changes `room` itself.

    Only the compiler makes it, for a cache that a state holds. A device without a kernel has its caches copied.
    The tensors have any one dtype. `starts` is int64: a scalar, or one for each position along the first axis. Each is
    clamped, so that the rows fit.
    """
    _with_rows(room, rows, starts, axis, 0)
    require(dims.less_equal(rows.shape[axis], room.shape[axis]), "{} has no room for {}", room.type, rows.type)
    return room.type
