"""Convolution, pooling and normalisation, against onnxruntime."""

import numpy as np
import pytest

import mindrt
from tests.onnx.neural.peer import agree, fixed, normal, run, single

PADDINGS = [{}, {"pads": [1, 0, 2, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"auto_pad": "VALID"}]


@pytest.mark.parametrize("padding", PADDINGS, ids=str)
@pytest.mark.parametrize("strides", [[1, 1], [2, 3]], ids=str)
def test_convolution(padding, strides):
    agree(
        "Conv", [normal(2, 4, 8, 9), fixed(normal(6, 2, 3, 4)), fixed(normal(6))], group=2, strides=strides, **padding
    )


@pytest.mark.parametrize("space", [(11,), (5, 6, 7)])
def test_convolution_in_other_ranks(space):
    rank = len(space)
    agree("Conv", [normal(2, 3, *space), fixed(normal(4, 3, *[2] * rank))], dilations=[2] * rank, pads=[1] * 2 * rank)


@pytest.mark.parametrize(
    "settings",
    [
        *PADDINGS,
        {"output_padding": [1, 2], "pads": [0, 1, 0, 0]},
        {"output_shape": [8, 14]},
        {"output_shape": [10, 17]},
        {"dilations": [2, 1]},
    ],
    ids=str,
)
def test_transposed_convolution(settings):
    inputs = [normal(2, 4, 4, 5), fixed(normal(4, 3, 3, 4)), fixed(normal(6))]
    agree("ConvTranspose", inputs, group=2, strides=[2, 3], **settings)


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize("padding", PADDINGS[:4], ids=str)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"outputs": 2, "storage_order": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
    ids=str,
)
def test_pooling(kind, settings, padding, ceil_mode):
    agree(kind, [normal(2, 3, 8, 10)], kernel_shape=[3, 3], strides=[2, 3], ceil_mode=ceil_mode, **padding, **settings)


def test_no_window_starts_past_the_end():
    (found,) = run("MaxPool", [np.float32([[[1, 2]]])], kernel_shape=[1], strides=[2], ceil_mode=1)
    np.testing.assert_array_equal(found, [[[1]]])


def test_padding_never_wins_a_maximum():
    values, positions = run("MaxPool", [np.zeros((1, 1, 3), np.uint8)], kernel_shape=[2], pads=[1, 1], outputs=2)
    assert (values.tolist(), positions.tolist()) == ([[[0, 0, 0, 0]]], [[[0, 0, 1, 2]]])


CHANNELS = [fixed(normal(4)), fixed(normal(4, seed=1))]
STATISTICS = [*CHANNELS, fixed(normal(4, seed=2)), fixed(normal(4, seed=3) ** 2)]


@pytest.mark.parametrize(
    ("kind", "others", "settings"),
    [
        ("GlobalAveragePool", [], {}),
        ("GlobalMaxPool", [], {}),
        ("GlobalLpPool", [], {"p": 3, "opset": 17}),
        ("BatchNormalization", STATISTICS, {"opset": 9}),
        ("BatchNormalization", STATISTICS, {"training_mode": 1, "outputs": 3, "momentum": 0.8}),
        (
            "BatchNormalization",
            [fixed(normal(4, 5, 6, seed=seed) ** 2) for seed in range(4)],
            {"opset": 7, "spatial": 0},
        ),
        ("InstanceNormalization", CHANNELS, {"epsilon": 0.1}),
        ("GroupNormalization", CHANNELS, {"num_groups": 2}),
        ("LayerNormalization", [fixed(normal(5, 6))], {"axis": 2, "outputs": 3}),
        ("RMSNormalization", [fixed(normal(6))], {"opset": 23}),
        ("SimplifiedLayerNormalization", [fixed(normal(6))], {"outputs": 2}),
        ("MeanVarianceNormalization", [], {"axes": [0, 2]}),
        ("LpNormalization", [], {"p": 1, "axis": 0}),
        ("LRN", [], {"size": 3, "alpha": 0.5}),
        ("PRelu", [fixed(normal(4, 1, 1))], {}),
        *(
            (kind, [], {"alpha": 0.7})
            for kind in ("LeakyRelu", "Elu", "Selu", "Celu", "ThresholdedRelu", "HardSigmoid")
        ),
        *((kind, [], {}) for kind in ("HardSwish", "Mish", "Gelu", "Shrink")),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_normalisations_and_activations(kind, others, settings):
    agree(kind, [normal(3, 4, 5, 6), *others], **settings)


def test_columns_to_image():
    inputs = [normal(2, 12, 12), fixed([6, 7]), fixed([2, 3])]
    agree("Col2Im", inputs, strides=[2, 2], dilations=[2, 1], pads=[1, 0, 2, 1])


def test_a_new_shape_compiles_nothing():
    inputs = [normal(1, 2, 9, 9), normal(3, 2, 3, 3)]
    model, feeds = single("Conv", inputs, symbolic=True, auto_pad="SAME_LOWER", strides=[2, 2])
    loaded = mindrt.load(model, device_options={"native": False})
    loaded.run(feeds)
    compiles = loaded.stats().compiles
    assert loaded.run({**feeds, "in0": normal(2, 2, 6, 11)})["out0"].shape == (2, 3, 3, 6)
    assert loaded.stats().compiles == compiles


@pytest.mark.parametrize(
    ("kind", "inputs", "settings", "message"),
    [
        ("Conv", [normal(1, 3, 5, 5), normal(2, 4, 3, 3)], {}, "does not fit"),
        ("Conv", [normal(1, 3, 5, 5), normal(2, 3, 3, 3)], {"strides": [0, 1]}, "strides"),
        ("Conv", [normal(1, 3, 5, 5), normal(2, 3, 3, 3), normal(3)], {}, "each channel"),
        ("MaxPool", [normal(1, 3, 2, 2)], {"kernel_shape": [5, 5]}, "larger than"),
        ("GroupNormalization", [normal(1, 3, 2), normal(3), normal(3)], {"num_groups": 2}, "into 2 groups"),
    ],
)
def test_operands_that_do_not_fit_are_named(kind, inputs, settings, message):
    with pytest.raises(mindrt.ModelError, match=message):
        run(kind, inputs, **settings)
