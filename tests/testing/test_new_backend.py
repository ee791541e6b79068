"""`mindrt new-backend` and `mindrt check-backend`, and the example backend on JAX."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import mindrt
from benchmarks import zoo
from mindrt.cli import main
from mindrt.testing import Verdict, check_backend

ROOT = Path(__file__).parents[2]
JAX_EXAMPLE = ROOT / "examples" / "mindrt-jax"


def command(*arguments):
    return CliRunner().invoke(main, arguments)


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("new-backend", "my-chip").exit_code == 0
    return tmp_path / "mindrt-my-chip"


def test_a_new_backend_passes_the_kit_and_runs_minilm(package, monkeypatch, minilm_answers):
    monkeypatch.syspath_prepend(package / "src")
    plugins = [importlib.import_module("mindrt_my_chip")]
    report = check_backend("my-chip", plugins=plugins, operators=["add", "subtract", "multiply", "matmul", "take"])
    assert report.ok, report
    assert all(finding.verdict is Verdict.PASSED for finding in report.findings if finding.dtype in ("float32", None))
    model = mindrt.load(zoo.path("minilm"), device="my-chip", plugins=plugins)
    assert "my-chip matmul" in model.explain()
    assert "fell back from my-chip" in model.explain()
    for feeds, expected in minilm_answers:
        assert zoo.error(model.run(feeds)["last_hidden_state"], expected) < 1e-4


@pytest.mark.slow
def test_the_tutorials_commands(tmp_path):
    def shell(script):
        site, path = str(tmp_path / "site"), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = {**os.environ, "PATH": path, "PYTHONPATH": site}
        script = f'pip() {{ command pip "$@" --no-deps --target site; }}\n{script}'
        return subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)

    commands = shell((ROOT / "docs" / "backends.md").read_text().split("```sh")[1].split("```")[0])
    assert commands.returncode == 0, commands.stdout + commands.stderr
    assert "mine" in shell("mindrt devices").stdout
    assert shell("pytest mindrt-mine/tests -k float32").returncode == 0

    device = tmp_path / "site" / "mindrt_mine" / "device.py"
    device.write_text(device.read_text().replace("op.subtract: np.subtract", "op.subtract: np.add"))
    checked = shell("mindrt check-backend mine --operator subtract")
    assert (checked.returncode, "subtract [float32]: wrong" in checked.stdout) == (1, True)
    assert shell("pytest mindrt-mine/tests -k subtract").returncode == 1


@pytest.mark.parametrize("name", ["../up", "Mine", "1st", "a b", "a\n", 'a"', "trailing-", "x" * 41, "cpu"])
def test_a_bad_name_writes_nothing(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("new-backend", name).exit_code == 2
    assert not list(tmp_path.iterdir())


def test_an_existing_package_is_left_alone(package):
    (package / "README.md").write_text("mine")
    assert "exists already" in command("new-backend", "my-chip").output
    assert (package / "README.md").read_text() == "mine"


def test_the_report_as_a_table_and_as_json():
    arguments = ("check-backend", "cpu", "--operator", "sort", "--dtype", "int8")
    assert "cpu: 13 passed, 0 declined, 0 wrong" in command(*arguments).stdout
    report = json.loads(command(*arguments, "--json").stdout)
    assert report["ok"]
    assert report["findings"][0] == {"name": "sort", "dtype": "int8", "verdict": "passed", "detail": ""}


def test_an_unknown_device_is_one_message():
    result = command("check-backend", "absent")
    assert (result.exit_code, "there is no device 'absent'" in result.output) == (1, True)


def test_the_jax_example_is_short_and_uses_the_public_interface():
    lines = [line for file in JAX_EXAMPLE.glob("src/*/*.py") for line in file.read_text().splitlines()]
    assert 0 < len(lines) < 150
    imported = {line.split()[1] for line in lines if line.lstrip().startswith(("from ", "import "))}
    assert {name for name in imported if name.split(".")[0] == "mindrt"} == {"mindrt.backend"}


@pytest.fixture
def jax_plugin(monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.syspath_prepend(JAX_EXAMPLE / "src")
    return importlib.import_module("mindrt_jax")


@pytest.mark.slow
def test_minilm_on_jax_alone(jax_plugin, minilm_answers):
    model = mindrt.load(zoo.path("minilm"), device="jax", plugins=[jax_plugin], fallback=False)
    for feeds, expected in minilm_answers:
        assert zoo.error(model.run(feeds)["last_hidden_state"], expected) < 1e-4


@pytest.mark.slow
def test_jax_passes_the_kit(jax_plugin):
    report = check_backend("jax", plugins=[jax_plugin], dtypes=["float32"])
    assert report.ok, report
