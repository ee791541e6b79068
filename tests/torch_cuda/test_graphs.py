"""What a CUDA graph serves, what becomes of its memory, and the check of its first replay."""

import gc

import numpy as np
import pytest
import torch

from mindrt import operators as op
from mindrt.backend import constant, dims, dtypes
from mindrt_torch_cuda import graphs
from mindrt_torch_cuda.capturing import Capturer
from mindrt_torch_cuda.tensors import agree
from tests.torch_cuda.double import BrokenRule, Graph
from tests.torch_cuda.graphs import BATCH, LENGTH, assert_close, build, draw, plain, run
from tests.torch_cuda.test_cuda import chain, chained, load


def layers():
    def function(x):
        weight = constant(np.random.default_rng(0).standard_normal((8, 8)) / 3, dtypes.FLOAT32)
        return op.tanh(op.matmul(op.tanh(op.matmul(x, weight)), weight))

    return build(function, (LENGTH, 8))


def check(model, graph, *bindings, tolerance=1e-5):
    reference = plain(graph)
    for seed, sizes in enumerate(bindings):
        feeds = draw(graph, sizes, seed)
        assert_close(run(model, feeds), run(reference, feeds), tolerance)


def check_layers(model, *lengths):
    check(model, layers(), *({LENGTH: length} for length in lengths))


def spoil_captures(patches):
    def capture_a_wait(cache, work, capture=graphs.GraphCache.capture):
        return capture(cache, lambda: torch.cuda.current_stream().synchronize())

    patches.setattr(graphs.GraphCache, "capture", capture_a_wait)


def test_a_kernel_of_torch_fixes_only_its_own_sizes(cuda):
    graph = build(lambda x, y: op.add(op.expand_dims(chain(x), 1), y), (BATCH,), (LENGTH,))
    model = load(graph, triton=True)
    check(model, graph, *({BATCH: batch, LENGTH: length} for batch in (9, 10) for length in (17, 20, 31)))
    assert "2 captured, each for a range of shapes at one batch" in model.explain()


def test_few_rows_are_rounded_further_than_many(double):
    double.computes = False
    model = load(layers(), triton=True)
    for length in (65, 100, 128, 129, 160, 161, 192):
        run(model, [np.zeros((length, 8), np.float32)])
    assert (model.stats().captures, double.counts["replays"]) == (3, 4)


def test_the_difference_of_two_sizes_keeps_its_room(cuda):
    def new_rows(past, total):
        rows = op.cast(op.iota(size=dims.maximum(LENGTH - BATCH, 0)), past.dtype)
        return [op.softmax(rows, axes=(0,)), op.tanh(past), op.reduce_sum(total, axes=(0,)), op.flip(total, 0)]

    graph = build(new_rows, (BATCH,), (LENGTH,))
    model = load(graph, triton=True)
    check(model, graph, *({BATCH: past, LENGTH: past + 1} for past in (20, 21, 22)))
    assert model.stats().captures == 1


def test_the_workspace_of_cublas_outlives_each_pool(cuda):
    first, second = load(layers()), load(layers())
    check_layers(first, 3, 3)
    check_layers(second, 3, 3)
    first.trim()
    check_layers(second, 3)
    # torch.compile has Torch forget the workspaces around each of its own captures.
    torch._C._cuda_clearCublasWorkspaces()
    first.trim()
    check_layers(second, 3)
    check_layers(first, 3, 3)
    assert (first.stats().captures, second.stats().captures) == (2, 1)


def test_the_double_frees_a_workspace_with_the_pool_that_it_lies_in(double, monkeypatch):
    monkeypatch.setattr(Capturer, "_place_workspaces", lambda capturer: None)
    model = load(layers())
    check_layers(model, 3, 3)
    model.trim()
    with pytest.raises(BrokenRule, match="workspace that has been freed"):
        check_layers(model, 3)


def test_other_stretches_capture_after_one_has_failed(cuda, monkeypatch):
    graph = build(lambda x: chain(op.take(x, op.nonzero(op.less(-2, chain(x))), axis=0)), (LENGTH,))
    model = load(graph)
    check(model, graph, {LENGTH: 3}, {LENGTH: 3}, {LENGTH: 2**15})
    assert model.stats().captures == 2
    with monkeypatch.context() as patches:
        original = graphs.GraphCache.capture
        spoil_captures(patches)
        spoiled, ways = graphs.GraphCache.capture, iter([True, False])
        patches.setattr(graphs.GraphCache, "capture", lambda *given: (spoiled if next(ways) else original)(*given))
        check(model, graph, {LENGTH: 4}, {LENGTH: 4})
    assert model.stats().captures == 3
    assert "runs uncaptured: a capture failed with" in model.explain()
    model.trim()
    del model
    gc.collect()
    x = np.ones((2, 2**14), np.float32)  # through pinned memory
    assert_close(run(load(build(chain, (2, LENGTH))), [x]), [chained(x)])


def test_the_double_goes_on_recording_pinned_memory_after_a_failed_capture(double):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin((0, 0), "relaxed")
        graph.invalid = True
        with pytest.raises(RuntimeError):
            graph.capture_end()
        with pytest.raises(BrokenRule, match="still being recorded"):
            torch.cuda.CUDAGraph().capture_begin((0, 0), "relaxed")
    del graph
    gc.collect()
    with pytest.raises(BrokenRule, match="asked a dead graph"):
        torch.empty(1, pin_memory=True)


def test_a_capture_that_finds_no_memory_leaves_its_shape_uncaptured(cuda, monkeypatch):
    def run_out(cache, work, capture=graphs.GraphCache.capture):
        return capture(cache, lambda: (work(), torch.empty(2**50, device="cuda")))

    model = load(layers())
    with monkeypatch.context() as patches:
        patches.setattr(graphs.GraphCache, "capture", run_out)
        check_layers(model, 3, 3)
    check_layers(model, 3, 4, 4, 4)
    assert "1 captured, each for one shape; a capture failed for lack of memory" in model.explain()


def test_a_graph_whose_first_replay_differs_is_dropped(double, monkeypatch):
    def lose_a_launch(graph, replay=Graph.replay):
        graph.launches.pop()
        replay(graph)

    model = load(layers())
    with monkeypatch.context() as patches:
        patches.setattr(Graph, "replay", lose_a_launch)
        check_layers(model, 3, 3, 3, 3)
    assert (double.counts["replays"], model.stats().captures) == (1, 0)
    assert "a graph was dropped, since its first replay differed from the uncaptured result" in model.explain()
    check_layers(model, 4, 4, 4)
    assert (double.counts["replays"], model.stats().captures) == (3, 1)


@pytest.mark.parametrize(
    ("found", "expected", "verdict"),
    [
        ([100.05, 0.05, np.nan, -np.inf], [100.0, 0.0, np.nan, -np.inf], True),
        ([100.0, 0.2, np.inf], [100.0, 0.0, np.inf], False),
        ([1.0, np.nan], [1.0, 1.0], False),
        ([1.0, 1.0], [1.0, np.nan], False),
        ([np.inf], [-np.inf], False),
        ([10**6 + 1], [10**6], False),
        ([], [], True),
    ],
)
def test_what_counts_as_the_same_result(found, expected, verdict):
    assert agree([torch.tensor(found)], [torch.tensor(expected)], 1e-3) is verdict
