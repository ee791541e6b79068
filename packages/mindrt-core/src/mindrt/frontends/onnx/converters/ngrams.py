"""The converter for TfIdfVectorizer."""

from itertools import pairwise
from typing import Literal

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.ranges import Natural, Naturals, PositiveInt
from mindrt.frontends.onnx.registry import Floats, Ints, Strings, converter
from mindrt.ir import Array, Value, constant, dims, dtypes, require

_MOST_GRAM_LENGTH = 64


@converter("TfIdfVectorizer")
def count_ngrams(
    x: Value,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: PositiveInt,
    max_gram_length: PositiveInt,
    max_skip_count: Natural,
    ngram_counts: Naturals,
    ngram_indexes: Naturals,
    pool_int64s: Ints = (),
    pool_strings: Strings = (),
    weights: Floats = (),
) -> Value:
    require(x.rank in (1, 2), "expected one row of tokens or several, not {}", x.type)
    require(len(ngram_counts) <= _MOST_GRAM_LENGTH, "n-grams may have at most {} tokens", _MOST_GRAM_LENGTH)
    facts = ("min_gram_length is {}, above max_gram_length, {}", min_gram_length, max_gram_length)
    require(min_gram_length <= max_gram_length, *facts)
    facts = ("max_gram_length is {}, but ngram_counts has {} lengths", max_gram_length, len(ngram_counts))
    require(max_gram_length <= len(ngram_counts), *facts)
    require(not (pool_int64s and pool_strings), "it has both pool_int64s and pool_strings")
    if pool_strings:
        pool = np.array(pool_strings, dtypes.STRING)
    else:
        op.common_dtype(x, among=dtypes.INTEGERS)
        pool, x = np.array(pool_int64s, np.int64), op.cast(x, dtypes.INT64)
    spans = list(enumerate(pairwise([*ngram_counts, len(pool)]), 1))
    whole = all(low <= high and (high - low) % length == 0 for length, (low, high) in spans)
    require(whole, "ngram_counts {} do not divide the pool into n-grams", ngram_counts)
    firsts = np.cumsum([0, *((high - low) // length for length, (low, high) in spans)])
    require(len(ngram_indexes) == firsts[-1] > 0, "ngram_indexes must have a place for each of {} n-grams", firsts[-1])
    require(len(weights) in (0, firsts[-1]), "weights must have a number for each of {} n-grams", firsts[-1])

    distinct, numbered = np.unique(pool, return_inverse=True)
    rows = op.reshape(x, shape=(dims.product(x.shape[:-1]), x.shape[-1]))
    tokens = op.look_up(rows, vocabulary=op.Vocabulary(distinct))
    columns = np.array(ngram_indexes, np.int64)
    found = []
    for length, (low, high) in spans[min_gram_length - 1 : max_gram_length]:
        grams = _grams_at(tokens, numbered[low:high].reshape(-1, length), len(distinct), max_skip_count)
        found.append(op.take(constant(np.append(columns[firsts[length - 1] : firsts[length]], -1)), grams, axis=0))
    counts = _tally(op.concat(*found, axis=1), max(ngram_indexes) + 1)
    counts = op.minimum(counts, 1) if mode == "IDF" else counts
    if weights and mode != "TF":
        unweighted = op.full(counts.shape[1:], 0, dtypes.FLOAT32)
        by_column = op.scatter_along_axis(unweighted, constant(columns), constant(weights, dtypes.FLOAT32), axis=0)
        counts = op.multiply(counts, by_column)
    return op.reshape(counts, shape=(*x.shape[:-1], counts.shape[1]))


def _tally(columns: Value, width: int) -> Value:
    """float32[rows, width]: how often each number is in each row. -1 counts for nothing."""
    empty = op.full((columns.shape[0], width), 0, dtypes.FLOAT32)
    ones = op.cast(op.less_equal(0, columns), dtypes.FLOAT32)
    return op.scatter_along_axis(empty, columns, ones, axis=1, combine="add")


def _grams_at(tokens: Value, grams: Array, token_count: int, most_skipped: int) -> Value:
    """For each start and even spacing in each row of `tokens`, the position of that n-gram among `grams`, or -1.

    It walks a trie: each step looks up the prefix so far together with the next token.
    """
    rows, width = tokens.shape
    length = grams.shape[1]
    spacings = op.arange(1, dims.minimum(most_skipped + 1, width) if length > 1 else 1)
    beyond = op.pad(tokens, constant(-1, dtypes.INT64), before=(0, 0), after=(0, 1))
    prefixes, known = op.full((), 0, dtypes.INT64), np.zeros(len(grams), np.int64)
    for step in range(length):
        positions = op.add(op.expand_dims(op.multiply(spacings, step), 1), op.iota(size=width))
        following = op.take(beyond, op.minimum(positions, op.scalar_of(width)), axis=1)
        # The base leaves room for -1, so that a pair with an unknown part is no key.
        pairs = op.add(op.multiply(prefixes, token_count + 1), following)
        keys = known * (token_count + 1) + grams[:, step]
        if step < length - 1:
            keys, known = np.unique(keys, return_inverse=True)
        prefixes = op.look_up(pairs, vocabulary=op.Vocabulary(keys.astype(np.int64)))
    return op.reshape(prefixes, shape=(rows, spacings.shape[0] * width))
