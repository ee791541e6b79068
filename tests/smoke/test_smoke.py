"""The short set that every cell of the tox matrix runs, whichever packages it has."""

import os
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

import mindrt
from tests import least_backend
from tests.smoke.tiny import tiny_feeds, tiny_model, tiny_reference

pytestmark = pytest.mark.smoke
USABLE = [device.name for device in mindrt.devices() if device.usable]


def test_importing_loads_nothing_heavy():
    script = "import sys, mindrt; print(*{'torch', 'onnx', 'llvmlite'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


@pytest.mark.skipif("EXPECTED_DEVICES" not in os.environ, reason="only a tox cell knows what it has installed")
def test_the_installed_plugins_are_found():
    assert sorted(device.name for device in mindrt.devices()) == os.environ["EXPECTED_DEVICES"].split()


@pytest.mark.skipif("cpu" in USABLE, reason="mindrt-cpu is installed")
def test_a_missing_backend_is_named():
    with pytest.raises(mindrt.DeviceError, match="install the package mindrt-cpu"):
        mindrt.load(tiny_model())


@pytest.mark.parametrize("strategy", ["merged", "per-kernel"])
@pytest.mark.parametrize("device", USABLE)
def test_a_model_runs_at_any_shape(device, strategy):
    model = mindrt.load(tiny_model(), device=device, strategy=strategy)
    assert str(model.outputs["weights"]) == "float32[batch, length, 3, 8]"
    model.run(tiny_feeds(2, 2))
    compiles = model.stats().compiles
    for shape in ((1, 1), (3, 17), (0, 4)):
        feeds = tiny_feeds(*shape)
        np.testing.assert_allclose(model.submit(feeds).result()["weights"], tiny_reference(feeds), atol=1e-5)
    assert model.stats().compiles == compiles


@pytest.mark.parametrize("device", USABLE or ["least"])
def test_a_real_export(device):
    """Without a backend's package, core runs it on a backend of a few lines."""
    model = mindrt.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", device=device, plugins=[least_backend])
    ids = np.array([[101, 7592, 2088, 102]])  # "hello world"
    states = model.run({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
    by_onnxruntime = [[0.17644, -0.00521], [-0.45138, 0.77457], [-0.10105, 0.14189], [-0.41380, -0.21929]]
    np.testing.assert_allclose(states["last_hidden_state"][0][:, [0, -1]], by_onnxruntime, atol=1e-4)
    assert ("native tape" in model.explain()) == (device == "cpu")


@pytest.mark.skipif("cpu" not in USABLE, reason="needs mindrt-cpu")
def test_kernels_are_fused_only_with_graphkernel():
    launches = []
    for fuse in (True, False):
        model = mindrt.load(tiny_model(), fuse=fuse)
        model.run(tiny_feeds(1, 1))
        launches.append(model.stats().launches)
    assert (launches[0] < launches[1]) == ("graphkernel" in metadata.entry_points(group="mindrt").names)


@pytest.mark.parametrize("device", USABLE)
def test_eager_mode_and_jit(device):
    x = mindrt.tensor([[1.0, -2.0]], dtype="float32", device=device)

    def function(x):
        return mindrt.ops.relu(x) @ x.T + 1

    assert function(x).tolist() == mindrt.jit(function)(x).tolist() == [[2]]
