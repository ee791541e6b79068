"""The tests that `test_platforms.py` runs in each guest. They are few, since every instruction there is emulated."""

import os
import re
from functools import reduce

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt_cpu.runtime.host import host_target
from tests.cpu.guarded import assert_same, compare, draw, load_both
from tests.cpu.test_targets import TYPES, everything

IN_THE_C_LIBRARY = (
    *(op.tan, op.asin, op.acos, op.atan, op.sinh, op.cosh, op.asinh, op.atanh, op.exp, op.expm1, op.log, op.log1p),
    *(op.sin, op.cos, op.tanh, op.erf, op.floor, op.ceil, op.rint),
)


def test_the_processor_selects_its_target():
    assert host_target().name == os.environ["EXPECTED_TARGET"]


def test_each_kind_of_kernel_agrees_with_numpy():
    _, native, plain = load_both(everything, *TYPES)
    random = np.random.default_rng(0)
    for rows in (1, 19):
        # Each row has one magnitude, so the kernels that round it to bytes lose nothing.
        x = (random.integers(-1, 2, (rows, 32)) * random.uniform(0.5, 2, (rows, 1))).astype(np.float32)
        heads = draw(random, np.dtype("float32"), (1, 2, rows + 1, 16))
        small = draw(random, np.dtype("uint8"), (rows, 32))
        compare(native, plain, [x, heads, random.integers(0, rows, 7), small])


def test_a_product_of_bytes_is_exact_and_uses_the_dot_product():
    random = np.random.default_rng(0)
    x, weights = draw(random, np.dtype("uint8"), (19, 96)), draw(random, np.dtype("int8"), (96, 70))
    kernel = "four bytes" if host_target().dot_dtype else "native integer_matmul"
    zeros = np.uint8(3), np.int8(0)
    _, native, plain = load_both(lambda x: op.integer_matmul(x, weights, *zeros), "uint8[n, 96]", kernel=kernel)
    compare(native, plain, [x])


def test_a_product_rounded_to_bytes_is_close():
    random = np.random.default_rng(0)
    x, weights = (draw(random, np.dtype("float32"), shape) for shape in [(19, 96), (96, 70)])
    _, native, _ = load_both(lambda x: op.matmul(x, weights), "float32[n, 96]", precision="int8")
    (result,) = native.run({"input_0": x}).values()
    assert np.linalg.norm(result - x @ weights) < 0.03 * np.linalg.norm(x @ weights)


def test_bfloat16_uses_the_dot_product_where_there_is_one():
    def layers(x):
        return op.matmul(x, weights), op.attention(x, x, x, scale=0.1)

    random = np.random.default_rng(0)
    x, weights = (draw(random, np.dtype("float32"), shape) for shape in [(1, 1, 19, 33), (33, 70)])
    kernel = "two bfloat16" if host_target().multiplies_bfloat16 else "has no dot product of bfloat16"
    _, native, plain = load_both(layers, "float32[1, 1, n, 33]", kernel=kernel, precision="bfloat16")
    for found, exact in zip(*(it.run({"input_0": x}).values() for it in (native, plain)), strict=True):
        assert np.linalg.norm(found - exact) < 2**-8 * np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_c_library_is_called_rightly(dtype):
    def functions(x, y):
        others = op.atan2(x, y), op.power(x, y), op.fmod(x, y), op.acosh(op.exp(x))
        return reduce(op.add, [*others, *(function(x) for function in IN_THE_C_LIBRARY)])

    _, native, plain = load_both(functions, f"{dtype}[n]", f"{dtype}[n]")
    compare(native, plain, np.random.default_rng(0).uniform(0.1, 0.9, (2, 37)).astype(dtype))


def test_minilm_gives_its_known_result():
    model = mindrt.load(os.environ["MINILM"])
    assert "native matmul" in model.explain() and not re.search("numpy matmul|failed", model.explain())
    known = np.load(os.environ["MINILM_RESULT"])
    assert_same(model.run({name: known[name] for name in model.inputs})["last_hidden_state"], known["result"])
