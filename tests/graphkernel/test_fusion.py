"""Which nodes share a kernel, and that sharing changes no result."""

import cProfile
from dataclasses import replace

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.backend import Declined, FusionSupport, Symbol, ValueType, constant, dtypes
from mindrt_graphkernel.fusion import groups
from tests.graphkernel.harness import (
    OPERATORS,
    SUPPORT,
    AnyDevice,
    assert_same,
    build,
    counts,
    draw,
    fused,
    kernels,
    rewritten,
)
from tests.graphkernel.interpreter import run_graph
from tests.graphkernel.random_graphs import BINDINGS, random_graph

B, N = Symbol("batch"), Symbol("length")
ROW = (B, N, 4)
SAME = {"strides": (1,), "dilations": (1,), "before": (1,), "after": (1,)}


def weights(*shape):
    return constant(np.random.default_rng(shape).standard_normal(shape), dtypes.FLOAT32)


def linear(x, width=4):
    return op.add(op.matmul(x, weights(x.shape[-1], width)), weights(width))


def norm(x):
    return op.layer_norm(x, weights(4), weights(4), axes=(2,), epsilon=0.1)


def heads(x):
    return op.transpose(op.reshape(x, shape=(B, N, 2, 2)), permutation=(0, 2, 1, 3))


def self_attention(x):
    result = op.attention(*map(heads, op.split(linear(x, 12), 2, (4, 4, 4))), scale=0.5)
    return linear(op.reshape(op.transpose(result, permutation=(0, 2, 1, 3)), shape=ROW))


def convolve(x):
    return op.convolution(x, weights(4, 4, 3), **SAME)


def kernels_of(function, *types, device=None):
    graph = build(function, *types)
    result = fused(build(function, *types), device)
    assert_same(graph, result, draw(graph, {B: 2, N: 3}))
    return kernels(result)


GROUPS = {
    "a chain": (lambda x: op.tanh(op.add(op.exp(x), x)), ["exp add tanh"]),
    "two branches": (lambda x: op.add(op.exp(x), op.tanh(x)), ["exp tanh add"]),
    "an epilogue": (lambda x: op.add(op.gelu(linear(x)), op.tanh(x)), ["matmul add gelu tanh add"]),
    "nothing before a product": (lambda x: linear(op.exp(x)), ["exp", "matmul add"]),
    "one anchor a kernel": (
        lambda x: op.multiply(op.tanh(linear(x, 3)), op.matmul(op.flip(x, 2), weights(4, 3))),
        ["matmul add tanh", "matmul multiply"],
    ),
    "a residual and its norm": (lambda x: (norm(op.add(x, op.exp(x))), op.add(x, op.exp(x))), ["exp add layer_norm"]),
    "a norm after a product": (lambda x: norm(op.add(linear(x), x)), ["matmul add add", "layer_norm"]),
    "twin reductions": (
        lambda x: (op.reduce_min(x, axes=(2,)), op.reduce_max(x, axes=(2,))),
        ["reduce_min reduce_max"],
    ),
    "rows and columns": (lambda x: op.softmax(op.softmax(x, axes=(2,)), axes=(1,)), ["softmax", "softmax"]),
    "no transposition around attention": (self_attention, ["matmul add", "attention", "matmul add"]),
    "cheap work is repeated": (lambda x: op.add(x, op.negative(op.narrow(x, 2, 0, 1))), ["negative add"]),
    "dear work is not": (lambda x: op.add(x, op.exp(op.narrow(x, 2, 0, 1))), ["exp", "add"]),
    "parts are computed in place": (
        lambda x: op.concat(op.exp(x), op.concat(x, op.tanh(x), axis=2), axis=2),
        ["exp tanh concat concat"],
    ),
    "products write their parts": (
        lambda x: op.concat(op.relu(linear(x)), x, linear(op.flip(x, 1), 3), axis=2),
        ["matmul add maximum matmul add concat"],
    ),
    "padding": (lambda x: op.pad(op.exp(x), 0.0, before=(0, 1, 0), after=(0, 0, 2)), ["exp pad"]),
    "a lookup": (
        lambda x: norm(op.add(op.take(weights(2, 4), op.cast(op.less(op.pick(x, 2, 0), 0), dtypes.INT64), axis=0), x)),
        ["less convert take add layer_norm"],
    ),
    "a diamond through a node that cannot fuse": (
        lambda x: op.add(op.exp(x), op.cumulative_sum(op.exp(x), axis=1)),
        ["exp", "cumulative_sum", "add"],
    ),
    "a diamond through a product": (lambda x: op.add(linear(op.exp(x)), op.exp(x)), ["exp", "matmul add add"]),
    "a result is written in its last shape": (lambda x: op.reshape(op.exp(x), shape=(B * N, 4)), ["exp"]),
    "a second shape shares its bytes": (lambda x: (op.exp(x), op.reshape(op.exp(x), shape=(B * N, 4))), ["exp", ""]),
    "a square is not written": (
        lambda x: op.divide(linear(x), op.reduce_sum(op.multiply(linear(x), linear(x)), axes=(2,))),
        ["matmul add", "multiply reduce_sum divide"],
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_groups(name):
    function, expected = GROUPS[name]
    assert kernels_of(function, ROW) == expected


def test_two_diamonds_that_cross_stay_acyclic():
    def crossing(x):
        a, b = op.exp(x), op.tanh(x)
        return op.add(a, op.cumulative_sum(b, axis=1)), op.add(b, op.cumulative_sum(a, axis=1))

    assert sum(kernel == "cumulative_sum" for kernel in kernels_of(crossing, ROW)) == 2


def test_no_node_moves_above_the_one_that_binds_its_size():
    def counted(x):
        early = op.exp(x)
        (count,) = op.nonzero(op.reshape(x, shape=(B * N * 4,))).shape
        return op.add(early, op.scalar_of(count, x.dtype))

    assert kernels(fused(build(counted, ROW)))[-2:] == ["nonzero", "exp sizes convert add"]


def test_a_convolutional_network_changes_layout_only_at_its_start():
    def network(x):
        y = op.relu(convolve(x))
        across = op.matrix_transpose(norm(op.matrix_transpose(op.add(convolve(y), y))))
        return op.tanh(convolve(across))

    expected = ["", "convolution maximum", "convolution add", "layer_norm", "convolution tanh"]
    assert kernels_of(network, (B, 4, N)) == expected


def test_a_narrow_value_is_widened_by_each_reader():
    def mixed(x):
        wide = op.cast(op.cast(op.exp(x), dtypes.FLOAT16), dtypes.FLOAT32)
        return op.add(wide, op.cumulative_sum(x, axis=1)), op.softmax(op.flip(wide, 1), axes=(1,))

    first, *_ = (node for node in fused(build(mixed, ROW)).nodes if node.operator is op.fused)
    assert dtypes.FLOAT16 in [value.dtype for value in first.outputs]


def test_an_opaque_composite_is_expanded_and_fused():
    def resized(x):
        positions, taps = constant([[0, 1], [1, 3], [2, 2]]), constant(np.full((3, 2), 0.5), x.dtype)
        return op.tanh(op.resample(x, positions, taps, axis=2))

    assert kernels_of(resized, ROW) == ["take multiply take multiply add tanh"]


def test_a_backend_may_take_only_a_bias():
    device = AnyDevice(replace(SUPPORT, bias_anchors={op.matmul}))
    assert kernels_of(lambda x: norm(op.add(linear(x), x)), ROW, device=device) == ["matmul add", "add layer_norm"]


def test_a_backend_may_take_no_epilogue():
    device = AnyDevice(replace(SUPPORT, bare_anchors={op.matmul}))
    assert kernels_of(lambda x: op.tanh(linear(op.flip(x, 2))), ROW, device=device) == ["matmul", "add tanh"]


def test_a_declined_group_is_split_at_the_longest_run_that_fits(caplog):
    caplog.set_level("DEBUG", "mindrt.fusion")

    def declines(node):
        return Declined("no") if node.bodies and {"matmul", "tanh"} <= set(counts(node.bodies["body"])) else None

    found = kernels_of(lambda x: op.exp(op.tanh(op.negative(linear(x)))), ROW, device=AnyDevice(declines=declines))
    assert found == ["matmul add negative", "tanh exp"]
    assert caplog.messages[0] == "any (imaginary) cannot fuse fused: no"


def test_an_anchor_that_declines_strides_gets_a_copy_and_keeps_its_epilogue():
    def declines(node):
        return (
            Declined("no") if node.bodies and {"matmul", "strided_slice"} <= set(counts(node.bodies["body"])) else None
        )

    found = kernels_of(lambda x: op.tanh(linear(op.flip(x, 2))), ROW, device=AnyDevice(declines=declines))
    assert found == ["", "matmul add tanh"]


def test_a_product_of_one_number():
    assert kernels_of(lambda x: op.tanh(op.matmul(x, op.full((4, 2), 3, x.dtype))), ROW) == ["matmul tanh"]


def chain(length):
    def function(x):
        for index in range(length):
            x = (op.gelu if index % 3 else op.matrix_transpose)(x)
        return x

    return build(function, (B, N))


def test_a_long_chain_fuses_in_bounded_groups_that_are_lowered_once(monkeypatch):
    lowered = []
    monkeypatch.setattr(groups, "lower", lambda *arguments, lower=groups.lower: lowered.append(1) or lower(*arguments))
    result = fused(chain(3000))
    assert 100 < len(result.nodes) < 300
    assert all(len(node.bodies["body"].nodes) <= SUPPORT.most_nodes for node in result.nodes if node.bodies)
    assert len(lowered) < 6


def fan(width):
    return build(lambda x: [op.add(op.exp(x), index) for index in range(width)], (B, N))


def views(length):
    def function(x):
        results = []
        for _ in range(length):
            x = op.flip(op.matrix_transpose(x), 0)
            results.append(op.exp(x))
        return op.concat(*results, axis=0)

    return build(function, (N, N))


def ladder(length):
    def function(x):
        y = x
        for _ in range(length):
            x, y = op.add(op.cumulative_sum(x, axis=0), y), op.multiply(x, y)
        return x, y

    return build(function, (B, N))


@pytest.mark.parametrize("make", [chain, fan, views, ladder])
def test_ten_times_the_nodes_take_about_ten_times_the_calls(make):
    def calls(graph):
        with cProfile.Profile() as profile:
            fused(rewritten(graph))
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(make(400)) < 15 * calls(make(40))


def test_nothing_is_fused_without_fuse():
    assert kernels(fused(build(lambda x: op.tanh(op.exp(x)), ROW), fuse=False)) == ["exp", "tanh"]


def test_a_whole_graph_backend_gets_groups_before_selection():
    def function(x):
        y = op.exp(linear(x))
        return op.add(op.tanh(op.cumulative_sum(y, axis=1)), y), op.negative(op.absolute(x))

    support = FusionSupport(OPERATORS - {op.cumulative_sum}, most_nodes=1000, whole_graphs=True)
    graph = build(function, ROW)
    result = rewritten(graph, AnyDevice(support))
    assert kernels(result) == ["matmul add exp absolute negative", "cumulative_sum", "tanh add"]
    assert not any(node.info or node.attributes.get("loops") for node in result.nodes)
    assert_same(graph, result, draw(graph, {B: 2, N: 3}))


def check_random_graph(seed):
    random = np.random.default_rng(seed)
    whole = FusionSupport({o for o in sorted(OPERATORS, key=str) if random.random() < 0.8}, whole_graphs=True)
    picky = lambda node: Declined("no") if random.random() < 0.3 else None  # noqa: E731
    result = [
        lambda graph: fused(rewritten(graph)),
        lambda graph: fused(graph, AnyDevice(random=random)),
        lambda graph: fused(graph, AnyDevice(random=random, declines=picky)),
        lambda graph: fused(graph) if seed % 8 == 3 else rewritten(graph, AnyDevice(whole)),
    ][seed % 4](random_graph(seed))
    graph = random_graph(seed)
    for index, sizes in enumerate(BINDINGS):
        assert_same(graph, result, draw(graph, sizes, seed, special=index == 1), 2e-4)


@pytest.mark.parametrize("seed", range(200))
def test_fusing_a_random_graph_changes_no_result(seed):
    check_random_graph(seed)


@pytest.mark.slow
def test_many_more_random_graphs():
    for seed in range(200, 3000):
        check_random_graph(seed)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 150))])
def test_a_random_graph_on_the_cpu(seed):
    graph, model = random_graph(seed), mindrt.load(random_graph(seed))
    for sizes in BINDINGS:
        arrays = draw(graph, sizes, seed)
        results = model.run(dict(zip(model.inputs, arrays, strict=True)))
        for found, expected in zip(results.values(), run_graph(graph, arrays), strict=True):
            np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-4)


def test_an_error_inside_a_fused_kernel_names_the_original_node():
    def lookups(ids):
        total = 0.0
        for name, size in (("words", 9), ("types", 3)):
            with mindrt.backend.at(mindrt.backend.Origin("Gather", name)):
                total = op.add(op.take(weights(size, 4), ids, axis=0), total)
        return total

    model = mindrt.load(build(lookups, ValueType(dtypes.INT64, (N,))))
    (name,) = model.inputs
    with pytest.raises(mindrt.InputError, match=r"Gather node 'types'.*index 5") as failure:
        model.run({name: np.array([1, 5])})
    assert "words" not in str(failure.value)


def test_the_branches_of_an_inception_block_write_its_result_on_the_cpu():
    def block(x):
        def branch(window):
            padding = {"before": (window // 2,) * 2, "after": (window // 2,) * 2}
            geometry = {"strides": (1, 1), "dilations": (1, 1), **padding}
            return op.relu(op.convolution(x, weights(8 * window, 16, window, window), **geometry))

        return op.concat(branch(1), branch(3), x, axis=1)

    graph, model = build(block, (B, 16, N, 9)), mindrt.load(build(block, (B, 16, N, 9)))
    assert "convolution maximum convolution maximum concat" in kernels(model._main.build.built.graph)
    (x,) = draw(graph, {B: 2, N: 7})
    (found,) = model.run(dict.fromkeys(model.inputs, x)).values()
    np.testing.assert_allclose(found, run_graph(graph, [x])[0], atol=2e-4)
