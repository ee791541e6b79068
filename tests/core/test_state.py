"""State that is carried from run to run."""

import copy
import gc
import pickle

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from tests import least_backend
from tests.core.probe import PATIENCE, Gate, Probe, floats, graph_of, named, raiser

FOLLOWS = {"total": "output_1"}
X = {"x": floats(1, 2)}


def summing():
    def step(x, total):
        following = named("add", op.add, total, x)
        return named("negate", op.negative, following), following

    return graph_of(step, x=["n"], total=["n"])


def started(model):
    return model.new_state(FOLLOWS, initial={"total": floats(10, 20)})


@pytest.mark.parametrize("options", [{}, {"strategy": "per-kernel"}, {"device": "least", "plugins": [least_backend]}])
def test_a_carried_tensor_is_neither_fed_nor_returned(options):
    model = mindrt.load(summing(), **options)
    state = started(model)
    assert isinstance(state, mindrt.State)
    for step in range(1, 6):
        results = model.run(X, state=state) if step % 2 else model.submit(X, state=state).result(PATIENCE)
        assert {name: it.tolist() for name, it in results.items()} == {"output_0": [-10 - step, -20 - 2 * step]}
    assert state["total"].tolist() == [15, 30]
    assert model.run(X, state=state, to_host=False)["output_0"].tolist() == [-16, -32]
    assert model.run(X, state=state, outputs=[]) == {}
    assert {name: state[name].tolist() for name in state} == {"total": [17, 34]}


def test_repeated_runs_take_the_short_way(monkeypatch):
    model = mindrt.load(summing())
    state = started(model)
    for _ in range(3):
        model.run(X, state=state)
    before = state.copy()
    monkeypatch.setattr(mindrt.Model, "_serve", raiser(AssertionError()))
    assert {name: it.tolist() for name, it in model.run(X, state=state).items()} == {"output_0": [-14, -28]}
    assert (before["total"].tolist(), state["total"].tolist()) == ([13, 26], [14, 28])


def test_it_stays_on_the_device():
    probe = Probe()
    model = probe.load(summing())
    state = started(model)
    probe.log.clear()
    model.run(X, state=state)
    assert (len(probe.names("upload")), len(probe.names("download"))) == (1, 1)


def test_copies_go_their_own_ways_and_reset_goes_back():
    model = mindrt.load(summing())
    state = started(model)
    model.run(X, state=state)
    branch, untouched = state.copy(), copy.deepcopy(state)
    model.run({"x": floats(100, 100)}, state=branch)
    state.reset()
    assert [it["total"].tolist() for it in (state, branch, untouched)] == [[10, 20], [111, 122], [11, 22]]
    with pytest.raises(TypeError, match="initial"):
        pickle.dumps(state)


def test_it_shares_no_memory_with_what_the_caller_holds():
    def step(x, last, total):
        following = op.add(total, x)
        return op.reshape(last, shape=(1, 2)), x, following

    model = mindrt.load(graph_of(step, x=[2], last=[2], total=[2]))
    first = floats(5, 5)
    state = model.new_state({"last": "output_1", "total": "output_2"}, initial={"total": first})
    first[:] = 0
    for _ in range(4):
        x = floats(1, 2)
        before = state.copy()
        results = model.run({"x": x}, state=state, outputs=["output_0", "output_2"])
        for array in (x, state["total"], *results.values()):
            array[:] = -1
        assert (before["last"] >= 0).all()
    assert (state["last"].tolist(), state["total"].tolist()) == ([1, 2], [9, 13])


def test_a_failed_run_leaves_it_as_it_was():
    probe = Probe()
    model = probe.load(summing())
    state = started(model)
    for error, seen in ((ValueError("broken"), mindrt.RunError), (KeyboardInterrupt(), KeyboardInterrupt)):
        probe.on["launch", "negate"] = raiser(error)
        with pytest.raises(seen):
            model.run(X, state=state)
    probe.on.clear()
    with pytest.raises(mindrt.DeadlineExceeded):
        model.run(X, state=state, timeout=0)
    assert isinstance(model.submit({"x": floats(1)}, state=state).exception(PATIENCE), mindrt.InputError)
    assert model.run(X, state=state)["output_0"].tolist() == [-11, -22]


@pytest.mark.parametrize("late", [False, True])
def test_a_run_that_is_given_up_at_its_very_end_changes_nothing(late):
    probe, gate = Probe(), Gate()
    model = probe.load(summing())
    state = started(model)
    probe.on["download", ""] = gate
    future = model.submit(X, state=state, timeout=0.3 if late else None)
    assert isinstance(future.exception(PATIENCE), mindrt.DeadlineExceeded) if late else gate.wait() or future.cancel()
    probe.on.clear()
    assert model.run({"x": floats(5, 5)}, state=state)["output_0"].tolist() == [-15, -25]
    gate.open()
    assert model.submit(X, state=state).result(PATIENCE)["output_0"].tolist() == [-16, -27]


def test_two_runs_at_once_are_refused():
    probe, gate = Probe(), Gate()
    model = probe.load(summing())
    state = started(model)
    probe.on["launch", "add"] = gate
    first = model.submit(X, state=state)
    for attempt in (lambda: model.run(X, state=state), model.submit(X, state=state).result, state.reset):
        with pytest.raises(mindrt.RunError, match="another run is using this state"):
            attempt()
    assert state["total"].tolist() == [10, 20]
    gate.open()
    first.result(PATIENCE)
    assert not first.cancel()
    assert state["total"].tolist() == [11, 22]


def test_it_counts_against_the_memory_limit():
    model = mindrt.load(summing(), memory_limit=20_000)
    big = {"total": np.zeros(1000, np.float32)}
    states = [model.new_state(FOLLOWS, big) for _ in range(5)]
    assert model.stats().bytes_held == 20_000
    with pytest.raises(mindrt.OutOfMemoryError, match="the state needs 4,000 bytes for 'total'"):
        model.new_state(FOLLOWS, big)
    with pytest.raises(mindrt.OutOfMemoryError):
        model.run({"x": np.ones(1000, np.float32)}, state=states[0])
    del states[1:]
    gc.collect()
    for _ in range(10):
        model.run({"x": np.ones(1000, np.float32)}, state=states[0])
    assert (states[0]["total"] == 10).all()


@pytest.mark.parametrize(
    ("follows", "initial", "message"),
    [
        (["total"], None, "needs a dict from input names"),
        ({"totl": "output_1"}, None, "no input 'totl'. Did you mean 'total'"),
        ({"total": "output"}, None, "no output 'output'"),
        (FOLLOWS, None, "leaves its first value open"),
        (FOLLOWS, [1], "initial must be a dict"),
        (FOLLOWS, {"x": [1]}, "initial has 'x', but the state carries only 'total'"),
        (FOLLOWS, {"total": np.zeros(2)}, "'total' is float64"),
        (FOLLOWS, {"total": [[1]]}, "the initial value of 'total'"),
    ],
)
def test_a_bad_state_is_refused_by_name(follows, initial, message):
    with pytest.raises(mindrt.InputError, match=message):
        mindrt.load(summing()).new_state(follows, initial)


def test_a_state_that_does_not_fit_the_run_is_refused():
    model = mindrt.load(summing())
    state = started(model)
    with pytest.raises(mindrt.InputError, match="'total' is carried by the state"):
        model.run({**X, "total": floats(1, 2)}, state=state)
    with pytest.raises(mindrt.InputError, match="belongs to another Model"):
        mindrt.load(summing()).run(X, state=state)
    with pytest.raises(mindrt.InputError, match="what the model's new_state returned, not dict"):
        model.submit(X, state={})
    with pytest.raises(mindrt.InputError, match="cannot follow input 'x'"):
        mindrt.load(graph_of(lambda x: op.less(x, 0), x=[2])).new_state({"x": "output_0"})
    with pytest.raises(KeyError, match="It has 'total'"):
        state["x"]
