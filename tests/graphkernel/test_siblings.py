"""Quantised products of one input become one, where they are alike in all but their columns."""

import numpy as np
import pytest

from mindrt import operators as op
from mindrt.ir import Symbol, constant, dtypes
from tests.graphkernel.harness import assert_same, build, counts, draw, rewritten

ROWS = Symbol("rows")


def numbers(dtype, *shape):
    return np.random.default_rng(sum(shape)).uniform(0, 100, shape).astype(dtype)


def dynamic(x, forms):
    """As onnxruntime's `quantize_dynamic` writes layers. Each has its width, its dtype and its parameters' shape."""
    bytes, scale, zero = op.dynamic_quantize.many(x)
    for width, dtype, shape in forms:
        sums = op.integer_matmul(bytes, numbers(dtype, 32, width), zero, numbers(dtype, *shape))
        floats = op.multiply(op.cast(sums, dtypes.FLOAT32), op.multiply(scale, constant(numbers("f", *shape))))
        yield op.tanh(op.multiply(op.add(floats, numbers("f", width)) if shape else floats, 1e-5))


def blocks(x, forms):
    for operator, width, bits, has_zeros in forms:
        zeros = numbers("f", width, 2) / 9 if has_zeros else None
        yield op.sin(operator(x, numbers("B", width, 2, 2 * bits), numbers("f", width, 2) / 999, zeros, bits=bits))


@pytest.mark.parametrize(
    ("layers", "forms", "products"),
    [
        (dynamic, [(4, "b", (4,)), (5, "b", ()), (6, "b", (6,))], 1),
        (dynamic, [(4, "b", (4,)), (5, "B", (5,))], 2),
        (blocks, [(op.block_matmul, 4, 4, True), (op.block_matmul, 5, 4, True)], 1),
        (blocks, [(op.rounded_block_matmul, 4, 2, False), (op.rounded_block_matmul, 5, 2, False)], 1),
        (blocks, [(op.block_matmul, 4, 4, True), (op.block_matmul, 5, 4, False), (op.block_matmul, 6, 8, True)], 3),
        (blocks, [(op.block_matmul, 4, 4, False), (op.rounded_block_matmul, 5, 4, False)], 2),
    ],
)
def test_quantised_siblings(layers, forms, products):
    graph = build(lambda x: list(layers(x, forms)), (2, ROWS, 32))
    result = rewritten(graph)
    assert sum(count for name, count in counts(result).items() if "matmul" in name) == products
    assert_same(graph, result, draw(graph, {ROWS: 3}))
