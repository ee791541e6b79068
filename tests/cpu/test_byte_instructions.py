"""Each set of instructions for bytes that this machine has, by itself. Other tests emulate those that it lacks."""

import numpy as np
import pytest

from mindrt import operators as op
from mindrt_cpu.native.codegen.dots import left_bytes
from mindrt_cpu.runtime.host import TARGET_VARIABLE, can_run, host_target
from mindrt_cpu.runtime.target import TARGETS
from tests.cpu.guarded import draw
from tests.cpu.test_rounding import ERROR, block_product, blocks, error, in_bytes, normal, runner

MULTIPLYING = [name for name, target in TARGETS.items() if left_bytes(target) and not target.multiplies_bfloat16]


@pytest.fixture(autouse=True, params=[pytest.param(it, marks=[pytest.mark.slow] * ("512" in it)) for it in MULTIPLYING])
def target(request, monkeypatch):
    if not can_run(TARGETS[request.param]):
        pytest.skip(f"this machine does not run {request.param}")
    monkeypatch.setenv(TARGET_VARIABLE, request.param)
    assert host_target().name == request.param
    return host_target()


def test_sums_of_bytes_are_exact(target):
    random = np.random.default_rng(0)
    x, weights = draw(random, np.dtype("uint8"), (29, 3200)), draw(random, np.dtype("int8"), (3200, 37))
    x[0] = 255
    weights[:, :2] = -128, 127
    if not target.dot_dtype:
        weights >>= 1
    run = runner(lambda x: op.integer_matmul(x, weights, np.uint8(3), np.int8(0)), "uint8[m, 3200]")
    assert "four bytes" in run.explain()
    np.testing.assert_array_equal(run(x), (x.astype(np.int64) - 3) @ weights)


def test_blocks_of_4_bits():
    weights = blocks(4, 32, 1120, zeros=False)
    run = runner(lambda x: op.rounded_block_matmul(x, *weights, bits=4), "float32[m, 1120]")
    assert "rounded to bytes" in run.explain()
    x = np.random.default_rng(0).integers(-126, 127, (29, 1120)).astype(np.float32)
    x[:, ::16] = -127
    for rows in (x, x[:1]):
        assert error(run(rows), block_product(rows, *weights, bits=4)) < 1e-5


def test_floats_in_bytes():
    weights, x = normal(3190, 77), normal(29, 3190, seed=1)
    assert error(in_bytes(weights)(x), x.astype(float) @ weights) < ERROR
