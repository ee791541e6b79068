"""`--precision int8`, on the command line and from a compiled folder."""

from contextlib import chdir

import numpy as np
import onnx
import pytest

import mindrt
from tests.cli.test_commands import call, data

GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
g (float[rows, 64] x) => (float[rows, 4] y) {
    [widen] a = MatMul(x, wide)
    b = Relu(a)
    [classify] y = MatMul(b, narrow)
}"""
X, WIDE, NARROW = (np.random.default_rng(0).standard_normal(it, np.float32) for it in [(9, 64), (64, 96), (96, 4)])


@pytest.fixture(autouse=True)
def folder(tmp_path):
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (WIDE, NARROW), ("wide", "narrow")))
    with chdir(tmp_path):
        onnx.save(model, "m.onnx")
        np.save("x.npy", X)
        yield


def test_inspect_tells_what_stays_float32_from_what_fell_back():
    found = data("inspect m.onnx --precision int8")
    assert [kernel["compute_dtype"] for kernel in found["kernels"]] == ["int8", None]
    (kept,) = found["stays_float32"]
    assert kept["nodes"] == ["MatMul node 'classify'"] and kept["stays_float32"].startswith("weights with fewer than")
    assert found["fallbacks"] == []
    printed = call("inspect m.onnx --precision int8").stdout
    assert "matmul in int8" in printed and "Stays in float32" in printed and "Nothing fell back" in printed
    assert "Stays in float32" not in call("inspect m.onnx").stdout


def test_a_compiled_folder_gives_the_same_bits_as_a_run():
    call("run m.onnx --precision int8 -i x.npy -o y.npz")
    result, exact = np.load("y.npz")["y"], np.maximum(X @ WIDE, 0) @ NARROW
    assert 1e-3 < np.linalg.norm(result - exact) / np.linalg.norm(exact) < 0.03
    call("compile m.onnx --precision int8 --cache compiled")
    saved = mindrt.load("m.onnx", precision="int8", cache="compiled")
    assert saved.report().from_cache and saved.stats().compiles == 0
    assert [bool(kernel.stays_float32) for kernel in saved.report().kernels] == [False, True]
    np.testing.assert_array_equal(saved.run({"x": X})["y"], result)
    np.testing.assert_allclose(mindrt.load("m.onnx", cache="compiled").run({"x": X})["y"], exact, atol=1e-3)
