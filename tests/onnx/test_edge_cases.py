"""Kinds of fault that other runtimes and optimisers have had, on every installed backend, with fusion on and off."""

import numpy as np
import pytest
from onnx import helper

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


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_constant_powers_keep_the_edges(options, dtype):
    exponents = [0.5, -0.5, 1, -1, 2, -2, 3, 4]
    x = np.array([-INFINITY, INFINITY, NAN, -0.0, 0, -4, 4, 16 * np.sqrt(np.finfo(dtype).max)], dtype)
    kind = {np.float32: "float", np.float16: "float16", np.float64: "double"}[dtype]
    steps = " ".join(
        f"e{i} = Constant <value_float = {float(e)}> ()  y{i} = Pow (x, e{i})" for i, e in enumerate(exponents)
    )
    results = run(model(f"g ({kind}[n] x) => (y0, y1, y2, y3, y4, y5, y6, y7) {{ {steps} }}"), {"x": x}, **options)
    for exponent, result in zip(exponents, results, strict=True):
        with np.errstate(all="ignore"):
            # NumPy takes no short cut where each element has an exponent of its own.
            expected = np.power(x.astype(np.float64), np.full(len(x), exponent)).astype(dtype)
        np.testing.assert_allclose(result, expected, rtol=2e-3, atol=0)
        assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("t = MatMul (x, eye)  u = Add (t, up)  y = Add (u, down)", [[0, 2]]),
        ("t = Gemm (x, eye, up)  y = Add (t, down)", [[0, 2]]),
        ("t = MatMul (x, eye)  u = Add (t, up)  v = Mul (u, half)  w = Mul (down, half)  y = Add (v, w)", [[0, 1]]),
        (
            "t = MatMul (x, eye)  u = Add (t, up)  v = Add (u, down)  w = Softmax (v)  y = MatMul (w, eye)",
            [[0.119203, 0.880797]],
        ),
    ],
    ids=["sums", "a bias", "a scale between", "scores"],
)
def test_rounding_that_is_meant(options, body, expected):
    text = f"""g (float[n,2] x) => (y)
        <float[2,2] eye = {{1,0,0,1}}, float up = {{12582912}}, float down = {{-12582912}}, float half = {{0.5}}> {{
      {body}
    }}"""
    assert_same(run(model(text), {"x": floats([[0.3, 1.7]])}, **options), [floats(expected)])


def test_rounding_that_is_meant_after_a_convolution(options):
    text = """g (float[n,1,2] x) => (y) <float[1,1,1] w = {1}, float[1] up = {12582912}, float down = {-12582912}> {
      t = Conv (x, w, up)  y = Add (t, down)
    }"""
    assert_same(run(model(text), {"x": floats([[[0.3, 1.7]]])}, **options), [floats([[[0, 2]]])])


def test_rounding_that_is_meant_in_16_bits(options):
    text = """g (float16[n] x) => (whole, tenths, overflows) <float a = {1536}, float b = {10}, float c = {60000}> {
      large = Cast <to = 10> (a)  ten = Cast <to = 10> (b)  huge = Cast <to = 10> (c)
      t = Add (x, large)  whole = Sub (t, large)
      u = Mul (x, ten)  tenths = Floor (u)
      v = Mul (x, huge)  overflows = IsInf (v)
    }"""
    expected = [np.float16([1, 2]), np.float16([9, 17]), np.array([False, True])]
    assert_same(run(model(text, 20), {"x": np.float16([0.9, 1.7])}, **options), expected)


def test_scales_that_keep_a_product_finite(options):
    text = """g (float[n,1] x) => (y) <float small = {1e-25}> {
      q = Mul (x, small)  k = Transpose (q)  s = MatMul (q, k)  w = Softmax (s)  y = MatMul (w, x)
    }"""
    assert_same(run(model(text), {"x": floats([[1e25], [1e25]])}, **options), [floats([[1e25], [1e25]])])


@pytest.mark.parametrize("batch", ["b", "b,h"])
def test_attention_takes_what_its_nodes_take(options, batch):
    text = f"""g (float[{batch},q,8] query, float[{batch},8,k] key, float[{batch},k,64] value) => (y) {{
      s = MatMul (query, key)  w = Softmax (s)  y = MatMul (w, value)
    }}"""
    loaded = mindrt.load(model(text), **options)
    for *outer, queries, keys in [(0, 1, 5, 3), (2, 0, 5, 3), (2, 1, 0, 3), (2, 1, 5, 0)]:
        outer = outer[: len(batch.split(","))]
        feeds = {"query": empty(*outer, queries, 8), "key": empty(*outer, 8, keys), "value": empty(*outer, keys, 64)}
        assert_same(loaded.run(feeds).values(), [empty(*outer, queries, 64)])


def microsoft(text):
    source = model(text)
    source.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return source


GROUPED = """g (float[b,q,8] query, float[b,n,8] new, float[b,1,p,8] past, int32[b] last, int32 total) => (y) {
  y = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1> (query, new, new, past, past, last, total)
}"""


def test_layers_that_share_a_cache(options):
    past = floats([1, 2, 3, 6]).reshape(1, 1, 4, 1).repeat(8, axis=3)
    feeds = {"query": empty(1, 1, 8), "new": empty(1, 0, 8), "past": past, "last": np.int32([3]), "total": np.int32(4)}
    assert_same(run(microsoft(GROUPED), feeds, **options), [empty(1, 1, 8) + 3])


CAUSAL_AND_PADDED = """g (float[b,1,n,8] x, bool[b,1,1,n] shown) => (y)
    <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}, float none = {0}, float fill = {-3.4028234e38}> {
  size = Shape <start = 2, end = 3> (x)  keys = Range (zero, size, one)  queries = Unsqueeze (keys, last)
  causal = LessOrEqual (keys, queries)  visible = And (causal, shown)  mask = Where (visible, none, fill)
  k = Transpose <perm = [0,1,3,2]> (x)  s = MatMul (x, k)  t = Add (s, mask)  w = Softmax (t)  y = MatMul (w, x)
}"""


def test_a_row_that_a_finite_fill_hides_attends_to_all_keys(options):
    x = floats([1, 2, 6]).reshape(1, 1, 3, 1).repeat(8, axis=3)
    feeds = {"x": x, "shown": np.array([False, True, False]).reshape(1, 1, 1, 3)}
    expected = floats([3, 2, 2]).reshape(1, 1, 3, 1).repeat(8, axis=3)
    assert_same(run(model(CAUSAL_AND_PADDED), feeds, **options), [expected])


def test_causal_attention_with_padding_takes_linear_memory():
    length = 3000
    x, rows, shown = empty(1, 1, length, 8), empty(1, length, 8), np.ones((1, 1, 1, length), bool)
    whole = "g (float[b,1,n,8] x, bool[b,1,1,n] shown, int64[b] counts) => (y) {{ y = Attention <is_causal = 1> ({}) }}"
    padded = {"x": x, "shown": shown, "counts": longs(length - 1)}
    grouped = {
        "query": rows,
        "new": rows,
        "past": x[:, :, :1],
        "last": np.int32([length]),
        "total": np.int32(length + 1),
    }
    one_way = """g (float[b,n,8] x, int32[b] ends) => (y) {
      y = com.microsoft.MultiHeadAttention <num_heads = 1, unidirectional = 1> (x, x, x, "", ends)
    }"""
    for source, feeds in [
        (model(CAUSAL_AND_PADDED), {"x": x, "shown": shown}),
        (model(whole.format("x, x, x, shown"), 24), padded),
        (model(whole.format('x, x, x, "", "", "", counts'), 24), padded),
        (microsoft(GROUPED), grouped),
        (microsoft(one_way), {"x": rows, "ends": np.int32([5])}),
    ]:
        # One byte for each query and key would be 9 MB.
        assert not run(source, feeds, memory_limit=2**21)[0].any()
