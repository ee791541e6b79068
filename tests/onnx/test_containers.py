"""Sequences, maps and optionals as a model's inputs and outputs."""

import pickle

import numpy as np
import pytest

import mindrt
from mindrt.compat import onnxruntime as stand_in
from tests import least_backend
from tests.core.test_short_ways import python_calls
from tests.onnx.making import floats, model

EDITING = """g (seq(float[k]) parts, float[n] x, int64 at)
    => (seq(float[k]) longer, shorter, count, float[p] picked, float[q] joined) {
  longer = SequenceInsert (parts, x, at)
  shorter = SequenceErase (longer)
  count = SequenceLength (longer)
  element = SequenceAt (longer, at)
  picked = Neg (element)
  joined = ConcatFromSequence <axis = -1> (longer)
}"""
FEEDS = {"parts": [floats([1]), floats([2, 3])], "x": floats([4, 5, 6]), "at": np.array(1)}
EDITED = [[[1], [4, 5, 6], [2, 3]], [[1], [4, 5, 6]], 3, [-4, -5, -6], [1, 4, 5, 6, 2, 3]]
OFFSETTING = """g (float[2] x, optional(float[2]) offset) => (y, optional(float[2]) offset) {
  given = OptionalHasElement (offset)
  y = If (given) <then_branch = t () => (p) { o = OptionalGetElement (offset)  p = Add (x, o) },
                  else_branch = e () => (q) { q = Identity (x) }>
}"""
MAPPING = """g (map(string, float) features) => (seq(map(int64, float)) maps, map(string, float) features) {
  row = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (features)
  maps = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 3]> (row)
}"""


def with_ml(text):
    source = model(text)
    source.opset_import.add(domain="ai.onnx.ml", version=2)
    return source


def plain(result):
    if isinstance(result, list):
        return list(map(plain, result))
    return result.tolist() if isinstance(result, np.ndarray) else result


def results(loaded, feeds):
    return plain(list(loaded.run(feeds).values()))


RUNS = [
    (EDITING, FEEDS, EDITED),
    (OFFSETTING, {"x": [1, 2], "offset": [3, 4]}, [[4, 6], [3, 4]]),
    (OFFSETTING, {"x": [1, 2], "offset": None}, [[1, 2], None]),
    (OFFSETTING, {"x": [1, 2]}, [[1, 2], None]),
    (MAPPING, {"features": {"b": 2, "z": 0.5}}, [[{7: 0, 3: 2}], {"b": 2, "z": 0.5}]),
]


@pytest.mark.parametrize(("text", "feeds", "expected"), RUNS)
def test_every_way_to_run(text, feeds, expected, tmp_path):
    source = with_ml(text).SerializeToString()
    loaded = mindrt.load(source, cache=tmp_path)
    assert results(loaded, feeds) == results(loaded, feeds) == expected
    assert plain(list(loaded.submit(feeds).result().values())) == expected
    assert plain(list(loaded.run(feeds, observers=[mindrt.observers.NanCheck()]).values())) == expected
    assert results(pickle.loads(pickle.dumps(loaded)), feeds) == expected
    assert results(mindrt.load(source, device="least", plugins=[least_backend]), feeds) == expected
    saved = mindrt.load(source, cache=tmp_path)
    assert results(saved, feeds) == expected
    assert (saved.stats().compiles, saved.inputs, saved.outputs) == (0, loaded.inputs, loaded.outputs)


@pytest.mark.parametrize("text", [EDITING, OFFSETTING, MAPPING])
def test_the_stand_in_names_their_types_as_onnxruntime_does(text):
    onnxruntime = pytest.importorskip("onnxruntime")
    source = with_ml(text).SerializeToString()
    ours, theirs = (
        [each.type for each in (*session.get_inputs(), *session.get_outputs())]
        for session in (stand_in.InferenceSession(source), onnxruntime.InferenceSession(source))
    )
    assert ours == theirs


def test_the_stand_in_binds_them_and_passes_them_on():
    session = stand_in.InferenceSession(with_ml(MAPPING).SerializeToString())
    maps, features = session.run_with_ort_values(None, {"features": {"b": 2}})
    assert not maps.is_tensor()
    with pytest.raises(AttributeError, match="holds no tensor"):
        maps.numpy()
    binding = session.io_binding()
    binding.bind_ortvalue_input("features", features)
    binding.bind_output("maps")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu() == [[{7: 0, 3: 2}]]


def test_mapped_sequences_must_be_equally_long():
    text = """g (seq(float[1]) a, seq(float[1]) b) => (sums) {
      sums = SequenceMap (a, b) <body = f (x, y) => (z) { z = Add (x, y) }>
    }"""
    loaded = mindrt.load(model(text), device_options={"native": False})
    assert results(loaded, {"a": [[1]], "b": [[2]]}) == [[[3]]]
    with pytest.raises(mindrt.InputError, match="sequences have"):
        loaded.run({"a": [[1]], "b": [[2], [3]]})


def test_the_signature():
    loaded = mindrt.load(with_ml(MAPPING))
    assert str(loaded.outputs["maps"]) == "sequence(map(int64, float32[]))"
    declared = loaded.inputs["features"]
    assert (declared.kind, declared.key, declared.content.dtype) == ("map", object, np.float32)
    assert pickle.loads(pickle.dumps(declared)) == declared != loaded.outputs["maps"]


def test_results_share_no_memory():
    given = mindrt.load(model(EDITING)).run(FEEDS)
    arrays = [*FEEDS["parts"], FEEDS["x"], *given["longer"], *given["shorter"]]
    assert not any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index])


def test_a_loop_collects_tensors_of_any_rank():
    loaded = mindrt.load(
        model("""g (float[n] x, int64 trips) => (seq(float) all) <int64[1] front = {0}> {
      none = SequenceEmpty ()
      all, last = Loop (trips, , none, x) <body = b (int64 trip, bool going, before, part) => (going, after, deeper) {
        after = SequenceInsert (before, part)
        deeper = Unsqueeze (part, front)
      }>
    }""")
    )
    assert results(loaded, {"x": [1, 2], "trips": 3}) == [[[1, 2], [[1, 2]], [[[1, 2]]]]]
    assert results(loaded, {"x": [1, 2], "trips": 0}) == [[]]


def test_a_split_whose_length_the_run_decides():
    loaded = mindrt.load(model("g (float[n] x) => (parts) <int64 size = {2}> { parts = SplitToSequence (x, size) }"))
    assert results(loaded, {"x": [1, 2, 3, 4, 5]}) == [[[1, 2], [3, 4], [5]]]


@pytest.mark.parametrize(
    ("text", "feeds", "message"),
    [
        (EDITING, FEEDS | {"parts": floats([1])}, r"'parts': the model takes sequence\(float32\[k\]\), as a list"),
        (EDITING, FEEDS | {"parts": [floats([1]), np.zeros(1)]}, "'parts': element 1: it is float64"),
        (EDITING, FEEDS | {"at": 3}, "SequenceInsert.*position 3 is out of range for a sequence of length 2"),
        (EDITING, FEEDS | {"parts": [floats([[1]])]}, "ConcatFromSequence.*cannot join"),
        (OFFSETTING, {"x": [1, 2], "offset": [1, 2, 3]}, r"'offset'.*float32\[3\], but the model takes float32\[2\]"),
        (OFFSETTING, {"offset": [1, 2]}, "'x'.*missing"),
        (MAPPING, {"features": [1]}, "'features'.*as a dict"),
        (MAPPING, {"features": {1: 1}}, "'features': the map's keys must be string"),
        (MAPPING, {"features": {"a": "b"}}, "'features'.*values must be float32"),
        (MAPPING, {"features": {"a": [1, 2]}}, "'features'.*single float32"),
    ],
)
def test_a_bad_feed(text, feeds, message):
    with pytest.raises(mindrt.InputError, match=message):
        mindrt.load(with_ml(text), device_options={"native": False}).run(feeds)


CLASSIFYING = """g (string[n] colours, float[n, 2] x) => (labels, same, maps, x)
    <string[2] classes = {"no", "yes"}, float[2, 2] w = {0, 1, 1, 0}> {
  hot = ai.onnx.ml.OneHotEncoder <cats_strings = ["red", "blue"]> (colours)
  mixed = Add (hot, x)
  scores = MatMul (mixed, w)
  best = ArgMax <axis = 1, keepdims = 0> (scores)
  labels = Gather (classes, best)
  same = Identity (labels)
  maps = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (scores)
}"""


def test_a_repeated_run_with_labels_passes_no_actor():
    loaded = mindrt.load(with_ml(CLASSIFYING))
    feeds = {"colours": np.array(["red", "blue"], object), "x": floats([[0, 0], [0, 2]])}
    expected = [["yes", "no"], ["yes", "no"], [{"no": 0, "yes": 1}, {"no": 3, "yes": 0}], [[0, 0], [0, 2]]]
    for _ in range(3):
        assert results(loaded, feeds) == expected
    launches = loaded.stats().launches
    assert not any("Actor" in name for name in python_calls(lambda: loaded.run(feeds)))
    assert loaded.stats().launches == launches // 3 * 4
    given = loaded.run(feeds)
    assert not np.shares_memory(given["labels"], given["same"]) and not np.shares_memory(given["x"], feeds["x"])
    assert results(loaded, feeds | {"colours": np.array([b"red", "blue"], object)}) == expected
    for bad, message in [({"colours": np.array([1, None])}, "only strings"), ({"x": floats([[0, 0]])}, "'n' is 2")] * 3:
        with pytest.raises(mindrt.InputError, match=message):
            loaded.run(feeds | bad)
