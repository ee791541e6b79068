"""Native convolution and pooling against NumPy's, on guarded buffers and with every target's tile."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mindrt
from mindrt import operators as op
from mindrt.ir import dims
from mindrt_cpu.native.windows import methods, planar
from mindrt_cpu.native.windows.toom_cook import POINT_COUNTS, Tiling
from mindrt_cpu.runtime.host import host_target
from mindrt_cpu.runtime.target import TARGETS
from tests.cpu.guarded import check, compare, draw, graph_of, load_both, load_guarded

SHAPES = {(it.lanes, it.tile_rows, it.tile_vectors): name for name, it in TARGETS.items()}.values()
"""One target for each shape of tile."""
TILES = [None, *(pytest.param(name, marks=pytest.mark.slow) for name in SHAPES if name != host_target().name)]
SIDES = (1, 2, 3, 7, 8, 13, 19)
SIZES = {"n": (0, 1, 3), "d": (1, 4, 5), "h": SIDES, "w": SIDES, "t": (1, 2, 9, 64, 131, 700)}
SPACE = {1: "t", 2: "h, w", 3: "d, h, w"}


@pytest.fixture(autouse=True)
def as_on_narrow_images(monkeypatch):
    """The planar method has tests of its own."""
    monkeypatch.setattr(planar, "suits", lambda *_, **__: False)


def weights(*shape, dtype="float32"):
    return draw(np.random.default_rng(1), np.dtype(dtype), shape)


def geometry(window, strides=1, dilations=1):
    """Padding that differs on the two sides, and leaves at least one window on a single pixel."""
    strides, dilations = (it if isinstance(it, tuple) else (it,) * len(window) for it in (strides, dilations))
    reach = [(taps - 1) * dilation for taps, dilation in zip(window, dilations, strict=True)]
    before = tuple(it // 3 for it in reach)
    return {"strides": strides, "dilations": dilations, "before": before, "after": tuple(it - it // 3 for it in reach)}


def image(channels, rank, dtype="float32"):
    return f"{dtype}[n, {channels}, {SPACE[rank]}]"


def biased(x):
    return op.relu(op.add(x, weights(x.shape[1], *[1] * (x.rank - 2), dtype=x.dtype)))


def stored_channels_last(x):
    """As within a network. An output in the default layout is written through strides, by other code."""
    return op.move_axis(x, 1, -1)


def check_windows(function, *types, method, examples=12, **options):
    check(function, *types, sizes=SIZES, examples=examples, kernel=f"({method}", **options)


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("channels", "filters", "window", "strides", "dilations", "groups"),
    [
        (801, 37, (1, 1), 1, 1, 1),
        (24, 401, (1, 1), 2, 1, 1),
        (255, 408, (1, 1), 1, 1, 1),
        (3, 41, (5, 7), 2, 1, 1),
        (131, 5, (3, 3), (2, 1), 1, 1),
        (5, 3, (2, 3), (1, 3), (3, 2), 1),
        (18, 15, (3, 3), 1, 1, 3),
        (1, 35, (800,), 31, 1, 1),
        (13, 1, (5,), 1, 4, 1),
        (6, 9, (2, 3, 2), (1, 2, 1), 1, 1),
    ],
)
def test_direct_convolution(channels, filters, window, strides, dilations, groups, tiles):
    def layer(x):
        kernel = weights(filters, channels // groups, *window)
        result = op.convolution(x, kernel, groups=groups, **geometry(window, strides, dilations))
        return stored_channels_last(biased(result))

    check_windows(layer, image(channels, len(window)), method="direct", tiles=tiles)


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("window", "strides", "dilations", "before", "after", "groups"),
    [
        ((16,), (8,), (1,), (4,), (4,), 1),
        ((3,), (5,), (1,), (-3,), (-2,), 1),
        ((5,), (4,), (6,), (7,), (0,), 3),
        ((3, 3), (2, 2), (1, 1), (1, 1), (0, 0), 1),
        ((1, 4), (1, 3), (1, 2), (0, 2), (0, -1), 9),
        ((1, 1), (1, 1), (1, 1), (0, 0), (0, 0), 1),
    ],
)
@pytest.mark.parametrize("live", [False, True])
def test_transposed_convolution(window, strides, dilations, before, after, groups, live, tiles):
    shape = (9, 27 // groups, *window)

    def layer(x, kernel=None):
        settings = {"strides": strides, "dilations": dilations, "before": before, "after": after, "groups": groups}
        return biased(op.transposed_convolution(x, kernel or weights(*shape), **settings))

    types = [image(9, len(window)), *[f"float32{list(shape)}"] * live]
    check_windows(layer, *types, method="", tiles=tiles, examples=8)


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("channels", "filters", "window", "dilations", "tiling"),
    [
        (19, 37, (3, 3), 1, (4, 4)),
        (300, 40, (3, 3), (2, 3), (2, 2)),
        (16, 8, (1, 7), 1, (1, 4)),
        (33, 70, (5,), 6, (6,)),
        (1024, 5, (3,), 1, (6,)),
        (16, 17, (1, 3, 2), 1, (1, 2, 3)),
    ],
)
def test_winograd_convolution(channels, filters, window, dilations, tiling, tiles, monkeypatch):
    monkeypatch.setattr(methods, "choose_tilings", lambda *_: tuple(map(Tiling, tiling, window)))

    def layer(x):
        kernel = weights(filters, channels, *window)
        return stored_channels_last(biased(op.convolution(x, kernel, **geometry(window, 1, dilations))))

    check_windows(layer, image(channels, len(window)), method="Winograd", tiles=tiles)


@pytest.mark.parametrize(
    "tiling", [Tiling(points + 1 - taps, taps) for points in POINT_COUNTS for taps in range(2, points)], ids=repr
)
def test_every_tiling_is_exact_in_float64(tiling, monkeypatch):
    monkeypatch.setattr("mindrt_cpu.native.windows.toom_cook.multiply_add", lambda a, b, c: a * b + c)
    inputs, taps = weights(tiling.points, dtype="float64"), weights(tiling.window, dtype="float64")[::-1]
    products = np.array(tiling.to_points(inputs)) * (tiling.filter_matrix() @ taps)
    np.testing.assert_allclose(tiling.from_points(list(products)), np.correlate(inputs, taps), atol=1e-12)


def three_by_three(x):
    return op.convolution(x, weights(32, 32, 3, 3), **geometry((3, 3)))


def test_winograd_is_chosen_where_it_pays_and_stays_accurate():
    x = weights(1, 32, 40, 40)
    model = mindrt.load(graph_of(three_by_three, "float32[1, 32, h, w]"))
    assert "Winograd, in tiles of 4 x 4" in model.explain()
    wide = graph_of(
        lambda x: op.convolution(x, weights(32, 32, 3, 3).astype(float), **geometry((3, 3))), "float64[1, 32, h, w]"
    )
    exact = mindrt.load(wide).run({"input_0": x.astype(float)})["output_0"]
    assert np.abs(model.run({"input_0": x})["output_0"] - exact).max() < 3e-6 * np.abs(exact).max()
    assert "direct" in mindrt.load(graph_of(three_by_three, "float32[1, 32, 2, 2]")).explain()


def test_without_winograd_an_infinity_reaches_only_its_own_windows():
    x = weights(1, 32, 20, 20)
    x[0, 0, 9, 9] = np.inf
    model = mindrt.load(graph_of(three_by_three, "float32[1, 32, h, w]"), device_options={"winograd": False})
    assert np.isinf(model.run({"input_0": x})["output_0"]).sum() == 32 * 9


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("channels", "window", "strides", "dilations", "live"),
    [
        (19, (3, 3), 1, 1, False),
        (259, (5, 5), 2, 1, False),
        (48, (7, 7), 1, 1, True),
        (3, (3, 2), (1, 2), (2, 3), True),
        (1, (9, 9), 1, 1, False),
        (32, (31,), 1, 2, False),
        (17, (2, 1, 3), 1, 1, False),
    ],
)
def test_depthwise_convolution(channels, window, strides, dilations, live, tiles):
    shape = (channels, 1, *window)

    def layer(x, kernel=None):
        settings = geometry(window, strides, dilations)
        return biased(op.convolution(x, kernel or weights(*shape), groups=channels, **settings))

    types = [image(channels, len(window)), *[f"float32{list(shape)}"] * live]
    check_windows(layer, *types, method="sliding", tiles=tiles)


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("groups", "channels", "filters", "window", "strides"),
    [
        (1, 3, 29, (3, 3), 2),
        (1, 1, 19, (10,), 5),
        (1, 2, 3, (2, 3), 1),
        (1, 48, 3, (9, 9), 1),
        (1, 24, 1, (1, 1), 1),
        (70, 4, 4, (3, 3), 1),
        (35, 8, 8, (3, 3), 2),
        (3, 5, 16, (3,), 1),
        (131, 1, 2, (3, 3), 1),
        (100, 2, 3, (1, 2), 1),
        (50, 16, 1, (5,), 1),
    ],
)
def test_groups_with_few_channels_or_few_filters(groups, channels, filters, window, strides, tiles):
    def layer(x):
        kernel = weights(groups * filters, channels, *window)
        return stored_channels_last(biased(op.convolution(x, kernel, groups=groups, **geometry(window, strides))))

    check_windows(layer, image(groups * channels, len(window)), method="sliding", tiles=tiles, examples=8)


@pytest.mark.parametrize(
    ("groups", "channels", "filters", "window", "method"),
    [(1, 33, 48, (13,), "Winograd"), (19, 1, 1, (4, 4), "sliding"), (1, 20, 32, (2, 2), "direct, in registers")],
)
def test_the_phases_of_a_transposed_convolution_take_any_method(groups, channels, filters, window, method):
    def layer(x):
        kernel = weights(groups * channels, filters, *window)
        settings = {**geometry(window, 2), "before": (0,) * len(window), "after": (-1,) * len(window)}
        return stored_channels_last(biased(op.transposed_convolution(x, kernel, groups=groups, **settings)))

    check_windows(layer, image(groups * channels, len(window)), method=method, examples=8)


@pytest.mark.parametrize("tiles", ["neon", pytest.param("baseline", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("dtype", "groups", "channels", "filters", "window", "method"),
    [
        ("uint8", 1, 181, 19, (3, 3), "direct"),
        ("int8", 3, 17, 24, (1, 1), "direct"),
        ("uint8", 12, 1, 1, (3, 3), "sliding"),
        ("int8", 1, 3, 16, (3, 3), "sliding"),
        ("uint8", 2, 1, 1, (1700,), "direct"),
    ],
)
def test_bytes_are_widened_where_the_target_multiplies_none(dtype, groups, channels, filters, window, method, tiles):
    def layer(x, zero):
        kernel = weights(groups * filters, channels, *window, dtype=dtype)
        zeros = weights(len(kernel), *[1] * (kernel.ndim - 1), dtype=dtype)
        return op.integer_convolution(x, kernel, zero, zeros, groups=groups, **geometry(window, 2))

    check_windows(
        layer, image(groups * channels, len(window), dtype), f"{dtype}[]", method=method, tiles=tiles, examples=8
    )


def with_nans(x):
    x.flat[::37] = np.nan
    return [x]


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize("pool", [op.max_pool, op.sum_pool], ids=str)
@pytest.mark.parametrize(
    ("channels", "window", "strides", "dilations"),
    [(35, (3, 3), 2, 1), ("c", (2, 2), 2, 1), (16, (12,), 5, 3), (2, (2, 2, 3), 1, 2)],
)
def test_pools(pool, channels, window, strides, dilations, tiles):
    def layer(x):
        return pool(x, window=window, **geometry(window, strides, dilations))

    check_windows(layer, image(channels, len(window)), method="sliding", adjust=with_nans, tiles=tiles)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_the_greatest_of_bytes(dtype):
    check_windows(
        lambda x: op.max_pool(x, window=(2, 3), **geometry((2, 3), 1, 4)), image(19, 2, dtype), method="sliding"
    )


@pytest.mark.parametrize("tiles", TILES)
def test_weights_of_any_size_that_come_at_run_time(tiles):
    def layer(x, kernel):
        reach = tuple(taps - 1 for taps in kernel.shape[2:])
        return op.convolution(x, kernel, strides=(1, 2), dilations=(1, 1), before=reach, after=(0, 0))

    sizes = {**SIZES, "c": (0, 1, 5, 300), "f": (0, 1, 17, 40), "y": (1, 3), "x": (1, 2)}
    check(layer, image("c", 2), "float32[f, c, y, x]", sizes=sizes, kernel="(direct", tiles=tiles)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_tensors(dtype):
    def network(x):
        x = op.convolution(x, weights(24, 3, 3, 3, dtype=dtype), **geometry((3, 3), 2))
        depthwise = op.convolution(x, weights(24, 1, 3, 3, dtype=dtype), groups=24, **geometry((3, 3)))
        dense = op.convolution(x, weights(40, 24, 3, 3, dtype=dtype), **geometry((3, 3)))
        return depthwise, dense, op.max_pool(x, window=(2, 2), **geometry((2, 2), 2))

    check_windows(network, image(3, 2, dtype), method="Winograd", examples=6)


def test_an_empty_image_gives_what_its_padding_holds():
    def layers(x):
        settings = {"strides": (1, 1), "dilations": (1, 1), "before": (2, 1), "after": (0, 1)}
        kernels = weights(40, 32, 3, 3), weights(5, 32, 1, 1), weights(32, 1, 3, 3)
        convolutions = [op.convolution(x, it, groups=32 // it.shape[1], **settings) for it in kernels]
        return [*map(biased, convolutions), op.max_pool(x, window=(2, 3), **settings)]

    check(layers, image(32, 2), sizes={"n": (1, 2), "h": (0, 1, 5), "w": (0, 1, 5)})


def test_padding_that_depends_on_the_size():
    def layer(x):
        total = tuple(dims.maximum((dims.ceil_divide(size, 2) - 1) * 2 + 3 - size, 0) for size in x.shape[2:])
        settings = {"before": tuple(it // 2 for it in total), "after": tuple(it - it // 2 for it in total)}
        return op.convolution(x, weights(8, 5, 3, 3), strides=(2, 2), dilations=(1, 1), **settings)

    check_windows(layer, image(5, 2), method="direct")


def test_inputs_that_are_slices_and_reversals():
    def layers(x):
        x = op.convolution(x, weights(40, 3, 1, 1), **geometry((1, 1)))
        views = op.narrow(x, 1, 3, 20), op.narrow(x, 1, 0, 20, 2), op.flip(op.narrow(x, 1, 0, 20), 3)
        kernels = weights(24, 20, 3, 3), weights(5, 20, 1, 1), weights(20, 1, 3, 3)
        return [
            op.convolution(view, it, groups=20 // it.shape[1], **geometry(it.shape[2:]))
            for view in views
            for it in kernels
        ]

    check_windows(layers, image(3, 2), method="Winograd", examples=6)


def test_layers_that_differ_only_in_their_sizes_share_their_code():
    def network(widths):
        def layers(x):
            for width in widths:
                x = biased(op.convolution(x, weights(width, x.shape[1], 1, 1), **geometry((1, 1))))
            return x

        return graph_of(layers, f"float32[1, {widths[0]}, h, w]")

    load_guarded(network([24, 32, 48, 24]))
    assert load_guarded(network([24, 40, 72, 56, 96, 24])).stats().compiles == 1


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("pool", "dtype", "channels", "window", "strides", "dilations"),
    [
        (op.sum_pool, "float32", 37, (40, 40), 40, 1),
        (op.max_pool, "float32", 2, (3,), 5000, 2),
        (op.max_pool, "int8", 70, (2, 3, 5), (1, 2, 300), (2, 1, 3)),
        (op.sum_pool, "float16", 1, (5, 1), (1, 3000), 1),
    ],
)
def test_windows_too_wide_for_the_table(pool, dtype, channels, window, strides, dilations, tiles):
    def layer(x):
        return op.negative(pool(x, window=window, **geometry(window, strides, dilations)))

    check_windows(layer, image(channels, len(window), dtype), method="clipped", tiles=tiles)


@pytest.mark.parametrize("native", [True, False])
def test_a_window_far_larger_than_the_image_costs_only_the_image(native):
    """Written out, the padding would take terabytes."""
    steps = {"strides": (10**6,) * 2, "dilations": (1, 1), "before": (0, 0), "after": (0, 0)}

    def mean(x):
        beyond = op.overhang(x, (10**6,) * 2, **steps)
        return op.average_pool(x, (10**6,) * 2, count_padding=False, beyond=beyond, **steps)

    model = mindrt.load(graph_of(mean, "float32[n, 40, h, w]"), device_options={"native": native})
    x = weights(2, 40, 7, 5)
    np.testing.assert_allclose(model.run({"input_0": x})["output_0"], x.mean((2, 3), keepdims=True), atol=1e-6)
    assert ("numpy" in model.explain()) != native


@pytest.mark.parametrize("tiles", TILES)
def test_winograd_in_groups(tiles, monkeypatch):
    monkeypatch.setattr(methods, "choose_tilings", lambda *_: (Tiling(4, 3),) * 2)

    def layer(x):
        y = biased(op.convolution(x, weights(3 * 19, 24, 3, 3), groups=3, **geometry((3, 3))))
        return stored_channels_last(op.add(y, op.narrow(x, 1, 0, 3 * 19)))

    check_windows(layer, image(3 * 24, 2), method="Winograd", tiles=tiles)


@pytest.mark.slow
@settings(max_examples=120)
@given(st.data())
def test_generated_convolutions(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    rank, groups, transposed = pick(1, 2), pick(1, 1, 2, 9), pick(False, False, True)
    channels, filters = pick(1, 2, 4, 7, 8, 16, 40), pick(1, 2, 3, 4, 8, 16, 21, 32, 48)
    window, strides, dilations, before, after = (
        tuple(pick(*choices) for _ in range(rank))
        for choices in ((1, 2, 3, 3, 5, 8), (1, 1, 1, 2, 3), (1, 1, 2, 5), (0, 1, 9), (0, 2))
    )
    shape = (groups * channels, filters, *window) if transposed else (groups * filters, channels, *window)
    settings = {"strides": strides, "dilations": dilations, "before": before, "after": after, "groups": groups}

    def layer(x):
        operator = op.transposed_convolution if transposed else op.convolution
        return stored_channels_last(biased(operator(x, weights(*shape), **settings)))

    _, native, plain = load_both(layer, image(groups * channels, rank), tiles=pick(*TARGETS))
    compare(native, plain, [weights(pick(1, 2), groups * channels, *(pick(36, 41, 200 // rank**2) for _ in window))])
