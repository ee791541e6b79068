"""What a worker of `predict` does with a batch. No Ray is started."""

import numpy as np
import onnx.parser
import pytest

import mindrt

MODEL = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]>
    g (float[batch, n] x) => (float[batch, n] y, float total) {
        y = Neg(x)
        total = ReduceSum<keepdims = 0>(x)
    }""")

pytestmark = pytest.mark.slow  # importing Ray takes seconds


@pytest.fixture(scope="module")
def predictor():
    pytest.importorskip("ray.data")
    from mindrt.compat.ray import Predictor

    return lambda outputs: Predictor(MODEL, outputs, {"threads": 1})


def test_columns_take_the_inputs_dtype_and_others_pass_through(predictor):
    result = predictor(["y"])({"x": np.array([[1.0, 2.0]]), "label": np.array(["a"])})
    assert (result["y"].dtype, result["y"].tolist(), result["label"].tolist()) == (np.float32, [[-1, -2]], ["a"])


def test_ragged_rows_keep_their_order(predictor):
    result = predictor(["y"])({"x": np.array([[1], [2, 3], [4]], object)})
    assert [row.tolist() for row in result["y"]] == [[-1], [-2, -3], [-4]]


def test_mistakes_are_named(predictor):
    with pytest.raises(mindrt.InputError, match=r"'total'.*List the others"):
        predictor(None)({"x": np.ones((2, 2), np.float32)})
    with pytest.raises(mindrt.InputError, match=r"'x'.*missing"):
        predictor(None)({"X": np.ones((2, 2), np.float32)})
