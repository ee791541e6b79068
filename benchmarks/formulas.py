"""The zoo's models that are written out here: `python -m benchmarks.formulas NAME FILE`."""

import sys

import numpy as np
import onnx.parser

HEADER = '<ir_version: 9, opset_import: ["": 18]>'

LOG_MEL = """g (float[batch, samples, 1] signal) => (float[batch, frames, 80] features)
    <int64 hop = {160}, int64[1] parts = {3}, float guard = {1e-6}> {
    spectrum = STFT(signal, hop, window)
    squares = Mul(spectrum, spectrum)
    power = ReduceSum<keepdims = 0>(squares, parts)
    bands = MatMul(power, mel)
    positive = Add(bands, guard)
    features = Log(positive)
}"""
LOOP_OF_PRODUCTS = """g (float[steps, 1, 32] x, float[1, 64] first, int64 trips) => (float[steps, 1, 16] y)
    <bool yes = {1}> {
    last, y = Loop(trips, yes, first) <body = b (int64 i, bool c, float[1, 64] h) => (bool d, float[1, 64] n, out) {
        d = Identity(c)
        row = Gather(x, i)
        fed = MatMul(row, w_in)
        kept = MatMul(h, w_own)
        both = Add(fed, kept)
        n = Tanh(both)
        out = MatMul(n, w_out)
    }>
}"""


def triangles(bins: int, bands: int) -> np.ndarray:
    """Filters that are evenly spaced in mels, up to 8 kHz."""
    mels = np.log1p(np.linspace(0, 8000, bins) / 700)[:, None]
    centres, width = np.linspace(0, mels.max(), bands + 2, retstep=True)
    return np.maximum(1 - np.abs(mels - centres[1:-1]) / width, 0)


def build(name: str) -> onnx.ModelProto:
    random = np.random.default_rng(0)
    shapes = {"w_in": (32, 64), "w_own": (64, 64), "w_out": (64, 16)}
    text, weights = {
        "log-mel": (LOG_MEL, {"window": np.hanning(512), "mel": triangles(257, 80)}),
        "loop-of-products": (LOOP_OF_PRODUCTS, {key: random.standard_normal(it) / 12 for key, it in shapes.items()}),
    }[name]
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(it), key) for key, it in weights.items())
    return model


if __name__ == "__main__":
    onnx.save(build(sys.argv[1]), sys.argv[2])
