"""Tensors whose channels lie apart or are few, on their way into, through and out of windows."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt_cpu.native import kernels
from mindrt_cpu.native.loops.nests import describe_loops
from mindrt_cpu.native.windows import turning
from tests.cpu.guarded import check, graph_of, load_both
from tests.cpu.test_windows import TILES, biased, geometry, image, stored_channels_last, weights, with_nans

SIZES = {"n": (0, 1, 2), "d": (1, 3), "h": (1, 2, 7), "w": (1, 5, 16, 67, 531), "t": (1, 9, 256, 1301)}


def slow(*parameters):
    return pytest.param(*parameters, marks=pytest.mark.slow)


def loops_described_by(module, monkeypatch):
    def describe(body):
        described.append(type(description := describe_loops(body)).__name__)
        return description

    described = []
    monkeypatch.setattr(module, "describe_loops", describe)
    return described


def widened(x, channels):
    """Channels-last, as within a network."""
    return op.convolution(x, weights(channels, x.shape[1], 1, 1), **geometry((1, 1)))


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("groups", "channels", "filters", "window", "strides", "dilations"),
    [
        (1, 1, 1, (65,), 2, 1),
        (3, 1, 1, (5, 5), 1, 1),
        (1, 5, 2, (3, 4), (2, 3), (1, 2)),
        slow(2, 3, 1, (2, 2, 3), (1, 2, 4), 2),
    ],
)
def test_convolutions_with_few_filters(groups, channels, filters, window, strides, dilations, tiles):
    def layer(x):
        kernel = weights(groups * filters, channels, *window)
        return biased(op.convolution(x, kernel, groups=groups, **geometry(window, strides, dilations)))

    check(layer, image(groups * channels, len(window)), sizes=SIZES, examples=12, kernel="(planar", tiles=tiles)


def test_eight_filters_within_a_network():
    def layers(x):
        x = op.convolution(widened(x, 11), weights(8, 11, 2, 7), **geometry((2, 7)))
        return stored_channels_last(biased(x))

    check(layers, image(3, 2), sizes=SIZES, examples=10, kernel="(planar", tiles="avx512")


def test_the_phases_of_a_transposed_convolution():
    def layer(x):
        return op.transposed_convolution(x, weights(2, 1, 9), groups=2, **{**geometry((9,), 2), "after": (-1,)})

    check(layer, image(2, 1), sizes=SIZES, examples=8, kernel="(planar")


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("pool", "dtype", "window", "strides", "dilations"),
    [
        (op.max_pool, "float32", (9, 9), 1, 1),
        (op.max_pool, "int8", (2, 3), 2, 1),
        (op.sum_pool, "float16", (3, 2), (2, 3), 2),
        slow(op.max_pool, "uint8", (7,), 4, 3),
        slow(op.sum_pool, "float32", (2, 2, 3), 1, 1),
    ],
    ids=str,
)
def test_pools_of_planes(pool, dtype, window, strides, dilations, tiles):
    def layer(x):
        return pool(x, window=window, **geometry(window, strides, dilations))

    adjust = with_nans if dtype == "float32" and window != (9, 9) else lambda x: [x]
    check(layer, image("c", len(window), dtype), sizes=SIZES, examples=12, kernel="(planar", adjust=adjust, tiles=tiles)


@pytest.mark.parametrize(("channels", "method"), [(3, "(planar"), (40, "(sliding")])
def test_a_nan_reaches_exactly_the_large_windows_that_hold_it(channels, method):
    def layer(x):
        return stored_channels_last(op.max_pool(op.move_axis(x, -1, 1), window=(13, 13), **geometry((13, 13))))

    _, native, plain = load_both(layer, f"float32[1, h, w, {channels}]", kernel=method)
    x = weights(1, 30, 41, channels)
    x[0, 14, 20, 1] = np.nan
    (actual,), (expected,) = (model.run({"input_0": x}).values() for model in (native, plain))
    np.testing.assert_array_equal(actual, expected)
    assert np.isnan(actual).sum() == 13 * 13


def test_an_empty_image_gives_what_its_padding_holds():
    def layers(x):
        settings = {"strides": (1, 1), "dilations": (1, 1), "before": (2, 1), "after": (0, 1)}
        return op.convolution(x, weights(2, 3, 3, 3), **settings), op.max_pool(x, window=(2, 3), **settings)

    check(layers, image(3, 2), sizes={"n": (1,), "h": (0, 1), "w": (0, 1, 5)}, kernel="(planar")


@pytest.mark.parametrize("precision", [None, slow("int8"), slow("bfloat16")])
def test_results_that_go_to_planes_are_turned_afterwards(precision, monkeypatch):
    def layers(x):
        wide = biased(op.convolution(widened(x, 130), weights(37, 130, 1, 1), **geometry((1, 1))))
        pooled = op.max_pool(wide, window=(1, 2), **geometry((1, 2)))
        return wide, op.concat(pooled, x, axis=1)

    described = loops_described_by(turning, monkeypatch)
    if precision is None:
        check(layers, image(9, 2), sizes=SIZES, examples=12)
    graph = graph_of(layers, image(9, 2))
    feeds = {"input_0": weights(2, 9, 7, 67)}
    actual, expected = (
        mindrt.load(graph, **options).run(feeds)["output_0"]
        for options in ({"precision": precision}, {"device_options": {"native": False}})
    )
    assert np.linalg.norm(actual - expected) < (0.02 if precision else 1e-6) * np.linalg.norm(expected)
    assert set(described) == {"TransposingLoops"}


@pytest.mark.parametrize(("few", "dtype"), [(2, "float32"), (3, "uint8"), slow(4, "float16"), slow(3, "bool")])
def test_a_few_planes_are_interleaved(few, dtype, monkeypatch):
    described = loops_described_by(kernels, monkeypatch)
    sizes = {**SIZES, "w": (0, 1, 17, 2100)}
    check(stored_channels_last, image(few, 2, dtype), sizes=sizes, examples=12)
    assert described == ["InterleavingLoops"]


def lateral(coarse, fine):
    """A step of a feature pyramid."""
    total = op.add(widened(fine, 40), op.repeat_elements(widened(coarse, 40), (1, 1, 2, 3)))
    return stored_channels_last(op.relu(total))


def test_an_upsampled_term_joins_the_epilogue_of_a_convolution():
    types = "float32[n, 9, 5, 4]", "float32[n, 9, 10, 12]"
    check(lateral, *types, sizes=SIZES, examples=3)
    kernels = mindrt.load(graph_of(lateral, *types)).explain().split("native ")
    assert kernels[-1].startswith("convolution")


def test_an_upsampled_term_of_unknown_size_is_not_written_out():
    model = mindrt.load(graph := graph_of(lateral, "float32[1, 9, h, w]", "float32[1, 9, y, x]"))
    assert model.explain().count("native loops") == 3, "one for each input's layout, and the sum"
    plain = mindrt.load(graph, device_options={"native": False})
    for fine in ((6, 12), (1, 12)):
        feeds = {"input_0": weights(1, 9, 3, 4), "input_1": weights(1, 9, *fine)}
        np.testing.assert_allclose(model.run(feeds)["output_0"], plain.run(feeds)["output_0"], atol=1e-5)
