"""Models of one node of `ai.onnx.ml`."""

import numpy as np
import onnx
from onnx import helper


def one_node(kind, *inputs, outputs=1, version=3, **attributes):
    """The model, in which the first axis of each matrix is a symbol, and its feeds."""
    feeds = {f"x{index}": array for index, array in enumerate(inputs)}
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), ["rows", *x.shape[1:]] if x.ndim > 1 else x.shape
        )
        for name, x in feeds.items()
    ]
    settings = {
        name: onnx.numpy_helper.from_array(setting) if isinstance(setting, np.ndarray) else setting
        for name, setting in attributes.items()
    }
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(kind, list(feeds), results, domain="ai.onnx.ml", **settings)
    graph = helper.make_graph([node], kind, declared, [onnx.ValueInfoProto(name=name) for name in results])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds
