"""A model file is untrusted: each of these is refused, with its cause, and without a large allocation."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import mindrt
from mindrt.frontends.onnx.limits import MOST_NESTING, MOST_NODES
from tests.onnx.making import assert_same, floats, model, run
from tests.onnx.test_files import EXPECTED, FEEDS, TABLE, hub_cache, lookup, save_apart


def refused(source, message, error=mindrt.ModelError):
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message) as caught:
            mindrt.load(source, device_options={"native": False})
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    return str(caught.value)


def test_what_is_no_model(tmp_path):
    refused(tmp_path / "missing.onnx", "missing.onnx.*no such file")
    refused(tmp_path, "not a file")
    refused("nul\0byte", "no such file")
    contents = {
        b"": "is empty",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n": "Git LFS pointer",
        b"<!DOCTYPE html><html></html>": "not an ONNX model",
        b"\x3a\xff\xff\xff\xff\xff\xff\xff\x7f": "truncated",
        bytes(2**20): "not an ONNX model",
    }
    for data, message in contents.items():
        (tmp_path / "model.onnx").write_bytes(data)
        refused(tmp_path / "model.onnx", message)
        refused(data, message)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_on(tmp_path):
    path = save_apart(tmp_path)
    (tmp_path / "weights.bin").unlink()
    os.mkfifo(tmp_path / "weights.bin")
    refused(tmp_path / "weights.bin", "not a file")
    refused(path, "no such file")


def test_a_file_that_is_cut_anywhere():
    source = lookup()
    del source.opset_import[1:]
    data = source.SerializeToString()
    for end in (*range(1, 80), len(data) // 2, *range(len(data) - 40, len(data))):
        with pytest.raises(mindrt.ModelError, match=r"truncated|cut short"):
            mindrt.load(data[:end])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[after] y = Neg (b)  [one] a = Neg (b)  b = Neg (a)", "cycle: the node at the output 'b' depends"),
        ("y = Add (x, y)", "cycle"),
        ("y = If (x) <then_branch = t () => (p) { p = Neg (y) }, else_branch = e () => (x) {}>", "cycle"),
        ("[adder] y = Add (x, ghost)", "'ghost' is undefined: node 'adder' needs it"),
        ("y = If (x) <then_branch = t () => (ghost) {}, else_branch = e () => (x) {}>", "'ghost' is undefined"),
        ("z = Neg (x)", "'y' is undefined"),
        ("y = Neg (x)  y = Abs (x)", "'y' is defined twice"),
        ("y = Neg (x, x)", "Neg at the output 'y': it has 2 inputs"),
        ("y = Add (x)", "input 1 is required"),
        ("y, z = Neg (x)", "has no output 1"),
        ("y = Concat (x)", "'axis' is required"),
        ('y = Concat <axis = "0"> (x)', "'axis' cannot be of type str"),
        ('y = BitShift <direction = "UP"> (x, x)', "must be one of 'LEFT', 'RIGHT'"),
        ("y = Softmax <axis = 2> (x)", "axis 2 is out of range"),
        ("[product] y = MatMul (x, x)", r"MatMul node 'product'.*float32\[2, 3\] and float32\[2, 3\]"),
        ("y = NegativeLogLikelihoodLoss (x)", "NegativeLogLikelihoodLoss at the output 'y': .*input size 1"),
        ("y = SoftmaxCrossEntropyLoss (x, x)", "SoftmaxCrossEntropyLoss at the output 'y': .*type"),
        ("s = SequenceConstruct (x)  y = Neg (s)", "input 0 cannot be a sequence"),
    ],
)
def test_graphs_that_are_not_well_formed(nodes, message):
    refused(model(f"g (float[2,3] x) => (y) {{ {nodes} }}"), message)


def test_unsupported_operators_are_listed_together():
    source = model("""g (float[] x, bool c) => (y) {
      [first] a = Mystery (x)
      b = Mystery (a)
      d = If (c) <then_branch = t () => (p) { p = other.Inner (b) }, else_branch = e () => (q) { q = local.F (b) }>
      y = Trilu (d)
    }
    <domain: "local", opset_import: ["" : 18]> F (x) => (y) { y = StringSplit (x) }""")
    message = refused(source, "does not support", mindrt.UnsupportedError)
    assert "Mystery (opset 18): node 'first' and 1 more" in message
    assert "other.Inner" in message
    assert "StringSplit" in message
    assert "Trilu" not in message


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("g (complex64[1] x) => (y) { y = Identity (x) }", 18, "input 'x' has the element type complex64"),
        ("g (seq(sparse_tensor(float[1])) x) => (y) { y = Identity (x) }", 18, "input 'x' is of sparse tensor type"),
        ("g (float[1] x) => (y) { y = Cast <to = 15> (x) }", 19, "complex128"),
        ("g (float[1] x) => (y) { y = Add <broadcast = 1> (x, x) }", 6, "no attribute 'broadcast' of Add in opset 6"),
        ("g (float[1] x) => (y) { y = Neg (x) }", 999, r"Neg \(opset 999\)"),
    ],
)
def test_what_is_valid_but_not_supported(text, opset, message):
    refused(model(text, opset), message, mindrt.UnsupportedError)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [2**40], "raw_data": bytes(8)}, "takes 4398046511104 bytes, but its data has 8"),
        ({"dims": [2**40], "float_data": [1]}, "but its data has 4"),
        ({"dims": [2**40]}, "but its data has 0"),
        ({"dims": [2], "raw_data": bytes(2**17)}, "takes 8 bytes"),
        ({"dims": [-1, -1], "raw_data": bytes(4)}, "impossible size"),
        ({"dims": [2**62, 2**62, 0]}, "impossible size"),
        ({"dims": [1] * 100, "raw_data": bytes(4)}, "100 axes"),
    ],
)
def test_a_declared_size_that_disagrees_with_the_data(fields, message):
    source = lookup()
    source.graph.initializer[0].CopyFrom(TensorProto(name="table", data_type=TensorProto.FLOAT, **fields))
    refused(source, f"'table'.*{message}")
    refused(source.SerializeToString(), f"'table'.*{message}")


def test_a_sparse_tensor_that_would_be_vast():
    source = model("g () => (w) {}")
    parts = helper.make_tensor("w", TensorProto.FLOAT, [1], [1]), helper.make_tensor("", TensorProto.INT64, [1], [0])
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**40]))
    refused(source, "past their limit")


def with_entries(path, **entries):
    source = onnx.load(path, load_external_data=False)
    for entry in source.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    changed = path.with_name("changed.onnx")
    changed.write_bytes(source.SerializeToString())
    return changed


def test_external_data_stays_within_the_models_folder(tmp_path):
    path, outside = save_apart(tmp_path / "model"), tmp_path / "model-outside.bin"
    outside.write_bytes(TABLE.tobytes())
    (path.parent / "link.bin").symlink_to(outside)
    (path.parent / "up").symlink_to(tmp_path)
    (path.parent / "inner.bin").symlink_to("weights.bin")
    for location in (outside, path.parent / "weights.bin", r"C:\weights.bin"):
        refused(with_entries(path, location=location), "an absolute path")
    for location in (f"../{outside.name}", "link.bin", f"up/{outside.name}"):
        refused(with_entries(path, location=location), "leads out of the model's folder")
    refused(with_entries(path, location=""), "no file name")
    refused(with_entries(path, location="absent.bin"), "'absent.bin', but there is no such file")
    refused(path.read_bytes(), "Load it by its path")
    assert_same(run(with_entries(path, location="inner.bin"), FEEDS), EXPECTED)


def test_the_hub_cache_opens_no_other_way_out(tmp_path):
    path = hub_cache(tmp_path)
    (tmp_path / "outside.bin").write_bytes(TABLE.tobytes())
    (path.parent / "link.bin").symlink_to(tmp_path / "outside.bin")
    for location in ("link.bin", "../../../blobs/1"):
        refused(with_entries(path.parent / "model.onnx", location=location), "leads out of the model's folder")


def test_a_linked_model_may_have_its_data_where_it_really_lies(tmp_path):
    real, links = save_apart(tmp_path / "store"), tmp_path / "links"
    links.mkdir()
    for name in ("model.onnx", "weights.bin"):
        (links / name).symlink_to(real.parent / name)
    assert_same(run(links / "model.onnx", FEEDS), EXPECTED)
    (real.parent / "weights.bin").rename(tmp_path / "outside.bin")
    (real.parent / "weights.bin").symlink_to(tmp_path / "outside.bin")
    refused(links / "model.onnx", "leads out of the model's folder")


def test_external_ranges(tmp_path):
    path = save_apart(tmp_path)
    assert_same(run(with_entries(path, length=0), FEEDS), EXPECTED)
    refused(with_entries(path, length=0, offset=4), "past the end of that file")
    refused(with_entries(path, offset=4), "past the end of that file")
    refused(with_entries(path, length=2**60), "past the end of that file")
    refused(with_entries(path, length=8), "but its data has 8")
    refused(with_entries(path, offset=-4), "its offset is '-4'")
    (tmp_path / "weights.bin").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    refused(path, "'weights.bin', which is a Git LFS pointer")


def chain_of_functions(depth, calls):
    """A model in which each function calls the next one `calls` times."""
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    body = " ".join(f"v{index + 1} = local.NEXT (v{index})" for index in range(calls))
    template = f"{header} THIS (v0) => (v{calls}) {{ {body} }}"
    functions = [template.replace("THIS", f"F{level}").replace("NEXT", f"F{level + 1}") for level in range(depth)]
    last = f"{header} F{depth} (x) => (y) {{ y = Neg (x) }}"
    return model("\n".join(["g (float[1] x) => (y) { y = local.F0 (x) }", *functions, last]))


def test_functions_are_bounded():
    recursive = chain_of_functions(2, 1)
    recursive.functions[1].node[0].op_type = "F0"
    refused(recursive, "'local.F0' is recursive")
    refused(chain_of_functions(2000, 1), f"over {MOST_NESTING} deep")
    refused(chain_of_functions(20, 10), f"limit of {MOST_NODES:,} nodes")
    assert_same(run(chain_of_functions(MOST_NESTING - 1, 1), {"x": floats([1])}), [floats([-1])])


def nested_branches(depth):
    source = model("g (float[1] x, bool c) => (y) {}")
    graph = source.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=["y"])
        node.attribute.add(name="else_branch", type=onnx.AttributeProto.GRAPH).g.output.add(name="x")
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name="y")
    graph.node.add(op_type="Neg", input=["x"], output=["y"])
    return source


def test_nesting_is_bounded():
    assert_same(run(nested_branches(MOST_NESTING), {"x": floats([1]), "c": True}), [floats([-1])])
    for depth in (MOST_NESTING + 1, 1000):
        refused(nested_branches(depth), "deep")
    refused(nested_branches(50).SerializeToString(), "deep")


def test_the_node_count_is_bounded():
    data = model("g (float[1] x) => (x) {}").SerializeToString()
    nodes = onnx.ModelProto(graph=onnx.GraphProto(node=[onnx.NodeProto(op_type="Neg")] * (MOST_NODES + 1)))
    with pytest.raises(mindrt.ModelError, match=f"more than {MOST_NODES:,} nodes"):
        mindrt.load(data + nodes.SerializeToString())


def test_a_vast_constant_is_not_folded():
    source = model("g () => (y) <int64[2] shape = {1000000, 1000000}> { z = ConstantOfShape (shape)  y = Exp (z) }")
    with pytest.raises(mindrt.MindrtError, match=r"bytes|limit"):
        mindrt.load(source, memory_limit=2**30).run({})


@pytest.mark.parametrize(
    "text",
    [
        f"g (float[4,{2**62}] x) => (y) {{ y = ReduceMean (x) }}",
        f"g (float[0] x) => (y) <int64[2] s = {{0,{2**63 - 1}}}> {{ y = Reshape (x, s) }}",
        f"g (float[n] x) => (y) <int64[2] p = {{{2**62},{2**62}}}> {{ y = Pad (x, p) }}",
    ],
)
def test_sizes_are_bounded(text):
    refused(model(text), "the limit is 281,474,976,710,656 elements")


def test_a_long_chain_is_no_deep_one():
    nodes = " ".join(f"v{index + 1} = Neg (v{index})" for index in reversed(range(3000)))
    source = model(f"g (float[n] v0) => (v3000) {{ {nodes} }}")
    assert_same(run(source, {"v0": np.ones(2, np.float32)}, device_options={"native": False}), [floats([1, 1])])
