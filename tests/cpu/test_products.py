"""Native products against NumPy's: packed and live weights, bytes and blocks, with every target's tile."""

import numpy as np
import pytest

from mindrt import operators as op
from mindrt.ir import Sizes, constant, dtypes
from mindrt_cpu.native import jit
from mindrt_cpu.native.codegen import dots
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.products.packing import Packer
from mindrt_cpu.runtime.host import host_target
from mindrt_cpu.runtime.target import TARGETS
from tests.cpu.guarded import WIDTHS, assert_same, check, compare, draw, graph_of, load_both, load_guarded
from tests.graphkernel.harness import fused

DOTTING = [name for name, target in TARGETS.items() if target.dot_dtype and not target.multiplies_bfloat16]
OTHER_TILES = [name for name in WIDTHS if name != host_target().name]
TILES = [None, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_TILES)]
DEEP = {"k": (0, 1, 3, 8, 33, 769, 1601), "n": (0, 1, 5, 16, 33, 401), "b": (0, 1, 3)}


def weights(dtype, *shape):
    return draw(np.random.default_rng(1), np.dtype(dtype), shape)


@pytest.mark.parametrize("tiles", WIDTHS)
def test_packed_weights_with_an_epilogue(tiles):
    def layer(x, residual):
        return op.add(op.gelu(op.add(op.matmul(x, weights("float32", 801, 37)), weights("float32", 37))), residual)

    check(layer, "float32[b, m, 801]", "float32[b, m, 37]", sizes=DEEP, tiles=tiles, kernel="native matmul")


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(50, 48), (300, 277)])
def test_weights_that_fit_16_bits_are_stored_so(stored, shape):
    packer, exact = Packer(Compiler(host_target()), threads=2), weights(stored, *shape).astype(np.float32)
    assert packer.pack(exact).array.dtype == stored
    check(lambda x: op.matmul(x, exact), f"float32[m, {shape[0]}]", examples=5)
    check(lambda x: op.matmul(x, exact.T), f"float32[m, {shape[1]}]", examples=5)
    exact[-1, -2] = 1 / 3
    assert packer.pack(exact).array.dtype == np.float32


def test_layers_that_share_weights_share_their_panels(monkeypatch):
    packed = []
    monkeypatch.setattr(Packer, "pack", lambda *arguments, pack=Packer.pack: packed.append(1) or pack(*arguments))

    def twice(x):
        shared = constant(weights("float32", 40, 40))
        return op.matmul(op.tanh(op.matmul(x, shared)), shared)

    check(twice, "float32[m, 40]", examples=3)
    assert packed == [1]


def test_weights_are_packed_where_the_batch_cannot_be_folded_into_the_rows(monkeypatch):
    packed = []
    monkeypatch.setattr(Packer, "pack", lambda *arguments, pack=Packer.pack: packed.append(1) or pack(*arguments))
    check(lambda x, y: op.add(op.matmul(x, weights("float32", 40, 24)), y), "float32[b, m, 40]", "float32[m, 24]")
    assert packed == [1]


def test_a_batch_of_constant_matrices():
    check(lambda x: op.matmul(x, weights("float32", 3, 90, 261)), "float32[b, 3, m, 90]", examples=10)


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (op.matmul, "[b, m, k]", "[b, k, n]"),
        (lambda a, b: op.matmul(a, op.matrix_transpose(b)), "[b, m, k]", "[n, k]"),
        (lambda a, b: op.matmul(op.matrix_transpose(a), b), "[k, m]", "[k, n]"),
    ],
)
def test_live_operands(function, left, right, tiles):
    check(function, f"float32{left}", f"float32{right}", sizes=DEEP, tiles=tiles, examples=40)


@pytest.mark.parametrize("columns", [1, 2])
def test_a_few_columns(columns):
    check(lambda x: op.exp(op.matmul(x, weights("float32", 77, columns) / 9)), "float32[b, m, 77]", examples=12)


@pytest.mark.parametrize("tiles", TILES)
def test_float64(tiles):
    def products(a, b, c):
        packed = op.matmul(op.matmul(a, b), op.matrix_transpose(b)), op.matmul(c, weights("float64", 801, 37))
        return *packed, op.matmul(op.matrix_transpose(a), a), op.matmul(c, weights("float64", 801, 1))

    check(products, "float64[m, k]", "float64[k, n]", "float64[b, m, 801]", sizes=DEEP, tiles=tiles)


def test_16_bit_operands():
    check(lambda a, b: op.matmul(a, op.matrix_transpose(b)), "float16[m, 70]", "float16[n, 70]")


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(("left", "right", "zeros"), [("uint8", "int8", ()), ("int8", "uint8", (37,))])
def test_packed_bytes_never_saturate(left, right, zeros, tiles):
    matrix = weights(right, 1601, 37)
    matrix[:, 0] = np.iinfo(right).max

    def extreme(x, zero):
        x[:, :1] = np.iinfo(left).max
        return x, zero

    def product(x, zero):
        sums = op.integer_matmul(x, matrix, zero, weights(right, *zeros))
        return sums, op.multiply(op.cast(sums, dtypes.FLOAT32), 0.5)

    check(product, f"{left}[b, m, 1601]", f"{left}[]", sizes=DEEP, adjust=extreme, tiles=tiles, examples=12)


@pytest.mark.parametrize("tiles", [pytest.param(it, marks=[pytest.mark.slow] * (it != "avx2-vnni")) for it in DOTTING])
@pytest.mark.parametrize(
    ("left", "left_zeros", "right", "right_zeros", "depth"),
    [
        ("uint8", "[]", "int8", np.int8(0), 3200),
        ("uint8", "[b, m, 1]", "uint8", weights("uint8", 37), 3075),
        ("int8", "[m, 1]", "int8", np.int8(-128), 68),
        ("int8", "[]", "uint8", np.uint8(128), 1),
    ],
)
def test_four_bytes_at_a_time(left, left_zeros, right, right_zeros, depth, tiles):
    matrix = weights(right, depth, 37)
    matrix[:, :2] = np.iinfo(right).min, np.iinfo(right).max

    def extreme(x, zero):
        x[:, :1], x[:, 1:2] = np.iinfo(left).max, np.iinfo(left).min
        return x, zero

    check(
        lambda x, zero: op.integer_matmul(x, matrix, zero, right_zeros),
        f"{left}[b, m, {depth}]",
        f"{left}{left_zeros}",
        sizes=DEEP,
        adjust=extreme,
        tiles=tiles,
        kernel="four bytes",
    )


@pytest.mark.parametrize("tiles", ["avx2", pytest.param("avx512", marks=pytest.mark.slow)])
@pytest.mark.parametrize("left", ["uint8", "int8"])
@pytest.mark.parametrize("largest", [64, 65])
def test_bytes_are_multiplied_in_pairs_only_if_those_cannot_saturate(largest, left, tiles):
    matrix = weights("int8", 131, 37) >> 1
    matrix[:, :2] = -64, largest
    zeros = np.zeros((), left), np.int8(0)
    _, native, plain = load_both(lambda x: op.integer_matmul(x, matrix, *zeros), f"{left}[m, 131]", tiles=tiles)
    assert ("four bytes" in native.explain()) == (largest == 64)
    x = weights(left, 15, 131)
    x[0] = np.iinfo(left).max
    compare(native, plain, [x])


def test_bytes_go_in_pairs_if_the_dot_product_does_not_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("MINDRT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "_loaded", type(jit._loaded)())
    monkeypatch.setitem(dots._BYTE_DOTS, ("uint8", 8), (host_target().features[0], "not.declared"))
    matrix, zeros = weights("int8", 40, 9), (np.uint8(3), np.int8(0))
    _, native, plain = load_both(lambda x: op.integer_matmul(x, matrix, *zeros), "uint8[m, 40]", tiles="avx2-vnni")
    assert "native integer_matmul" in native.explain() and "four bytes" not in native.explain()
    compare(native, plain, [weights("uint8", 5, 40)])


def test_live_bytes_with_a_zero_for_each_row_and_column():
    check(op.integer_matmul, "uint8[b, m, k]", "int8[k, n]", "uint8[m, 1]", "int8[n]", sizes=DEEP)


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(
    ("bits", "block", "depth", "has_zeros"), [(4, 32, 832, False), (8, 16, 41, True), (2, 16, 32, True)]
)
def test_blocks_of_few_bits(bits, block, depth, has_zeros, tiles):
    grid = 45, -(-depth // block)
    zeros = (weights("uint8", *grid) & (2**bits - 1)).astype(np.float32) if has_zeros else None
    stored = weights("uint8", *grid, block * bits // 8), weights("float32", *grid), zeros
    check(lambda x: op.block_matmul(x, *stored, bits=bits), f"float32[m, {depth}]", tiles=tiles, kernel="native block")


@pytest.mark.parametrize("turns", ["input", "result", "both"])
def test_positions_before_sentences_are_still_the_rows(turns):
    def turned(x, when):
        return op.transpose(x, permutation=(1, 0, 2)) if turns in (when, "both") else x

    def layer(x, residual):
        return op.add(
            turned(op.matmul(turned(x, "input"), np.ones((40, 40), np.float32).cumsum(0)), "result"), residual
        )

    types = "float32[b, m, 40]", "float32[b, m, 40]" if turns == "both" else "float32[m, b, 40]"
    check(layer, *types, sizes={"b": (0, 1, 2, 50), "m": (0, 1, 3, 37)})
    graph = graph_of(layer, *types)
    (node,) = fused(graph).nodes
    (nest,) = node.attributes["loops"]
    for lengths in ((1, 99), (99, 1)):
        assert Sizes(zip(graph.inputs[0].shape, lengths, strict=False))[nest.extents[-2]] == 99


@pytest.mark.parametrize("kind", ["int8", "bfloat16", "bytes"])
def test_narrow_products_take_their_rows_from_either_axis(kind):
    random = np.random.default_rng(0)
    dtype = dtypes.INT8 if kind == "bytes" else dtypes.FLOAT32
    matrix = draw(random, dtype, (128, 96))

    def product(x):
        return op.integer_matmul(x, matrix, np.int8(3), np.int8(0)) if kind == "bytes" else op.matmul(x, matrix)

    plain, turned = (
        load_guarded(graph_of(it, f"{dtype}[b, m, 128]"), precision=None if kind == "bytes" else kind)
        for it in (product, lambda x: product(op.transpose(x, permutation=(1, 0, 2))))
    )
    for shape in ((2, 37, 128), (37, 2, 128)):
        feeds = {"input_0": draw(random, dtype, shape)}
        assert_same(turned.run(feeds)["output_0"].swapaxes(0, 1), plain.run(feeds)["output_0"])
