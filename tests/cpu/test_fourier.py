"""Native Fourier transforms against NumPy's."""

from functools import partial

import numpy as np
import pytest

from mindrt import operators as op
from tests.cpu.guarded import WIDTHS, check, compare, load_both

SIGNALS = {"b": (0, 1, 3, 16, 37)}
NARROWER = [pytest.param(it, marks=pytest.mark.slow) for it in WIDTHS]


@pytest.mark.parametrize("tiles", [None, *NARROWER])
@pytest.mark.parametrize(("dtype", "inverse"), [("float32", False), ("float64", True)])
def test_one_kernel_takes_any_length(dtype, inverse, tiles):
    transform = partial(op.fourier_transform, inverse=inverse)
    _, native, plain = load_both(transform, f"{dtype}[b, n, 2]", kernel="native fourier_transform", tiles=tiles)
    compiles = native.stats().compiles
    random = np.random.default_rng(0)
    short = [(signals, length) for length in (*range(34), 400, 441, 1009) for signals in (0, 1, 19)]
    # Around the longest that lie in lanes, and in the scratch. 2039, 2053, 16381 and 16411 are prime.
    long = [(2, length) for length in (2039, 2053, 4096, 4200, 16381, 16411, 32768, 210_000)]
    for shape in (*short, *long):
        compare(native, plain, [random.standard_normal((*shape, 2)).astype(dtype)])
    assert native.stats().compiles == compiles


@pytest.mark.parametrize("length", [2, 22, 400, 512, 8198, 70_000])
def test_real_signals_of_a_fixed_length(length):
    sizes = SIGNALS if length < 1000 else {"b": (0, 2)}
    check(op.real_fourier_transform, f"float32[b, {length}]", sizes=sizes, kernel="native real_fourier_transform")


def test_an_odd_real_signal_of_16_bit_floats_is_taken_as_a_complex_one():
    check(op.real_fourier_transform, "float16[b, 2, 15]", sizes=SIGNALS, kernel="native fourier_transform")


def test_a_signal_does_not_reach_its_neighbours():
    _, native, _ = load_both(op.real_fourier_transform, "float32[b, 512]")
    signals = np.zeros((3, 512), np.float32)
    signals[1] = np.nan
    (spectra,) = native.run({"input_0": signals}).values()
    assert not spectra[::2].any()
    assert np.isnan(spectra[1]).all()
