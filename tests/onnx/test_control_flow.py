"""Branches, loops, scans, sequences, optionals and functions, against onnxruntime."""

import numpy as np
import pytest

import mindrt
from tests.onnx.making import assert_same, floats, model, peer, run

X = np.arange(12, dtype=np.float32).reshape(3, 4) - 4
MATRICES = [{"x": X}, {"x": X[:2, :3] * 2}, {"x": X[:1]}]
COUNTS = [{"x": X, "n": np.array(count)} for count in (1, 3, 2)]
FLAGS = [{"x": X, "c": np.array(flag)} for flag in (True, False)]

MODELS = {
    "nested bodies read outer values": (
        """g (float[a,b] x, int64 n) => (y, z) {
          two = Constant <value_float = 2.0> ()
          yes = Constant <value = bool {1}> ()
          y, z = Loop (n, yes, x) <body = b (int64 i, bool c, float[a,b] v) => (bool c2, float[a,b] w, float s) {
            c2 = Identity (c)
            one = Constant <value_int = 1> ()
            odd = Equal (i, one)
            w = If (odd) <then_branch = t () => (float[a,b] p) { p = Mul (v, two) },
                          else_branch = e () => (float[a,b] q) { q = Add (v, x) }>
            s = ReduceSum <keepdims = 0> (w)
          }>
        }""",
        COUNTS,
    ),
    "a while loop whose carried value grows": (
        """g (float[a,b] x) => (y) {
          yes = Constant <value = bool {1}> ()
          y = Loop ("", yes, x) <body = b (int64 i, bool c, float[?,b] v) => (bool c2, float[?,b] w) {
            w = Concat <axis = 0> (v, x)
            size = Size (w)
            most = Constant <value_int = 30> ()
            c2 = Less (size, most)
          }>
        }""",
        MATRICES,
    ),
    "a carried value that gains an axis each trip": (
        """g (float[a,b] x, int64 n) => (y) {
          zero = Constant <value_ints = [0]> ()
          w = Loop (n, "", x) <body = b (int64 i, bool c, float[] v) => (bool c2, float[] u) {
            c2 = Identity (c)
            u = Unsqueeze (v, zero)
          }>
          y = Softmax (w)
        }""",
        COUNTS,
    ),
    "a branch that fits only the inputs that take it": (
        """g (float[a,b] x) => (y) {
          zero = Constant <value_ints = [0]> ()
          one = Constant <value_ints = [1]> ()
          rows = Shape <end = 1> (x)
          single = Equal (rows, one)
          w = If (single) <then_branch = t () => (float[] p) { p = Squeeze (x, zero) },
                           else_branch = e () => (float[] q) { q = Identity (x) }>
          shape = Shape (w)
          ones = ConstantOfShape <value = float[1] {1}> (shape)
          y = Add (w, ones)
        }""",
        MATRICES,
    ),
    "branches of unlike sizes": (
        """g (float[a,b] x, bool c) => (y) {
          w = If (c) <then_branch = t () => (float[?,?] p) { p = Transpose (x) },
                      else_branch = e () => (float[?,?] q) { q = Concat <axis = 1> (x, x) }>
          t = Transpose (w)
          y = MatMul (w, t)
        }""",
        FLAGS,
    ),
    "an input of unknown rank": (
        """g (float[] x, bool c) => (y) {
          w = If (c) <then_branch = t () => (float[] p) { p = Transpose (x) },
                      else_branch = e () => (float[] q) { q = Neg (x) }>
          y = LogSoftmax (w)
        }""",
        [*FLAGS, {"x": X.reshape(2, 3, 2), "c": np.array(True)}],
    ),
    "a scan backwards along other axes": (
        """g (float[a,b] x) => (y, z) {
          one = Constant <value_ints = [1]> ()
          start = ReduceSum <keepdims = 0> (x, one)
          y, z = Scan (start, x, x) <num_scan_inputs = 2, scan_input_axes = [1, -1], scan_input_directions = [1, 0],
              scan_output_axes = [-1], scan_output_directions = [1],
              body = b (float[a] s, float[a] u, float[a] v) => (float[a] s2, float[a] o) {
            o = Mul (s, u)
            s2 = Sub (o, v)
          }>
        }""",
        MATRICES,
    ),
    "a list built in a loop": (
        """g (float[a,b] x, int64 n) => (stack, joined, last, count) {
          empty = SequenceEmpty ()
          list = Loop (n, "", empty) <body = b (int64 i, bool c, seq(float[]) s) => (bool c2, seq(float[]) s2) {
            c2 = Identity (c)
            scale = Cast <to = 1> (i)
            scaled = Mul (x, scale)
            s2 = SequenceInsert (s, scaled)
          }>
          stack = ConcatFromSequence <axis = -1, new_axis = 1> (list)
          joined = ConcatFromSequence <axis = 1> (list)
          minus = Constant <value_int = -1> ()
          last = SequenceAt (list, minus)
          count = SequenceLength (list)
        }""",
        COUNTS,
    ),
    "a list of unlike sizes, filled from the front": (
        """g (float[a,b] x, int64 n) => (joined, second) {
          first = SequenceConstruct (x)
          zero = Constant <value_int = 0> ()
          axes = Constant <value_ints = [0]> ()
          list = Loop (n, "", first) <body = b (int64 i, bool c, seq(float[]) s) => (bool c2, seq(float[]) s2) {
            c2 = Identity (c)
            end = Unsqueeze (i, axes)
            part = Slice (x, axes, end)
            s2 = SequenceInsert (s, part, zero)
          }>
          joined = ConcatFromSequence <axis = 0> (list)
          shorter = SequenceErase (list, zero)
          second = SequenceAt (shorter, zero)
        }""",
        COUNTS,
    ),
    "unbinding an axis of any size": (
        """g (float[a,b] x) => (y, z) {
          columns = SplitToSequence <axis = -1, keepdims = 0> (x)
          n = SequenceLength (columns)
          y = Loop (n, "") <body = b (int64 i, bool c) => (bool c2, float[a] o) {
            c2 = Identity (c)
            o = SequenceAt (columns, i)
          }>
          z = ConcatFromSequence <axis = 0> (columns)
        }""",
        MATRICES,
    ),
    "chunks with a short last one": (
        """g (float[a,b] x, int64 n) => (last, whole) {
          chunks = SplitToSequence <axis = 1> (x, n)
          minus = Constant <value_int = -1> ()
          last = SequenceAt (chunks, minus)
          others = SequenceErase (chunks)
          more = SequenceInsert (others, x)
          whole = ConcatFromSequence <axis = -1> (more)
        }""",
        COUNTS,
    ),
    "lengths that come at run time": (
        """g (float[] x, int64[k] lengths, int64 n) => (part, negated) {
          parts = SplitToSequence <axis = 1> (x, lengths)
          part = SequenceAt (parts, n)
          mapped = SequenceMap (parts) <body = b (float[] u) => (float[] v) { v = Neg (u) }>
          negated = ConcatFromSequence <axis = 1> (mapped)
        }""",
        [{"x": X, "lengths": np.array(lengths), "n": np.array(1)} for lengths in ([1, 3], [2, 0, 2], [1, 1, 1, 1])],
    ),
    "a known list at an unknown position": (
        """g (float[3,4] x, int64 n) => (row, part) {
          rows = SplitToSequence <keepdims = 0> (x)
          row = SequenceAt (rows, n)
          t = Transpose (x)
          mixed = SequenceConstruct (x, t, x)
          part = SequenceAt (mixed, n)
        }""",
        [{"x": X, "n": np.array(position)} for position in (0, 1, -1)],
    ),
    "a list out of a branch": (
        """g (float[a,b] x, bool c) => (y) {
          list = If (c) <then_branch = t () => (seq(float[]) p) { p = SequenceEmpty () },
                         else_branch = e () => (seq(float[]) q) { q = SequenceConstruct (x, x) }>
          more = SequenceInsert (list, x)
          y = ConcatFromSequence <axis = 0> (more)
        }""",
        FLAGS,
    ),
    "an optional out of a branch": (
        """g (float[a,b] x, bool c) => (has, y) {
          maybe = If (c) <then_branch = t () => (optional(float[a,b]) p) { p = Optional <type = float[a,b]> () },
                          else_branch = e () => (optional(float[a,b]) q) { q = Optional (x) }>
          has = OptionalHasElement (maybe)
          y = If (has) <then_branch = t2 () => (float[a,b] u) { u = OptionalGetElement (maybe) },
                        else_branch = e2 () => (float[a,b] v) { v = Neg (x) }>
        }""",
        FLAGS,
    ),
    "functions with defaults, nested calls and omitted inputs": (
        """g (float[a,b] x) => (y, z) {
          y = local.Outer <slope = 0.5> (x)
          top = Constant <value_float = 1.0> ()
          z = local.Inner (x, top)
        }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <slope> (x) => (y) { y = local.Inner <alpha: float = @slope> (x) }
        <domain: "local", opset_import: ["" : 18]>
        Inner <alpha: float = 0.25> (x, top) => (y) {
          t = LeakyRelu <alpha: float = @alpha> (x)
          y = Clip (t, "", top)
        }""",
        MATRICES,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_onnxruntime(name):
    text, requests = MODELS[name]
    source = model(text)
    loaded = mindrt.load(source)
    for feeds in requests:
        assert_same(loaded.run(feeds).values(), peer(source, feeds))


def test_opset_8_scans_each_item_for_its_own_length():
    source = model(
        """g (int64[n] lengths, float[n,1] start, float[n,t,1] x) => (y, z) {
          y, z = Scan (lengths, start, x) <num_scan_inputs = 1, directions = [1],
              body = b (float[1] s, float[1] u) => (float[1] s2, float[1] o) { s2 = Add (s, u)  o = Identity (s2) }>
        }""",
        opset=8,
    )
    feeds = {"lengths": np.array([4, 2, 3]), "start": X[:, :1], "x": X[..., None]}
    assert_same(run(source, feeds), peer(source, feeds))


def test_a_loop_with_only_a_count_ignores_its_bodys_condition():
    text = """g (int64 n) => (y) {
      y = Loop (n, "") <body = b (int64 i, bool c) => (bool c2, int64 o) { c2 = Not (c)  o = Identity (i) }>
    }"""
    assert_same(run(model(text), {"n": 3}), [np.arange(3)])


def test_a_function_keeps_its_own_opset():
    text = """g (float[2,3,4] x) => (y) { y = local.Old (x) }
    <domain: "local", opset_import: ["" : 11]> Old (x) => (y) { y = Softmax (x) }"""
    assert_same(run(model(text), {"x": np.zeros((2, 3, 4), np.float32)}), [np.full((2, 3, 4), 1 / 12, np.float32)])


@pytest.mark.parametrize("name", ["a list built in a loop", "unbinding an axis of any size"])
def test_new_sizes_and_lengths_compile_nothing(name):
    text, requests = MODELS[name]
    loaded = mindrt.load(model(text))
    loaded.run(requests[1])
    compiles = loaded.stats().compiles
    for feeds in requests:
        loaded.run({**feeds, "x": np.ones((5, 7), np.float32)})
    assert loaded.stats().compiles == compiles


@pytest.mark.parametrize(
    ("name", "feeds", "message"),
    [
        ("a known list at an unknown position", {"x": X, "n": 3}, "position 3 is out of range .* length 3"),
        ("a list built in a loop", {"x": X, "n": 0}, "nothing to concatenate|out of range"),
        ("chunks with a short last one", {"x": X, "n": 0}, "parts of size 0"),
        ("lengths that come at run time", {"x": X, "lengths": [1, 1], "n": 0}, "cannot split"),
    ],
)
def test_a_bad_position_or_length_fails_the_run_only(name, feeds, message):
    text, requests = MODELS[name]
    loaded = mindrt.load(model(text))
    with pytest.raises(mindrt.MindrtError, match=message):
        loaded.run(feeds)
    assert_same(loaded.run(requests[0]).values(), peer(model(text), requests[0]))


def test_taking_from_an_empty_optional_fails():
    text = """g (float[2] x, bool c) => (y) {
      maybe = If (c) <then_branch = t () => (optional(float[2]) p) { p = Optional <type = float[2]> () },
                      else_branch = e () => (optional(float[2]) q) { q = Optional (x) }>
      y = OptionalGetElement (maybe)
    }"""
    with pytest.raises(mindrt.InputError, match="the optional is empty"):
        run(model(text), {"x": floats([1, 2]), "c": True})
