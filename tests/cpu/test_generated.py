"""Random fused graphs against NumPy, in random layouts, at sizes that need vectors, tails and many chunks."""

import numpy as np
import pytest

import mindrt
from mindrt.backend import Sizes
from mindrt_cpu.runtime import pool, tape
from tests.cpu.guarded import GuardedDevice, load_guarded
from tests.graphkernel.harness import AnyDevice, draw
from tests.graphkernel.random_graphs import BINDINGS, LENGTH, MAYBE, ROWS, random_graph

LARGE = [{ROWS: 9, LENGTH: 21, MAYBE: 1}, {ROWS: 3, LENGTH: 139, MAYBE: 139}, {ROWS: 70, LENGTH: 32, MAYBE: 32}]
SEVEN_THREADS = pool.Pool(7)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(it, marks=pytest.mark.slow) for it in range(8, 120))])
def test_native_kernels_agree_with_numpy(seed, monkeypatch):
    graph = random_graph(seed)
    if seed % 2:
        monkeypatch.setattr(GuardedDevice, "layouts", AnyDevice(random=np.random.default_rng(seed)).layouts)
    monkeypatch.setattr(tape, "process_pool", lambda: SEVEN_THREADS)
    native = load_guarded(graph, strategy="per-kernel" if seed % 3 else "merged", threads=1 + seed % 7)
    plain = mindrt.load(graph, fuse=False, device_options={"native": False})
    assert "failed" not in native.explain()
    for binding in (*BINDINGS, *LARGE):
        if all(Sizes(binding)[it.type.size] < 2e6 for node in graph.nodes for it in node.outputs):
            feeds = dict(zip(native.inputs, draw(graph, binding, seed), strict=True))
            for actual, expected in zip(native.run(feeds).values(), plain.run(feeds).values(), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3)
