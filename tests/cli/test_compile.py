"""`mindrt compile`."""

import os

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import mindrt
from mindrt.cli import main
from mindrt_cpu.runtime.host import runnable_targets
from mindrt_cpu.runtime.target import TARGETS
from tests.core.test_compiled import ANY_RANK, assert_same_bits, reopened
from tests.onnx.making import model

WEIGHT = np.random.default_rng(0).standard_normal((300, 300), np.float32)
FEEDS = {"x": np.ones((3, 300), np.float32)}


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    product = model("g (float[n, 300] x) => (float[n, 300] y) { y = MatMul(x, w) }")
    product.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    onnx.save(product, "m.onnx")
    onnx.save(model(ANY_RANK), "any.onnx")


def call(command, status=0):
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == status, result.output
    return result.output


def test_it_fills_the_folder_for_the_options_given():
    assert "Wrote" in call("compile m.onnx --cache c --no-fuse")
    assert_same_bits(mindrt.load("m.onnx", fuse=False), reopened("m.onnx", "c", fuse=False), FEEDS)
    assert "'y'" not in call("run m.onnx --cache c --no-fuse --dim n=2")
    assert len(os.listdir("c")) == 1


def test_it_names_both_entries_of_a_decoder():
    onnx.save(model("g (float[n] x, float[m] past) => (present) { present = Concat<axis = 0>(past, x) }"), "step.onnx")
    output = call("compile step.onnx --cache c")
    assert [name in output for name in os.listdir("c")] == [True, True]


def test_each_machine_opens_the_best_entry_that_it_can_run(monkeypatch):
    worst = runnable_targets()[-1]
    foreign = next(it for it in TARGETS.values() if it.architecture != worst.architecture)
    call(f"compile m.onnx --cache c --target {foreign.name} --target {worst.name}")
    assert len(os.listdir("c")) == 2
    saved = reopened("m.onnx", "c")
    assert f".{worst.name}-" in saved.report().cache_note
    call("compile m.onnx --cache c")
    assert f".{runnable_targets()[0].name}-" in reopened("m.onnx", "c").report().cache_note
    monkeypatch.setenv("MINDRT_CPU_TARGET", worst.name)
    assert_same_bits(mindrt.load("m.onnx"), saved, FEEDS)
    np.testing.assert_allclose(saved.run(FEEDS)["y"], FEEDS["x"].astype(float) @ WEIGHT, atol=1e-3)


def test_a_run_shows_the_variants_that_every_target_gets(monkeypatch):
    assert "Pass --input" in call("compile any.onnx --cache c")
    worst = runnable_targets()[-1].name
    assert "Pass --input" not in call(f"compile any.onnx --cache c --shape x=2,3 --target {worst}")
    monkeypatch.setenv("MINDRT_CPU_TARGET", worst)
    saved = reopened("any.onnx", "c")
    assert (saved.run({"x": np.zeros((5, 4), np.float32)})["y"] == 0.25).all()
    assert saved.stats().compiles == 0


def test_prune_removes_only_what_is_of_no_use(tmp_path, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr("mindrt.loading.cached.digest_software", lambda: "another version")
        call("compile m.onnx --cache c")
    call("compile any.onnx --cache c")
    for entry in (tmp_path / "c").iterdir():
        if entry.stat().st_size < WEIGHT.nbytes:
            os.truncate(entry, 1000)
    useless = set(os.listdir("c"))
    call("compile m.onnx --cache c --target neon")
    (kept,) = set(os.listdir("c")) - useless
    for name in ("notes.txt", f"{kept}.01.draft", f"{kept}.02.draft"):
        (tmp_path / "c" / name).write_text("")
    os.utime(f"c/{kept}.02.draft", (0, 0))
    assert call("compile --cache c --prune").count("Removed") == 3
    assert set(os.listdir("c")) == {kept, "notes.txt", f"{kept}.01.draft"}


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("compile m.onnx", 2, "name the folder"),
        ("compile --cache c", 2, "name a MODEL"),
        ("compile m.onnx --cache c --target z80", 1, "The targets are"),
        ("compile missing.onnx --cache c", 1, "'missing.onnx' is no file"),
        ("compile m.onnx --cache m.onnx/c", 1, "Not a directory"),
    ],
)
def test_mistakes_are_named(command, status, message):
    assert message in call(command, status)
