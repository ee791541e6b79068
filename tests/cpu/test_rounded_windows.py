"""Convolutions whose images are rounded to bytes at run time, as `precision="int8"` asks."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from tests.cpu.guarded import graph_of, load_guarded
from tests.cpu.test_byte_windows import TILES
from tests.cpu.test_rounding import normal, runner
from tests.cpu.test_windows import geometry

ERROR = 0.016
"""Of the size of the results. Rounding Gaussian numbers to 8 bits on both sides gives 0.012."""
POINTWISE, SPATIAL = (40, 131, 1, 1), (64, 19, 3, 3)


def layer_of(weights, strides=1, groups=1):
    bias, settings = normal(len(weights), *[1] * (weights.ndim - 2)), geometry(weights.shape[2:], strides)
    return lambda x: op.relu(op.add(op.convolution(x, weights, groups=groups, **settings), bias))


def in_bytes(function, type, **options):
    run = runner(function, type, precision="int8", **options)
    assert "in int8" in run.explain(), run.explain()
    return run


def exactly(function, type, x):
    plain = mindrt.load(graph_of(function, type), fuse=False, device_options={"native": False})
    return plain.run({"input_0": x})["output_0"]


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("shape", "strides", "groups"),
    [
        (POINTWISE, 2, 1),
        (SPATIAL, 1, 1),
        pytest.param((3 * 33, 130, 1, 1), 1, 3, marks=pytest.mark.slow),
        pytest.param((2 * 37, 17, 2, 5), (2, 3), 2, marks=pytest.mark.slow),
    ],
)
def test_a_layer_in_bytes(shape, strides, groups, tiles):
    layer, type = layer_of(normal(*shape), strides, groups), f"float32[n, {shape[1] * groups}, h, w]"
    run = in_bytes(layer, type, tiles=tiles)
    for batch, height, width in ((0, 3, 3), (3, 1, 1), (2, 5, 7), (1, 41, 53)):
        x = normal(batch, shape[1] * groups, height, width, seed=1)
        actual, expected = run(x), exactly(layer, type, x)
        assert actual.dtype == np.float32 and actual.shape == expected.shape
        assert np.linalg.norm(actual - expected) <= ERROR * np.linalg.norm(expected)
    assert np.linalg.norm(actual - expected) > 1e-3 * np.linalg.norm(expected), "it ran in floats"


@pytest.mark.parametrize("shape", [POINTWISE, SPATIAL])
def test_an_image_is_on_its_own_and_what_is_not_finite_stays_visible(shape):
    run = in_bytes(layer_of(normal(*shape), 2), f"float32[n, {shape[1]}, h, w]")
    x = normal(7, shape[1], 9, 9, seed=1) * np.float32([1, 1e6, 1e-6, 0, 1, 1, 1])[:, None, None, None]
    x[4:, -1, 4, 4] = np.nan, np.inf, -np.inf
    together = run(x)
    for number in range(len(x)):
        np.testing.assert_array_equal(together[number], run(x[number : number + 1])[0])
    assert np.isfinite(together[:4]).all() and np.isnan(together[4:, :, 2, 2]).all()


@pytest.mark.parametrize("size", [1e-30, 1e36])
def test_any_magnitude_keeps_its_accuracy(size):
    weights = normal(*SPATIAL)

    def layer(x):
        return op.convolution(x, weights / 100, **geometry((3, 3)))

    x = normal(1, 19, 6, 6, seed=1)
    actual = in_bytes(layer, "float32[1, 19, 6, 6]")(x * np.float32(size)).astype(float) / size
    expected = exactly(layer, "float32[1, 19, 6, 6]", x)
    assert np.linalg.norm(actual - expected) < ERROR * np.linalg.norm(expected)


def test_channels_that_do_not_lie_side_by_side():
    def layer(x):
        return layer_of(normal(*POINTWISE))(
            op.strided_slice(x, starts=(0,) * 4, shape=(2, 131, 1, 1), steps=(1, 2, 1, 1))
        )

    x = normal(2, 262, 1, 1, seed=1)
    actual, expected = in_bytes(layer, "float32[2, 262, 1, 1]")(x), exactly(layer, "float32[2, 262, 1, 1]", x)
    assert np.linalg.norm(actual - expected) < ERROR * np.linalg.norm(expected)


def changed(channel):
    weights = normal(*SPATIAL)
    weights[:, 3] *= channel
    return weights


@pytest.mark.parametrize(
    ("weights", "groups", "tiles", "reason"),
    [
        (normal(64, 1, 3, 3), 64, None, "fewer than 16 channels"),
        (normal(64, 3, 7, 7), 1, None, "raw signal"),
        (normal(64, 64, 1, 1), 1, None, "gain little"),
        (normal(8, 64, 3, 3), 1, None, "gain little"),
        (changed(np.inf), 1, None, "not finite"),
        (changed(0.001), 1, None, "far smaller"),
        (normal(*SPATIAL), 1, "neon", "multiplies no bytes"),
    ],
)
def test_a_layer_that_stays_in_floats_says_why(weights, groups, tiles, reason):
    graph = graph_of(layer_of(weights, groups=groups), f"float32[1, {weights.shape[1] * groups}, 1, 1]")
    explanation = load_guarded(graph, precision="int8", tiles=tiles).explain()
    assert "stays float32" in explanation and reason in explanation and "in int8" not in explanation


def test_a_channel_without_weights_is_no_imbalance():
    in_bytes(layer_of(changed(1e-9)), "float32[n, 19, h, w]")
