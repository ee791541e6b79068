"""The copy and control-flow actors."""

import gc

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt import ops
from mindrt.actors.context import Frame
from mindrt.backend import constant, dtypes
from tests.core.probe import PATIENCE, STRATEGIES, Probe, floats, graph_of, named, only, raiser

strategies = pytest.mark.parametrize("strategy", STRATEGIES)


@strategies
def test_an_untaken_branch_launches_nothing(strategy):
    def build(flag, x):
        return op.cond(flag, lambda: [named("yes", op.negative, x)], lambda: [named("no", op.add, x, x)])

    probe = Probe()
    model = probe.load(graph_of(build, flag=(dtypes.BOOL, []), x=["n"]), strategy=strategy)
    assert [only(model.run({"flag": flag, "x": floats(3)})).item() for flag in (True, False)] == [-3, 6]
    assert probe.names("launch") == ["yes", "no"]


def test_a_switch_on_an_integer_between_two_stretches_needs_no_comparison_and_no_message(monkeypatch):
    def build(rate, x):
        return op.cond(op.equal(rate, 16000), lambda: [op.negative(x)], lambda: [op.add(x, x)])

    model = mindrt.load(graph_of(build, rate=(dtypes.INT64, []), x=["n"]))
    monkeypatch.delattr("mindrt.actors.actor.OpActor.send")
    assert [only(model.run({"rate": rate, "x": floats(3)})).item() for rate in (16000, 8000, 0)] == [-3, 6, 6]
    assert model.stats().launches == 3


def test_a_hundred_thousand_trips_hold_constant_memory():
    def build(x):
        return op.loop(
            constant(100_000), constant(True), [x], lambda trip, going, y: [going, named("step", op.add, y, x)]
        )

    probe, frames = Probe(), []
    probe.log = type("Forgetful", (), {"append": lambda self, entry: None})()
    trips = iter(range(100_000))
    probe.on["launch", "step"] = lambda: (
        next(trips) == 99_999 and frames.append(sum(type(it) is Frame for it in gc.get_objects()))
    )
    gc.collect()
    before = sum(type(it) is Frame for it in gc.get_objects())
    assert only(probe.load(graph_of(build, x=["n"])).run({"x": floats(1)})).item() == 100_001
    assert probe.most_alive == 2
    assert frames[0] - before <= 3


@pytest.mark.parametrize("body", [lambda x: x, lambda x: x + 1])
def test_a_deadline_stops_an_endless_loop(body):
    function = mindrt.jit(lambda x, limit: ops.while_loop(lambda y: y.sum() < limit, body, x))
    function(floats(0), floats(0))
    with pytest.raises(mindrt.DeadlineExceeded):
        function.run((floats(0), floats(np.inf)), timeout=0.05)
    assert function(floats(3), floats(1)).tolist() == [3]


@strategies
@pytest.mark.parametrize("trips", [0, 1, 3])
def test_a_loop_stacks_what_it_emits(strategy, trips):
    def build(count, x):
        return op.loop(count, constant(True), [x], lambda trip, going, y: [going, op.add(y, y), y, trip])

    model = mindrt.load(graph_of(build, count=(dtypes.INT64, []), x=["n"]), strategy=strategy)
    last, history, numbers = model.run({"count": trips, "x": floats(1, 2)}).values()
    assert last.tolist() == [2**trips, 2 * 2**trips]
    assert (history.shape, history[:, 0].tolist()) == ((trips, 2), [1, 2, 4][:trips])
    assert numbers.tolist() == list(range(trips))


def test_trips_that_emit_different_shapes_are_an_error():
    def build(x):
        return op.loop(constant(2), constant(True), [x], lambda trip, going, y: [going, op.concat(y, y, axis=0), y])

    with pytest.raises(mindrt.InputError, match=r"shapes \(1,\) and \(2,\), which cannot be stacked"):
        mindrt.load(graph_of(build, x=["n"])).run({"x": floats(1)})


def growing(x, limit):
    count, grown = ops.while_loop(lambda s: s[1].shape[0] < limit, lambda s: (s[0] + 1, ops.concat([s[1], x])), (0, x))
    return ops.cond(count % 2 == 0, lambda: grown * 2, lambda: ops.sum(grown)[None, None].astype("int32")) + 1


@pytest.mark.parametrize("run", [lambda f: f, mindrt.jit, mindrt.jit(strategy="per-kernel")])
def test_shapes_and_types_may_change_in_loops_and_branches(run):
    function, x = run(growing), mindrt.tensor(floats(1, 2))
    assert function(x, mindrt.tensor(5)).tolist() == [3, 5] * 3
    assert function(x, mindrt.tensor(3)).tolist() == [[7]]


def test_branches_must_match_and_conditions_be_single():
    with pytest.raises(mindrt.InputError, match="two branches of `cond`"):
        mindrt.jit(lambda x: ops.cond(x > 0, lambda: x, lambda: (x, x)))(floats(1))
    with pytest.raises(mindrt.InputError, match="must have one element"):
        mindrt.jit(lambda x: ops.cond(x > 0, lambda: x, lambda: -x))(floats(1, 2))


@strategies
def test_a_declined_node_runs_on_the_host_behind_copies(strategy):
    graph = graph_of(lambda x: op.negative(named("odd", op.tanh, op.negative(x))), x=["n"])
    model = Probe().load(graph, strategy=strategy)
    np.testing.assert_allclose(only(model.run({"x": floats(0.5)})), np.tanh([0.5]), rtol=1e-6)
    for line in (
        "copy from probe to cpu",
        "fell back from probe: the probe lacks it",
        "'odd'",
        "copy from cpu to probe",
    ):
        assert line in model.explain()
    with pytest.raises(mindrt.UnsupportedError, match=r"(?s)node 'odd': the probe lacks it.*fallback=True"):
        Probe().load(graph, fallback=False)


def test_a_declined_composite_is_decomposed_first():
    model = Probe().load(graph_of(op.sigmoid, x=["n"]))
    np.testing.assert_allclose(only(model.run({"x": floats(0, 1)})), [0.5, 1 / (1 + np.exp(-1))], rtol=1e-6)
    assert model.explain().count(" on probe") == 3
    assert model.explain().count(" on cpu") == 1


def test_an_endless_loop_gives_the_other_actors_their_turn():
    def build(x):
        endless = op.loop(constant(2**62), constant(True), [x], lambda trip, going, y: [going, op.negative(y)])
        op.python_call.many(function=raiser(KeyError()), count=0)
        return endless

    with pytest.raises(mindrt.RunError, match="the function failed with KeyError"):
        Probe().load(graph_of(build, x=["n"])).run({"x": [1]}, timeout=PATIENCE)
