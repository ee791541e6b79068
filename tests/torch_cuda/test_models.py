"""Whole models, built from their configurations, against Torch on the processor; and a dry run of their benchmark.

On `torch-cpu` these run the same code on shallow models.
"""

import numpy as np
import pytest
import torch

import mindrt
from benchmarks import gpu, zoo
from benchmarks.section import Settings

DEVICES = [pytest.param("torch-cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
SIDE = 64


@pytest.fixture(scope="module")
def models():
    pytest.importorskip("transformers")
    return pytest.importorskip("benchmarks.gpu_models")


@pytest.mark.parametrize("name", ["minilm", "bert", "resnet50"])
@pytest.mark.parametrize("device", DEVICES)
def test_against_torch_with_no_node_on_the_host(models, device, name):
    module = models.build(name, shallow=device != "cuda")
    file = models.export(name, module, SIDE)
    sizes = (SIDE,) * 3 if name == "resnet50" else (37, 40, 33)
    requests = [models.feeds(name, 3, size, seed) for seed, size in enumerate(sizes)]
    expected = [module(*map(torch.from_numpy, feeds.values())).numpy() for feeds in requests]
    for precision in (None, "float16", "bfloat16"):
        with mindrt.load(file, device=device, precision=precision, fallback=False) as model:
            compiles = model.stats().compiles
            for feeds, wanted in zip(requests, expected, strict=True):
                (result,) = model.run(feeds).values()
                if precision is None:
                    assert zoo.error(result, wanted) < 1e-3
                assert models.least_cosine(result, wanted) > (0.995 if precision == "bfloat16" else 0.999)
            assert (model.stats().compiles, model.stats().captures) == (compiles, int(device == "cuda"))
            assert "failed" not in model.explain()


@pytest.mark.gpu
def test_device_memory_is_bounded_under_changing_lengths(models):
    model = mindrt.load(models.export("minilm", models.build("minilm")), device="cuda", precision="float16")
    lengths, reserved = np.random.default_rng(0).integers(4, 513, 300).tolist(), []
    for _ in range(4):
        for length in lengths:
            model.run(models.feeds("minilm", 1, length))
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[3] == reserved[2]
    assert 0 < model.stats().captures <= 32


@pytest.mark.slow
def test_a_dry_run_of_the_benchmark():
    tables = list(gpu.measure(Settings(1, names=["minilm", gpu.STREAM], device="torch-cpu")))
    assert [(len(table.rows), table.faults) for table in tables] == [(2, []), (1, []), (3, [])]
