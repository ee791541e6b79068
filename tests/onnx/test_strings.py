"""Tensors of strings: as feeds, weights and results, and through the operators that move elements."""

import pickle

import numpy as np
import pytest

import mindrt
from mindrt.compat import onnxruntime as stand_in
from tests import least_backend
from tests.onnx.making import model, peer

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
