"""OpActor, the arrows and OpContext."""

import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.actors.actor import OpActor
from mindrt.actors.context import Counters, Frame, OpContext, Promise
from mindrt.actors.messages import OpData
from mindrt.device.memory import MemoryPool
from tests.core.probe import PATIENCE, STRATEGIES, Probe, chain, floats, graph_of, named, only, raiser


def new_frame():
    return Frame(OpContext(MemoryPool(None), Counters()), {}, lambda outputs: None)


def waiting_actor(data, controls):
    actor = OpActor("waiting", [None] * data, ())
    actor.expected = data + controls
    return actor


@pytest.mark.parametrize("order", list(itertools.permutations([0, 1, "control", "control"])))
def test_an_actor_fires_once_under_any_arrival_order(order):
    actor, frame = waiting_actor(2, 2), new_frame()
    for message in order:
        assert not frame.context.ready
        if message == "control":
            actor.run_op_control(frame)
        else:
            actor.run_op_data([OpData(message, f"value {message}")], frame)
    assert list(frame.context.ready) == [(actor, frame, ["value 0", "value 1"])]
    assert frame.inboxes[actor] is None


def test_messages_of_two_runs_are_filed_apart():
    actor, first, second = waiting_actor(2, 0), new_frame(), new_frame()
    actor.run_op_data([OpData(0, "a")], first)
    actor.run_op_data([OpData(1, "y"), OpData(0, "x")], second)
    assert not first.context.ready
    assert second.context.ready[0][2] == ["x", "y"]
    assert second.context.sequence == first.context.sequence + 1


def test_a_surplus_message_is_an_error():
    actor, frame = waiting_actor(2, 0), new_frame()
    actor.run_op_data([OpData(0, "a")], frame)
    with pytest.raises(mindrt.RunError, match="second message for input 0"):
        actor.run_op_data([OpData(0, "b")], frame)
    actor.run_op_data([OpData(1, "b")], frame)
    with pytest.raises(mindrt.RunError, match="after it had fired"):
        actor.run_op_control(frame)


def test_data_goes_before_controls_and_as_one_batch():
    received = []

    class Listener(OpActor):
        def run_op_data(self, batch, frame):
            received.append([data.value for data in batch])

        def run_op_control(self, frame):
            received.append("control")

    source, follower, reader = waiting_actor(0, 0), Listener("follower", (), ()), Listener("reader", (), ())
    source.precede(follower)
    source.connect(0, reader, 0)
    source.connect(1, reader, 1)
    source.send(new_frame(), ["a", "b"])
    assert received == [["a", "b"], "control"]


def test_the_first_error_settles_every_promise():
    context, first = new_frame().context, ValueError("first")
    context.promises = [Promise(), Promise()]
    context.set_result(0, "a tensor")
    context.set_failed(first)
    context.set_failed(ValueError("second"))
    assert context.error is first
    assert context.promises == [Promise(None, first)] * 2


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_runs_are_inside_one_stretch_at_once_and_never_mix(strategy):
    probe = Probe(fills=True)
    model = probe.load(chain(3), strategy=strategy)
    both = threading.Barrier(2)
    probe.on["launch", "1"] = lambda: both.wait(PATIENCE)
    futures = [model.submit({"x": x}) for x in (floats(1, 2), floats(3, 4, 5))]
    assert [only(future.result(PATIENCE)).tolist() for future in futures] == [[-1, -2], [-3, -4, -5]]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_nothing_launches_after_a_failure(strategy):
    probe = Probe()
    graph = graph_of(lambda x: [named("a", op.negative, x), named("b", op.exp, x), named("c", op.add, x, x)], x=["n"])
    model = probe.load(graph, strategy=strategy)
    probe.on["launch", "a"] = raiser(ValueError("broken"))
    with pytest.raises(mindrt.RunError, match=r"node 'a'.*broken"):
        model.run({"x": floats(1)})
    assert probe.names("launch") == ["a"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_chain_of_ten_thousand_nodes_runs(strategy):
    model = Probe().load(chain(10_001), strategy=strategy)
    assert only(model.run({"x": floats(1, 2)})).tolist() == [-1, -2]
    assert model.stats().launches == 10_001


def test_independent_branches_with_blocking_kernels_overlap():
    probe = Probe()
    graph = graph_of(lambda x: op.add(named("left", op.negative, x), named("right", op.exp, x)), x=["n"])
    model = probe.load(graph, strategy="per-kernel")
    both = threading.Barrier(2)
    probe.on["launch", "left"] = probe.on["launch", "right"] = lambda: both.wait(PATIENCE)
    np.testing.assert_allclose(only(model.run({"x": floats(0, 1)})), [1, np.e - 1], rtol=1e-6)


def test_an_error_on_a_worker_reaches_the_caller():
    probe = Probe()
    graph = graph_of(lambda x: op.add(named("left", op.negative, x), named("right", op.exp, x)), x=["n"])
    model = probe.load(graph, strategy="per-kernel")
    failed = threading.Event()
    probe.on["launch", "left"] = lambda: failed.wait(PATIENCE)
    probe.on["launch", "right"] = lambda: (failed.set(), 1 / 0)
    with pytest.raises(mindrt.RunError, match=r"node 'right'.*ZeroDivisionError"):
        model.run({"x": floats(0, 1)})


IN_FLIGHT = """
import threading
import numpy as np
from mindrt import load, operators as op
from mindrt.backend import constant
from tests.core.probe import graph_of

inside = threading.Event()
weight = np.eye(256, dtype=np.float32)

def endless(x):
    op.python_call.many(function=inside.set, count=0)
    return op.loop(constant(2**62), constant(True), [x], lambda trip, going, y: [going, op.matmul(y, weight)])

model = load(graph_of(endless, x=["n", 256]))
futures = [model.submit({"x": weight}) for _ in range(8)]
inside.wait()
"""


def test_the_interpreter_exits_cleanly_with_runs_in_flight(request):
    done = subprocess.run(
        [sys.executable, "-c", IN_FLIGHT], capture_output=True, timeout=120, cwd=request.config.rootpath
    )
    assert (done.returncode, done.stderr) == (0, b"")
