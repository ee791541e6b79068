"""Streams, graphs, feeds and faults on the device `cuda`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mindrt
from mindrt import operators as op
from mindrt.backend import ValueType, constant, dims, dtypes
from mindrt_torch_cuda import graphs
from mindrt_torch_cuda.capacity import round_up
from mindrt_torch_cuda.triton_kernels import compiler
from tests.graphkernel.random_graphs import LENGTH as RANDOM_LENGTH
from tests.graphkernel.random_graphs import MAYBE, ROWS, random_graph
from tests.torch_cuda.graphs import (
    BATCH,
    LENGTH,
    WORDS,
    assert_close,
    build,
    draw,
    encoder,
    kernels,
    plain,
    residual_network,
    run,
    sentences,
)

both_ways = pytest.mark.parametrize("triton", [True, False], ids=["triton", "torch"])


def load(graph, triton=False, graphs=64, **options):
    return mindrt.load(
        graph, device="cuda", fallback=False, device_options={"triton": triton, "graphs": graphs}, **options
    )


def check_encoder(model, shapes):
    reference = plain(encoder())
    for seed, shape in enumerate(shapes):
        feeds = sentences(*shape, seed)
        assert_close(run(model, feeds), run(reference, feeds), 1e-4)


def chain(x):
    return op.tanh(op.cumulative_sum(op.sin(op.cumulative_sum(x, axis=0)), axis=0))


def chained(x):
    return np.tanh(np.cumsum(np.sin(np.cumsum(x, 0)), 0))


def test_one_graph_serves_a_range_of_lengths(cuda):
    model = load(encoder(), triton=True)
    compiles = model.stats().compiles
    check_encoder(model, [(2, 17), (2, 20), (2, 18), (2, 19), (2, 17)])
    assert (model.stats().captures, model.stats().compiles) == (1, compiles)
    assert "1 captured, each for a range of shapes" in model.explain()


def test_without_triton_each_repeated_shape_has_its_own_graph(cuda):
    model = load(encoder())
    check_encoder(model, [(2, 17), (2, 20), (1, 3)])
    assert model.stats().captures == 0
    check_encoder(model, [(2, 17), (2, 20), (2, 17), (2, 20)])
    assert model.stats().captures == 2
    assert model.stats().bytes_held > 0
    model.trim()
    assert model.stats().bytes_held == 0
    check_encoder(model, [(2, 17)] * 2)


def test_a_replayed_run_waits_for_the_device_only_at_its_outputs(double):
    model = load(encoder())
    check_encoder(model, [(1, 5)] * 2)
    double.counts.clear()
    run(model, sentences(1, 5))
    # Two uploads, two copies in, one copy out; then the wait for the run, and the download's own.
    assert +double.counts == {"launches": 5, "replays": 1, "waits": 2, "downloads": 1}


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 40))])
def test_random_graphs_agree_under_sizes_that_share_a_graph(cuda, seed):
    graph = random_graph(seed)
    model, reference = load(random_graph(seed), triton=True), plain(random_graph(seed))
    for rows, length, maybe in [(1, 9, 9), (1, 9, 9), (1, 10, 10), (2, 0, 1), (2, 0, 1), (1, 9, 1)]:
        feeds = draw(graph, {ROWS: rows, RANDOM_LENGTH: length, MAYBE: maybe}, seed=length + maybe)
        assert_close(run(model, feeds), run(reference, feeds), 1e-4)


def test_a_size_that_shrinks_as_its_symbol_grows_is_not_rounded(cuda):
    def rest_of_table(x):
        rest = op.cast(op.iota(size=dims.maximum(40 - LENGTH, 0)), x.dtype)
        return [op.softmax(rest, axes=(0,)), op.reduce_sum(x, axes=(0,)), op.reduce_max(x, axes=(1,)), op.flip(x, 0)]

    graph = build(rest_of_table, (LENGTH, 3))
    model, reference = load(graph, triton=True), plain(graph)
    for length in (17, 17, 18, 17):
        feeds = draw(graph, {LENGTH: length})
        assert_close(run(model, feeds), run(reference, feeds))
    assert model.stats().captures == 1


def test_sizes_are_rounded_up_by_at_most_a_quarter():
    assert [round_up(size) for size in (-3, 0, 1, 7, 9, 128, 129, 449)] == [-3, 0, 1, 7, 10, 128, 160, 512]
    assert all(size <= round_up(size) < 1.25 * size for size in range(1, 5000))


def test_results_are_the_callers_own(cuda):
    model, inputs = load(build(chain, (LENGTH,))), [np.full(4, seed, np.float32) for seed in range(5)]
    results = [run(model, [x], to_host=False)[0] for x in inputs]
    assert model.stats().captures == 1
    assert_close([result.numpy() for result in results], map(chained, inputs))


def test_the_cache_of_graphs_is_bounded_and_moves_on(cuda):
    model = load(build(chain, (LENGTH,)), graphs=2)
    for length in (1, 2, 3, 4) * 3:
        run(model, [np.ones(length, np.float32)])
    assert model.stats().captures == 2
    for _ in range(40):
        assert_close(run(model, [np.ones(5, np.float32)]), [chained(np.ones(5, np.float32))])
    assert model.stats().captures == 3
    assert "1 captured" in model.explain()


def test_live_weights_are_read_in_place_until_they_move(cuda):
    model = load(build(lambda x, weight: chain(op.multiply(x, weight)), (LENGTH,), (1,)))
    x, weight = np.arange(3, dtype=np.float32), torch.ones(1, device="cuda")
    for factor in (2, 3, 4):
        weight.fill_(factor)
        assert_close(run(model, [x, weight]), [chained(x * factor)])
    assert model.stats().captures == 1
    others = [torch.full((1,), factor, dtype=torch.float32, device="cuda") for factor in (5, 6, 7)]
    assert_close([run(model, [x, other])[0] for other in others], [chained(x * factor) for factor in (5, 6, 7)])
    assert model.stats().captures == 2


@both_ways
def test_concurrent_runs_share_graphs_and_never_mix(cuda, triton):
    model, reference, start = load(encoder(), triton), plain(encoder()), threading.Barrier(3)

    def serve(thread):
        start.wait()
        for turn in range(3):
            feeds = sentences(1, 9 + (thread + turn) % 2, seed=10 * thread + turn)
            submitted = model.submit(dict(zip(model.inputs, feeds, strict=True)))
            assert_close(run(model, feeds), run(reference, feeds), 1e-4)
            assert_close(submitted.result().values(), run(reference, feeds), 1e-4)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, range(3)))
    assert model.stats().captures == (1 if triton else 2)


@both_ways
@pytest.mark.parametrize("strategy", ["merged", "per-kernel"])
def test_an_index_out_of_range_names_its_node(cuda, triton, strategy):
    model = load(encoder(), triton, strategy=strategy)
    for index in (WORDS, -WORDS - 1, 2**40):  # uncaptured, then captured, then replayed
        tokens, present = sentences(1, 3)
        tokens[0, 2] = index
        with pytest.raises(mindrt.InputError, match=f"'embedding'.*index {index} is out of range.* size {WORDS}"):
            run(model, [tokens, present])
    check_encoder(model, [(1, 3)])


def test_a_long_loop_reports_a_bad_index_and_holds_few_reports(cuda):
    def walk(table, trips):
        def step(trip, going, total):
            return going, op.add(total, op.take(table, trip, axis=0))

        return op.loop(trips, constant(True), [constant(0, dtypes.FLOAT32)], step)

    model, table = load(build(walk, (LENGTH,), ValueType(dtypes.INT64, ()))), np.ones(300, np.float32)
    with pytest.raises(mindrt.InputError, match="index 300 is out of range"):
        run(model, [table, 2**40], timeout=60)
    assert run(model, [table, 300]) == [300]


def test_a_data_dependent_shape_is_read_between_stretches(cuda):
    model = load(build(lambda x: chain(op.take(x, op.nonzero(op.less(0, chain(x))), axis=0)), (LENGTH,)))
    for seed in (0, 1, 0, 0):
        x = np.random.default_rng(seed).standard_normal(9, np.float32)
        assert_close(run(model, [x]), [chained(x[chained(x) > 0])])
    assert model.stats().captures >= 2


def test_running_out_of_memory_leaves_the_model_working(cuda):
    def outer_sum(x):
        return chain(op.reduce_sum(op.exp(op.add(x, op.matrix_transpose(x))), axes=(1,)))

    model = load(build(outer_sum, (LENGTH, 1)))
    for _ in range(2):
        with pytest.raises(mindrt.OutOfMemoryError, match="cuda"):
            run(model, [np.zeros((7_000_000, 1), np.float32)])  # more than any address space
    for _ in range(3):
        assert_close(run(model, [np.zeros((3, 1), np.float32)]), [chained(np.full((3, 1), 3, np.float32))])
    assert "1 captured, each for one shape" in model.explain()


def test_memory_limit_counts_each_tensor(cuda):
    model = load(build(chain, (LENGTH,)), memory_limit=1000)
    with pytest.raises(mindrt.OutOfMemoryError, match="memory_limit"):
        run(model, [np.zeros(200, np.float32)])
    assert_close(run(model, [np.ones(100, np.float32)]), [chained(np.ones(100, np.float32))], 1e-3)


def test_a_failed_capture_runs_uncaptured_and_says_so(cuda, monkeypatch):
    def capture_a_wait(cache, work, capture=graphs.GraphCache.capture):
        # CUDA invalidates a capture in which the host waits for the stream.
        return capture(cache, lambda: torch.cuda.current_stream().synchronize())

    with monkeypatch.context() as patches:
        patches.setattr(graphs.GraphCache, "capture", capture_a_wait)
        model = load(encoder())
        check_encoder(model, [(1, 4)] * 3)
    assert model.stats().captures == 0
    assert "runs uncaptured: a capture failed with" in model.explain()
    assert torch.rand(2, device="cuda").cpu().max() < 1
    other = load(encoder())
    check_encoder(other, [(1, 4)] * 3)
    assert other.stats().captures == 1


def test_kernels_that_do_not_compile_run_through_torch_and_say_so(cuda, monkeypatch):
    def refuse(source, capability):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(compiler, "compile_source", refuse)
    compiler.load_program.cache_clear()
    model = load(encoder(), triton=True)
    check_encoder(model, [(2, 5)] * 3)
    assert "Failed to find C compiler" in model.explain()
    assert all(kernel.name.startswith("torch") for kernel in kernels(model))
    assert model.stats().captures == 1


def test_large_feeds_are_staged_on_a_stream_of_their_own(double):
    model, x = load(build(chain, (2, LENGTH))), np.ones((2**15, 2), np.float32).T
    for _ in range(3):
        assert_close(run(model, [x]), [chained(x)])
    assert double.counts["staged"] == 3


def test_a_cache_stays_on_the_device(cuda):
    model = load(build(lambda past, new: op.concat(op.tanh(past), new, axis=0), (LENGTH, 2), (1, 2)), triton=True)
    past, expected = torch.zeros((0, 2), device="cuda"), np.zeros((0, 2), np.float32)
    for step in range(4):
        new = np.full((1, 2), step, np.float32)
        (past,), expected = run(model, [past, new], to_host=False), np.concatenate([np.tanh(expected), new])
        assert past.device == "cuda"
    assert_close([past.numpy()], [expected])


def test_feeds_are_ordered_after_the_callers_stream(cuda):
    model, side = load(build(chain, (LENGTH,))), torch.cuda.Stream()
    for _ in range(3):
        with torch.cuda.stream(side):
            # On a real GPU these keep the stream busy for long after the run has been queued.
            slow = torch.ones((8192, 8192) if torch.cuda.is_available() else (8, 8), device="cuda")
            x = (slow @ slow)[0, :5] / len(slow)
            assert_close(run(model, [x]), [chained(np.ones(5, np.float32))])
            assert torch.cuda.current_stream() == side


@pytest.mark.parametrize("device", ["torch-cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dlpack_shares_memory_both_ways(device):
    x, seen = torch.arange(6.0, device=device.removeprefix("torch-")), []

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    def doubled(tensor):
        seen.extend((tensor, 2 * tensor))
        return seen[1]

    def function(x):
        results = op.Results((op.Result(x.dtype, x.shape),))
        return op.negative(op.python_call(x, function=doubled, count=1, results=results, on_device=True))

    (result,) = run(mindrt.load(build(function, (6,)), device=device), [Foreign()], to_host=False)
    assert seen[0].data_ptr() == x.data_ptr()
    shared = torch.from_dlpack(result)
    assert shared.device == x.device and torch.equal(shared, -2 * x)
    shared.zero_()
    assert not result.numpy().any()


def test_a_graph_captured_in_inference_mode_replays_outside_it(cuda):
    model = load(encoder())
    with torch.inference_mode():
        check_encoder(model, [(1, 4)] * 2)
    check_encoder(model, [(1, 4)])
    assert "1 captured" in model.explain()


@both_ways
@pytest.mark.parametrize("precision", ["float16", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def test_sixteen_bit_convolutions_stay_channels_last(cuda, triton, precision):
    graph = residual_network()
    model, reference = load(residual_network(), triton, precision=precision), plain(residual_network())
    for seed in range(3):
        feeds = draw(graph, {BATCH: 2, LENGTH: 7}, seed)
        assert_close(run(model, feeds), run(reference, feeds), 0.01 if precision == "float16" else 0.08)
    convolutions = [kernel for kernel in kernels(model) if kernel.name == "torch convolution"]
    assert len(convolutions) == 5 and all(kernel.absorbed for kernel in convolutions)
    assert model.stats().captures == 1


def test_float32_never_uses_tf32_and_settings_are_left_as_found(cuda):
    def settings():
        names = ("fp32_precision", "allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
        return [*(getattr(torch.backends.cuda.matmul, name) for name in names), torch.backends.cuda.cudnn_sdp_enabled()]

    graph = build(op.matmul, (64, 512), (512, 64))
    a, b = draw(graph)
    torch.backends.cuda.matmul.fp32_precision, outer = "tf32", torch.backends.cuda.matmul.fp32_precision
    try:
        before = settings()
        # Only a product in float64 is so close. One in TF32 is off by 0.01.
        np.testing.assert_allclose(run(load(graph), [a, b])[0], a.astype(float) @ b, rtol=1e-6)
        run(load(encoder(), precision="float16"), sentences(1, 4))
        assert settings() == before
    finally:
        torch.backends.cuda.matmul.fp32_precision = outer


def test_a_gpu_that_is_not_there_is_refused(cuda):
    with pytest.raises(mindrt.DeviceError, match="there is no device 'cuda:99'"):
        mindrt.load(build(chain, (1,)), device="cuda:99")
