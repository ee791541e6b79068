"""The converter for TfIdfVectorizer, over integer tokens."""

from itertools import pairwise
from typing import Literal

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.ranges import Natural, Naturals, PositiveInt
from mindrt.frontends.onnx.registry import Floats, Ints, converter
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
    weights: Floats = (),
) -> Value:
    require(x.rank in (1, 2), "expected one row of tokens or several, not {}", x.type)
    require(len(ngram_counts) <= _MOST_GRAM_LENGTH, "n-grams may have at most {} tokens", _MOST_GRAM_LENGTH)
    facts = ("min_gram_length is {}, above max_gram_length, {}", min_gram_length, max_gram_length)
    require(min_gram_length <= max_gram_length, *facts)
    facts = ("max_gram_length is {}, but ngram_counts has {} lengths", max_gram_length, len(ngram_counts))
    require(max_gram_length <= len(ngram_counts), *facts)
    bounds = [*ngram_counts, len(pool_int64s)]
    whole = all(low <= high and (high - low) % size == 0 for size, (low, high) in enumerate(pairwise(bounds), 1))
    require(whole, "ngram_counts {} do not divide pool_int64s into n-grams", ngram_counts)
    rows = op.reshape(op.cast(x, dtypes.INT64), shape=(dims.product(x.shape[:-1]), x.shape[-1]))
    parts = []
    for length, pool in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts[1:]), 1):
        grams = pool.reshape(-1, length)
        if min_gram_length <= length <= max_gram_length:
            parts.append(_occurrences(rows, grams, max_skip_count if length > 1 else 0))
        else:
            parts.append(op.full((rows.shape[0], len(grams)), 0, dtypes.FLOAT32))
    found = op.concat(*parts, axis=1)
    found = op.minimum(found, 1) if mode == "IDF" else found
    found = op.multiply(found, constant(weights, dtypes.FLOAT32)) if weights and mode != "TF" else found
    empty = op.full((rows.shape[0], max(ngram_indexes) + 1), 0, dtypes.FLOAT32)
    places = op.broadcast_to(constant(ngram_indexes, dtypes.INT64), shape=found.shape)
    counts = op.scatter_along_axis(empty, places, found, axis=1, combine="add")
    return op.reshape(counts, shape=(*x.shape[:-1], counts.shape[1]))


def _occurrences(rows: Value, grams: Array, most_skipped: int) -> Value:
    """float32[rows, grams]: how often each gram is in each row, with its tokens evenly spaced."""
    tokens, length = rows.shape[1], grams.shape[1]
    spacings = op.expand_dims(op.arange(1, dims.minimum(most_skipped + 1, tokens)), 1, 2)
    # [spacings, starts, length]
    positions = op.add(op.multiply(spacings, op.iota(size=length)), op.expand_dims(op.iota(size=tokens), 1))
    inside = op.less(positions, op.scalar_of(tokens))
    windows = op.take(rows, op.where(inside, positions, 0), axis=1)
    matches = op.logical_and(op.equal(op.expand_dims(windows, 3), constant(grams)), op.expand_dims(inside, 2))
    whole = op.cast(op.reduce_min(matches, axes=(4,)), dtypes.FLOAT32)
    return op.squeeze(op.reduce_sum(whole, axes=(1, 2)), 1, 2, 4)
