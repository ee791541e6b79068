"""Products between QuantizeLinear and DequantizeLinear run on bytes, and give what their definition does."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.backend import Symbol, ValueType, constant, dtypes
from tests.graphkernel.harness import assert_same, build, counts, rewritten

SAME = {"strides": (1,), "dilations": (1,), "before": (1,), "after": (1,)}
LAYERS = {
    "convolution": ((5, 6, 3), (5, 1, 1), (5, 1), lambda x, w: op.convolution(x, w, **SAME)),
    "convolution, one scale": ((5, 6, 3), (), (), lambda x, w: op.convolution(x, w, **SAME)),
    "product": ((6, 5), (5,), (5,), op.matmul),
    "transposed weights": ((5, 6), (5, 1), (5,), lambda x, w: op.matmul(x, op.matrix_transpose(w))),
    "reshaped weights": ((2, 3, 5), (), (), lambda x, w: op.matmul(x, op.reshape(w, shape=(6, 5)))),
}
"""The shapes of the weights, of their scales and of the bias, and the layer."""


def quantised_layer(shape, scale_shape, bias_shape, layer, bias_steps=1.0):
    """All scales are powers of two, so floats are exact too."""
    random = np.random.default_rng(0)
    scales = np.asarray(2.0 ** random.integers(-6, -3, scale_shape), np.float32)
    bias = random.integers(-999, 999, bias_shape) * scales.reshape(bias_shape) * 0.25 * bias_steps
    numbers, zeros = (np.asarray(random.integers(-n, n, it), np.int8) for n, it in ((128, shape), (9, scale_shape)))

    def function(x):
        real = op.dequantize_bytes(x, np.float32(0.25), np.uint8(120)), op.dequantize_bytes(numbers, scales, zeros)
        sums = op.add(layer(*real), constant(bias, dtypes.FLOAT32))
        return sums, op.quantize(sums, constant(np.float32(2)), constant(np.uint8(100)))

    return build(function, ValueType(dtypes.UINT8, (Symbol("batch"), 6, 6)))


def explained_and_checked(*layer):
    model, plain = (mindrt.load(quantised_layer(*layer), fuse=fuse) for fuse in (True, False))
    feeds = {next(iter(model.inputs)): np.random.default_rng(1).integers(0, 256, (3, 6, 6), np.uint8)}
    for found, expected in zip(model.run(feeds).values(), plain.run(feeds).values(), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert "integer_" not in plain.explain()
    return model.explain()


@pytest.mark.parametrize("bias_steps", [1.0, 0.125], ids=["whole bias", "finer bias"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_multiplies_bytes(name, bias_steps):
    assert "integer_" in explained_and_checked(*LAYERS[name], bias_steps)


def test_scales_along_the_depth_leave_it_in_floats():
    assert "integer_" not in explained_and_checked((6, 6), (6, 1), (6,), op.matmul)


def quantised_silu(x, gate=None):
    def real(numbers):
        return op.dequantize(numbers, constant(np.float32(0.05)), constant(7, x.dtype))

    def stored(floats):
        return op.quantize(floats, constant(np.float32(0.05)), constant(7, x.dtype))

    return stored(op.multiply(real(x), real(stored(op.sigmoid(real(gate or x))))))


@pytest.mark.parametrize("dtype", [dtypes.INT8, dtypes.UINT8], ids=str)
def test_an_activation_is_one_look_up(dtype):
    graph = build(quantised_silu, ValueType(dtype, (16, 16)))
    result = rewritten(graph)
    assert counts(result) == {"convert": 1, "take": 1}
    assert_same(graph, result, [np.arange(256).astype(dtype).reshape(16, 16)], tolerance=0)


def test_a_function_of_two_tensors_is_no_look_up():
    graph = build(quantised_silu, *[ValueType(dtypes.INT8, (256,))] * 2)
    result = rewritten(graph)
    assert counts(result)["take"] == 1
    assert_same(graph, result, list(np.random.default_rng(0).integers(-128, 128, (2, 256), np.int8)), tolerance=0)


@pytest.mark.parametrize(("zero", "unchanged"), [(7, True), (8, False)])
def test_rows_of_a_table_stay_bytes(zero, unchanged):
    table, scale = np.arange(256, dtype=np.uint8).reshape(2, 128), np.float32(0.3)

    def rows(indices):
        chosen = op.matrix_transpose(op.take(op.dequantize_bytes(table, scale, np.uint8(7)), indices, axis=0))
        return op.quantize(chosen, constant(scale), constant(zero, dtypes.UINT8))

    graph = build(rows, ValueType(dtypes.INT64, (2,)))
    result = rewritten(graph)
    assert result.nodes[0].inputs[0].dtype == dtypes.UINT8
    assert (counts(result) == {"take": 1, "transpose": 1}) == unchanged
    assert_same(graph, result, [np.array([1, 0])], tolerance=0)
