"""KernelActor, KernelInferActor and SuperKernelActor."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.actors.kernels import KernelActor, KernelInferActor, SuperKernelActor
from mindrt.backend import constant, dtypes
from mindrt.ir import dims_of, from_elements
from tests.core.probe import FUNCTIONS, PATIENCE, STRATEGIES, Gate, Probe, chain, floats, graph_of, named, only

strategies = pytest.mark.parametrize("strategy", STRATEGIES)


def kinds(model):
    return [type(actor) for actor in model._main.build.actors.actors if isinstance(actor, KernelActor)]


def test_each_strategy_has_its_actors():
    assert kinds(Probe().load(chain(3))) == [KernelInferActor, SuperKernelActor]
    assert kinds(Probe().load(chain(2), strategy="per-kernel")) == [KernelInferActor, KernelActor] * 2
    assert kinds(Probe().load(graph_of(op.exp, x=[3]))) == [SuperKernelActor]


@strategies
@pytest.mark.parametrize("fills", [False, True])
def test_peak_memory_does_not_grow_with_a_chain(strategy, fills):
    probe = Probe(fills=fills)
    probe.load(chain(200), strategy=strategy).run({"x": floats(1, 2)})
    assert probe.most_alive == 2
    assert not probe.alive


def test_the_arena_does_not_grow_with_a_chain():
    held = []
    for length in (10, 100):
        model = mindrt.load(chain(length), fuse=False)
        model.run({"x": np.ones(10_000, np.float32)})
        assert "native tape" in model.explain()
        held.append(model.stats().bytes_held)
    assert 0 < held[0] == held[1]


@strategies
def test_a_consumer_of_a_shape_alone_holds_no_memory(strategy):
    def build(x):
        first = named("first", op.negative, x)
        last = named("last", op.negative, named("third", op.negative, named("second", op.exp, first)))
        return last, from_elements(first.shape)

    probe = Probe()
    results = probe.load(graph_of(build, x=["n"]), strategy=strategy).run({"x": floats(1, 2)})
    assert results["output_1"].tolist() == [2]
    assert probe.most_alive == 2


@strategies
@pytest.mark.parametrize("native", [False, True])
def test_results_belong_to_the_caller(strategy, native):
    def build(x):
        weight, total = constant(floats(10, 20)), op.add(x, floats(10, 20))
        return total, total, op.expand_dims(total, 0), x, op.expand_dims(x, 0), weight, op.flip(weight, 0)

    model = mindrt.load(graph_of(build, x=[2]), strategy=strategy, device_options={"native": native})
    x = floats(1, 2)
    expected = [[11, 22], [11, 22], [[11, 22]], [1, 2], [[1, 2]], [10, 20], [20, 10]]
    earlier = list(model.run({"x": x}).values())
    for result, right in zip(model.run({"x": x}).values(), expected, strict=True):
        assert result.tolist() == right
        result[...] = -1
    model.run({"x": floats(7, 8)})
    assert x.tolist() == [1, 2]
    assert [result.tolist() for result in earlier] == expected
    assert [result.tolist() for result in model.run({"x": x}).values()] == expected


@strategies
@pytest.mark.parametrize("native", [False, True])
def test_out_of_memory_names_the_kernel_and_the_size(strategy, native):
    graph = graph_of(lambda x: op.exp(named("outer", op.matmul, x, op.matrix_transpose(x))), x=["n", 1])
    model = mindrt.load(graph, strategy=strategy, fuse=False, memory_limit=100_000, device_options={"native": native})
    with pytest.raises(
        mindrt.OutOfMemoryError, match=r"node 'outer'.* needs [48],0\d\d,\d+ bytes.*memory_limit is 100,000"
    ):
        model.run({"x": np.ones((1000, 1), np.float32)})
    assert only(model.run({"x": np.zeros((10, 1), np.float32)})).sum() == 100
    model.trim()
    assert model.stats().bytes_held == 0


@pytest.mark.parametrize("count", [2**21, 2**31])
def test_a_size_that_no_machine_has_is_out_of_memory(count):
    model = mindrt.load(graph_of(lambda x: named("outer", op.add, x, op.matrix_transpose(x)), x=["n", 1]))
    with pytest.raises(mindrt.OutOfMemoryError, match="node 'outer'"):
        model.run({"x": np.broadcast_to(np.float32(1), (count, 1))})


def test_downstream_inference_finishes_while_an_upstream_launch_is_blocked():
    probe, gate = Probe(), Gate()
    model = probe.load(chain(3), strategy="per-kernel")
    probe.on["launch", "0"] = gate
    future = model.submit({"x": floats(1)})
    gate.wait()
    assert (probe.names("resize"), probe.names("launch")) == (["0", "1", "2"], ["0"])
    gate.open()
    assert only(future.result(PATIENCE)).tolist() == [-1]


def test_the_next_run_is_inferred_while_a_launch_is_under_way():
    probe, gate, resized = Probe(), Gate(), Gate()
    model = probe.load(chain(2))
    probe.on["launch", "0"] = gate
    first = model.submit({"x": floats(1)})
    gate.wait()
    probe.on["resize", "1"] = resized
    second = model.submit({"x": floats(1, 2)})
    resized.wait()
    assert not first.done()
    gate.open()
    resized.open()
    assert [only(future.result(PATIENCE)).tolist() for future in (first, second)] == [[1], [1, 2]]


@strategies
@pytest.mark.parametrize("source", ["value", "data-dependent shape"])
def test_inference_waits_for_a_value_or_a_data_dependent_shape(strategy, source):
    def build(x, sizes):
        if source == "value":
            return named("late", op.reshape, x, shape=dims_of(named("producer", op.add, sizes, sizes)))
        return named("late", op.negative, named("producer", op.nonzero, x))

    probe, gate = Probe(), Gate()
    model = probe.load(graph_of(build, x=["n"], sizes=(dtypes.INT64, [2])), strategy=strategy)
    probe.on["launch", "producer"] = gate
    future = model.submit({"x": floats(0, 5, 0, 7), "sizes": [1, 1]})
    gate.wait()
    assert "late" not in probe.names("resize")
    gate.open()
    assert only(future.result(PATIENCE)).tolist() == ([[0, 5], [0, 7]] if source == "value" else [-1, -3])


@strategies
def test_a_shape_error_surfaces_before_the_expensive_launch(strategy):
    probe = Probe()
    graph = graph_of(lambda x, y: named("sum", op.add, named("expensive", op.exp, x), y), x=["n"], y=["m"])
    model = probe.load(graph, strategy=strategy)
    message = r"node 'sum': cannot broadcast the shapes \(2,\) and \(3,\)\. Here 'n' is 2 from input 'x', and 'm' is 3"
    with pytest.raises(mindrt.InputError, match=message):
        model.run({"x": floats(1, 2), "y": floats(1, 2, 3)})
    assert probe.names("launch") == probe.names("resize") == []


@strategies
def test_a_check_on_a_late_size_guards_its_kernel(strategy):
    graph = graph_of(lambda x, sizes: op.exp(op.reshape(x, shape=dims_of(sizes))), x=["n"], sizes=(dtypes.INT64, [2]))
    model = mindrt.load(graph, strategy=strategy)
    for sizes, message in (([1000, 1000], "cannot reshape"), ([-2, -2], "negative size")):
        with pytest.raises(mindrt.InputError, match=message):
            model.run({"x": floats(0, 0, 0, 0), "sizes": sizes})
    assert only(model.run({"x": floats(0, 0, 0, 0), "sizes": [1, 4]})).tolist() == [[1, 1, 1, 1]]


@strategies
def test_a_repeated_shape_skips_infer_and_resize(strategy):
    probe = Probe()
    model = probe.load(chain(2), strategy=strategy)
    compiles = model.stats().compiles
    for size in (1, 2, 1, 2):
        model.run({"x": np.ones(size, np.float32)})
    stats = model.stats()
    assert probe.names("resize") == ["0", "1"] * 2
    assert stats.cache_hits == stats.cache_misses > 0
    assert stats.compiles == compiles


def test_the_plan_cache_is_bounded():
    probe = Probe()
    model = probe.load(chain(1))
    for size in (*range(300), 0):
        model.run({"x": np.ones(size, np.float32)})
    assert len(probe.names("resize")) == 301


def test_a_kernel_that_gives_the_wrong_type_is_caught(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, op.negative, lambda x: x[:1])
    with pytest.raises(mindrt.RunError, match=r"gave float32\[1\], not float32\[2\]"):
        Probe().load(chain(1)).run({"x": floats(1, 2)})
