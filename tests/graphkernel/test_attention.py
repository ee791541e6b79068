"""Attention is recognised however it was written, and gives what the written form gives."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindrt import operators as op
from mindrt.backend import Symbol, ValueType, constant, dtypes
from tests.graphkernel.harness import AnyDevice, assert_same, build, counts, draw, rewritten
from tests.graphkernel.interpreter import run_graph

B, Q, PAST = Symbol("batch"), Symbol("queries"), Symbol("past")
K = PAST + Q
LOWEST = float(np.finfo(np.float32).min)
TYPES = [(B, 4, Q, 3), (B, 4, K, 3), (B, 4, K, 5), (B, 1, 1, K), ValueType(dtypes.BOOL, (B, 1, Q, K)), (PAST,)]


def product(query, key):
    return op.matmul(query, op.matrix_transpose(key))


def causal(offset=PAST):
    return op.less_equal(op.arange(0, K), op.expand_dims(op.arange(offset, Q), 1))


def additive(visible, fill):
    return op.where(visible, constant(0, dtypes.FLOAT32), fill)


def softmax(scores):
    return op.softmax(scores, axes=(scores.rank - 1,))


def flat(x):
    return op.reshape(x, shape=(B * 4, *x.shape[2:]))


def unflat(x):
    return op.reshape(x, shape=(B, 4, *x.shape[1:]))


SCORES = {
    "plain": lambda q, k, bias, shown: product(q, k),
    "divided, then biased": lambda q, k, bias, shown: op.add(op.divide(product(q, k), 1.7), bias),
    "biased, then scaled": lambda q, k, bias, shown: op.multiply(op.add(bias, product(q, k)), 0.3),
    "scale on the query": lambda q, k, bias, shown: product(op.multiply(q, 0.3), k),
    "scale on both": lambda q, k, bias, shown: op.matmul(op.multiply(q, 0.5), op.multiply(op.matrix_transpose(k), 0.5)),
    "hidden by a choice": lambda q, k, bias, shown: op.where(shown, product(q, k), -math.inf),
    "filled with the lowest": lambda q, k, bias, shown: op.where(op.logical_not(shown), LOWEST, product(q, k)),
    "filled with a billion": lambda q, k, bias, shown: op.where(shown, op.multiply(product(q, k), 40), -1e9),
    "filled where true": lambda q, k, bias, shown: op.where(shown, -math.inf, product(q, k)),
    "two masks": lambda q, k, bias, shown: op.add(op.where(shown, op.add(product(q, k), bias), -math.inf), bias),
    "causal": lambda q, k, bias, shown: op.where(causal(), product(q, k), -math.inf),
    "causal, added": lambda q, k, bias, shown: op.add(product(q, k), additive(causal(), LOWEST)),
    "causal and padded": lambda q, k, bias, shown: op.add(
        product(q, k), additive(op.logical_and(shown, causal()), -math.inf)
    ),
    "causal and padded with the lowest": lambda q, k, bias, shown: op.add(
        product(q, k), additive(op.logical_and(shown, causal()), LOWEST)
    ),
    "causal, then biased": lambda q, k, bias, shown: op.add(op.where(causal(), product(q, k), -math.inf), bias),
    "causal, cut from a triangle": lambda q, k, bias, shown: op.where(
        op.narrow(op.narrow(constant(np.tri(8, dtype=bool)), 0, PAST, Q), 1, 0, K), product(q, k), LOWEST
    ),
    "causal, first row hidden": lambda q, k, bias, shown: op.add(product(q, k), additive(causal(-1), LOWEST)),
    "biased while merged": lambda q, k, bias, shown: op.add(
        unflat(op.add(product(flat(q), flat(k)), flat(op.broadcast_to(bias, shape=(B, 4, 1, K))))), bias
    ),
    "heads merged with the batch": lambda q, k, bias, shown: op.add(unflat(product(flat(q), flat(k))), bias),
}
CAUSAL = {
    **dict.fromkeys(["causal", "causal, added", "causal, cut from a triangle"], "no mask"),
    **dict.fromkeys(["causal and padded", "causal, then biased"], "a mask"),
}


def guard_by_nan(scores):
    return op.where(op.is_nan(softmax(scores)), 0, softmax(scores))


def guard_by_all(scores):
    some = op.reduce_max(op.logical_not(op.equal(scores, -math.inf)), axes=(3,))
    return op.where(op.logical_not(some), op.full(scores.shape, 0, scores.dtype), softmax(scores))


WEIGHTS = {"softmax": softmax, "NaN guard": guard_by_nan, "all guard": guard_by_all, "max guard": op.softmax_or_zeros}


def written(scores, weights="softmax"):
    return build(
        lambda q, k, v, bias, shown, _: op.matmul(WEIGHTS[weights](SCORES[scores](q, k, bias, shown)), v), *TYPES
    )


def only_attention(graph):
    (node,) = (node for node in graph.nodes if node.operator is op.attention)
    assert not {"matmul", "softmax"} & set(counts(graph))
    return node


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("scores", SCORES)
def test_each_form_is_recognised(scores, weights):
    graph = written(scores, weights)
    result = rewritten(graph)
    node = only_attention(result)
    assert node.inputs[:3] == graph.inputs[:3]
    assert node.attributes["zero_masked_rows"] == (weights != "softmax")
    assert node.attributes["causal_offset"] == (PAST if scores in CAUSAL else None)
    if scores in CAUSAL:
        assert len(node.inputs) == (4 if CAUSAL[scores] == "a mask" else 3)
    assert_same(graph, result, draw(graph, {B: 3, Q: 2, PAST: 0}))


@settings(max_examples=120)
@given(
    st.sampled_from(list(SCORES)),
    st.sampled_from(list(WEIGHTS)),
    st.tuples(*[st.integers(0, 3)] * 3),
    st.lists(st.integers(0, 20), max_size=1),
    st.booleans(),
    st.integers(0, 99),
)
def test_the_rewrite_changes_no_result(scores, weights, sizes, second_readers, special, seed):
    graph = written(scores, weights)
    also = [graph.nodes[index % len(graph.nodes)].output for index in second_readers]
    graph = replace(graph, outputs=(*graph.outputs, *also))
    sizes = dict(zip((B, Q, PAST), sizes, strict=True))
    # A guard or a finite fill hides NaN scores, which the operator does not: see the next test.
    hides_nan = weights == "NaN guard" or "causal" in scores or scores.startswith(("filled with", "two masks"))
    arrays, odd = draw(graph, sizes, seed), draw(graph, sizes, seed, special)
    assert_same(graph, rewritten(graph), [*arrays[:2], *odd[2:3], *arrays[3:]] if hides_nan else odd)


def test_a_nan_query_is_not_taken_for_a_masked_row():
    graph = written("plain", "NaN guard")
    arrays = draw(graph, {B: 1, Q: 2, PAST: 0})
    arrays[0][0, 0, 0] = np.nan
    assert np.isnan(run_graph(rewritten(graph), arrays)[0]).sum() == 5


@pytest.mark.parametrize("whole", [False, True], ids=["written out", "arrived whole"])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("batch", [B, 1])
def test_repeated_heads_are_not_copied(whole, groups, batch):
    def grouped(query, key, value):
        key, value = op.repeat_heads(key, 4), op.repeat_heads(value, 4)
        if whole:
            return op.attention(query, key, value, scale=0.5)
        merged = op.matrix_transpose(op.reshape(key, shape=(batch * 4, PAST, 3)))
        return op.matmul(softmax(op.matmul(query, op.reshape(merged, shape=(batch, 4, 3, PAST)))), value)

    graph = build(grouped, (batch, 4, Q, 3), (batch, groups, PAST, 3), (batch, groups, PAST, 5))
    result = rewritten(graph)
    assert counts(result) == {"attention": 1}
    assert_same(graph, result, draw(graph, {B: 2, Q: 2, PAST: 3}))


@pytest.mark.parametrize("batch", [(), (B,)])
def test_fewer_axes(batch):
    def attend(query, key, value, bias):
        return op.matmul(softmax(op.add(product(query, key), bias)), value)

    graph = build(attend, (*batch, Q, 3), (*batch, PAST, 3), (*batch, PAST, 2), (*batch, Q, PAST))
    only_attention(result := rewritten(graph))
    assert_same(graph, result, draw(graph, {B: 2, Q: 2, PAST: 3}))


def test_heads_that_are_split_only_for_the_mask():
    def attend(query, key, value, bias, *_):
        scores = flat(op.add(unflat(product(flat(query), flat(key))), bias))
        return unflat(op.matmul(softmax(scores), flat(value)))

    graph = build(attend, *TYPES)
    result = rewritten(graph)
    assert counts(result) == {"attention": 1}
    assert_same(graph, result, draw(graph, {B: 2, Q: 2, PAST: 1}))


def test_heads_that_are_merged_throughout_are_not_copied():
    def attend(query, key, value, *_):
        return unflat(op.matmul(softmax(product(op.multiply(flat(query), 0.5), flat(key))), flat(value)))

    graph = build(attend, *TYPES)
    result = rewritten(graph)
    assert counts(result) == {"attention": 1}
    assert_same(graph, result, draw(graph, {B: 2, Q: 2, PAST: 1}))


def test_a_padding_mask_stays_one_row():
    def attend(x, shown):
        everything = op.reshape(op.less_equal(0, op.iota(size=Q)), shape=(1, 1, Q, 1))
        return op.matmul(softmax(op.add(product(x, x), additive(op.logical_and(everything, shown), LOWEST))), x)

    graph = build(attend, (B, 2, Q, 3), ValueType(dtypes.BOOL, (B, 1, 1, Q)))
    result = rewritten(graph)
    assert only_attention(result).inputs[3].shape == (B, 1, 1, Q)
    assert_same(graph, result, draw(graph, {B: 3, Q: 2}))


def test_a_mask_with_a_larger_batch_than_the_operands():
    graph = build(lambda x, bias: op.matmul(softmax(op.add(product(x, x), bias)), x), (1, 2, Q, 3), (B, 1, 1, Q))
    only_attention(result := rewritten(graph))
    assert_same(graph, result, draw(graph, {B: 3, Q: 2}))


@pytest.mark.parametrize(("offset", "found"), [(0, 0), (1, 1), (-1, None)])
def test_a_constant_triangle_is_causal(offset, found):
    mask = np.where(np.tri(4, 4, offset), 0, LOWEST).astype(np.float32)
    graph = build(lambda x: op.matmul(softmax(op.add(product(x, x), mask)), x), (B, 2, 4, 3))
    result = rewritten(graph)
    assert only_attention(result).attributes["causal_offset"] == found
    assert_same(graph, result, draw(graph, {B: 2}))


@pytest.mark.parametrize(
    "attend",
    [
        lambda x: op.matmul(op.softmax(product(x, x), axes=(2,)), x),
        lambda x: op.matmul(softmax(op.where(op.less(product(x, op.exp(x)), 0), -1e4, product(x, x))), x),
        lambda x: op.matmul(softmax(op.tanh(product(x, x))), x),
        lambda x: (op.matmul(softmax(product(x, x)), x), softmax(product(x, x))),
        lambda x: op.matmul(op.cast(op.cast(softmax(product(x, x)), dtypes.BFLOAT16), x.dtype), x),
    ],
    ids=[
        "softmax down the columns",
        "a fill that is not absorbing",
        "capped scores",
        "weights that are an output",
        "rounded weights",
    ],
)
def test_a_near_miss_is_left_alone(attend):
    assert "attention" not in counts(rewritten(build(attend, (B, 2, Q, 3))))


def distance():
    return op.subtract(op.expand_dims(op.arange(PAST, Q), 1), op.arange(0, K))


def inverted(shown):
    """As older releases of transformers make a bias of the padding."""
    hidden = op.subtract(1, op.cast(op.broadcast_to(shown, shape=(B, 1, Q, K)), dtypes.FLOAT32))
    return op.where(op.cast(hidden, dtypes.BOOL), LOWEST, hidden)


def cut_triangle():
    return op.slice_axis(op.narrow(constant(np.tri(8, dtype=bool)), 0, PAST, Q), 1, 0, K)


BANDS = {
    "the lowest": lambda shown, own: additive(op.logical_and(causal(), shown), LOWEST),
    "ten thousand": lambda shown, own: additive(op.logical_and(causal(), shown), -1e4),
    "first row hidden": lambda shown, own: additive(causal(-1), LOWEST),
    "two masks, summed": lambda shown, own: op.add(op.expand_dims(additive(causal(), LOWEST), 0, 1), inverted(shown)),
    "one mask filled by another": lambda shown, own: op.where(
        op.cast(inverted(shown), dtypes.BOOL), LOWEST, additive(causal(), LOWEST)
    ),
    "a constant triangle": lambda shown, own: op.add(additive(cut_triangle(), LOWEST), additive(shown, -1e4)),
    "a sliding window": lambda shown, own: additive(
        op.logical_and(op.logical_and(causal(), op.less(distance(), 2)), shown), LOWEST
    ),
    "outside a window": lambda shown, own: op.where(
        op.logical_or(op.less(1, distance()), op.less(distance(), -1)), -2.0, additive(shown, LOWEST)
    ),
    "fed positions": lambda shown, own: additive(op.logical_and(op.less_equal(op.arange(0, K), own), shown), LOWEST),
    "keys past fed positions": lambda shown, own: op.where(op.less(own, op.arange(0, K)), -3.0, additive(shown, -1.0)),
    "a longer mask, cut": lambda shown, own: op.slice_axis(
        additive(op.less(op.arange(0, K + 2), own), LOWEST), 3, 0, K
    ),
    "a shorter mask, padded": lambda shown, own: op.pad(
        additive(op.less(op.arange(0, PAST), own), LOWEST), -1.0, before=(0, 0, 0, 0), after=(0, 0, 0, Q)
    ),
    "a comparison that may have one key": lambda shown, own: additive(op.less(op.arange(0, Q), own), -5.0),
}


def masked_by(mask):
    def attend(query, key, value, shown, own, _):
        return op.matmul(softmax(op.add(product(query, key), mask(shown, own))), value)

    return build(
        attend, *TYPES[:3], ValueType(dtypes.BOOL, (B, 1, 1, K)), ValueType(dtypes.INT64, (B, 1, Q, 1)), (PAST,)
    )


@pytest.mark.parametrize("name", BANDS)
def test_a_mask_of_comparisons_and_rows_is_never_written_out(name):
    graph = masked_by(BANDS[name])
    result = rewritten(graph, AnyDevice())
    assert counts(result)["banded_attention"] == 1
    assert not [node for node in result.nodes if node.output.shape[-2:] == (Q, K)]
    for seed, (queries, past) in enumerate([(1, 3), (3, 0), (0, 0), *[(3, 2)] * 4 * ("one key" not in name)]):
        assert_same(graph, result, draw(graph, {B: 3, Q: queries, PAST: past}, seed))


@pytest.mark.parametrize(
    "mask",
    [
        lambda shown, own: op.add(additive(causal(), LOWEST), op.cast(own, dtypes.FLOAT32)),
        lambda shown, own: op.add(additive(causal(), -1.0), additive(op.less(distance(), 2), -2.0)),
        lambda shown, own: op.flip(additive(causal(), -1.0), 1),
    ],
    ids=["a term for each query", "three levels", "keys in another order"],
)
def test_a_mask_that_is_no_band_stays(mask):
    only_attention(rewritten(masked_by(mask), AnyDevice()))
