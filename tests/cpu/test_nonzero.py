"""Native `nonzero` against NumPy's, and nodes that have no work."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from tests.cpu.guarded import SIZES, check, graph_of
from tests.onnx.making import model as onnx_model


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32"])
@pytest.mark.parametrize("share", [0, 0.02, 1])
def test_positions(dtype, share):
    def thinned(x):
        return [x * (np.random.default_rng(1).random(x.shape) < share)]

    sizes = {"n": (*SIZES[:4], 63, 64, 65, 32768, 100_001)}
    check(op.nonzero, f"{dtype}[n]", sizes=sizes, adjust=thinned, kernel="native nonzero")


def test_nan_counts_and_a_negative_zero_does_not_also_in_a_saved_program(tmp_path):
    source = onnx_model("g (float[n] x) => (y) { y = NonZero(x) }")
    for is_saved in (False, True):
        model = mindrt.load(source, cache=tmp_path)
        assert model.report().from_cache == is_saved and "native nonzero" in model.explain()
        assert model.run({"x": np.array([-0.0, np.nan, 0, 1e-45], np.float32)})["y"].tolist() == [[1, 3]]


def test_tensors_that_are_always_empty_stay_on_the_tape():
    def layers(x, nothing):
        return op.exp(x), op.matmul(op.tanh(nothing), x), op.sin(x)

    check(layers, "float32[3, n]", "float32[0, 3]", kernel="in 1 launches")


def test_indices_are_checked_even_if_they_gather_nothing():
    model = mindrt.load(graph_of(lambda x, at: op.take(x, at, axis=0), "float32[3, 0]", "int64[1]"))
    with pytest.raises(mindrt.InputError, match="index 3 is out of range"):
        model.run({"input_0": np.zeros((3, 0), np.float32), "input_1": np.array([3])})
