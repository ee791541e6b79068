"""Real models agree with onnxruntime at several shapes, and compile nothing for a new one."""

import numpy as np
import pytest

import mindrt
from benchmarks import zoo
from benchmarks.engines import onnxruntime_session
from benchmarks.workloads import WORKLOADS, play

pytest.importorskip("onnxruntime")


def assert_agrees(name, model):
    peer = onnxruntime_session(zoo.path(name), threads=1)
    compiles = []
    for feeds in zoo.samples(name):
        for (output, actual), expected in zip(model.run(feeds).items(), peer(feeds), strict=True):
            assert actual.dtype == expected.dtype
            assert zoo.error(actual, expected) <= zoo.MODELS[name].tolerance, output
        compiles.append(model.stats().compiles)
    assert len(compiles) >= 3
    assert compiles[-1] == compiles[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in zoo.MODELS if name != "minilm"])
def test_a_model_agrees_with_onnxruntime(name):
    with mindrt.load(zoo.path(name)) as model:
        assert_agrees(name, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["silero", "magika", "t5"])
def test_an_unfused_model_agrees_with_onnxruntime(name):
    with mindrt.load(zoo.path(name), fuse=False, strategy="per-kernel") as model:
        assert_agrees(name, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decode", "silero"])
def test_state_that_is_fed_back_stays_right(name):
    workload = WORKLOADS[name]
    path = zoo.path(workload.model)
    with mindrt.load(path) as model:
        ours = play(workload, lambda feeds: list(model.run(feeds).values()), seed=0)
    theirs = play(workload, onnxruntime_session(path, threads=1), seed=0)
    assert zoo.error(ours.answer, theirs.answer) <= 1e-4


@pytest.mark.slow
def test_int8_is_as_close_to_float32_as_onnxruntimes():
    """One rounding that goes the other way spreads through the later layers, so runtimes agree only loosely."""
    exact, peer = (onnxruntime_session(zoo.path(name), threads=1) for name in ("minilm", "minilm-int8"))
    model = mindrt.load(zoo.path("minilm-int8"))
    ours, theirs = [], []
    for seed in range(8):
        feeds = zoo.feeds("minilm", 1, 64, seed=seed)
        (expected,) = exact(feeds)
        ours.append(np.abs(model.run(feeds)["last_hidden_state"] - expected).mean())
        theirs.append(np.abs(peer(feeds)[0] - expected).mean())
    assert np.mean(ours) <= 1.05 * np.mean(theirs)


@pytest.mark.parametrize("strategy", ["merged", "per-kernel"])
@pytest.mark.parametrize("fuse", [True, False])
def test_minilm_agrees_with_onnxruntime(strategy, fuse):
    peer = onnxruntime_session(zoo.path("minilm"), threads=1)
    with mindrt.load(zoo.path("minilm"), strategy=strategy, fuse=fuse) as model:
        for feeds in zoo.samples("minilm"):
            np.testing.assert_allclose(model.run(feeds)["last_hidden_state"], peer(feeds)[0], rtol=0, atol=1e-4)


def test_minilm_compiles_nothing_for_200_shapes():
    with mindrt.load(zoo.path("minilm")) as model:
        model.run(zoo.feeds("minilm"))
        compiles = model.stats().compiles
        for batch in range(1, 5):
            for length in range(1, 51):
                assert model.run(zoo.feeds("minilm", batch, length))["last_hidden_state"].shape == (batch, length, 384)
        assert model.stats().compiles == compiles


@pytest.mark.slow
def test_a_recurrent_state_that_is_carried_stays_right():
    path = zoo.path("silero")
    peer = onnxruntime_session(path, threads=1)
    model = mindrt.load(path)
    memory = zoo.feeds("silero")["state"]
    state = model.new_state({"state": "stateN"}, initial={"state": memory})
    for seed in range(20):
        feeds = zoo.feeds("silero", seed=seed)
        del feeds["state"]
        expected, memory = peer({**feeds, "state": memory})
        assert zoo.error(model.run(feeds, state=state)["output"], expected) <= 1e-4
    assert zoo.error(state["state"], memory) <= 1e-4
