"""As a new user installs it: into an empty environment outside the checkout, with one backend."""

import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import mindrt
from benchmarks import zoo

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
INSTALLS = {
    "cpu": ["mindrt-core", "mindrt-cpu", "mindrt-graphkernel"],
    "torch-cpu": ["mindrt-core", "mindrt-torch-cuda"],
}


def from_wheels(packages, folder):
    for package in packages:
        # By way of a source archive, so that a file that is missing from either shows.
        subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT / "packages" / package], check=True)
    return list(folder.glob("*.whl"))


def from_git(packages, folder):
    return [f"git+{ROOT.as_uri()}#subdirectory=packages/{package}" for package in packages]


@pytest.mark.parametrize("source", [from_wheels, from_git])
@pytest.mark.parametrize("device", INSTALLS)
def test_minilm_runs_from_an_installation(source, device, tmp_path):
    venv.create(tmp_path / "environment", with_pip=True)
    tools = tmp_path / "environment" / "bin"
    pins = ["torch==2.13.0", "triton==3.6.0"] if device == "torch-cpu" else []
    subprocess.run(
        [tools / "pip", "install", "--quiet", *pins, *source(INSTALLS[device], tmp_path / "dist")], check=True
    )
    feeds = zoo.feeds("minilm", 2, 9)
    np.savez(tmp_path / "feeds.npz", **feeds)
    command = [tools / "mindrt", "run", zoo.path("minilm"), "--device", device, "-i", "feeds.npz", "-o", "results.npz"]
    subprocess.run(command, check=True, cwd=tmp_path)
    expected = mindrt.load(zoo.path("minilm")).run(feeds)["last_hidden_state"]
    np.testing.assert_allclose(np.load(tmp_path / "results.npz")["last_hidden_state"], expected, atol=1e-4)
    assert len(list(tools.parent.glob("lib/*/site-packages/mindrt*/py.typed"))) == len(INSTALLS[device])
