"""Files as people have them."""

import errno
import gc
import io
import os
import pickle
import sys
import tempfile
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import mindrt
from mindrt.backend import CustomOperator, hookimpl
from mindrt.backend import operators as op
from mindrt.frontends.onnx import open_source
from mindrt.frontends.onnx.element_types import DTYPES
from mindrt.frontends.onnx.weights import array_of
from mindrt.ir import dtypes
from tests.onnx.making import assert_same, floats, model, run

TABLE = np.random.default_rng(0).standard_normal((300, 100)).astype(np.float32)
FEEDS, EXPECTED = {"ids": np.array([0, 299])}, [TABLE[[0, 299]]]


def lookup(table=TABLE):
    """A model whose weights are large enough to be left out of memory."""
    source = model("g (int64[n] ids) => (y) { y = Gather (table, ids) }")
    source.graph.initializer.append(numpy_helper.from_array(table, "table"))
    return source


def save_apart(folder, location="weights.bin"):
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(lookup(), folder / "model.onnx", save_as_external_data=True, location=location)
    return folder / "model.onnx"


def test_every_kind_of_source(tmp_path):
    data, path = lookup().SerializeToString(), tmp_path / "naïve model"
    path.write_bytes(data)
    for source in (lookup(), data, bytearray(data), memoryview(data), path, str(path)):
        assert_same(run(source, FEEDS), EXPECTED)
    assert open_source(3) is None


@pytest.mark.parametrize("location", ["weights.bin", "data/weights.bin"])
def test_external_data(tmp_path, location, monkeypatch):
    assert_same(run(save_apart(tmp_path, location), FEEDS), EXPECTED)
    monkeypatch.chdir(tmp_path)
    assert_same(run("model.onnx", FEEDS), EXPECTED)


def test_external_data_of_attributes_and_bodies(tmp_path):
    source = model("""g (bool c) => (y) {
      y = If (c) <then_branch = t () => (p) { p = Constant <value = float {0}> () },
                  else_branch = e () => (q) { q = Neg (inner) }>
    }""")
    then_branch, else_branch = (attribute.g for attribute in source.graph.node[0].attribute)
    then_branch.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(TABLE, "p"))
    else_branch.initializer.append(numpy_helper.from_array(TABLE, "inner"))
    path = tmp_path / "model.onnx"
    onnx.save(source, path, save_as_external_data=True, all_tensors_to_one_file=False, convert_attribute=True)
    assert path.stat().st_size < 1000
    assert_same([*run(path, {"c": True}), *run(path, {"c": False})], [TABLE, -TABLE])


def hub_cache(root):
    """A cache laid out as the hub's client lays it out, and the path of the model in it."""
    repository, revision = root / "models--org--repo", "0" * 40
    folder = repository / "snapshots" / revision / "onnx"
    save_apart(folder)
    (repository / "blobs").mkdir()
    for blob, name in enumerate(("model.onnx", "weights.bin")):
        (folder / name).rename(repository / "blobs" / str(blob))
        (folder / name).symlink_to(f"../../../blobs/{blob}")
    return folder / "model.onnx"


def test_external_data_behind_the_hub_caches_links(tmp_path):
    assert_same(run(hub_cache(tmp_path), FEEDS), EXPECTED)


def test_a_hub_path_brings_its_external_data(tmp_path, monkeypatch):
    hub, asked = pytest.importorskip("huggingface_hub"), []
    remote = save_apart(tmp_path / "remote" / "onnx").parent.parent

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_bytes((remote / file).read_bytes())
        return str(tmp_path / file)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert_same(run("hf://org/repo@refs/pr/1/onnx/model.onnx", FEEDS), EXPECTED)
    assert asked == [("org/repo", f"onnx/{name}", "refs/pr/1") for name in ("model.onnx", "weights.bin")]
    with pytest.raises(mindrt.ModelError, match=r"cannot download 'other\.onnx' from 'org/repo'"):
        mindrt.load("hf://org/repo/other.onnx")
    with pytest.raises(mindrt.ModelError, match="has the form"):
        mindrt.load("hf://org/repo")


@pytest.mark.slow
def test_external_data_over_2_gb(tmp_path):
    rows, source = 2**21 + 1, lookup()
    table = source.graph.initializer[0]
    table.CopyFrom(TensorProto(name="table", data_type=TensorProto.FLOAT, dims=(rows, 256)))
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="weights.bin")
    (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    with (tmp_path / "weights.bin").open("wb") as file:
        file.seek((rows - 1) * 1024)
        file.write(np.arange(256, dtype=np.float32).tobytes())
    assert_same(run(tmp_path / "model.onnx", {"ids": [0, rows - 1]}), [floats([np.zeros(256), np.arange(256)])])


@pytest.mark.parametrize("external", [False, True])
def test_a_model_outlives_its_files(tmp_path, external):
    path = save_apart(tmp_path)
    if not external:
        onnx.save(lookup(), path)
    loaded = mindrt.load(path)
    for file in tmp_path.iterdir():
        file.write_bytes(b"overwritten")
        file.unlink()
    assert_same(loaded.run(FEEDS).values(), EXPECTED)
    assert_same(pickle.loads(pickle.dumps(loaded)).run(FEEDS).values(), EXPECTED)


def test_weights_are_never_on_the_heap(tmp_path):
    table = np.ones((8192, 1024), np.float32)
    onnx.save(lookup(table), tmp_path / "model.onnx")
    tracemalloc.start()
    source = open_source(tmp_path / "model.onnx")
    weights = array_of(source.model.graph.initializers["table"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < table.nbytes / 8
    assert weights.ctypes.data % 64 == 0
    np.testing.assert_array_equal(weights, table)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_dropped_source_leaves_no_file_open():
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        array_of(open_source(lookup()).model.graph.initializers["table"])
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_no_temporary_folder_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert_same(run(lookup(), FEEDS, device_options={"native": False}), EXPECTED)


@pytest.mark.parametrize("room", [0, 100_000, 2**20 + 2**16 - 10, 2**21])
def test_weights_that_outgrow_the_temporary_folder(room, tmp_path, monkeypatch):
    class Cramped(io.FileIO):
        def write(self, data):
            if self.tell() >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data[: room - self.tell()])

    file = io.BufferedRandom(Cramped(tmp_path / "store", "w+"))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: file)
    source, weights = model("g () => (a, b) {}"), [np.arange(2**13), -np.arange(2**18)]
    source.graph.initializer.extend(map(numpy_helper.from_array, weights, "ab"))
    loaded = mindrt.load(source)
    monkeypatch.undo()
    assert file.closed
    for each in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_same(list(each.run({}).values()), weights)


@pytest.mark.parametrize("code", DTYPES)
@pytest.mark.parametrize("count", [3, 2**16])
def test_tensors_that_list_their_elements(code, count):
    dtype, source = DTYPES[code], model("g () => (w) {}")
    limits = (
        ["", "é", "a\0"] if dtype == dtypes.STRING else [0.5, 1, 4] if dtype == dtypes.FLOAT8_E8M0 else [-1.5, 0, 3]
    )
    if dtype in dtypes.INTEGERS | dtypes.SMALL_INTEGERS:
        limits = [dtypes.lowest(dtype), dtypes.highest(dtype), 0]
    weights = np.resize(np.array(limits, dtype), count)
    source.graph.initializer.append(helper.make_tensor("w", code, [count], weights))
    if dtype == dtypes.STRING:
        source.graph.initializer[0].string_data[:] = [each.encode() for each in weights]  # `make_tensor` drops the NUL
    assert not source.graph.initializer[0].raw_data
    np.testing.assert_array_equal(*run(source.SerializeToString()), weights, strict=True)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    source = model("g () => (w) {}")
    parts = numpy_helper.from_array(floats([7, 8]), "w"), numpy_helper.from_array(np.array(indices))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert_same(run(source), [floats([[0, 7, 0], [0, 0, 8]])])


def test_unsorted_and_unnamed_nodes():
    source = model("""g (float[n] x, bool c) => (y) {
      y = If (c) <then_branch = t () => (p) { p = Neg (u)  u = Abs (b) }, else_branch = e () => (q) { q = Abs (x) }>
      b = Add (a, a)
      a = Neg (x)
    }""")
    assert_same(run(source, {"x": floats([1]), "c": True}), [floats([-2])])


@pytest.mark.parametrize("name", ["a b", "{0} %s", "');\n#", "\x1b[2J\0", "模型/0:1"])
def test_names_with_any_characters(name):
    nodes = [helper.make_node("Gather", [name, name + "i"], [name + "y"], name=name)]
    inputs = [helper.make_tensor_value_info(name + end, code, [name + end]) for end, code in (("", 1), ("i", 7))]
    graph = helper.make_graph(nodes, name, inputs, [onnx.ValueInfoProto(name=name + "y")])
    loaded = mindrt.load(helper.make_model(graph))
    assert loaded.run({name: floats([4, 5]), name + "i": [1]})[name + "y"].tolist() == [5]
    with pytest.raises(mindrt.InputError, match="out of range") as caught:
        loaded.run({name: floats([4, 5]), name + "i": [2]})
    assert repr(name) in str(caught.value)
    assert all(line.isprintable() for line in loaded.explain().splitlines())


def test_a_name_that_is_not_utf_8():
    data = model("g (float[1] QQ) => (y) { y = Neg (QQ) }").SerializeToString().replace(b"QQ", b"\xff\xfe")
    assert_same(run(data, {r"\xff\xfe": floats([1])}), [floats([-1])])


@pytest.mark.parametrize("size", [-1, "?", "", None])
def test_sizes_without_a_name_need_not_be_equal(size):
    source = model("g () => (y) { y = Transpose (x) }")
    source.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, [size, size]))
    loaded = mindrt.load(source)
    assert loaded.inputs["x"].shape == loaded.outputs["y"].shape == (None, None)
    assert loaded.run({"x": np.zeros((2, 3), np.float32)})["y"].shape == (3, 2)


def test_output_types_are_inferred_and_only_names_are_taken_on_trust():
    loaded = mindrt.load(
        model("""g (float[batch,3] x, float[] free) => (float[7] a, float[twice,9] b, int64[1,5] c, float[k] d) {
          a = Neg (x)  b = Concat <axis = 0> (x, x)  c = NonZero (x)  d = Neg (free)
        }""")
    )
    assert list(map(str, loaded.outputs.values())) == [
        "float32[batch, 3]",
        "float32[twice, 3]",
        "int64[2, ?]",
        "float32[k]",
    ]
    results = loaded.run({"x": np.ones((1, 3), np.float32), "free": floats([[1]])})
    assert [result.shape for result in results.values()] == [(1, 3), (2, 3), (2, 3), (1, 1)]


def test_omitted_inputs_and_outputs():
    source = model("g (float[n] x, float top) => (y, counts) { y = Clip (x, gap, top)  a, b, c, counts = Unique (y) }")
    clip, unique = source.graph.node
    clip.input[1] = ""
    clip.input.append("")
    unique.output[:3] = ["", "", ""]
    assert_same(run(source, {"x": floats([1, 5, 6]), "top": 2.0}), [floats([1, 2, 2]), np.array([1, 2])])


def test_what_a_model_says_about_itself():
    source = lookup()
    source.producer_name, source.model_version = "maker", 4
    helper.set_model_props(source, {"rate": "16000"})
    description = open_source(source).description
    assert (description.producer_name, description.version, description.graph_name) == ("maker", 4, "g")
    assert mindrt.load(source).metadata == {"rate": "16000"}


def test_a_plugin_adds_an_operator():
    class Plugin:
        @hookimpl
        def mindrt_operators(self):
            return [CustomOperator("local", "Scale", lambda x, factor=1.0: op.multiply(x, factor))]

    source = model("g (float[] x) => (y) { y = local.Scale <factor = 3.0> (x) }")
    assert_same(run(source, {"x": floats([2])}, plugins=[Plugin()]), [floats([6])])
