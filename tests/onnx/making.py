"""Small models for the tests, and the peer that they are compared with."""

import numpy as np
import onnx
import pytest
from onnx import helper

import mindrt

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def model(text, opset=18):
    """A model from ONNX's text syntax, without its header. Functions are of the domain `local`."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n{text}')


def single_node(kind, inputs, *, opset, outputs=1, constants=(), symbolic=False, **attributes):
    """A model of one node, and its feeds. An input is an array, or None; those at `constants` are initializers."""
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    results = [f"y{index}" for index in range(outputs)]
    feeds, declared, initializers = {}, [], []
    for index, (name, array) in enumerate(zip(names, inputs, strict=True)):
        if name and index in constants:
            initializers.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        elif name:
            feeds[name] = array = np.asarray(array)
            shape = [f"{name}_{axis}" for axis in range(array.ndim)] if symbolic else array.shape
            declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
    node = helper.make_node(kind, names, results, **attributes)
    graph = helper.make_graph([node], kind, declared, [onnx.ValueInfoProto(name=y) for y in results], initializers)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), feeds


def floats(data):
    return np.array(data, np.float32)


def run(source, feeds=None, **options):
    return list(mindrt.load(source, **options).run(feeds or {}).values())


def peer(source, feeds):
    """What onnxruntime gives, with its optimiser off."""
    onnxruntime = pytest.importorskip("onnxruntime")
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(source.SerializeToString(), settings).run(None, feeds)


def assert_same(results, expected, tolerance=1e-5):
    """Equal dtypes and shapes, equal integers, and floats within `tolerance`."""
    for result, wanted in zip(results, map(np.asarray, expected), strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(result, wanted, strict=True)
