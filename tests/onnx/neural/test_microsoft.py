"""The fused operators of `com.microsoft`, against onnxruntime."""

from functools import partial

import numpy as np
import pytest

import mindrt
from tests.onnx.neural import peer
from tests.onnx.neural.peer import MICROSOFT, fixed, integers, normal

agree, run = partial(peer.agree, domain=MICROSOFT), partial(peer.run, domain=MICROSOFT)
X, SKIP = normal(2, 5, 8), normal(2, 5, 8, seed=1)
VECTORS = [fixed(normal(8, seed=seed)) for seed in range(3)]
TOKENS = integers(np.int32, 2, 5, low=0, high=11)
TABLES = [fixed(normal(rows, 8)) for rows in (11, 7, 2)]
PADDING = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


@pytest.mark.parametrize(
    ("kind", "inputs", "settings"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, VECTORS[0]], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, VECTORS[0]], {}),
        ("QuickGelu", [X], {}),
        ("FusedMatMul", [X, SKIP], {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [normal(8, 2, 5), normal(8, 2, 3)], {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
        (
            "FusedGemm",
            [normal(3, 8), fixed(normal(8, 8)), VECTORS[0]],
            {"activation": "LeakyRelu", "activation_alpha": 0.2},
        ),
        ("FusedGemm", [X[0], SKIP[0].T], {"activation": "Selu", "activation_alpha": 1.2, "activation_gamma": 0.7}),
        ("FusedGemm", [X[0], SKIP[0].T], {"activation": "Celu", "activation_alpha": 0.4}),
        (
            "FusedGemm",
            [X[0], SKIP[0].T],
            {"activation": "ParametricSoftplus", "activation_alpha": 1.2, "activation_beta": 0.7},
        ),
        ("FusedConv", [X, fixed(normal(3, 5, 3))], {"activation": "HardSwish"}),
        ("FusedConv", [X, fixed(normal(3, 5, 3)), fixed(normal(3)), normal(2, 3, 6)], {"activation": "Relu"}),
        ("FusedConv", [X, fixed(normal(3, 5, 3))], {"activation": "Clip", "activation_params": [0.0, 2.0]}),
        ("SkipLayerNormalization", [X, SKIP, *VECTORS], {"outputs": (0, 3)}),
        ("SkipLayerNormalization", [X, SKIP[0], VECTORS[0]], {"epsilon": 0.1}),
        ("SkipSimplifiedLayerNormalization", [X, SKIP, *VECTORS[:2]], {"outputs": (0, 3)}),
        ("EmbedLayerNormalization", [TOKENS, TOKENS % 2, *TABLES, *VECTORS[:2], PADDING], {"outputs": 3}),
        (
            "EmbedLayerNormalization",
            [TOKENS, None, *TABLES[:2], None, *VECTORS[:2], None, TOKENS[:1] % 7],
            {"outputs": 2},
        ),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_fused_operators(kind, inputs, settings):
    agree(kind, inputs, **settings)


MASKS = {
    "none": None,
    "ends": np.int32([5, 3]),
    "ends and starts": np.int32([5, 4, 0, 1]),
    "ends and offsets": np.int32([5, 3, 0, 5, 10, 0, 5, 8]),
    "a placeholder": np.int32([[1], [0]]),
    "keys": PADDING,
    "pairs": np.int32(normal(2, 5, 5) > -0.5),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention(mask):
    inputs = [X, fixed(normal(8, 20) / 2), fixed(normal(20)), MASKS[mask], None, normal(1, 2, 5, 5)]
    agree("Attention", inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 4])


@pytest.mark.parametrize("penalty", [-1e4, -2.0, float(np.finfo(np.float32).min), -np.inf])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_rows_that_are_all_padding(penalty, unidirectional):
    inputs = [X, SKIP, SKIP, None, np.int32([[0, 0, 1, 1, 1], [0, 0, 0, 0, 0]])]
    settings = {"mask_filter_value": penalty, "unidirectional": unidirectional}
    # Scores near -10,000 keep three decimals.
    agree("MultiHeadAttention", inputs, num_heads=2, tolerance=2e-3 if penalty == -1e4 else 2e-5, **settings)


@pytest.mark.parametrize("queries", [1, 3, 5])
def test_the_last_causal_query_sees_all_keys(queries):
    agree("MultiHeadAttention", [X[:, :queries], SKIP[:, :4], SKIP[:, :4]], num_heads=2, unidirectional=1)


def test_attention_with_a_past():
    mask = np.c_[np.ones((2, 3), np.int32), PADDING]
    inputs = [X, fixed(normal(8, 24) / 2), fixed(normal(24)), mask, normal(2, 2, 2, 3, 4)]
    agree("Attention", inputs, num_heads=2, unidirectional=1, outputs=2)


@pytest.mark.parametrize(
    ("others", "settings"),
    [
        ([SKIP, normal(2, 5, 4), fixed(normal(20)), PADDING], {"scale": 0.3}),
        ([SKIP, SKIP, None, MASKS["ends"], normal(2, 1, 5, 5)], {}),
        ([normal(2, 2, 7, 4), normal(2, 2, 7, 4, seed=1), fixed(normal(24))], {}),
        (
            [SKIP, SKIP, None, None, None, normal(2, 2, 3, 4), normal(2, 2, 3, 4, seed=1)],
            {"unidirectional": 1, "outputs": 3},
        ),
        (
            [SKIP, SKIP, None, None, None, normal(2, 2, 9, 4), normal(2, 2, 9, 4, seed=1), np.int32([3])],
            {"unidirectional": 1, "outputs": 3},
        ),
    ],
    ids=["bias", "masks", "cached", "past", "a buffer"],
)
def test_multi_head_attention(others, settings):
    agree("MultiHeadAttention", [X, *others], num_heads=2, **settings)


def test_packed_heads_equal_separate_ones():
    packed = normal(2, 5, 2, 3, 4)
    separate = [packed[:, :, :, index].reshape(2, 5, 8) for index in range(3)]
    expected = run("MultiHeadAttention", separate, num_heads=2)
    for inputs in ([packed], [separate[0], packed[:, :, :, 1:]]):
        np.testing.assert_allclose(run("MultiHeadAttention", inputs, num_heads=2), expected, atol=1e-6)


def grouped(new, cached, ends):
    projections = [normal(len(ends), new, width, seed=seed) for seed, width in enumerate((64, 32, 32))]
    past = [normal(len(ends), 2, cached, 16, seed=seed) for seed in (3, 4)]
    return [*projections, *past, np.int32(ends) - 1, np.int32(max(ends))]


TURNS = [fixed(function(normal(20, 8))) for function in (np.cos, np.sin)]


@pytest.mark.parametrize(
    ("others", "settings"),
    [
        ([], {}),
        (TURNS, {"do_rotary": 1}),
        (TURNS, {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2}),
        ([None, None, None, None, fixed(normal(4))], {"softcap": 1.5, "scale": 0.4}),
        ([], {"smooth_softmax": 1}),
        ([], {"qk_output": 1, "outputs": 4, "k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0}),
        ([], {"local_window_size": 0}),
    ],
    ids=["plain", "rotary", "window", "sink", "smooth", "scores", "no window"],
)
@pytest.mark.parametrize(
    ("new", "cached", "ends"),
    [(4, 0, [4, 4]), (1, 5, [6, 6]), (1, 5, [6, 3]), (3, 4, [7]), (1, 9, [4, 5])],
    ids=["prompt", "token", "ragged", "chunk", "roomy"],
)
def test_group_query_attention(new, cached, ends, others, settings):
    inputs = [*grouped(new, cached, ends), *others]
    agree("GroupQueryAttention", inputs, num_heads=4, kv_num_heads=2, **{"outputs": 3, **settings})


@pytest.mark.parametrize("rotary", [0, 1])
@pytest.mark.parametrize(("new", "ends"), [(1, [4, 6]), (4, [4, 2]), (2, [5])], ids=["token", "prompt", "chunk"])
def test_a_layer_that_shares_its_cache(new, ends, rotary):
    query, key, value, *others = grouped(new, 6, ends)
    inputs = [query, key[:, :0], value[:, :0], *others, *TURNS * rotary]
    agree("GroupQueryAttention", inputs, num_heads=4, kv_num_heads=2, outputs=3, do_rotary=rotary)


@pytest.mark.parametrize(("new", "cached", "ends"), [(4, 0, [4, 2]), (1, 5, [6, 3])], ids=["prompt", "token"])
def test_given_positions(new, cached, ends):
    inputs = [*grouped(new, cached, ends), *TURNS, integers(np.int64, 2, new, low=0, high=12)]
    agree("GroupQueryAttention", inputs, num_heads=4, kv_num_heads=2, outputs=3, do_rotary=1)


def test_chunks_that_are_padded():
    inputs = [*grouped(3, 9, [5, 4])[:-1], np.int32(9), *TURNS, *[None] * 7, np.int32([2, 3])]
    settings = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "do_rotary": 1}
    expected = peer.run_peer(*peer.single("GroupQueryAttention", inputs, domain=MICROSOFT, **settings))
    result, keys, _ = run("GroupQueryAttention", inputs, **settings)
    for item, (count, end) in enumerate([(2, 5), (3, 4)]):
        np.testing.assert_allclose(result[item, :count], expected[0][item, :count], atol=2e-5)
        np.testing.assert_allclose(keys[item, :, :end], expected[1][item, :, :end], atol=2e-5)


def test_queries_and_keys_may_each_have_their_epsilon():
    """onnxruntime normalises them on GPUs only, so this compares with doing that beforehand."""
    (query, key, *others), gain = grouped(1, 5, [6, 6]), normal(16)

    def normalised(x, epsilon):
        heads = x.reshape(2, 1, -1, 16)
        return (heads / np.sqrt((heads**2).mean(3, keepdims=True) + np.float32(epsilon)) * gain).reshape(x.shape)

    attend = partial(run, "GroupQueryAttention", num_heads=4, kv_num_heads=2)
    found = attend([query, key, *others, *[None] * 7, gain, gain], q_norm_epsilon=0.5, qk_norm_epsilon=2.0)
    np.testing.assert_allclose(found, attend([normalised(query, 0.5), normalised(key, 2), *others]), atol=2e-5)


def test_group_query_attention_on_merged_projections():
    query, key, value, *others = grouped(1, 5, [6, 6])
    inputs = [np.concatenate([query, key, value], axis=2), None, None, *others]
    agree("GroupQueryAttention", inputs, num_heads=4, kv_num_heads=2, outputs=3)


@pytest.mark.parametrize("ends", [[9], [3, -1]])
def test_a_past_that_the_cache_does_not_hold_is_refused(ends):
    with pytest.raises(mindrt.InputError, match="out of range"):
        run("GroupQueryAttention", grouped(1, 2, ends), num_heads=4, kv_num_heads=2, outputs=3)


def test_an_unsupported_feature_is_named():
    with pytest.raises(mindrt.UnsupportedError, match="sliding_window_cache"):
        run("GroupQueryAttention", grouped(1, 5, [6]), num_heads=4, kv_num_heads=2, sliding_window_cache=1)


@pytest.mark.parametrize("positions", [np.int64([3]), integers(np.int64, 2, 5, low=0, high=20)], ids=["first", "each"])
@pytest.mark.parametrize(
    ("shape", "settings"),
    [((2, 5, 32), {}), ((2, 3, 5, 16), {"interleaved": 1}), ((2, 5, 48), {"num_heads": 2, "rotary_embedding_dim": 16})],
    ids=str,
)
def test_rotary_embedding(shape, settings, positions):
    agree("RotaryEmbedding", [normal(*shape), positions, *TURNS], **settings)


def test_rotary_tables_wider_than_the_rotated_part():
    agree("RotaryEmbedding", [normal(2, 5, 32), np.int64([3]), *TURNS], num_heads=2, rotary_embedding_dim=8)


@pytest.mark.parametrize("shape", [(2, 5, 48), (2, 2, 5, 24)], ids=str)
def test_rotary_tables_that_cover_part_of_a_head(shape):
    inputs, settings = [normal(*shape), np.int64([3]), *TURNS], {"num_heads": 2, "domain": MICROSOFT}
    expected = peer.run_peer(*peer.single("RotaryEmbedding", inputs, rotary_embedding_dim=16, **settings))
    np.testing.assert_allclose(run("RotaryEmbedding", inputs, **settings), expected, atol=1e-6)
