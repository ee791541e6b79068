"""Tensors of strings: as feeds, weights and results, and through the operators that move elements."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper

import mindrt
from mindrt.compat import onnxruntime as stand_in
from mindrt.frontends.onnx.element_types import DTYPES
from tests import least_backend
from tests.onnx.making import floats, model, peer, run

LABELLING = """g (float[n, 3] scores, string[n] names) => (labels, both, first) <string[3] classes = {"a", "é", ""}> {
  best = ArgMax <axis = 1, keepdims = 0> (scores)
  labels = Gather (classes, best)
  both = Concat <axis = 0> (names, labels)
  zero = Constant <value_int = 0> ()
  first = Gather (both, zero)
}"""
FEEDS = {"scores": np.eye(3, dtype=np.float32)[[2, 1]], "names": np.array(["x", "y"], object)}


def check_labels(loaded, feeds=FEEDS):
    for _ in range(3):
        results = loaded.run(feeds)
        assert [each.dtype for each in results.values()] == [object] * 3
        assert [each.tolist() for each in results.values()] == [["", "é"], ["x", "y", "", "é"], "x"]
        assert {type(element) for each in results.values() for element in each.flat} == {str}


@pytest.mark.parametrize("names", [["x", "y"], np.array(["x", "y"]), np.array([b"x", b"y"]), [np.str_("x"), b"y"]])
def test_the_forms_of_a_feed(names):
    loaded = mindrt.load(model(LABELLING))
    check_labels(loaded, {**FEEDS, "names": names})
    assert loaded.submit({**FEEDS, "names": names}).result()["first"] == "x"


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"names": np.array(["x", None])}, "'names': it holds a NoneType"),
        ({"names": [1, 2]}, "'names': it holds a"),
        ({"names": [b"\xff", b""]}, "'names'.*not UTF-8"),
        ({"names": np.zeros(2)}, r"'names' is float64\[2\], but the model takes string\[n\]"),
        ({"scores": np.full((2, 3), "1")}, r"'scores' is string\[2, 3\], but the model takes float32"),
    ],
)
def test_a_bad_feed(feed, message):
    with pytest.raises(mindrt.InputError, match=message):
        mindrt.load(model(LABELLING)).run(FEEDS | feed)


def test_from_a_pickle_and_from_a_folder(tmp_path):
    source = model(LABELLING).SerializeToString()
    check_labels(pickle.loads(pickle.dumps(mindrt.load(source, cache=tmp_path))))
    saved = mindrt.load(source, cache=tmp_path)
    check_labels(saved)
    assert saved.stats().compiles == 0


def test_a_device_that_stores_no_strings_leaves_them_to_the_host():
    loaded = mindrt.load(model(LABELLING), device="least", plugins=[least_backend])
    check_labels(loaded)
    assert "it stores no string" in loaded.explain()


def test_the_stand_in_spells_out_what_is_no_string_as_onnxruntime_does():
    source, feeds = (
        model("g (string[n] x) => (y) { y = Identity (x) }"),
        {"x": np.array(["a", np.nan, None, 1], object)},
    )
    (found,) = stand_in.InferenceSession(source.SerializeToString()).run(None, feeds)
    np.testing.assert_array_equal(found, *peer(source, feeds), strict=True)


MOVES = {
    "views": "t = Transpose (x)  f = Flatten <axis = 0> (t)  e = Expand (f, two_by_one)  y = Slice (e, one, big, one)",
    "padding": 'p = Pad (x, pads)  y = Pad <mode = "edge"> (p, pads)',
    "parts": "a, b = Split <num_outputs = 2, axis = 1> (x)  y = Concat <axis = 1> (b, a)",
    "tuples": "r = GatherND (x, rows)  y = ScatterND (x, turned, r)",
    "triangle": "y = Trilu (x)",
    "some": "c = Constant <value = bool[2] {0, 1}> ()  y = Compress <axis = 1> (x, c)",
    "sequence": "s = SplitToSequence <keepdims = 0> (x)  y = ConcatFromSequence <axis = 1, new_axis = 1> (s)",
    "scan": "y = Scan <num_scan_inputs = 1, body = b (row) => (same) { same = Identity (row) }> (x)",
    "loop": """n = Size (x)  y = Loop (n, , x) <body = b (int64 i, bool c, v) => (c, w) { w = Transpose (v) }>""",
    "branch": """n = Size (x)  c = Cast <to = 9> (n)
      y = If (c) <then_branch = t () => (p) { p = Squeeze (x) }, else_branch = e () => (q) { q = Identity (x) }>""",
}


@pytest.mark.parametrize("rank_is_known", [True, False])
@pytest.mark.parametrize("code", [TensorProto.STRING, TensorProto.INT4, TensorProto.FLOAT8E5M2])
@pytest.mark.parametrize("move", MOVES)
def test_elements_of_any_type_move_as_floats_do(move, code, rank_is_known):
    """0 is what fills a gap, which for strings is the empty one."""
    source = model(
        f"""g (float[n, m] x) => (y) <int64[2] two_by_one = {{2, 1}}, int64[1] one = {{1}}, int64[1] big = {{9}},
            int64[4] pads = {{0, 1, 1, 0}}, int64[2, 1] rows = {{0, 1}}, int64[2, 1] turned = {{1, 0}}>
            {{ {MOVES[move]} }}""",
        21,
    )
    meanings = np.array(["", *"abcdef"], object) if code == TensorProto.STRING else np.arange(7).astype(DTYPES[code])
    x = np.arange(1, 7).reshape(3, 2)
    (expected,) = run(source, {"x": floats(x)}, device_options={"native": False})
    source.graph.input[0].type.CopyFrom(helper.make_tensor_type_proto(code, ["n", "m"] if rank_is_known else None))
    np.testing.assert_array_equal(*run(source, {"x": meanings[x]}), meanings[expected.astype(int)], strict=True)


@pytest.mark.parametrize(
    ("code", "expected"), [(TensorProto.INT4, [2, -3, 0, 2, -7]), (TensorProto.UINT2, [2, 1, 0, 2, 1])]
)
def test_floats_are_rounded_to_the_smallest_integers(code, expected):
    source = model(f"g (float[n] x) => (y) {{ y = Cast <to = {code}> (x) }}", 25)
    (y,) = run(source, {"x": floats([1.7, -2.6, 0.5, 1.5, 9])}, device_options={"native": False})
    assert y.astype(int).tolist() == expected
