"""Quantised operators, against onnxruntime.

Weights stay within 7 bits: on AVX2, onnxruntime's products of uint8 by int8 saturate beyond that.
"""

import numpy as np
import pytest
from onnx.helper import make_attribute
from onnx.reference import ReferenceEvaluator

import mindrt
from tests.onnx.neural.peer import MICROSOFT, agree, fixed, integers, normal, run, run_peer, single


def scale(value=0.05):
    return fixed(value, np.float32)


def scales(*shape):
    return fixed(np.abs(normal(*shape)) / 50 + 0.001)


def weights(*shape):
    return fixed(integers(np.int8, *shape, low=-64, high=64))


def quantised(*shape, seed=0):
    return [integers(np.uint8, *shape, seed=seed), scale(0.02 + seed / 100), fixed(120 + seed, np.uint8)]


RESULT = [scale(0.3), fixed(101, np.uint8)]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize(
    ("shape", "settings"), [((), {}), ((4,), {"axis": -2}), ((3, 4, 3), {"axis": 2, "block_size": 4})]
)
def test_quantising_and_back(shape, settings, dtype):
    parameters = [scales(*shape), fixed(integers(dtype, *shape))]
    agree("QuantizeLinear", [normal(3, 4, 10), *parameters], tolerance=0, **settings)
    agree("DequantizeLinear", [integers(dtype, 3, 4, 10), *parameters], **settings)


@pytest.mark.parametrize(
    "x", [normal(3, 50), np.abs(normal(9)), np.zeros(4, np.float32)], ids=["both", "positive", "zero"]
)
def test_dynamic_quantisation(x):
    agree("DynamicQuantizeLinear", [x], outputs=3, tolerance=0)


def test_integer_products():
    a, b = integers(np.uint8, 2, 5, 40), weights(40, 6)
    agree("MatMulInteger", [a, b, fixed(7, np.uint8), fixed(np.arange(6), np.int8)], tolerance=0)
    agree("MatMulInteger", [a[0, 0], b], tolerance=0)
    agree("QLinearMatMul", [*quantised(2, 5, 40), b, scales(6), fixed(np.zeros(6), np.int8), *RESULT], tolerance=0)


def test_integer_products_do_not_saturate():
    (found,) = run("MatMulInteger", [np.full((1, 2001), 255, np.uint8), np.full((2001, 1), -127, np.int8)])
    assert found.item() == -255 * 127 * 2001


def test_integer_convolutions():
    x, weight, settings = quantised(2, 4, 6, 7), weights(6, 2, 3, 3), {"group": 2, "pads": [1, 0, 1, 2]}
    agree(
        "ConvInteger", [x[0], fixed(integers(np.uint8, 6, 2, 3, 3)), x[2], fixed(9, np.uint8)], tolerance=0, **settings
    )
    bias = fixed(integers(np.int32, 6, low=-999, high=999))
    agree("QLinearConv", [*x, weight, scales(6), fixed(np.zeros(6), np.int8), *RESULT, bias], tolerance=0, **settings)


@pytest.mark.parametrize("zeros", ["default", "packed", "floats"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_block_products(bits, zeros):
    if zeros == "floats" and bits != 4:
        pytest.skip("onnxruntime takes unpacked zeros for 4 bits only")
    given = {"default": None, "packed": fixed(integers(np.uint8, 6, -(-3 * bits // 8))), "floats": fixed(normal(6, 3))}
    inputs = [
        normal(2, 5, 80),
        fixed(integers(np.uint8, 6, 3, 4 * bits)),
        scales(6, 3),
        given[zeros],
        None,
        fixed(normal(6)),
    ]
    agree("MatMulNBits", inputs, domain=MICROSOFT, K=80, N=6, bits=bits, block_size=32, tolerance=1e-4)


@pytest.mark.parametrize("has_zeros", [False, True])
def test_block_products_at_the_level_of_bytes(has_zeros):
    """Both runtimes round each block of a row alike, or else neither does: these rows are bytes already."""
    rows = np.random.default_rng(0).integers(-127, 128, (2, 5, 96)).astype(np.float32)
    rows[..., ::32] = 127
    zeros = [fixed(integers(np.uint8, 6, 2))] * has_zeros
    inputs = [rows / 64, fixed(integers(np.uint8, 6, 3, 16)), scales(6, 3), *zeros]
    agree("MatMulNBits", inputs, domain=MICROSOFT, K=96, N=6, block_size=32, accuracy_level=4, tolerance=1e-4)


def test_block_products_in_shuffled_order():
    order = fixed(np.random.default_rng(0).permutation(64) // 32, np.int32)
    inputs = [normal(5, 64), fixed(integers(np.uint8, 6, 2, 16)), scales(6, 2), fixed(normal(6, 2)), order]
    agree("MatMulNBits", inputs, domain=MICROSOFT, K=64, N=6, block_size=32)


@pytest.mark.parametrize(
    ("kind", "inputs", "settings"),
    [
        (
            "GatherBlockQuantized",
            [fixed(integers(np.uint8, 9, 32)), np.int64([[8, 0, 3, 9, -10]]), scales(9, 4)],
            {"block_size": 16},
        ),
        (
            "GatherBlockQuantized",
            [fixed(integers(np.uint8, 9, 32)), np.int64([2, -1]), scales(9, 4), fixed(integers(np.uint8, 9, 2))],
            {"block_size": 16},
        ),
        ("DynamicQuantizeMatMul", [normal(2, 5, 40), weights(40, 6), scales(6), weights(6), fixed(normal(6))], {}),
        ("MatMulIntegerToFloat", [quantised(5, 40)[0], weights(40, 6), scale(), scales(6), fixed(9, np.uint8)], {}),
        ("QGemm", [*quantised(5, 40), weights(6, 40), scale(), fixed(0, np.int8), None, *RESULT], {"transB": 1}),
        (
            "QGemm",
            [*quantised(5, 40), weights(40, 6), scale(), fixed(0, np.int8), fixed(range(6), np.int32)],
            {"alpha": 0.5},
        ),
        ("QGemm", [*quantised(5, 40), weights(40, 6), scale(), fixed(0, np.int8), None, scale(3)], {}),
        ("QLinearAdd", [*quantised(3, 5), *quantised(5, seed=1), scale(0.037), RESULT[1]], {}),
        ("QLinearMul", [*quantised(3, 5), *quantised(5, seed=1), scale(0.37), RESULT[1]], {}),
        ("QLinearSigmoid", [*quantised(3, 5), scale(1 / 256), fixed(0, np.uint8)], {}),
        ("QLinearLeakyRelu", [*quantised(3, 5), scale(0.013), RESULT[1]], {"alpha": 0.2}),
        ("QLinearWhere", [normal(3, 5) > 0, *quantised(3, 5), *quantised(5, seed=1), scale(0.037), RESULT[1]], {}),
        ("QLinearConcat", [scale(0.037), RESULT[1], *quantised(3, 5), *quantised(2, 5, seed=1)], {"axis": 0}),
        ("QLinearGlobalAveragePool", [*quantised(2, 3, 4, 5), scale(0.013), RESULT[1]], {"channels_last": 1}),
        ("QLinearAveragePool", [*quantised(2, 3, 6, 7), scale(0.013), RESULT[1]], {"kernel_shape": [3, 3]}),
        (
            "QAttention",
            [
                quantised(2, 5, 8)[0],
                weights(8, 24),
                fixed(normal(24)),
                scale(0.01),
                scale(0.02),
                np.int32([5, 3]),
                fixed(128, np.uint8),
            ],
            {"num_heads": 2},
        ),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_onnxruntimes_own_operators(kind, inputs, settings):
    agree(kind, inputs, domain=MICROSOFT, **settings)


def test_quantised_embeddings():
    tokens = integers(np.int32, 2, 5, low=0, high=11)
    shapes = (11, 8), (7, 8), (2, 8), (8,), (8,)
    tables, factors, zeros = zip(*(quantised(*shape, seed=seed) for seed, shape in enumerate(shapes)), strict=True)
    inputs = [tokens, tokens % 2, *tables, np.ones_like(tokens), *factors, *zeros]
    agree("QEmbedLayerNormalization", inputs, domain=MICROSOFT, outputs=2)


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_follows_the_opset_that_it_replaced(opset):
    model, feeds = single(
        "QLinearSoftmax", [*quantised(2, 3, 4), scale(1 / 256), fixed(0, np.uint8)], domain=MICROSOFT, axis=1
    )
    model.graph.node[0].attribute.append(make_attribute("opset", opset))
    # onnxruntime reads its exponentials from a table, which can move a result by one step.
    np.testing.assert_allclose(mindrt.load(model).run(feeds)["out0"].astype(int), run_peer(model, feeds)[0], atol=1)


@pytest.mark.parametrize("shape", [(2,), (2, 24)], ids=["whole", "columns"])
def test_quantised_lstm(shape):
    parameters = [fixed(np.abs(normal(*shape)) / 200 + 0.001), fixed(np.zeros(shape), np.int8)]
    inputs = [normal(4, 3, 5), weights(2, 5, 24), weights(2, 6, 24), fixed(normal(2, 48)), *[None] * 4, *parameters * 2]
    # The difference is onnxruntime's rounding of inputs and states to 8 bits.
    agree(
        "DynamicQuantizeLSTM",
        inputs,
        domain=MICROSOFT,
        hidden_size=6,
        direction="bidirectional",
        outputs=3,
        tolerance=0.02,
    )


FORMATS = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17}
FORMATS |= {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210}


@pytest.mark.parametrize(("name", "size"), FORMATS.items())
def test_packed_formats(name, size):
    """Against ONNX's reference, since onnxruntime lacks the operator."""
    settings = {"opset": 29, "format": f"gguf:{name}", "shape": [3, 256 if name.endswith("_k") else 32]}
    packed = [integers(np.uint8, 3 * size)]
    model, feeds = single("DequantizePacked", packed, **settings)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(run("DequantizePacked", packed, **settings), expected)
