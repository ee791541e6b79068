"""The vectorised elementary functions and the 16-bit conversions, against float64 and NumPy's own rounding."""

import math

import ml_dtypes
import numpy as np
import pytest

from mindrt_cpu.native.codegen import elementary
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.runtime.host import host_target
from mindrt_cpu.runtime.target import TARGETS
from tests.cpu.direct import FUNCTIONS, mapped

REFERENCES = {
    "exp": (np.exp, 2),
    "expm1": (np.expm1, 4),
    "log": (np.log, 3),
    "log1p": (np.log1p, 4),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "atan": (np.arctan, 3),
    "tanh": (np.tanh, 6),
    "erf": (np.vectorize(math.erf), 8),
}
FUNCTIONS.update({name: getattr(elementary, name) for name in (*REFERENCES, "exp_of_negative", "sigmoid")})

HOST = host_target()
# The oldest x86-64 has no fused multiply-add and cannot convert float16.
OLDEST = HOST if HOST.is_arm else TARGETS["baseline"]
on_new_and_old = pytest.mark.parametrize("target", [HOST, OLDEST], ids=["host", "oldest"])


def float32_samples():
    everywhere = np.arange(0, 2**32, 65521, dtype=np.uint32).view(np.float32)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 88.72, 88.73, -103.9, 1e-45, 65504, 65519.9, 65520]
    return np.concatenate([everywhere, np.linspace(-10, 10, 40001, dtype=np.float32), np.float32(special)])


@on_new_and_old
@pytest.mark.parametrize("name", REFERENCES)
def test_functions_are_right_to_a_few_ulp(name, target):
    reference, ulps = REFERENCES[name]
    x = float32_samples()
    result = mapped(name, x, compiler=Compiler(target))
    with np.errstate(all="ignore"):
        expected = reference(x.astype(np.float64)).astype(np.float32)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(result[finite], expected[finite], ulps)
    np.testing.assert_array_equal(np.signbit(result[finite]), np.signbit(expected[finite]))


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_saturating_functions_reach_one_exactly_and_never_pass_it(name):
    x = np.linspace(3, 12, 100_000, dtype=np.float32)
    result = mapped(name, x)
    assert result.max() == 1
    assert (result[x > 9.1] == 1).all()


def test_sigmoid_is_right_down_to_the_subnormals():
    x = float32_samples()
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(mapped("sigmoid", x), 1 / (1 + np.exp(-x.astype(np.float64))), 3e-7, 1e-38)
    assert mapped("sigmoid", np.float32([-np.inf, -100, np.inf])).tolist() == [0, 0, 1]


def test_softmax_exp_gives_hidden_scores_no_weight():
    x = np.float32([0, -1, -80, -100, -3e38, -np.inf, np.nan])
    np.testing.assert_allclose(mapped("exp_of_negative", x), [1, math.exp(-1), math.exp(-80), 0, 0, 0, np.nan], 3e-7)


@on_new_and_old
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_convert_as_numpy_does(dtype, target):
    compiler = Compiler(target)
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        np.testing.assert_array_equal(mapped("identity", halves, np.float32, compiler), wide)
        x = np.concatenate([float32_samples(), wide[1:] / 2 + wide[:-1] / 2])
        narrowed = mapped("identity", x, dtype, compiler)
        np.testing.assert_array_equal(narrowed.astype(np.float32), x.astype(dtype).astype(np.float32))
