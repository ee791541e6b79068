"""Runs a model of one node on mindrt and on onnxruntime, and compares the two."""

from dataclasses import dataclass

import numpy as np
import pytest
from onnx import helper, numpy_helper

import mindrt

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Fixed:
    """An input that the model holds as an initializer, as exporters do with weights and settings."""

    array: np.ndarray


def fixed(data, dtype=None):
    return Fixed(np.asarray(data, dtype))


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(dtype, *shape, low=None, high=None, seed=0):
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max + 1 if high is None else high
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype)


def single(kind, inputs, *, opset=22, domain="", outputs=1, symbolic=False, **attributes):
    """The model and its feeds. If `symbolic`, every input is fed and every size has a name of its own."""
    names = ["" if given is None else f"in{index}" for index, given in enumerate(inputs)]
    feeds, initializers = {}, []
    for name, given in zip(names, inputs, strict=True):
        if isinstance(given, Fixed) and not symbolic:
            initializers.append(numpy_helper.from_array(given.array, name))
        elif given is not None:
            feeds[name] = np.asarray(given.array if isinstance(given, Fixed) else given)
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [f"{name}_{axis}" for axis in range(array.ndim)] if symbolic else array.shape,
        )
        for name, array in feeds.items()
    ]
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"out{index}" if index in wanted else "" for index in range(max(wanted) + 1)]
    node = helper.make_node(kind, names, results, domain=domain, **attributes)
    graph = helper.make_graph(
        [node], kind, declared, [helper.make_empty_tensor_value_info(name) for name in results if name], initializers
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def run(kind, inputs, **settings):
    model, feeds = single(kind, inputs, **settings)
    return list(mindrt.load(model, device_options={"native": False}).run(feeds).values())


def run_peer(model, feeds):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def agree(kind, inputs, *, tolerance=2e-5, **settings):
    """mindrt gives onnxruntime's results, both with fixed sizes and with symbolic ones."""
    expected = run_peer(*single(kind, inputs, **settings))
    for symbolic in (False, True):
        for found, wanted in zip(run(kind, inputs, symbolic=symbolic, **settings), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=2e-5, atol=tolerance, strict=True)
