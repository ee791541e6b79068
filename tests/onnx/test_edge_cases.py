"""Kinds of fault that other runtimes and optimisers have had, on every installed backend, with fusion on and off."""

import numpy as np
import pytest

import mindrt
from tests.onnx.making import INT64_MAX, INT64_MIN, assert_same, floats, model, run, single_node

BACKENDS = {
    "cpu": {},
    "numpy": {"device_options": {"native": False}},
    "torch-cpu": {"device": "torch-cpu"},
    "cuda": {"device": "cuda"},
}
NAN, INFINITY = np.nan, np.inf


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] * (name == "cuda")) for name in BACKENDS])
def backend(request):
    device = BACKENDS[request.param].get("device", "cpu")
    if not any(status.name == device and status.usable for status in mindrt.devices()):
        pytest.skip(f"the device {device} is not installed")
    return BACKENDS[request.param]


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def options(request, backend):
    return {**backend, "fuse": request.param}


@pytest.fixture
def expect(options):
    """Checks one node twice: with its inputs fed, and with them constant, so that folding is held to the same."""

    def check(kind, inputs, expected, opset=18, **attributes):
        for constants in ((), range(len(inputs))):
            source, feeds = single_node(kind, inputs, opset=opset, constants=constants, symbolic=True, **attributes)
            assert_same(run(source, feeds, **options), [expected])

    return check


def longs(*elements):
    return np.array(elements, np.int64)


def test_integer_arithmetic(expect):
    a, b = longs(8, -8, 7, -7, 2**53 + 1), longs(-3, 3, -2, 2, 1)
    expect("Div", [a, b], longs(-2, -2, -3, -3, 2**53 + 1))
    expect("Mod", [a, b], longs(-1, 1, -1, 1, 0))
    expect("Mod", [a, b], longs(2, -2, 1, -1, 0), fmod=1)
    expect("Div", [longs(INT64_MIN, 5), longs(-1, 0)], longs(INT64_MIN, 0))
    expect("Mod", [longs(INT64_MIN, 5), longs(-1, 0)], longs(0, 0))
    expect("Div", [np.uint64([2**64 - 1]), np.uint64([2])], np.uint64([2**63 - 1]))
    expect("Add", [np.int8([127, -128]), np.int8([1, -1])], np.int8([-128, 127]))
    expect("Mul", [longs(2**62 + 1), longs(4)], longs(4))
    expect("Pow", [longs(3, -1, 2), longs(39, -3, -1)], longs(3**39, -1, 0))
    expect("Less", [longs(2**53), longs(2**53 + 1)], np.array([True]))
    expect("ReduceSum", [longs(2**53, 1)], longs(2**53 + 1))
    expect("ReduceMax", [longs(2**53, 2**53 + 1)], longs(2**53 + 1))
    expect("ReduceMean", [longs(2**53 + 1, 2**53 + 1)], longs(2**53 + 1))
    expect("MatMul", [longs(2**53, 1), longs(1, 1)], np.int64(2**53 + 1))


def test_arithmetic_on_sizes_rounds_as_kernels_do(options):
    text = """g (float[n] x) => (y, z) <int64 five = {5}, int64 two = {2}> {
      size = Shape (x)  d = Sub (size, five)  y = Div (d, two)  z = Mod (d, two)
    }"""
    assert_same(run(model(text), {"x": floats([0, 0])}, **options), [longs(-1), longs(1)])


@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [
        (-1, INT64_MIN, -1, [4, 3, 2, 1]),
        (INT64_MIN, INT64_MAX, INT64_MAX, [1]),
        (INT64_MAX, INT64_MIN, INT64_MIN, [4]),
        (-9, -9, -1, [1]),
        (4, 9, 1, []),
        (1, INT64_MAX, -1, []),
    ],
)
def test_clamped_bounds(expect, start, end, step, expected):
    expect("Slice", [floats([1, 2, 3, 4]), longs(start), longs(end), longs(0), longs(step)], floats(expected))


def test_empty_tensors(options, expect):
    text = """g (float[a,b,c] x) => (y) <int64[3] first = {4,2,-1}, int64[3] second = {0,0,4}> {
      t = Reshape (x, first)  y = Reshape <allowzero = 1> (t, second)
    }"""
    for declared in (text, text.replace("a,b,c", "0,8,2")):
        assert run(model(declared), {"x": empty(0, 8, 2)}, **options)[0].shape == (0, 0, 4)
    expect("MatMul", [empty(2, 0), empty(0, 3)], np.zeros((2, 3), np.float32))
    expect("Add", [empty(0, 1), floats([1, 2])], empty(0, 2))
    expect("Concat", [empty(1, 0), floats([[1]])], floats([[1]]), axis=1)
    expect("Softmax", [empty(2, 0)], empty(2, 0))
    expect("Gather", [empty(0, 2), longs()], empty(0, 2))


def empty(*shape):
    return np.zeros(shape, np.float32)


def test_empty_reductions(expect):
    identities = {"Sum": 0, "Prod": 1, "Max": -INFINITY, "Min": INFINITY, "L2": 0, "LogSumExp": -INFINITY}
    for kind, identity in identities.items():
        expect(f"Reduce{kind}", [empty(0)], floats([identity]), keepdims=1)
    expect("ReduceMax", [longs()], longs(INT64_MIN))
    expect("ReduceMin", [np.zeros(0, bool)], np.array([True]), opset=20)


def test_window_edges(expect):
    window = {"opset": 22, "kernel_shape": [1], "strides": [2], "ceil_mode": 1}
    for kind in ("MaxPool", "AveragePool", "LpPool"):
        expect(kind, [floats([[[1, 2]]])], floats([[[1]]]), **window)
    overhanging = {**window, "kernel_shape": [2]}
    expect("MaxPool", [floats([[[-1, -2, -3]]])], floats([[[-1, -3]]]), **overhanging)
    expect("AveragePool", [floats([[[1, 2, 3]]])], floats([[[1.5, 3]]]), **overhanging, count_include_pad=1)


def test_old_opsets(expect):
    expect("Softmax", [empty(2, 3, 4)], np.full((2, 3, 4), 1 / 12, np.float32), opset=11)
    expect("Softmax", [empty(2, 3, 4)], np.full((2, 3, 4), 1 / 4, np.float32), opset=13)
    expect("LogSoftmax", [empty(2, 3, 4)], np.full((2, 3, 4), -np.log(12), np.float32), opset=11)
    expect("Hardmax", [empty(1, 2, 2)], floats([[[1, 0], [0, 0]]]), opset=11)
    expect("OneHot", [longs(-1), np.int64(2), floats([0, 1])], floats([[0, 0]]), opset=9)
    expect("OneHot", [longs(-1), np.int64(2), floats([0, 1])], floats([[0, 1]]), opset=11)


@pytest.mark.parametrize("declared", ["2", "n", ""])
def test_loops_without_trips(options, declared):
    text = f"""g (int64 n, bool c, float[{declared}] x) => (y, z) {{
      y, z = Loop (n, c, x) <body = b (int64 i, bool c1, float[2] v) => (bool c2, float[2] w, float[2] o) {{
        c2 = Identity (c1)  w = Add (v, v)  o = Identity (w)
      }}>
    }}"""
    loaded = mindrt.load(model(text), **options)
    for count, going in ((0, True), (-1, True), (3, False)):
        assert_same(loaded.run({"n": count, "c": going, "x": floats([1, 2])}).values(), [floats([1, 2]), empty(0, 2)])
    assert_same(
        loaded.run({"n": 2, "c": True, "x": floats([1, 2])}).values(), [floats([4, 8]), floats([[2, 4], [4, 8]])]
    )


def test_captured_values(options):
    text = """g (float[1,2] x, bool c) => (y, outer) <int64[1] zero = {0}> {
      outer = Identity (x)
      y = If (c) <then_branch = t () => (float[2] p) { p = Squeeze (outer, zero) },
                  else_branch = e () => (float[1,2] q) { q = Identity (outer) }>
    }"""
    loaded, x = mindrt.load(model(text), **options), floats([[1, 2]])
    for flag in (True, False, True):
        assert_same(loaded.run({"x": x, "c": flag}).values(), [x[0] if flag else x, x])


def test_a_body_may_reuse_an_outer_name(options):
    text = """g (float[2] x, int64 n) => (y) {
      twice = Add (x, x)
      last = Loop (n, "", twice) <body = b (int64 i, bool c, float[2] x) => (bool c, float[2] w) { w = Add (x, twice) }>
      y = Sub (last, x)
    }"""
    assert_same(run(model(text), {"x": floats([1, 2]), "n": 2}, **options), [floats([5, 10])])


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("t = Cast <to = 6> (x)  y = Cast <to = 9> (t)", [-0.2, 0, 0.2], np.zeros(3, bool)),
        ("t = Cast <to = 6> (x)  y = Cast <to = 1> (t)", [-1.5, 2.5], floats([-1, 2])),
        ("t = Cast <to = 10> (x)  y = Cast <to = 1> (t)", [2049, 1e6], floats([2048, INFINITY])),
        ("y = Mul (x, zero)", [INFINITY, NAN, 1], floats([NAN, NAN, 0])),
        ("y = Sub (x, x)", [INFINITY, 1], floats([NAN, 0])),
        ("y = Div (x, x)", [0, 2], floats([NAN, 1])),
        ("t = Log (x)  y = Exp (t)", [-1, 1], floats([NAN, 1])),
        ("t = Mul (x, x)  y = Sqrt (t)", [-2], floats([2])),
        ("y = Mul (x, ones)", [3], floats([[3, 3]])),
        ("t = Add (x, large)  y = Sub (t, large)", [1], floats([0])),
    ],
)
def test_unsafe_simplifications(options, body, x, expected):
    text = f"g (float[n] x) => (y) <float zero = {{0}}, float large = {{1e10}}, float[1,2] ones = {{1,1}}> {{ {body} }}"
    assert_same(run(model(text), {"x": floats(x)}, **options), [expected])


@pytest.mark.parametrize("declared", ["1,1", "a,b"])
def test_unsafe_fusion(options, declared):
    text = f"""g (float[{declared}] x) => (y, centred)
        <float two = {{2}}, float epsilon = {{1e-5}}, float[2] g = {{1,2}}> {{
      mean = ReduceMean <axes = [-1]> (x)  centred = Sub (x, mean)  squares = Pow (centred, two)
      variance = ReduceMean <axes = [-1]> (squares)  padded = Add (variance, epsilon)  deviation = Sqrt (padded)
      unit = Div (centred, deviation)  y = Mul (unit, g)
    }}"""
    assert_same(run(model(text, 17), {"x": floats([[3]])}, **options), [floats([[0, 0]]), floats([[0]])])
    alone = model(text.replace("(y, centred)", "(y)"), 17)
    assert_same(run(alone, {"x": floats([[3]])}, **options), [floats([[0, 0]])])


def test_a_bias_that_widens_a_product_is_no_epilogue(options):
    text = """g (float[n,2] x) => (y) <float[2,1] w = {1,2}, float[2,1,3] b = {1,2,3,4,5,6}> {
      t = MatMul (x, w)  y = Add (t, b)
    }"""
    assert_same(run(model(text), {"x": floats([[1, 1]])}, **options), [floats([[[4, 5, 6]], [[7, 8, 9]]])])


def test_overridable_weights(options):
    source = model("g (float[1] x, float[1] w) => (y) <float[1] w = {1}> { t = Neg (w)  y = Add (x, t) }")
    loaded, x = mindrt.load(source, **options), floats([10])
    assert list(loaded.inputs) == ["x"]
    for feeds, expected in (({}, 9), ({"w": floats([5])}, 5), ({"w": floats([6])}, 4), ({}, 9)):
        assert_same(loaded.run({"x": x, **feeds}).values(), [floats([expected])])


def test_an_overridden_shape_is_followed(options):
    source = model("g (float[4] x, int64[2] shape) => (y) <int64[2] shape = {2,2}> { y = Reshape (x, shape) }")
    loaded = mindrt.load(source, **options)
    assert loaded.run({"x": empty(4)})["y"].shape == (2, 2)
    assert loaded.run({"x": empty(4), "shape": longs(-1, 1)})["y"].shape == (4, 1)


def test_aliasing(options):
    text = """g (float[2] x) => (y, x, c, same, view, folded) <float[2] c = {3,4}, int64[1] zero = {0}> {
      y = Add (x, c)  same = Identity (y)  view = Unsqueeze (x, zero)  folded = Neg (c)
    }"""
    loaded, x = mindrt.load(model(text), **options), floats([1, 2])
    expected = [floats(each) for each in ([4, 6], [1, 2], [3, 4], [4, 6], [[1, 2]], [-3, -4])]
    for _ in range(2):
        for result, wanted in zip(loaded.run({"x": x}).values(), expected, strict=True):
            assert_same([result], [wanted])
            result[...] = -99
    assert x.tolist() == [1, 2]


def test_nan(expect):
    x = floats([NAN, -1])
    expect("Relu", [x], floats([NAN, 0]))
    expect("Clip", [x, np.float32(0), np.float32(6)], floats([NAN, 0]))
    expect("LeakyRelu", [x], floats([NAN, -0.5]), alpha=0.5)
    expect("Sign", [x], floats([NAN, -1]))
    expect("Cast", [x], np.array([True, True]), to=9)
    expect("GreaterOrEqual", [x, x], np.array([False, True]))
    for kind in ("Max", "Min"):
        expect(kind, [x, x[::-1].copy()], floats([NAN, NAN]))
        expect(f"Reduce{kind}", [floats([1, NAN, 2])], floats([NAN]))
    for kind, limits in {"Sigmoid": [0, 1], "Tanh": [-1, 1], "Erf": [-1, 1], "Softplus": [0, INFINITY]}.items():
        expect(kind, [floats([NAN, -INFINITY, INFINITY])], floats([NAN, *limits]))
    expect("MatMul", [floats([[NAN, 1]]), floats([[0], [1]])], floats([[NAN]]))
    expect("Where", [np.array([False, True]), x, floats([1, NAN])], floats([1, -1]))
