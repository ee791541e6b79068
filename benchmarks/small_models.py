"""Models so small that only the fixed costs count."""

from pathlib import Path

import numpy as np

from benchmarks.zoo import Feeds

TRIPS = 10_000

_PERCEPTRON = """g (float[batch, 32] x) => (float[batch, 4] y) {
    a = Gemm(x, w0, b0)  b = Relu(a)  c = Gemm(b, w1, b1)  d = Relu(c)  e = Gemm(d, w2, b2)  y = Softmax(e)
}"""
_LOOP = """g (float[8] x, int64 trips) => (float[8] y) <bool yes = {1}> {
    y = Loop(trips, yes, x) <body = b (int64 i, bool c, float[8] v) => (bool d, float[8] w) {
        d = Identity(c)  w = Add(v, x)
    }>
}"""


def write(name: str, folder: Path) -> Path:
    """The file of "small-mlp" or "loop"."""
    import onnx

    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]>' + (_LOOP if name == "loop" else _PERCEPTRON)
    )
    random = np.random.default_rng(0)
    for layer, shape in enumerate([] if name == "loop" else [(32, 64), (64, 64), (64, 4)]):
        for prefix, part in (("w", shape), ("b", shape[1:])):
            weight = random.standard_normal(part, np.float32) / 8
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{prefix}{layer}"))
    onnx.save(model, folder / f"{name}.onnx")
    return folder / f"{name}.onnx"


def feeds(name: str) -> Feeds:
    if name == "loop":
        return {"x": np.linspace(0, 1e-3, 8, dtype=np.float32), "trips": np.array(TRIPS)}
    return {"x": np.linspace(-1, 1, 32, dtype=np.float32)[None]}
