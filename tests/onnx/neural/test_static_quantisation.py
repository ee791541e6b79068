"""What onnxruntime's `quantize_static` writes stays in bytes from end to end, and gives what onnxruntime does."""

import re

import numpy as np
import onnx
import pytest

import mindrt

onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")

NETWORK = """
<ir_version: 10, opset_import: ["": 19]>
network (float[n, 3, h, w] x) => (float[n, 10] y)
<float low = {0}, float high = {6}, int64[8] pads = {0, 0, 0, 0, 0, 0, 1, 1}, float[4] twice = {1, 1, 2, 2}>
{
    first = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, stem, stem_bias)
    active = Relu(first)
    pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(active)
    spread = Conv<group = 32, pads = [1, 1, 1, 1]>(pooled, depthwise, depthwise_bias)
    clipped = Clip(spread, low, high)
    mixed = Conv(clipped, pointwise, pointwise_bias)
    shortcut = Conv(pooled, projection, projection_bias)
    total = Add(mixed, shortcut)
    block = Relu(total)
    padded = Pad(block, pads)
    left = Conv<group = 8, strides = [2, 2]>(padded, grouped, grouped_bias)
    right = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [0, 0, 1, 1]>(block)
    both = Concat<axis = 1>(left, right)
    gate = Sigmoid(both)
    gated = Mul(both, gate)
    larger = Resize<mode = "nearest">(gated, , twice)
    last = Conv(larger, head, head_bias)
    mean = GlobalAveragePool(last)
    flat = Flatten(mean)
    y = Gemm<transB = 1>(flat, classes, classes_bias)
}
"""
WEIGHTS = {
    "stem": (32, 3, 3, 3),
    "depthwise": (32, 1, 3, 3),
    "pointwise": (64, 32, 1, 1),
    "projection": (64, 32, 1, 1),
    "grouped": (48, 8, 3, 3),
    "head": (40, 112, 1, 1),
    "classes": (10, 40),
}


class Images(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": image(seed, 1, 32, 32)} for seed in range(4))

    def get_next(self):
        return next(self.feeds, None)


def image(seed, batch, height, width):
    return np.random.default_rng(seed).standard_normal((batch, 3, height, width), np.float32)


def quantised(folder, format, activations, weights, per_channel):
    model, random = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        arrays = random.normal(0, np.prod(shape[1:]) ** -0.5, shape), random.normal(0, 0.3, shape[0])
        for suffix, array in zip(("", "_bias"), arrays, strict=True):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name + suffix))
    onnx.save(model, folder / "floats.onnx")
    quantization.quantize_static(
        folder / "floats.onnx",
        folder / "bytes.onnx",
        Images(),
        quant_format=quantization.QuantFormat[format],
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
        per_channel=per_channel,
    )
    return folder / "bytes.onnx"


def run_as_written(path, feeds, careful):
    """onnxruntime's products of uint8 may saturate unless it is careful, and then it has none of int8."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(careful)))
    return onnxruntime.InferenceSession(path, options).run(None, feeds)[0]


@pytest.mark.parametrize(
    ("format", "activations", "weights", "per_channel"),
    [
        ("QDQ", "QInt8", "QInt8", False),
        ("QOperator", "QUInt8", "QInt8", True),
        pytest.param("QDQ", "QUInt8", "QInt8", True, marks=pytest.mark.slow),
        pytest.param("QDQ", "QUInt8", "QUInt8", False, marks=pytest.mark.slow),
        pytest.param("QOperator", "QInt8", "QInt8", True, marks=pytest.mark.slow),
        pytest.param("QOperator", "QUInt8", "QUInt8", False, marks=pytest.mark.slow),
    ],
)
def test_a_network_stays_in_bytes(format, activations, weights, per_channel, tmp_path):
    path = quantised(tmp_path, format, activations, weights, per_channel)
    check_network(path, original=path, careful=(format, activations) != ("QOperator", "QInt8"))


@pytest.mark.parametrize("format", ["QDQ", pytest.param("QOperator", marks=pytest.mark.slow)])
def test_a_network_that_onnxruntime_has_optimised_and_saved(format, tmp_path):
    path, options = quantised(tmp_path, format, "QUInt8", "QInt8", per_channel=True), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(path, options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    assert {"QLinearConv", "NhwcMaxPool", "QLinearAdd"} <= {it.op_type for it in nodes if it.domain == "com.microsoft"}
    check_network(options.optimized_model_filepath, original=path)


def check_network(path, original, careful=True):
    model = mindrt.load(path)
    explanation = model.explain()
    written = re.findall(r" on cpu -> (\w+)\[n,", explanation)
    assert len(written) > 8 and set(written[:-1]) <= {"int8", "uint8"}, explanation
    assert "numpy" not in explanation.lower() and "depthwise" in explanation

    (step,) = (it for it in onnx.load(original).graph.initializer if it.name == "y_scale")
    for sizes in ((1, 32, 32), (3, 21, 45)):
        feeds = {"x": image(9, *sizes)}
        difference = model.run(feeds)["y"] - run_as_written(original, feeds, careful)
        # A tie that is rounded the other way in an early layer can move a result by one step.
        assert np.abs(difference).max() < 1.01 * onnx.numpy_helper.to_array(step)
