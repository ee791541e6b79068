"""Random operators, by their distributions."""

import numpy as np
import pytest

import mindrt
from tests.onnx.making import floats, model, run, single_node

COUNT = 20_000


def draw(kind, *inputs, outputs=1, **attributes):
    return run(*single_node(kind, inputs, opset=22, outputs=outputs, seed=1 if outputs > 1 else 1.0, **attributes))


@pytest.mark.parametrize("like", [False, True])
def test_uniform_and_normal(like):
    suffix, inputs, shape = ("Like", [np.zeros(COUNT, np.int8)], {}) if like else ("", [], {"shape": [COUNT]})
    (uniform,) = draw(f"RandomUniform{suffix}", *inputs, low=-1.0, high=3.0, dtype=11, **shape)
    (normal,) = draw(f"RandomNormal{suffix}", *inputs, mean=2.0, scale=3.0, dtype=1, **shape)
    assert (uniform.dtype, normal.dtype, uniform.shape, normal.shape) == (np.float64, np.float32, (COUNT,), (COUNT,))
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 1]), [-1, 0, 3], atol=0.05)
    np.testing.assert_allclose(np.quantile(normal, [0.1587, 0.5, 0.8413]), [-1, 2, 5], atol=0.15)


def test_bernoulli():
    (coins,) = draw("Bernoulli", np.tile(floats([0, 0.3, 1]), (COUNT, 1)))
    assert set(coins.flat) == {0, 1}
    np.testing.assert_allclose(coins.mean(axis=0), [0, 0.3, 1], rtol=0.05)


def test_multinomial():
    (classes,) = draw("Multinomial", floats([[0, -np.inf, np.log(3)], [-np.inf, 900, -np.inf]]), sample_size=COUNT)
    shares = [np.bincount(row, minlength=3) / COUNT for row in classes]
    np.testing.assert_allclose(shares, [[0.25, 0, 0.75], [0, 1, 0]], rtol=0.05)


def test_dropout_in_training():
    y, mask = draw("Dropout", np.full(COUNT, 3, np.float32), np.float32(0.25), np.True_, outputs=2)
    np.testing.assert_array_equal(y, mask * 4)
    assert mask.mean() == pytest.approx(0.75, abs=0.02)


def test_draws_are_neither_merged_nor_folded():
    loaded = mindrt.load(
        model("g () => (a, b) { a = RandomNormal <shape = [4]> ()  b = RandomNormal <shape = [4]> () }")
    )
    assert len({result.tobytes() for _ in range(2) for result in loaded.run({}).values()}) == 4


def test_a_seed_repeats_the_series():
    source = model("g () => (y) { y = RandomUniform <shape = [4], seed = 5.0> () }")
    first, second = ([loaded.run({})["y"].tolist() for _ in range(2)] for loaded in map(mindrt.load, [source] * 2))
    assert first == second
    assert first[0] != first[1]
