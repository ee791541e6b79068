"""Each command, as a user calls it."""

import json
import pickle
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import mindrt
from mindrt import operators as op
from mindrt.backend import Pass, hookimpl
from mindrt.cli import main
from mindrt.cli.picture import Box, dot
from mindrt.model import load
from tests import least_backend

GRAPH = """
<ir_version: 9, opset_import: ["": 18], metadata_props: ["licence": "none"]>
g (float[batch, 2] x, int64[batch] k) => (float[batch, 2] y, int64[batch] twice) {
    [negate] a = Neg(x)
    [square] b = Mul(a, a)
    [squash] c = Tanh(b)
    [restore] d = Sub(c, a)
    [rectify] y = Relu(d)
    [double_k] twice = Add(k, k)
}"""
X, K = np.array([[1, -2], [0.5, 3]], np.float32), np.array([3, 4])
Y = np.maximum(np.tanh(X * X) + X, 0)
HOSTILE = '\x1b[31m[bold]</text><script>"&amp;\\N\u202e'


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with chdir(tmp_path):
        onnx.save(onnx.parser.parse_model(GRAPH), "m.onnx")
        np.save("x.npy", X)
        np.save("k.npy", K)
        np.savez("feeds.npz", x=X, k=K)
        Path("feeds.json").write_text(json.dumps({"x": X.tolist(), "k": K.tolist()}))
        yield


def call(command, status=0):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def install(monkeypatch, plugin):
    """The command line has no option for a plugin, so each Model is given this one."""
    monkeypatch.setattr(
        mindrt, "load", lambda source, plugins=(), **rest: load(source, plugins=[*plugins, plugin], **rest)
    )


def data(command, status=0):
    return json.loads(call(f"{command} --json", status).stdout, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    "inputs",
    ["-i feeds.npz", "-i feeds.json", "-i x.npy -i k.npy", "-i x=x.npy -i k=[3,4.0]", "-i x=feeds.npz -i k=feeds.json"],
)
def test_run_reads_each_kind_of_input(inputs):
    results = data(f"run m.onnx {inputs}")
    np.testing.assert_allclose(results["y"], Y, rtol=1e-6)
    assert results["twice"] == [6, 8]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding):
    Path("FEEDS.JSON").write_text(Path("feeds.json").read_text() + "\r\n", encoding)
    assert data("run m.onnx -i FEEDS.JSON --only twice") == {"twice": [6, 8]}


def test_run_writes_results_and_shows_their_types():
    assert "float32[2, 2]" in call("run m.onnx -i feeds.npz -o out.npz").stdout
    np.testing.assert_allclose(np.load("out.npz")["y"], Y, rtol=1e-6)


def test_inputs_are_generated_to_fit():
    assert data("run m.onnx --dim batch=3")["twice"] == [2, 2, 2]
    assert data("run m.onnx --shape x=4,2")["twice"] == [2] * 4
    assert data("run m.onnx -i x.npy --seed 1")["twice"] == [2, 2]
    assert data("run m.onnx --seed 1") == data("run m.onnx --seed 1") != data("run m.onnx --seed 2")
    assert "Taking 1 for 'batch'" in call("run m.onnx").stderr


def test_json_stays_valid_with_nan():
    assert data("run m.onnx -i x=[[NaN,Infinity]] -i k=[1]")["y"] == [["NaN", "Infinity"]]


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("run absent.onnx", 1, "no such file"),
        ("run feeds.json", 1, "not an ONNX model"),
        ("run m.onnx --device abacus", 1, "no device 'abacus'"),
        ("run m.onnx -i x.npy", 1, "input 'k' (int64[batch]) is missing"),
        ("run m.onnx -i absent.npy", 1, "No such file"),
        ("run m.onnx -i m.onnx", 1, ".npy, .npz, .json"),
        ("run m.onnx -i feeds.npz -i x.npy", 1, "'x' is given twice"),
        ("run m.onnx -i z=x.npy", 1, "no input 'z'"),
        ("run m.onnx -i x=k.npy -i k.npy", 1, "the model takes float32[batch, 2]"),
        ("run m.onnx -i x.npy -i k=[1.5,2]", 1, "1.5 at [0] is not a whole number"),
        ("run m.onnx -i x=[[1,null]] -i k=[1]", 1, "null at [0, 1] is not a number"),
        ("run m.onnx -i x.npy -i k=[1,1e30]", 1, "input 'k'"),
        ("run m.onnx -i x.npy -i k=[1,", 1, "neither a file nor JSON"),
        ("run m.onnx -i x=[[1,2],[3]] -i k.npy", 1, "unequal lengths"),
        ("run m.onnx -i x.npy --dim batch=5", 1, "another input makes it 2"),
        ("run m.onnx --dim bach=2", 1, "They are 'batch'"),
        ("run m.onnx --dim batch=-1", 2, "whole numbers"),
        ("run m.onnx --dim batch=1,2", 2, "only `mindrt bench`"),
        ("run m.onnx --dim batch=1000000000000", 1, "generates at most"),
        ("run m.onnx --only z", 1, "no output 'z'"),
        ("run m.onnx -o absent/out.npz", 1, "No such file"),
        ("inspect m.onnx --picture graph.png", 2, ".svg or .dot"),
    ],
)
def test_a_mistake_gets_one_message(command, status, message):
    result = call(command, status)
    assert message in result.stderr
    assert not result.stdout


@pytest.mark.parametrize("name", ["x.npy", "feeds.npz", "feeds.json"])
def test_damaged_files_are_refused(name):
    whole = Path(name).read_bytes()
    for content in (b"", whole[:9], whole[: len(whole) // 2], b'{"x": 1, "x": 2}', b"[" * 100_000):
        Path(name).write_bytes(content)
        assert f"cannot read '{name}'" in call(f"run m.onnx -i {name}", 1).stderr


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_pickles_are_never_loaded():
    np.save("objects.npy", np.array([Touch()]))
    np.savez("objects.npz", x=np.array([Touch()]))
    for name in ("objects.npy", "objects.npz"):
        assert "loads no pickles" in call(f"run m.onnx -i x={name}", 1).stderr
    Path("bare.npy").write_bytes(pickle.dumps(Touch()))
    call("run m.onnx -i x=bare.npy", 1)
    assert not Path("unpickled").exists()


def test_inspect_reports_the_model_and_its_kernels():
    found = data("inspect m.onnx --no-fuse")
    assert found["inputs"]["x"] == {"dtype": "float32", "shape": ["batch", 2]}
    assert found["metadata"] == {"licence": "none"}
    assert found["operators"] == dict.fromkeys(["Neg", "Mul", "Tanh", "Sub", "Relu", "Add"], 1)
    assert ["Tanh node 'squash'"] in [kernel["nodes"] for kernel in found["kernels"]]
    assert found["fallbacks"] == []
    assert "Tanh node 'squash'" in call("inspect m.onnx --kernels").stdout


def test_inspect_says_what_fell_back_and_why(monkeypatch):
    install(monkeypatch, least_backend)
    fallbacks = data("inspect m.onnx --device least --no-fuse")["fallbacks"]
    (tanh,) = [kernel for kernel in fallbacks if kernel["nodes"] == ["Tanh node 'squash'"]]
    assert tanh["device"] == "cpu"
    assert tanh["fallback"] in call("inspect m.onnx --device least").stdout
    assert "squash" in call("inspect m.onnx --device least --no-fallback", 1).stderr
    assert data("verify m.onnx --device least --against cpu")["agrees"]


def test_names_stay_text():
    model = onnx.load("m.onnx")
    model.graph.node[0].name = model.metadata_props[0].value = HOSTILE
    model.graph.node[-1].output[0] = model.graph.output[-1].name = HOSTILE
    onnx.save(model, "m.onnx")
    for command in ("inspect --kernels --picture g.svg", "run", "profile --runs 1", "verify"):
        printed = CliRunner().invoke(main, f"{command} m.onnx", color=True).output
        assert "[bold]</text><script>" in printed
        assert "\x1b" not in printed and "\u202e" not in printed
    picture = ElementTree.parse("g.svg")
    assert not picture.findall(".//{*}script")
    assert any("</text><script>" in (text.text or "") for text in picture.findall(".//{*}text"))
    assert 'label="&quot;&amp;lt;\\\\N\\nb"' in dot([Box('"&lt;\\N', "b", "kernel", ())])


def test_the_picture_joins_the_kernels():
    call("inspect m.onnx --no-fuse --picture g.dot")
    lines = Path("g.dot").read_text().splitlines()
    place = {name: next(line.split()[0] for line in lines if name in line) for name in ("negate", "square", "restore")}
    assert {f"  {place['negate']} -> {place[reader]}" for reader in ("square", "restore")} <= set(lines)


def test_bench_times_each_shape():
    rows = data("bench m.onnx --dim batch=1,8 --seconds 0.01 --no-onnxruntime")
    assert [(row["sizes"], row["engine"]) for row in rows] == [({"batch": 1}, "mindrt"), ({"batch": 8}, "mindrt")]
    assert all(0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"] for row in rows)


def test_bench_puts_onnxruntime_beside():
    pytest.importorskip("onnxruntime")
    assert "onnxruntime" in call("bench m.onnx --seconds 0").stdout


def test_profile_gives_a_table_and_a_trace():
    found = data("profile m.onnx --no-fuse --runs 3 --trace trace.json")
    assert [row["calls"] for row in found["kernels"] if "squash" in row["nodes"]] == [3]
    assert [event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]].count("run") == 3


def test_verify_passes_a_sound_model():
    assert "All agree" in call("verify m.onnx --dim batch=5").stdout


class Miscompiler:
    """A plugin whose optimisation, when fusion is on, puts one operator in the place of another."""

    def __init__(self, right, wrong):
        self.right, self.wrong = right, wrong

    @hookimpl
    def mindrt_passes_before_selection(self):
        return [Pass("miscompile", self.run, priority=1000)]

    def run(self, graph, context):
        for node in graph.nodes:
            if context.options.fuse and node.operator is self.right:
                node.operator = self.wrong
        return graph


@pytest.mark.parametrize(
    ("right", "wrong", "culprit"),
    [
        (op.negative, op.absolute, "Neg node 'negate'"),
        (op.tanh, op.negative, "Tanh node 'squash'"),
        (op.add, op.multiply, "Add node 'double_k'"),
    ],
)
def test_verify_names_the_first_node_that_differs(right, wrong, culprit, monkeypatch):
    install(monkeypatch, Miscompiler(right, wrong))
    found = data("verify m.onnx -i feeds.npz", status=1)
    assert (found["agrees"], found["first_node"]) == (False, culprit)


@pytest.mark.parametrize("name", ["", *main.commands])
def test_help_has_examples(name):
    assert f"Examples:\n  mindrt {name}" in call(f"{name} --help").stdout


def test_the_program_lists_devices():
    printed = subprocess.check_output([sys.executable, "-m", "mindrt.cli", "devices", "--json"])
    assert {device["name"]: device["usable"] for device in json.loads(printed)}["cpu"]
