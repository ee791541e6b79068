"""Opening the devices, and what `torch-cpu` takes from its caller."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import mindrt
from mindrt import operators as op
from tests.torch_cuda.graphs import LENGTH, assert_close, build, draw, run

GRAPH = build(op.negative, (LENGTH,))


def test_registering_the_devices_imports_neither_torch_nor_triton():
    code = "import sys, mindrt_torch_cuda as it; it.mindrt_devices(); assert not {'torch', 'triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["cuda", "cuda:1"])
def test_a_build_of_torch_without_cuda_is_named(monkeypatch, name):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(mindrt.DeviceError, match="needs a CUDA build of Torch"):
        mindrt.load(GRAPH, device=name)


def test_a_missing_driver_is_named(monkeypatch):
    def fail():
        raise RuntimeError("Found no NVIDIA driver on your system.")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", fail)
    with pytest.raises(mindrt.DeviceError, match="Found no NVIDIA driver"):
        mindrt.load(GRAPH, device="cuda")


@pytest.mark.parametrize(
    ("device", "name", "value"),
    [("cuda", "graphs", -1), ("cuda", "graphs", "8"), ("cuda", "triton", "interpret"), ("torch-cpu", "triton", True)],
)
def test_a_bad_device_option_is_refused(device, name, value):
    with pytest.raises(mindrt.MindrtError, match=f"device option '{name}'"):
        mindrt.load(GRAPH, device=device, device_options={name: value})


def test_tensors_of_any_kind_are_fed():
    model, x = mindrt.load(GRAPH, device="torch-cpu"), torch.arange(6.0)
    lazily_negated = torch.complex(x, x).conj().imag
    for feed in (x.clone().requires_grad_(), x[::2], x[:1].expand(3), lazily_negated):
        assert run(model, [feed])[0].tolist() == (-feed).tolist()
    with pytest.raises(mindrt.InputError):
        run(model, [torch.complex(x, x)])


def test_the_callers_autocast_changes_nothing():
    graph = build(op.matmul, (4, 8), (8, 4))
    a, b = draw(graph)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(run(mindrt.load(graph, device="torch-cpu"), [a, b]), [a @ b])


def test_the_host_running_out_of_memory_is_reported():
    model = mindrt.load(build(lambda x: op.add(x, op.matrix_transpose(x)), (LENGTH, 1)), device="torch-cpu")
    with pytest.raises(mindrt.OutOfMemoryError):
        run(model, [np.broadcast_to(np.float32(0), (7_000_000, 1))])
