"""Operators for a batch of sentences whose real tokens lie one after another, without the padding between them."""

import math
from collections.abc import Sequence

from mindrt.ir import Dim, Fusion, Value, ValueType, constant, dims, dtypes, new_size, operator, require
from mindrt.operators.elementwise import add, cast, less, less_equal, logical_and, multiply, subtract, where
from mindrt.operators.indexing import take
from mindrt.operators.linear import attention, banded_attention, banded_mask
from mindrt.operators.movement import expand_dims, iota, narrow, pad, reshape, scalar_of, squeeze, transpose
from mindrt.operators.reductions import reduce_sum
from mindrt.operators.rules import common_dtype, same_size

_SWAP_FIRST_AXES = (1, 0, 2, 3)


@operator(Fusion.STRUCTURAL, reads_values=True)
def find_tokens(
    mask: Value, *numbers: Value, read: tuple[int, ...], keeps_empty: bool, only_ends: bool
) -> Sequence[ValueType]:
    """The tokens to compute, under a `mask` of shape [sentences, length]. Only the compiler adds it.

    They are those where it is 1. A sentence is kept whole if its mask has anything but 0 and 1, is 0 at one of the
    positions `read`, under `keeps_empty` has no 1, or under `only_ends` has a 1 after a 0. All are kept whole if an
    element of `numbers` is NaN, or 10,000 or more from zero.

    The int64 results are each token's position in the flattened mask; for each element of the mask the number of its
    token, or -1; and each sentence's first token, with the count of all after the last.
    """
    require(mask.rank == 2, "a padding mask has two axes, and cannot be {}", mask.type)
    shapes = ((new_size("tokens"),), mask.shape, (mask.shape[0] + 1,))
    return [ValueType(dtypes.INT64, shape) for shape in shapes]


@operator(Fusion.ANCHOR, factors=3)
def packed_attention(
    query: Value,
    key: Value,
    value: Value,
    starts: Value,
    *masks: Value,
    length: Dim,
    packs_queries: bool,
    scale: float,
    causal_offset: Dim | None = None,
    zero_masked_rows: bool = False,
) -> ValueType:
    """`attention` within each sentence, on keys and values of shape [1, heads, tokens, size].

    Sentence `i` has the tokens from `starts[i]` up to `starts[i + 1]`, at most `length` of them. These int64 bounds
    rise from 0 to the number of tokens; otherwise the result may be anything, but a kernel stays within its tensors.
    Under `packs_queries` the queries and the result lie in the same way, and else they are [sentences, heads, queries,
    size]. A sentence without keys gives zeros.

    `masks` are none, the one of `attention`, or the four of `banded_attention`. They are those of a batch in which each
    sentence's tokens come first, and are padded to `length`.
    """
    common_dtype(starts, among={dtypes.INT64})
    require(len(masks) in (0, 1, 4), "expected one mask or a band, not {} masks", len(masks))
    facts = ("the query {}, key {} and value {} are not packed by {}", query.type, key.type, value.type, starts.type)
    require(query.rank == key.rank == value.rank == 4 and starts.rank == 1, *facts)
    require(dims.less(0, starts.shape[0]), *facts)
    packed = (query, key, value) if packs_queries else (key, value)
    for x in packed:
        same_size(x.shape[0], 1, *facts)
        same_size(x.shape[2], key.shape[2], *facts)

    def padded(x: Value) -> Value:
        return Value(ValueType(x.dtype, (starts.shape[0] - 1, x.shape[1], length, x.shape[3])))

    operands = (padded(query) if packs_queries else query, padded(key), padded(value), *masks)
    (banded_attention if len(masks) == 4 else attention).type_rule(*operands, scale=scale)
    return ValueType(query.dtype, (*query.shape[:3], value.shape[3]))


@packed_attention.decomposes
def _(
    query: Value,
    key: Value,
    value: Value,
    starts: Value,
    *masks: Value,
    length: Dim,
    packs_queries: bool,
    **rest: object,
) -> Value:
    sentences = starts.shape[0] - 1
    tokens = key.shape[2]
    first, last = (expand_dims(narrow(starts, 0, shift, sentences), 1) for shift in (0, 1))
    numbers = add(first, iota(size=length))
    exists = less(numbers, last)

    def padded(x: Value) -> Value:
        with_zeros = pad(squeeze(x, 0), constant(0, x.dtype), before=(0, 0, 0), after=(0, 1, 0))
        return transpose(
            take(with_zeros, where(exists, numbers, scalar_of(tokens)), axis=1), permutation=_SWAP_FIRST_AXES
        )

    mask = expand_dims(exists, 1, 2)
    if masks:
        own = banded_mask(length, *masks) if len(masks) == 4 else masks[0]
        mask = logical_and(mask, own) if own.dtype == dtypes.BOOL else where(mask, own, -math.inf)
    result = attention(padded(query) if packs_queries else query, padded(key), padded(value), mask, **rest)
    if not packs_queries:
        return where(expand_dims(less(first, last), 1, 2), result, 0)
    # A token's place among the padded ones is its number, plus the padding of the sentences that end before it.
    numbers = iota(size=tokens)
    padding = multiply(
        cast(less_equal(last, numbers), dtypes.INT64), subtract(scalar_of(length), subtract(last, first))
    )
    places = add(numbers, squeeze(reduce_sum(padding, axes=(0,)), 0))
    _, heads, _, size = result.shape
    rows = reshape(transpose(result, permutation=_SWAP_FIRST_AXES), shape=(1, heads, sentences * length, size))
    return take(rows, places, axis=2)
