"""Single nodes and small groups as loop nests."""

import numpy as np
import pytest

from mindrt import operators as op
from mindrt.backend import (
    Declined,
    FusionSupport,
    KernelError,
    KernelInfo,
    Layout,
    Node,
    Origin,
    Sizes,
    Symbol,
    ValueType,
    at,
    dtypes,
    loops,
    loops_of,
    lower,
)
from tests.graphkernel.harness import SUPPORT, AnyDevice, build, draw, selected
from tests.graphkernel.interpreter import run_graph, run_loops
from tests.graphkernel.random_graphs import BINDINGS, random_graph

B, N = Symbol("batch"), Symbol("length")


def nests_of(function, *types, support=SUPPORT, info=None):
    """The loops of a whole graph, checked against the graph."""
    graph = build(function, *types)
    node = Node(op.fused, graph.inputs, {}, graph.outputs)
    node.info = info or KernelInfo.plain(node, "any")
    nests = lower(graph.inputs, graph.outputs, node.info, support)
    for sizes in () if isinstance(nests, Declined) else ({B: 2, N: 3}, {B: 1, N: 1}, {B: 0, N: 2}, {B: 2, N: 0}):
        arrays = draw(graph, sizes)
        for found, expected in zip(run_loops(nests, node, arrays, Sizes(sizes)), run_graph(graph, arrays), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-3 if found.itemsize == 2 else 1e-5, atol=1e-6)
    return nests


@pytest.mark.parametrize("seed", range(25))
def test_each_node_of_a_random_graph_in_random_layouts(seed):
    random = np.random.default_rng(seed)
    sizes = Sizes(BINDINGS[seed % len(BINDINGS)])
    for node in selected(random_graph(seed), AnyDevice(random=random)).nodes:
        nests = loops_of(node, SUPPORT)
        if isinstance(nests, Declined):
            assert node.operator is op.reshape or any(0 in value.shape for value in (*node.inputs, *node.outputs))
            continue
        graph = build(
            lambda *inputs, node=node: node.operator(*inputs, **node.attributes), *(x.type for x in node.inputs)
        )
        drawn = dict(zip(node.inputs, draw(graph, sizes), strict=True))
        arrays = [drawn[x] if x.constant is None else x.constant for x in node.inputs]
        np.testing.assert_allclose(run_loops(nests, node, arrays, sizes), run_graph(graph, arrays, sizes), 1e-4, 1e-5)


def test_a_nest_prints():
    (nest,) = nests_of(lambda x, bias: op.relu(op.add(x, bias)), (B, N, 4), (4,))
    assert str(nest).splitlines() == [
        "for i0 < batch*length, i1 < 4:",
        "  %0: float32 = input0[i0*(4) + i1]",
        "  %1: float32 = input1[i1]",
        "  %2: float32 = add(%0, %1)",
        "  %3: float32 = 0.0",
        "  %4: float32 = maximum(%2, %3)",
        "  output0[i0*(4) + i1] = %4",
    ]


def test_loops_follow_the_layout():
    last = Layout.channels_last(4)
    info = KernelInfo("any", (last, Layout()), (last,))
    (nest,) = nests_of(op.add, (B, 5, N, 3), (5, 1, 1), info=info)
    assert nest.extents == (B * N * 3, 5)


def test_a_size_that_may_broadcast_has_a_stride_chosen_at_run_time():
    graph = build(op.add, (B,), (N,))
    (node,) = graph.nodes
    nests = loops_of(node, SUPPORT)
    for x, y in (([1], [1, 2]), ([1, 2], [1]), ([1, 2], [3, 4])):
        arrays = [np.array(x, np.float32), np.array(y, np.float32)]
        assert run_loops(nests, node, arrays, Sizes({B: len(x), N: len(y)}))[0].tolist() == np.add(x, y).tolist()


def test_a_loop_is_divided_to_follow_a_reshape():
    def group_norm(x, scale):
        return op.multiply(op.reshape(op.softmax(op.reshape(x, shape=(B, 2, 3 * N)), axes=(2,)), shape=x.shape), scale)

    (nest,) = nests_of(group_norm, (B, 6, N), (6, 1))
    assert (nest.extents, nest.reduced) == ((B, 2, 3, N), 2)


def test_a_batch_joins_the_rows_of_a_product_only_where_strides_allow():
    (nest,) = nests_of(lambda x, w, bias: op.add(op.matmul(x, w), bias), (B, N, 4), (4, 5), (5,))
    assert nest.extents == (B * N, 5)
    (nest,) = nests_of(lambda x, w, table: op.add(op.matmul(x, w), table), (B, N, 4), (4, 5), (N, 5))
    assert nest.extents == (B, N, 5)
    (nest,) = nests_of(op.matmul, (B, 1, 4), (B, 4, 5))
    assert nest.extents == (B, 1, 5)


def test_sixteen_bits_are_summed_in_thirty_two():
    (nest,) = nests_of(lambda x: op.reduce_sum(x, axes=(1,)), ValueType(dtypes.FLOAT16, (B, N)))
    assert [step.dtype for step in nest.steps if isinstance(step, loops.Reduce)] == [dtypes.FLOAT32]


def test_a_tensor_of_sizes():
    nests = nests_of(lambda x: op.sizes(elements=(B, 7, N + 1, B), shape=(2, 2), dtype=dtypes.INT32), (B, N))
    assert not isinstance(nests, Declined)


def test_nests_that_differ_only_in_origins_are_equal_and_errors_name_their_own():
    def lookup(name):
        def take(table, ids):
            with at(Origin("Gather", name)):
                return op.take(table, ids, axis=0)

        (node,) = build(take, (3, 2), ValueType(dtypes.INT64, (N,))).nodes
        return node, loops_of(node, SUPPORT)

    (_, first), (node, second) = lookup("words"), lookup("positions")
    assert first == second
    with pytest.raises(KernelError, match="index 3 is out of range") as failure:
        run_loops(second, node, [np.zeros((3, 2), np.float32), np.array([-3, 3])], Sizes({N: 2}))
    assert failure.value.origins == (Origin("Gather", "positions"),)


def test_zeros_of_either_sign_stay_apart():
    (nest,) = nests_of(lambda x: op.multiply(op.maximum(x, 0.0), -0.0), (B,))
    assert sum(isinstance(step, loops.Scalar) for step in nest.steps) == 2


@pytest.mark.parametrize(
    ("function", "support", "reason"),
    [
        (op.exp, FusionSupport(), "have no exp"),
        (op.exp, FusionSupport({op.exp}, dtypes={dtypes.FLOAT64}), "do not handle float32"),
        (lambda x: op.cumulative_sum(x, axis=0), SUPPORT, "one element at a time"),
        (lambda x: op.matmul(op.exp(x), x), SUPPORT, "not an input"),
        (lambda x: op.reduce_sum(op.matmul(x, x), axes=(1,)), SUPPORT, "another position"),
        (lambda x: op.add(op.reduce_sum(x, axes=(0,)), op.reduce_sum(x, axes=(1,))), SUPPORT, "again for each element"),
        (lambda x: op.concat(x, op.narrow(x, 0, 0, 1), axis=0), FusionSupport(most_nests=1), "2 loop nests"),
    ],
)
def test_what_cannot_be_lowered_is_declined_with_its_reason(function, support, reason):
    assert reason in nests_of(function, (N, N), support=support).reason
