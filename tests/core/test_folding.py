"""What depends on constants alone is computed once, at load."""

import numpy as np

import mindrt
from mindrt import operators as op
from mindrt.backend import Builder, Symbol, ValueType, dtypes


def test_a_composite_of_constants_folds_with_all_that_follows():
    table, weights = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    with Builder() as builder:
        x = builder.input(ValueType(dtypes.FLOAT32, (Symbol("batch"), 8, 8)), "x")
        graph = builder.finish([op.add(x, op.matmul(op.softmax(table, axes=(1,)), weights))])
    model = mindrt.load(graph)
    (result,) = model.run({"x": np.ones((1, 8, 8), np.float32)}).values()
    np.testing.assert_allclose(result[0], 1 + np.exp(table) / np.exp(table).sum(1, keepdims=True) @ weights, atol=1e-5)
    assert "matmul" not in model.explain()
