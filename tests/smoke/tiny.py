"""A small ONNX model with the shape arithmetic of an export, and what it computes."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_generator = np.random.default_rng(0)
TABLE, WEIGHT = _generator.normal(size=(50, 32)).astype(np.float32), _generator.normal(size=(32, 24)).astype(np.float32)


def tiny_model():
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["embedded"], "embed"),
        helper.make_node("MatMul", ["embedded", "weight"], ["projected"], "project"),
        helper.make_node("Mul", ["projected", "scale"], ["scaled"], "scale"),
        helper.make_node("Shape", ["ids"], ["sizes"]),
        helper.make_node("Concat", ["sizes", "heads"], ["shape"], axis=0),
        helper.make_node("Reshape", ["scaled", "shape"], ["split"]),
        helper.make_node("Softmax", ["split"], ["weights"], "softmax", axis=-1),
    ]
    inputs = [
        helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", "length"]),
        helper.make_tensor_value_info("scale", TensorProto.FLOAT, ["batch", "length", 1]),
    ]
    output = helper.make_tensor_value_info("weights", TensorProto.FLOAT, None)
    weights = {"table": TABLE, "weight": WEIGHT, "heads": np.array([3, 8])}
    graph = helper.make_graph(
        nodes, "tiny", inputs, [output], [numpy_helper.from_array(a, n) for n, a in weights.items()]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def tiny_feeds(batch, length, seed=0):
    generator = np.random.default_rng(seed)
    return {
        "ids": generator.integers(0, 50, (batch, length)),
        "scale": generator.random((batch, length, 1), np.float32),
    }


def tiny_reference(feeds):
    scores = (TABLE.astype(np.float64)[feeds["ids"]] @ WEIGHT * feeds["scale"]).reshape(*feeds["ids"].shape, 3, 8)
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
