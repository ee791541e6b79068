"""A few long rows, and a decoding step's attention, are split among enough programs to fill a GPU."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.backend import Sizes, ValueType, dtypes
from tests.torch_cuda.graphs import BATCH, LENGTH, assert_close, build, draw, kernels, plain, run
from tests.torch_cuda.test_cuda import load
from tests.torch_cuda.test_graphs import check
from tests.torch_cuda.test_triton import PAST, attention


def total(x):
    return op.reduce_sum(x, axes=(0, 1))


def softmax(x):
    return op.softmax(x, axes=(1,))


def grids_of(double, graph, sizes=()):
    double.computes = False
    arrays = [np.zeros(Sizes(sizes).of(value.shape), value.dtype) for value in graph.inputs]
    run(load(graph, triton=True), arrays)
    return double.grids


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(
    ("function", "shape", "grids"),
    [
        (total, (4096, 4096), [1024, 1]),
        (softmax, (1, 151_936), [149, 149, 149]),
        (lambda x: op.reduce_max(x, axes=(0,)), (4096, 64), [64, 2]),
    ],
)
def test_a_few_long_rows_take_many_programs(double, function, shape, grids, is_symbolic):
    graph = build(function, (BATCH, LENGTH) if is_symbolic else shape)
    assert grids_of(double, graph, {BATCH: shape[0], LENGTH: shape[1]}) == grids


@pytest.mark.parametrize("shape", [(1, 3000), (2200, 4000)])
def test_short_rows_and_many_rows_take_one_launch(double, shape):
    assert len(grids_of(double, build(softmax, (BATCH, LENGTH)), {BATCH: shape[0], LENGTH: shape[1]})) == 1


def test_a_decoding_step_splits_its_keys(double):
    types = [ValueType(dtypes.FLOAT16, shape) for shape in [(1, 32, LENGTH, 128), *[(1, 8, PAST, 128)] * 2]]
    graph = build(lambda *inputs: op.attention(*inputs, scale=0.1), *types)
    assert grids_of(double, graph, {LENGTH: 1, PAST: 2048}) == [32 * 32, 32]


SPLIT = {
    "sum": (total, (2, LENGTH)),
    "softmax": (softmax, (BATCH, LENGTH)),
    "layer norm": (lambda x, w: op.layer_norm(x, w, w, axes=(1,), epsilon=1e-5), (BATCH, LENGTH), (LENGTH,)),
    "extremes": (lambda x: [op.reduce_max(x, axes=(1,)), op.reduce_min(x, axes=(1,))], (BATCH, LENGTH)),
    "integers": (total, ValueType(dtypes.INT8, (1, LENGTH))),
    "all": (lambda x: op.reduce_min(x, axes=(1,)), ValueType(dtypes.BOOL, (BATCH, LENGTH))),
}


@pytest.mark.parametrize("name", SPLIT)
def test_split_rows_give_the_same_values(generating, name):
    graph = build(*SPLIT[name])
    model, reference = mindrt.load(graph, **generating), plain(graph)
    (kernel,) = kernels(model)
    sizes = {BATCH: 2, LENGTH: 3100}
    assert Sizes(sizes)[kernel.methods[0].when] and len(kernel.methods[0].stages) > 1
    feeds = draw(graph, sizes)
    if name in ("softmax", "extremes"):
        feeds[0][0, :2048] = -np.inf  # two whole parts
        feeds[0][1, -1] = np.nan
    assert_close(run(model, feeds), run(reference, feeds), 1e-4)


def test_long_columns_are_split_too(generating):
    graph = build(lambda x: op.reduce_sum(x, axes=(0,)), (LENGTH, 33))
    check(mindrt.load(graph, **generating), graph, {LENGTH: 400}, tolerance=1e-4)


def test_a_split_row_reports_a_bad_index(generating):
    def gathered_sum(table, indices):
        return op.reduce_sum(op.take(table, indices, axis=0), axes=(0,))

    model = mindrt.load(build(gathered_sum, (3,), ValueType(dtypes.INT64, (LENGTH,))), **generating)
    table, indices = np.arange(3, dtype=np.float32), np.arange(3100) % 3
    assert run(model, [table, indices]) == [indices.sum()]
    indices[-1] = 3
    with pytest.raises(mindrt.InputError, match="index 3 is out of range"):
        run(model, [table, indices])


def test_one_graph_serves_rows_of_several_counts_of_parts(cuda):
    graph = build(lambda x: [total(x), *(op.reduce_max(op.add(x, step), axes=(1,)) for step in (1, 2, 3))], (1, LENGTH))
    model = load(graph, triton=True)
    check(model, graph, *({LENGTH: length} for length in (2050, 2051, 4096)), tolerance=1e-4)
    assert "1 captured" in model.explain()


def test_keys_beyond_the_most_parts_are_taken_in_turns(generating):
    types = [(1, 1, 1, 256), *[(1, 1, PAST, 256)] * 2]
    graph = build(lambda *inputs: op.attention(*inputs, scale=0.1), *types)
    check(mindrt.load(graph, **generating), graph, {PAST: 16 * 33 + 1})


def test_without_tensor_cores_only_a_decoding_step_is_generated(double):
    double.properties.major, double.properties.minor = 7, 5
    graph = attention(dtypes.FLOAT16, ValueType(dtypes.BOOL, (LENGTH, PAST)), causal_offset=3, zero_masked_rows=True)
    model = load(graph, triton=True)
    check(model, graph, {BATCH: 2, LENGTH: 9, PAST: 11}, {BATCH: 0, LENGTH: 9, PAST: 0}, tolerance=2e-3)
    assert not double.grids
    check(model, graph, {BATCH: 1, LENGTH: 1, PAST: 11}, tolerance=2e-3)
    assert double.grids == [4, 4]
    assert "for many queries, Torch's fused attention" in model.explain()
