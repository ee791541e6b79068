"""`precision="bfloat16"` on the dot product of pairs: the instruction itself where the machine has it, else emulated.

Most operands are exact in bfloat16. Nothing is then lost by rounding, so the results must be as close as float32's.
"""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import mindrt
from mindrt import operators as op
from mindrt.ir import dtypes
from mindrt_cpu.native.codegen import bfloat16
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.products.pairs import NOTE, why_no_pairs
from mindrt_cpu.runtime.target import TARGETS
from tests.cpu import test_attention, test_windows
from tests.cpu.guarded import check, draw, graph_of, load_both, load_guarded
from tests.cpu.test_windows import geometry, image, stored_channels_last

WIDE = "avx512-bf16"
TILES = [WIDE, pytest.param("neon-bf16", marks=pytest.mark.slow)]
DEEP = {"k": (0, 1, 2, 3, 33, 769, 1602), "n": (0, 1, 5, 33, 401), "b": (0, 1, 3)}


def rounded(array):
    return array.astype(dtypes.BFLOAT16).astype(np.float32) if array.dtype == np.float32 else array


def normal(*shape, seed=1):
    return draw(np.random.default_rng(seed), dtypes.FLOAT32, shape)


def weights(*shape):
    return rounded(normal(*shape))


def check_pairs(function, *types, tiles=WIDE, kernel=NOTE, examples=12, **options):
    options = {"adjust": lambda *feeds: list(map(rounded, feeds)), "precision": "bfloat16", **options}
    check(function, *types, tiles=tiles, kernel=kernel, examples=examples, **options)


def load_pairs(function, *types, tiles=WIDE):
    return load_both(function, *types, tiles=tiles, kernel=NOTE, precision="bfloat16")[1:]


def run(model, *feeds):
    (result,) = model.run(dict(zip(model.inputs, feeds, strict=True))).values()
    return result


@pytest.mark.parametrize(("tiles", "depth"), [(WIDE, 1602), (WIDE, 1601), ("neon-bf16", 34)])
def test_constant_weights_with_an_epilogue(tiles, depth):
    def layer(x, residual):
        return op.add(op.relu(op.add(op.matmul(x, weights(depth, 37)), normal(37))), residual)

    check_pairs(layer, f"float32[b, m, {depth}]", "float32[b, m, 37]", sizes=DEEP, tiles=tiles)


def test_a_batch_of_constant_weights_and_a_transposed_input():
    check_pairs(lambda x: op.matmul(op.matrix_transpose(x), weights(3, 10, 40)), "float32[3, 10, m]")


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize("transposed", [False, True])
def test_operands_that_change_are_rounded_by_the_kernel(transposed, tiles):
    def product(x, y):
        return op.matmul(x, op.matrix_transpose(y) if transposed else y)

    types = "float32[b, m, k]", "float32[n, k]" if transposed else "float32[k, n]"
    check_pairs(product, *types, sizes=DEEP, tiles=tiles, examples=30)
    assert "bfloat16[" not in load_pairs(product, *types, tiles=tiles)[0].explain()


@pytest.mark.parametrize("is_constant", [False, True])
def test_operands_are_rounded_to_the_nearest(is_constant):
    x, y = normal(9, 34), normal(34, 40, seed=2)
    if is_constant:
        found = run(load_pairs(lambda x: op.matmul(x, y), "float32[m, 34]")[0], x)
    else:
        found = run(load_pairs(op.matmul, "float32[b, m, k]", "float32[k, n]")[0], x[None], y)[0]
    np.testing.assert_allclose(found, rounded(x).astype(np.float64) @ rounded(y), atol=1e-5)
    assert np.abs(found - x @ y).max() > 1e-3


def test_a_model_in_bfloat16_takes_the_dot_product_only_if_asked():
    def layers(x, y):
        return op.matmul(x, weights(34, 40).astype(x.dtype)), op.matmul(x, op.matrix_transpose(y))

    types = "bfloat16[m, 34]", "bfloat16[n, 34]"
    check_pairs(layers, *types)
    assert load_guarded(graph_of(layers, *types), WIDE, precision="bfloat16").explain().count(NOTE) == 2
    assert NOTE not in load_guarded(graph_of(layers, *types), WIDE).explain()


def test_a_residual_sum_reads_float32():
    def block(x):
        stream = op.tanh(x)
        return op.add(op.reshape(op.matmul(op.reshape(stream, shape=(9, 34)), y), shape=x.shape), stream)

    x, y = normal(1, 9, 34), np.zeros((34, 34), np.float32)
    y[0, 0] = 1
    found = run(load_pairs(block, "float32[1, 9, 34]")[0], x)
    np.testing.assert_allclose(found[..., 1:], np.tanh(x[..., 1:]), atol=1e-6)


@pytest.mark.parametrize("depth", [34, 1601])
def test_a_nan_or_an_infinity_stays_in_its_row(depth):
    x, y = weights(9, depth), weights(depth, 40)
    x[2, -1], x[5, 0] = np.nan, np.inf
    found = run(load_pairs(lambda x: op.matmul(x, y), f"float32[m, {depth}]")[0], x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, x.astype(np.float64) @ y, atol=1e-3)


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("channels", "filters", "window", "strides", "dilations", "groups"),
    [
        (1602, 37, (1, 1), 1, 1, 1),
        (3, 41, (5, 7), 2, 1, 1),
        (181, 5, (3, 3), (2, 1), 1, 1),
        (54, 15, (2, 3), (1, 3), (3, 2), 3),
        pytest.param(24, 401, (1, 1), 2, 1, 1, marks=pytest.mark.slow),
        pytest.param(1, 35, (1800,), 31, 1, 1, marks=pytest.mark.slow),
        pytest.param(6, 9, (2, 3, 2), (1, 2, 1), 1, 1, marks=pytest.mark.slow),
    ],
)
def test_convolution(channels, filters, window, strides, dilations, groups, tiles):
    def layer(x):
        kernel = weights(filters, channels // groups, *window)
        result = op.convolution(x, kernel, groups=groups, **geometry(window, strides, dilations))
        return stored_channels_last(test_windows.biased(result))

    check_pairs(layer, image(channels, len(window)), sizes=test_windows.SIZES, tiles=tiles)


def test_convolution_with_weights_that_change():
    def layer(x, kernel):
        return op.convolution(x, kernel, groups=1, **geometry((5,)))

    check_pairs(layer, image(161, 1), "float32[7, 161, 5]", sizes=test_windows.SIZES)


def test_transposed_convolution():
    def layer(x):
        settings = {"strides": (3,), "dilations": (1,), "before": (0,), "after": (0,)}
        return op.transposed_convolution(x, weights(9, 7, 2), groups=1, **settings)

    check_pairs(layer, image(9, 1), sizes=test_windows.SIZES)


def check_attention(function, *types, tiles=WIDE):
    """Each weight of the softmax is rounded, by up to 2**-8 of itself. The values here are at most 1."""
    native, plain = load_pairs(function, *types, tiles=tiles)
    random = np.random.default_rng(0)
    for queries, keys in [(17, 0), (1, 7), (17, 1), (40, 7), (40, 133), (70, 530), (17, 4201)]:
        sizes = {"b": 1, "q": queries, "k": keys}
        feeds = [
            draw(random, it.dtype, [sizes.get(str(size), size) for size in it.shape]) for it in plain.inputs.values()
        ]
        feeds[2] = feeds[2].clip(-1, 1)
        feeds = list(map(rounded, feeds))
        np.testing.assert_allclose(run(native, *feeds), run(plain, *feeds), atol=2**-8)


@pytest.mark.parametrize("tiles", TILES)
def test_causal_attention_with_grouped_heads_of_odd_sizes(tiles):
    def causal(query, key, value):
        return op.attention(query, key, value, scale=0.3, causal_offset=key.shape[2] - query.shape[2])

    check_attention(causal, *test_attention.operands(heads=4, size=11, value_size=51), tiles=tiles)


def test_masked_attention():
    check_attention(
        lambda *inputs: op.attention(*inputs, scale=0.25), *test_attention.operands(), "float32[b, 1, 1, k]"
    )


def convolve(x, filters, groups=1):
    return op.convolution(x, weights(filters, x.shape[1] // groups, 3, 3), groups=groups, **geometry((3, 3)))


@pytest.mark.parametrize(
    ("function", "types", "tiles", "reason"),
    [
        (lambda x: op.matmul(x, normal(34, 40)), ["float32[m, 34]"], "avx2", "avx2 has no dot product of bfloat16"),
        (lambda x: op.matmul(x, normal(34, 1)), ["float32[m, 34]"], WIDE, "so few columns"),
        (op.matmul, ["float32[1, 34]", "float32[34, 40]"], WIDE, "so few rows"),
        (lambda x: op.attention(x, x, x, scale=1.0), ["float32[1, 2, 3, 16]"], WIDE, "so few queries"),
        (lambda x: convolve(x, 32, groups=32), ["float32[1, 32, 9, 9]"], WIDE, "so few channels or filters"),
        (lambda x: convolve(x, 64), ["float32[1, 64, 56, 56]"], WIDE, "Winograd's method is faster"),
    ],
)
def test_what_gains_nothing_stays_float32_and_says_why(function, types, tiles, reason):
    graph = graph_of(function, *types)
    asked, plain = load_guarded(graph, tiles, precision="bfloat16"), load_guarded(graph, tiles)
    assert "stays float32" in asked.explain() and reason in asked.explain() and "bfloat16[" not in asked.explain()
    feeds = [normal(*(size if isinstance(size, int) else 5 for size in it.shape)) for it in graph.inputs]
    np.testing.assert_array_equal(run(asked, *feeds), run(plain, *feeds))


def test_an_instruction_that_does_not_compile_is_not_used(monkeypatch):
    monkeypatch.setitem(bfloat16._DOTS, 16, ("+avx512bf16", "no such name"))
    assert "cannot compile" in why_no_pairs(Compiler(replace(TARGETS[WIDE], name="never compiled")))


def test_the_compiled_folder_gives_the_same_bits(tmp_path):
    source = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[m, 34] x) => (float[m, 40] y) { y = MatMul(x, weights) }'
    )
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(34, 40), "weights"))
    onnx.save(source, path := tmp_path / "model.onnx")
    options = {"precision": "bfloat16", "device_options": {"tiles": WIDE}, "cache": tmp_path / "compiled"}
    first, second = mindrt.load(path, **options), mindrt.load(path, **options)
    assert NOTE in second.explain() and second.report().from_cache
    np.testing.assert_array_equal(run(first, normal(5, 34)), run(second, normal(5, 34)))
