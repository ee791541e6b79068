"""Products whose rows are rounded to bytes at run time: `precision="int8"`, and blocks of few bits."""

from functools import reduce

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.ir import constant
from mindrt_cpu.native.products import rotated
from tests.cpu.guarded import graph_of, load_guarded

SLOW_TILES = [pytest.param(it, marks=pytest.mark.slow) for it in ("avx512-vnni", "avx512", "avx2-vnni")]
TILES = ["avx2", "neon-dot", *SLOW_TILES]
ERROR = 0.016
"""Of the size of a row's results. Rounding Gaussian numbers to 8 bits on one side and 7 on the other gives 0.014."""


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def runner(function, *types, **options):
    model = load_guarded(graph_of(function, *types), **options)

    def run(*feeds):
        (result,) = model.run({f"input_{index}": feed for index, feed in enumerate(feeds)}).values()
        return result

    run.explain = model.explain
    return run


def in_bytes(weights, **options):
    run = runner(lambda x: op.matmul(x, weights), f"float32[m, {len(weights)}]", precision="int8", **options)
    assert "in int8" in run.explain(), run.explain()
    return run


def error(actual, expected):
    assert actual.dtype == np.float32 and actual.shape == expected.shape
    return np.sqrt(np.mean(((actual - expected) ** 2).sum(-1) / (expected**2).sum(-1))) if actual.size else 0


@pytest.mark.parametrize("tiles", [None, *TILES])
@pytest.mark.parametrize("depth", [41, pytest.param(96, marks=pytest.mark.slow), 3190])
def test_a_layer_in_bytes(depth, tiles):
    weights, bias = normal(depth, 77), normal(77)
    types = f"float32[b, m, {depth}]", "float32[m, 77]"
    run = runner(lambda x, y: op.add(op.add(op.matmul(x, weights), bias), y), *types, precision="int8", tiles=tiles)
    for batch, rows in ((0, 3), (1, 0), (3, 1), (2, 7), (1, 151)):
        x, y = normal(batch, rows, depth, seed=1), normal(rows, 77, seed=2)
        expected = x.astype(float) @ weights + bias + y
        assert error(run(x, y), expected) < ERROR
    assert error(run(x, y), expected) > 1e-3, "it ran in floats"


def test_rows_with_strides():
    weights, x = normal(70, 40), normal(70, 19, seed=1)
    run = runner(lambda x: op.matmul(op.matrix_transpose(x), weights), "float32[70, m]", precision="int8")
    np.testing.assert_array_equal(run(x), in_bytes(weights)(x.T.copy()))


def test_weights_with_strides():
    weights, x = normal(40, 70), normal(19, 70, seed=1)
    for strided in (weights.T, weights.T[::-1, ::-1]):
        assert error(in_bytes(strided)(x), x.astype(float) @ strided) < ERROR


@pytest.mark.parametrize("kind", ["large channels", "positive", "tiny", "huge", "unused channels"])
def test_awkward_rows(kind):
    weights, x = normal(512, 64), normal(40, 512, seed=1)
    if kind == "large channels":
        x[:, [3, 200]] *= 30
    elif kind == "unused channels":
        x[:, :9], weights[:9] = 1e9, 0
    else:
        x = {"positive": 1 + x / 9, "tiny": x * 1e-30, "huge": x * 1e30}[kind]
    assert error(in_bytes(weights)(x), x.astype(float) @ weights) < ERROR


def test_pairs_of_the_largest_bytes_do_not_saturate():
    """Two neighbouring channels of the rotated weights hold all of a column, and the row is that column."""
    weights = normal(64, 32)
    weights[:, 0] = np.where(np.arange(64) % 2, 0, 1) * np.random.default_rng(0).choice((-1, 1), 64)
    x = np.ascontiguousarray(weights.T)
    np.testing.assert_allclose(np.diag(in_bytes(weights, tiles="avx2")(x)), np.diag(x @ weights), rtol=0.02)


@pytest.mark.parametrize("tiles", ["avx2", pytest.param("avx512", marks=pytest.mark.slow)])
def test_runs_of_the_largest_bytes_do_not_overflow(tiles):
    """Each row is a column. Once rotated they have one magnitude throughout, or in a few channels and nothing else."""
    signs = np.random.default_rng(0).choice((-1, 1), (64, 1))
    hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6)
    rotated_columns = np.sign(normal(64, 64))
    rotated_columns[:, :16] *= np.arange(64)[:, None] < np.arange(4, 68, 4)
    rotated_columns[:, 16:32] *= np.arange(64)[:, None] % 4 == 0
    weights = np.float32(signs * hadamard @ rotated_columns)
    x = np.concatenate([weights.T, -weights.T])
    run = in_bytes(weights, tiles=tiles)
    assert error(run(x), x.astype(float) @ weights) < ERROR
    # A few rows take the plain tile, which widens each pair.
    np.testing.assert_array_equal(run(x), np.concatenate([run(few) for few in np.split(x, 64)]))


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_after_bytes_is_cheaper_but_close(approximate):
    """Rows of zeros leave the bias as it is."""
    bias = np.float32([*np.linspace(-9, 9, 1001), -1e6, 1e6, -1e30, 1e30, np.inf, np.nan])
    weights = normal(32, len(bias))

    def layer(x):
        return op.gelu(op.add(op.matmul(x, weights), bias), approximate=approximate)

    rough, exact = (
        runner(layer, "float32[m, 32]", precision=it)(np.zeros((1, 32), np.float32)) for it in ("int8", None)
    )
    np.testing.assert_allclose(rough, exact, rtol=0, atol=7e-4 if approximate else 2e-4)
    assert np.abs(rough[0, :1001] - exact[0, :1001]).max() > 1e-5


def blocks(bits, block, depth, zeros, dtype=np.float32):
    random, grid = np.random.default_rng(3), (45, -(-depth // block))
    packed = random.integers(0, 256, (*grid, block * bits // 8), np.uint8)
    packed[0] = 255
    given = [random.uniform(0, 2**bits - 1, grid).astype(dtype)] if zeros else []
    return packed, (normal(*grid) / 2**bits).astype(dtype), *given


def block_product(x, packed, scales, zeros=None, *, bits):
    """In float64, with each block of a row rounded as onnxruntime rounds it."""
    digits = np.unpackbits(packed, axis=-1, bitorder="little").reshape(*scales.shape, -1, bits)
    weights = (digits @ 2 ** np.arange(bits) - (2 ** (bits - 1) if zeros is None else zeros[..., None])) * 1.0
    padded = np.pad(x.astype(float), ((0, 0), (0, weights[0].size - x.shape[1]))).reshape(-1, *weights.shape[1:])
    step = np.abs(padded).max(-1, keepdims=True) / 127
    return np.einsum("mbk,nbk,nb->mn", np.rint(padded / step) * step, weights, scales.astype(float))


@pytest.mark.parametrize("tiles", [None, *TILES])
@pytest.mark.parametrize(
    ("bits", "block", "depth", "zeros"),
    [
        (4, 32, 1120, False),
        (8, 16, 41, True),
        pytest.param(4, 128, 700, True, marks=pytest.mark.slow),
        pytest.param(8, 256, 768, False, marks=pytest.mark.slow),
        pytest.param(2, 16, 32, True, marks=pytest.mark.slow),
        pytest.param(2, 64, 100, False, marks=pytest.mark.slow),
    ],
)
def test_blocks_of_few_bits(bits, block, depth, zeros, tiles):
    weights = blocks(bits, block, depth, zeros)
    run = runner(lambda x: op.rounded_block_matmul(x, *weights, bits=bits), f"float32[m, {depth}]", tiles=tiles)
    assert "rounded to bytes" in run.explain()
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 8, 13, 75):
        # No number lies near the middle between two bytes, and the first row has the greatest sums that can be.
        x = (np.random.default_rng(rows).integers(-126, 127, (rows, depth)) + 0.3).astype(np.float32)
        x[:, ::16], x[:1] = -127, 127
        x *= normal(rows, 1)
        assert error(run(x), block_product(x, *weights, bits=bits)) < 1e-5


def test_blocks_are_rounded_under_the_precision_too():
    weights, x = blocks(4, 32, 64, False), normal(5, 64)
    run = runner(lambda x: op.block_matmul(x, *weights, bits=4), "float32[m, 64]", precision="int8")
    assert error(run(x), block_product(x, *weights, bits=4)) < 1e-5


def test_blocks_stay_float_where_no_bytes_are_multiplied():
    weights = blocks(4, 32, 64, False)
    run = runner(lambda x: op.rounded_block_matmul(x, *weights, bits=4), "float32[m, 64]", tiles="neon")
    assert "native block_matmul" in run.explain()


@pytest.mark.parametrize("kind", ["columns", "blocks"])
def test_each_row_is_on_its_own(kind):
    if kind == "columns":
        run = in_bytes(normal(1120, 45))
    else:
        run = runner(lambda x: op.rounded_block_matmul(x, *blocks(4, 32, 1120, False), bits=4), "float32[m, 1120]")
    x = normal(80, 1120, seed=1)
    x[1] *= 1e6
    x[2] = 0
    x[3, 5], x[4, -1], x[5, 700] = np.nan, np.inf, -np.inf
    together = run(x)
    assert not together[2].any() and np.isnan(together[3:6]).all() and np.isfinite(together[6:]).all()
    for rows in (slice(0, 1), slice(4, 7), slice(70, 80)):
        np.testing.assert_array_equal(run(x[rows]), together[rows])


def encoder_layer(x, mask):
    projected = op.matmul(x, normal(64, 64) / 8)
    heads = op.transpose(op.reshape(projected, shape=(*x.shape[:2], 2, 32)), permutation=(0, 2, 1, 3))
    return op.matmul(op.attention(heads, heads, heads, mask, scale=0.1), normal(32, 40))


@pytest.mark.parametrize(
    ("tiles", "attention"), [("avx512-bf16", "computes in bfloat16"), ("avx2", "stays float32: guarded has no int8")]
)
def test_a_sentence_is_the_same_alone_and_padded_in_a_batch(tiles, attention):
    types = "float32[b, m, 64]", "bool[b, 1, 1, m]"
    run = runner(encoder_layer, *types, precision="int8", tiles=tiles)
    assert run.explain().count("computes in int8") == 2 and attention in run.explain()
    lengths = np.array([40, 2, 7, 17])
    x, mask = normal(4, 40, 64, seed=1), np.arange(40) < lengths.reshape(4, 1, 1, 1)
    together = run(x, mask)
    assert error(together, runner(encoder_layer, *types, tiles=tiles)(x, mask)) < 2 * ERROR
    for row, length in enumerate(lengths):
        alone = run(x[row : row + 1, :length], np.ones((1, 1, 1, length), bool))
        np.testing.assert_array_equal(alone[0], together[row, :, :length])


def with_one(weights, number):
    weights[3, 4] = number
    return weights


@pytest.mark.parametrize(
    ("weights", "options", "reason"),
    [
        (normal(64, 8), {}, "gain nothing"),
        (normal(8, 64), {}, "gain nothing"),
        (normal(2, 40, 40), {}, "not one constant matrix"),
        (with_one(normal(40, 40), np.nan), {}, "not finite"),
        (np.zeros((40, 40), np.float32), {}, "few inputs"),
        (np.eye(40, dtype=np.float32), {}, "few inputs"),
        (np.float32(np.maximum(3 - abs(np.arange(257)[:, None] - 3 * np.arange(80)), 0)), {}, "few inputs"),
        (normal(40, 40) * np.logspace(-6, 0, 40, dtype=np.float32)[:, None], {}, "far smaller"),
        (normal(40, 40), {"tiles": "baseline"}, "multiplies no bytes"),
        (normal(40, 40), {"native": False}, "no int8 kernels"),
    ],
)
def test_what_stays_float_says_why(weights, options, reason):
    graph, x = (
        graph_of(lambda x: op.matmul(x, weights), f"float32[m, {weights.shape[-2]}]"),
        normal(3, weights.shape[-2]),
    )
    model = mindrt.load(graph, precision="int8", device_options=options)
    assert "stays float32" in model.explain() and reason in model.explain()
    np.testing.assert_allclose(*model.run({"input_0": x}).values(), x @ weights, atol=1e-4)


def test_layers_that_share_weights_share_their_bytes(monkeypatch):
    made = []
    monkeypatch.setattr(rotated, "rotate", lambda *given, rotate=rotated.rotate: made.append(1) or rotate(*given))

    def twice(x):
        shared = constant(normal(40, 40))
        return op.matmul(op.tanh(op.matmul(x, shared)), shared)

    runner(twice, "float32[m, 40]", precision="int8")
    assert made == [1]
