"""Convolutions and pools of bytes are exact on guarded buffers, with every target's instruction or its emulation."""

import numpy as np
import pytest

from mindrt import operators as op
from mindrt.ir import constant, dtypes
from mindrt_cpu.runtime.host import host_target
from tests.cpu.guarded import check, compare, load_both
from tests.cpu.test_windows import SIZES, geometry, image, stored_channels_last, weights

QUICK_TILES = [None, "avx2", "neon-dot"]
TILES = [*QUICK_TILES, *(pytest.param(it, marks=pytest.mark.slow) for it in ("avx512-vnni", "avx512", "avx2-vnni"))]
DIRECT = "(direct, four bytes at a time"


def trained(*shape):
    """As a quantiser leaves them: mostly small, so that only some pairs are large enough to saturate."""
    return np.clip(np.random.default_rng(2).normal(0, 40, shape), -128, 127).astype(np.int8)


def unpadded(settings):
    return {**settings, "before": (0,) * len(settings["before"]), "after": (0,) * len(settings["after"])}


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("dtype", "groups", "channels", "filters", "window", "strides", "dilations"),
    [
        ("uint8", 1, 181, 64, (3, 3), 1, 1),
        ("int8", 1, 3, 37, (7, 5), 2, 1),
        ("uint8", 3, 17, 24, (2, 3), (1, 3), (3, 2)),
        pytest.param("int8", 12, 4, 4, (3, 3), 1, 1, marks=pytest.mark.slow),
        pytest.param("int8", 1, 24, 121, (1, 1), 2, 1, marks=pytest.mark.slow),
        pytest.param("uint8", 1, 1, 5, (10,), 5, 1, marks=pytest.mark.slow),
        pytest.param("uint8", 7, 1, 3, (2, 1, 3), (1, 2, 1), 1, marks=pytest.mark.slow),
    ],
)
def test_a_convolution_with_padding(dtype, groups, channels, filters, window, strides, dilations, tiles):
    def layer(x, zero):
        kernel, settings = trained(groups * filters, channels, *window), geometry(window, strides, dilations)
        return stored_channels_last(op.integer_convolution(x, kernel, zero, np.int8(0), groups=groups, **settings))

    types = image(groups * channels, len(window), dtype), f"{dtype}[]"
    check(layer, *types, sizes=SIZES, examples=10, kernel=DIRECT, tiles=tiles)


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(("channels", "window", "strides"), [(20, (1, 1), 2), (6, (2, 2), 1), (5, (1, 1), 1)])
def test_windows_are_read_where_they_lie_only_if_they_end_on_a_word(channels, window, strides, tiles):
    dtype = "int8" if tiles == "neon-dot" else "uint8"

    def layer(x):
        settings, zero = unpadded(geometry(window, strides)), constant(9, x.dtype)
        kernel = trained(96, channels, *window)
        return op.integer_convolution(op.move_axis(x, -1, 1), kernel, zero, np.int8(0), **settings)

    sizes = {**SIZES, "h": (2, 3, 19), "w": (2, 7, 31)}
    check(layer, f"{dtype}[n, h, w, {channels}]", sizes=sizes, examples=8, kernel=DIRECT, tiles=tiles)


@pytest.mark.parametrize("tiles", TILES)
def test_extreme_bytes_never_saturate_and_each_filter_may_have_a_zero(tiles):
    kernel, zeros = weights(2 * 35, 70, 3, dtype="uint8"), weights(2 * 35, 1, 1, dtype="uint8")
    kernel[:2], kernel[2:4], zeros[:4, 0, 0] = 255, 0, (0, 128, 255, 128)

    def layer(x):
        return op.integer_convolution(x, kernel, np.uint8(3), zeros, groups=2, **geometry((3,)))

    _, native, plain = load_both(layer, "uint8[n, 140, t]", kernel=DIRECT, tiles=tiles)
    for x in (np.full((2, 140, 9), 255, np.uint8), weights(1, 140, 700, dtype="uint8")):
        compare(native, plain, [x])


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(("dtype", "filters"), [("uint8", 128), ("int8", 43)])
def test_requantising_and_a_residual_sum_are_part_of_the_kernel(dtype, filters, tiles):
    def layer(x, residual):
        def real(numbers, scale, zero):
            return op.dequantize(numbers, constant(np.float32(scale)), constant(zero, x.dtype))

        sums = op.integer_convolution(
            x, trained(filters, 8, 1, 1), constant(7, x.dtype), np.int8(0), **geometry((1, 1))
        )
        scaled = op.dequantize(op.add(sums, trained(filters, 1, 1).astype(np.int32)), constant(np.float32(1 / 128)))
        own = op.round_to_bytes(scaled, constant(100, x.dtype))
        total = op.add(real(own, 0.75, 100), real(op.move_axis(residual, -1, 1), 0.5, 3))
        return stored_channels_last(op.round_to_bytes(total, constant(11, x.dtype)))

    types = f"{dtype}[n, 8, h, w]", f"{dtype}[n, h, w, {filters}]"
    assert "native loops on cpu -> float" not in load_both(layer, *types, tiles=tiles)[1].explain()
    check(layer, *types, sizes=SIZES, examples=6, kernel=DIRECT, tiles=tiles)


@pytest.mark.parametrize("tiles", [*TILES, pytest.param("baseline", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("dtype", "channels", "window", "strides", "dilations", "has_zeros"),
    [
        ("uint8", 83, (3, 3), 1, 1, False),
        ("int8", 40, (5, 4), (1, 2), (2, 1), False),
        ("uint8", 17, (15,), 3, 2, True),
        pytest.param("int8", 1040, (3, 3), 2, 1, True, marks=pytest.mark.slow),
        pytest.param("uint8", 64, (3, 3, 2), 1, 1, False, marks=pytest.mark.slow),
    ],
)
def test_a_depthwise_convolution(dtype, channels, window, strides, dilations, has_zeros, tiles):
    def layer(x, zero):
        kernel, settings = weights(channels, 1, *window, dtype="int8"), geometry(window, strides, dilations)
        zeros = weights(channels, *[1] * (kernel.ndim - 1), dtype="int8") * np.int8(has_zeros)
        return stored_channels_last(op.integer_convolution(x, kernel, zero, zeros, groups=channels, **settings))

    note = f"(depthwise, {'four' if host_target(tiles).dot_dtype and not has_zeros else 'two'} lines"
    check(layer, image(channels, len(window), dtype), f"{dtype}[]", sizes=SIZES, examples=10, kernel=note, tiles=tiles)


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 70), ("int8", 33)])
def test_the_greatest_byte(dtype, channels):
    def pool(x):
        return stored_channels_last(op.max_pool(op.move_axis(x, -1, 1), window=(3, 3), **geometry((3, 3), 2)))

    check(pool, f"{dtype}[n, h, w, {channels}]", sizes=SIZES, examples=10, kernel="(sliding")


@pytest.mark.parametrize("tiles", [*QUICK_TILES, "baseline"])
@pytest.mark.parametrize("dtype", [dtypes.INT8, dtypes.UINT8], ids=str)
def test_rounding_to_bytes(dtype, tiles):
    def with_ties_and_extremes(x, zero):
        x = np.rint(x * 300) / 2
        x.flat[:7] = (np.nan, np.inf, -np.inf, 3e9, -3e9, 40000, -40000)[: x.size]
        return x, zero

    types = "float32[n]", f"{dtype}[]"
    check(op.round_to_bytes, *types, sizes={"n": (1, 7, 64, 333)}, adjust=with_ties_and_extremes, tiles=tiles)


@pytest.mark.parametrize("tiles", QUICK_TILES)
@pytest.mark.parametrize(
    ("groups", "channels", "filters", "window", "zeros"),
    [(1, 181, 37, (3, 3), "37, 1, 1, 1"), (3, 5, 2, (3,), "6, 1, 1"), (4, 1, 1, (1, 1), "")],
)
def test_weights_that_come_at_run_time(groups, channels, filters, window, zeros, tiles):
    def layer(*operands):
        return op.integer_convolution(*operands, groups=groups, **geometry(window, 1, 1))

    kernel = f"int8{[groups * filters, channels, *window]}"
    types = image(groups * channels, len(window), "uint8"), kernel, "uint8[]", f"int8[{zeros}]"
    check(layer, *types, sizes=SIZES, examples=6, kernel="native integer_convolution", tiles=tiles)


def test_constant_weights_whose_zero_comes_at_run_time():
    def layer(x, zero):
        return op.integer_convolution(x, trained(9, 3, 2, 2), constant(7, x.dtype), zero, **geometry((2, 2), 1, 1))

    check(layer, image(3, 2, "int8"), "int8[]", sizes=SIZES, examples=6, kernel="native integer_convolution")
