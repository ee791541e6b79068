"""`precision=` on devices that are given 16-bit operands."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.backend import Options, ValueType, constant, dtypes, verify
from mindrt.compiler.selection import Selector
from mindrt.hooks.devices import open_device
from mindrt.hooks.registry import Registry
from tests.torch_cuda.graphs import assert_close, build, draw, encoder, plain, run, sentences

LOWEST = np.finfo(np.float32).min


def lowered(graph, precision="float16"):
    device = open_device(Registry(), Options(device="torch-cpu", precision=precision))
    result = Selector(device, None, None).select(graph)
    verify(result)
    return result


def dtypes_of(graph, operator):
    return {node.output.dtype for node in graph.nodes if node.operator is operator}


@pytest.mark.parametrize("half", dtypes.HALVES, ids=str)
def test_only_products_and_what_moves_their_operands_are_narrowed(half):
    graph = lowered(encoder(), half.name)
    for operator in (op.matmul, op.attention, op.transpose):
        assert dtypes_of(graph, operator) == {half}
    for operator in (op.layer_norm, op.gelu, op.multiply):
        assert dtypes_of(graph, operator) == {dtypes.FLOAT32}
    assert graph.outputs[0].dtype == dtypes.FLOAT32


@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [("cpu", "float16", 0.01), ("torch-cpu", "float16", 0.01), ("torch-cpu", "bfloat16", 0.08)],
)
def test_an_encoder_stays_close(device, precision, tolerance):
    feeds = sentences(3, 11)
    found, expected = (
        run(mindrt.load(encoder(), device=device, precision=precision), feeds),
        run(plain(encoder()), feeds),
    )
    assert_close(found, expected, tolerance)
    assert np.abs(found[0] - expected[0]).max() > 1e-5


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_mask_does_not_overflow(precision):
    graph = build(lambda x, mask: op.attention(x, x, x, mask, scale=1.0), (1, 1, 3, 4), (3, 3))
    x = draw(graph)[0]
    mask = np.array([[0, LOWEST, -np.inf], [LOWEST] * 3, [-np.inf] * 3], np.float32)
    (found,) = run(mindrt.load(graph, device="torch-cpu", precision=precision), [x, mask])
    assert_close([found[0, 0, 0]], [x[0, 0, 0]], 0.01)
    assert np.isfinite(found[0, 0, 1]).all() and np.isnan(found[0, 0, 2]).all()


def test_sums_are_kept_in_float32():
    ones = np.ones((1, 4096), np.float32)
    model = mindrt.load(build(op.matmul, (1, 4096), (4096, 1)), device="torch-cpu", precision="bfloat16")
    assert run(model, [ones, ones.T]) == [4096]


@pytest.mark.parametrize(
    "graph",
    [
        build(op.matmul, (8, 1), (1, 8)),
        build(lambda x: op.matmul(x, constant(np.full((8, 8), 1e5, np.float32))), (8, 8)),
        build(op.matmul, *[ValueType(dtypes.FLOAT64, (8, 8))] * 2),
    ],
    ids=["an outer product", "a weight too large", "float64"],
)
def test_what_would_suffer_is_left_alone(graph):
    (node,) = lowered(graph).nodes
    assert node.output.dtype == graph.outputs[0].dtype and node.info.compute_dtype is None
    assert node.info.note.startswith("stays float32: ") == (node.output.dtype == dtypes.FLOAT32)


def test_other_readers_of_an_operand_keep_every_bit():
    def function(x, weight):
        scaled = op.multiply(x, 1001)
        return op.matmul(scaled, weight), op.sin(scaled), scaled

    graph = build(function, (4, 4), (4, 4))
    feeds = draw(graph)
    assert_close(
        run(mindrt.load(graph, device="torch-cpu", precision="float16"), feeds)[1:], run(plain(graph), feeds)[1:]
    )


def test_bodies_of_control_flow_are_narrowed_too():
    def function(x, flag):
        return op.cond(flag, lambda: [op.matmul(x, x)], lambda: [x])

    model = mindrt.load(build(function, (2, 2), ValueType(dtypes.BOOL, ())), device="torch-cpu", precision="float16")
    x = np.array([[1 + 2**-12, 0], [0, 1]], np.float32)
    assert [run(model, [x, flag])[0][0, 0] for flag in (True, False)] == [1, x[0, 0]]
