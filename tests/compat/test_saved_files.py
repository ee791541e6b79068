"""Files that only onnxruntime can run get a message that names the cause and the remedy."""

import numpy as np
import onnx.parser
import pytest

import mindrt
from tests.compat.test_onnxruntime import HEADER


def saved_by_onnxruntime(path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = onnx.parser.parse_model(HEADER + "g (float[1, 16, 8, 8] x) => (float[1, 16, 6, 6] y) { y = Conv(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((16, 16, 3, 3), np.float32), "w"))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return path


def test_a_file_for_one_processor(tmp_path):
    path = saved_by_onnxruntime(tmp_path / "model.onnx")
    if not any(node.domain == "com.microsoft.nchwc" for node in onnx.load(path).graph.node):
        pytest.skip("onnxruntime has no blocked layout for this processor")
    with pytest.raises(mindrt.UnsupportedError, match=r"nchwc nodes.*one kind of processor.*Load the original"):
        mindrt.load(path)


def test_a_file_in_onnxruntimes_own_format(tmp_path):
    path = saved_by_onnxruntime(tmp_path / "model.ort")
    for source in (path, path.read_bytes()):
        with pytest.raises(mindrt.UnsupportedError, match=r"\.ort format.*Load the \.onnx file"):
            mindrt.load(source)
