"""Sizes that pass through floats stay expressions, with the rounding that kernels would give."""

import numpy as np
import pytest

import mindrt
from tests.onnx.making import assert_same, model, peer

SIZED = """
g (float[n] x) => (int64[1] y) <float zero = {0}, float two = {2}, float tenth = {0.1}, float odd = {0.7}> {
    size = Shape(x)
    n = Cast<to = 1>(size)
    %s
    y = Cast<to = 7>(f)
}"""


@pytest.mark.parametrize(
    "steps",
    [
        "a = Div(n, two)  b = Ceil(a)  f = Mul(b, two)",
        "a = Mul(n, odd)  f = Floor(a)",  # 10 * 0.7 is 7 in float32, and just under that in float64
        "a = Mul(n, tenth)  b = Div(a, tenth)  f = Sub(two, b)",
        "a = Sqrt(n)  b = Round(a)  c = Max(b, two)  f = Neg(c)",
        "a = Cast<to = 11>(n)  b = Cast<to = 11>(odd)  f = Mul(a, b)",
        "a = Concat<axis = 0>(n, n)  b = Div(a, two)  c, f = Split<num_outputs = 2>(b)",
    ],
)
def test_float_arithmetic_on_sizes_needs_no_kernel(steps):
    source = model(SIZED % steps)
    compiled = mindrt.load(source, fuse=False)
    assert compiled.explain().count(" on cpu") == 1
    for size in (0, 1, 3, 10, 30, 97, 2**24 + 1):
        feeds = {"x": np.zeros(size, np.float32)}
        assert_same(compiled.run(feeds).values(), peer(source, feeds))


@pytest.mark.parametrize("steps", ["a = Div(odd, n)  f = Ceil(a)", "a = Sub(n, two)  f = Sqrt(a)", "f = Add(n, x)"])
def test_what_may_not_be_finite_or_depends_on_data_is_left_to_kernels(steps):
    source, feeds = model((SIZED % steps).replace("int64[1]", "int64[?]")), {"x": np.arange(11, dtype=np.float32)}
    compiled = mindrt.load(source, fuse=False)
    assert compiled.explain().count(" on cpu") > 1
    assert_same(compiled.run(feeds).values(), peer(source, feeds))


def test_a_shape_that_is_partly_data_keeps_its_known_sizes():
    source = model("""
    g (float[n, 4] x, int64[1] rows) => (float[?, ?, ?] y) <int64[1] four = {4}, int64[1] rest = {-1}> {
        shape = Concat<axis = 0>(rows, rest, four)
        y = Reshape(x, shape)
    }""")
    compiled = mindrt.load(source)
    assert compiled.outputs["y"].shape == (None, None, 4)
    feeds = {"x": np.arange(24, dtype=np.float32).reshape(6, 4), "rows": np.array([3])}
    assert_same(compiled.run(feeds).values(), peer(source, feeds))
