"""Native running totals, positions of extremes, top-k and scattering against NumPy's."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.ir import dims, dtypes
from tests.cpu.guarded import SIZES, check, load_both

DTYPES = ["float32", "int64", *(pytest.param(it, marks=pytest.mark.slow) for it in ("bfloat16", "float64", "uint8"))]
LONG = {"n": (*SIZES[3:], 1000), "b": (0, 1, 3, 40)}


def with_ties_and_nans(x):
    if x.dtype in dtypes.FLOATS:
        flat = x.reshape(-1)
        flat[:] = np.round(flat.astype(np.float32) * 2)
        flat[5::97], flat[7::61], flat[11::53] = np.nan, np.inf, -np.inf
        return [x]
    return [x if x.dtype == dtypes.BOOL else x % x.dtype.type(50)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_running_totals(dtype):
    def totals(x):
        return *(op.cumulative_sum(x, axis=axis) for axis in range(3)), op.cumulative_product(x, axis=1)

    check(totals, f"{dtype}[b, n, m]", kernel="native cumulative_sum")


@pytest.mark.parametrize("dtype", [*DTYPES, "bool"])
@pytest.mark.parametrize("shape", ["[b, n]", "[b, n, m]"])
def test_the_first_extreme_or_nan_is_found(dtype, shape):
    def positions(x):
        return op.argmax(x, axis=1), op.argmin(x, axis=1)

    check(positions, dtype + shape, sizes=LONG, adjust=with_ties_and_nans, kernel="native argmax", examples=40)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", ["[b, n]", "[b, n, m]"])
def test_top_k_keeps_equal_elements_in_order(dtype, shape):
    def first_few(x):
        half = dims.minimum(x.shape[1] // 4, 40)
        return *op.top_k.many(x, axis=1, count=3), *op.top_k.many(x, axis=1, count=half, descending=False)

    check(first_few, dtype + shape, sizes=LONG, adjust=with_ties_and_nans, kernel="native top_k", examples=40)


@pytest.mark.parametrize("dtype", [*DTYPES, pytest.param("bool", marks=pytest.mark.slow)])
def test_sorting_and_a_long_top_k_keep_equal_elements_in_order(dtype):
    def sorted_lines(x, y):
        return *op.top_k.many(x, axis=1, count=x.shape[1] // 7), *op.sort.many(y, axis=1)

    def adjust(x, y):
        return *with_ties_and_nans(x), *with_ties_and_nans(y)

    sizes = {"b": (0, 1, 3), "n": (0, 1, 7, 33, 1000, 5000, 120_000), "m": (1, 2)}
    check(sorted_lines, f"{dtype}[b, n]", f"{dtype}[b, n, m]", sizes=sizes, adjust=adjust, kernel="native sort")


@pytest.mark.parametrize(("axis", "combine"), [(0, "replace"), (1, "add"), (2, "maximum"), (2, "multiply")])
def test_scattering(axis, combine):
    shape = ", ".join("k" if it == axis else name for it, name in enumerate("bnm"))

    def within(x, indices, updates):
        return x, indices % (2 * x.shape[axis]) - x.shape[axis], updates

    check(
        lambda *operands: op.scatter_along_axis(*operands, axis=axis, combine=combine),
        *("float32[b, n, m]", f"int32[{shape}]", f"float32[{shape}]"),
        sizes={"bnm"[axis]: SIZES[1:]},
        adjust=within,
        kernel="native scatter",
    )


@pytest.mark.parametrize("index", [5, -6, 2**63 - 1, -(2**63), 2**32])
def test_scattering_outside_the_axis_is_refused(index):
    _, native, _ = load_both(
        lambda *operands: op.scatter_along_axis(*operands, axis=0), "int8[n]", "int64[k]", "int8[k]"
    )
    feeds = {"input_0": np.zeros(5, np.int8), "input_1": np.array([1, index]), "input_2": np.ones(2, np.int8)}
    with pytest.raises(mindrt.InputError, match=f"index {index} is out of range for an axis of size 5"):
        native.run(feeds)
