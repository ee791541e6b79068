"""Matrix products and attention."""

import math
from collections.abc import Callable

from mindrt.ir import Dim, Fusion, Value, ValueType, dims, dtypes, operator, require
from mindrt.operators.elementwise import add, cast, equal, less, less_equal, logical_and, multiply, where, widened
from mindrt.operators.movement import arange, broadcast_to, expand_dims, matrix_transpose, reshape, squeeze
from mindrt.operators.normalisation import softmax
from mindrt.operators.reductions import reduce_max
from mindrt.operators.rules import broadcast_shapes, common_dtype, require_broadcasts_to, same_size


@operator(Fusion.ANCHOR, factors=2)
def matmul(a: Value, b: Value) -> ValueType:
    """`a @ b`: [..., rows, depth] by [..., depth, columns] gives [..., rows, columns].

    Both have at least two axes, and those in front broadcast. They have one dtype, a float or an integer. 16-bit floats
    accumulate in float32, and a depth of 0 gives zeros.
    """
    facts = ("cannot multiply the matrices {} and {}", a.type, b.type)
    require(a.rank >= 2 and b.rank >= 2, *facts)
    same_size(a.shape[-1], b.shape[-2], *facts)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return ValueType(common_dtype(a, b, among=dtypes.NUMBERS), (*batch, a.shape[-2], b.shape[-1]))


def dot(a: Value, b: Value, multiply_matrices: Callable[[Value, Value], Value] = matmul) -> Value:
    """NumPy's `a @ b`, in which either side may be a vector."""
    product = multiply_matrices(expand_dims(a, 0) if a.rank == 1 else a, expand_dims(b, 1) if b.rank == 1 else b)
    return squeeze(product, *[axis for axis, side in ((-2, a), (-1, b)) if side.rank == 1])


@operator(Fusion.ANCHOR, factors=3)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    scale: float,
    causal_offset: Dim | None = None,
    zero_masked_rows: bool = False,
) -> ValueType:
    """`softmax(query @ key.T * scale + mask) @ value`, on tensors of shape [batch, heads, length, size].

    Keys and values may have fewer heads: each then serves a group of neighbouring query heads. `mask` broadcasts to
    [batch, heads, queries, keys], and is added if it holds floats; False in a bool mask counts as -inf. With a
    `causal_offset`, query `i` sees the keys up to `i + causal_offset` only. A row whose scores are all -inf gives NaN,
    as the formula does, or zeros under `zero_masked_rows`.

    All have one float dtype, but the mask may be bool. The result is [batch, heads, queries, size of the values].
    """
    return _attended(query, key, value, *([mask] if mask else []))


@operator(Fusion.ANCHOR, factors=3)
def banded_attention(
    query: Value,
    key: Value,
    value: Value,
    inside: Value,
    outside: Value,
    starts: Value,
    ends: Value,
    *,
    scale: float,
    causal_offset: Dim | None = None,
    zero_masked_rows: bool = False,
) -> ValueType:
    """`attention` whose mask is `inside` for each query's keys from `starts` up to `ends`, and `outside` for the rest.

    The bounds are int64 of any size and broadcast to [batch, heads, queries, 1]. The masks are of one dtype, and
    usually have one row each. So a causal or sliding mask with padding takes no memory for each query and key.
    """
    common_dtype(inside, outside)
    common_dtype(starts, ends, among={dtypes.INT64})
    result = _attended(query, key, value, inside, outside)
    for bounds in (starts, ends):
        require_broadcasts_to(bounds.shape, (*result.shape[:3], 1))
    return result


def _attended(query: Value, key: Value, value: Value, *masks: Value) -> ValueType:
    facts = ("the query {}, key {} and value {} do not fit together", query.type, key.type, value.type)
    require(query.rank == key.rank == value.rank == 4, *facts)
    batch, heads, queries, size = query.shape
    for a, b in (*zip(key.shape[:3], value.shape[:3], strict=True), (batch, key.shape[0]), (size, key.shape[3])):
        same_size(a, b, *facts)
    require(dims.equal(heads // dims.maximum(key.shape[1], 1) * key.shape[1], heads), *facts)
    for mask in masks:
        common_dtype(mask, among={dtypes.BOOL, query.dtype})
        require_broadcasts_to(mask.shape, (batch, heads, queries, key.shape[2]))
    return ValueType(common_dtype(query, key, value, among=dtypes.FLOATS), (batch, heads, queries, value.shape[3]))


def repeat_heads(x: Value, heads: Dim) -> Value:
    """Keys or values with each head repeated for its group of query heads."""
    batch, groups, length, size = x.shape
    if groups == heads:
        return x
    repeated = broadcast_to(expand_dims(x, 2), shape=(batch, groups, heads // groups, length, size))
    return reshape(repeated, shape=(batch, heads, length, size))


def banded_mask(keys: Dim, inside: Value, outside: Value, starts: Value, ends: Value) -> Value:
    """The mask of `banded_attention`, written out."""
    positions = arange(0, keys)
    return where(logical_and(less_equal(starts, positions), less(positions, ends)), inside, outside)


def mask_scores(scores: Value, mask: Value | None, causal_offset: Dim | None) -> Value:
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype == dtypes.BOOL else add(scores, widened(mask))
    if causal_offset is None:
        return scores
    queries, keys = scores.shape[2:]
    return where(less_equal(arange(0, keys), expand_dims(arange(causal_offset, queries), 1)), scores, -math.inf)


def softmax_or_zeros(scores: Value) -> Value:
    """The softmax of each row, or zeros where all of it is masked."""
    return where(equal(reduce_max(scores, axes=(3,)), -math.inf), 0, softmax(scores, axes=(3,)))


@attention.decomposes
def _(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    scale: float,
    causal_offset: Dim | None,
    zero_masked_rows: bool,
) -> Value:
    key, value = (repeat_heads(widened(x), query.shape[1]) for x in (key, value))
    scores = mask_scores(multiply(matmul(widened(query), matrix_transpose(key)), scale), mask, causal_offset)
    weights = softmax_or_zeros(scores) if zero_masked_rows else softmax(scores, axes=(3,))
    return cast(matmul(weights, value), query.dtype)


@banded_attention.decomposes
def _(query: Value, key: Value, value: Value, *band: Value, **attributes: object) -> Value:
    return attention(query, key, value, banded_mask(key.shape[2], *band), **attributes)
