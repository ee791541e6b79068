"""Profiler and NanCheck."""

import json

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt import ops
from mindrt.observers import NanCheck, Observer, Profiler
from tests.core.probe import STRATEGIES, Probe, chain, floats, graph_of, named, only
from tests.smoke.tiny import tiny_feeds, tiny_model


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_profiler_sees_every_kernel_and_changes_no_result(strategy, tmp_path):
    model, profiler, feeds = mindrt.load(tiny_model(), strategy=strategy), Profiler(), tiny_feeds(2, 9)
    expected = only(model.run(feeds))
    kernels, compiles = model.stats().launches, model.stats().compiles
    for results in (model.run(feeds, observers=[profiler]), model.submit(feeds, observers=[profiler]).result()):
        np.testing.assert_array_equal(only(results), expected)
    assert model.stats().compiles == compiles
    assert sum(row.calls for row in profiler.rows()) == 2 * kernels
    assert all(name in profiler.table() for name in ("'embed'", "'project'", "'softmax'"))

    profiler.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    runs = {event["args"]["run"]: event for event in events if event["name"] == "run"}
    assert (len(runs), len(events)) == (2, 2 + 2 * kernels)
    for event in events:
        run = runs[event["args"]["run"]]
        assert event["ph"] == "X"
        assert run["ts"] <= event["ts"] <= event["ts"] + event["dur"] <= run["ts"] + run["dur"] + 1


def test_an_observer_as_a_plugin_sees_every_run_within_a_bound():
    profiler = Profiler(most_events=3)
    model = mindrt.load(tiny_model(), plugins=[profiler])
    for _ in range(5):
        model.run(tiny_feeds(1, 1))
    assert {row.calls for row in profiler.rows()} == {5}
    assert len(profiler.trace()["traceEvents"]) == 3


def masked_root(x):
    root = named("root", op.sqrt, named("shift", op.subtract, x, 1))
    return named("mask", op.where, op.less(x, 1), 0, named("scale", op.multiply, root, 2))


@pytest.mark.parametrize("as_plugin", [False, True])
def test_nan_check_names_the_first_node_inside_a_fused_kernel(as_plugin):
    graph = graph_of(masked_root, x=["n"])
    model = mindrt.load(graph, plugins=[NanCheck()] if as_plugin else [])
    observers = [] if as_plugin else [NanCheck()]
    if not as_plugin:
        assert only(model.run({"x": floats(0, 5)})).tolist() == [0, 4]
        assert model.stats().launches == 1
    with pytest.raises(mindrt.RunError, match=r"^sqrt node 'root' gave 1 NaN in float32\[2\]\. Its inputs have none"):
        model.run({"x": floats(0, 5)}, observers=observers)
    with pytest.raises(mindrt.RunError, match=r"node 'shift'.*has NaN already"):
        model.run({"x": floats(np.nan)}, observers=observers)
    assert only(model.run({"x": floats(2, np.inf)}, observers=observers)).tolist() == [2, np.inf]


def test_nan_check_names_the_line_of_a_traced_function():
    function = mindrt.jit(lambda x: ops.exp(ops.log(x)))
    with pytest.raises(mindrt.RunError, match=r"^log at .*test_observers.py"):
        function.run((floats(-1),), observers=[NanCheck()])


def test_what_is_no_observer_is_refused():
    for observers in (Profiler(), [Profiler], ["profile"]):
        with pytest.raises(mindrt.InputError, match="observers must be a list"):
            mindrt.load(tiny_model()).run(tiny_feeds(1, 1), observers=observers)


class Counter(Observer):
    finished = 0

    def mindrt_run_finished(self, context):
        self.finished += 1


def test_an_observer_of_ones_own_is_a_plugin_as_it_stands():
    counter = Counter()
    Probe().load(chain(1), plugins=[counter]).run({"x": [1]})
    assert counter.finished == 1


def test_every_observer_hears_of_the_end_though_one_raises():
    class Broken(Observer):
        def mindrt_run_finished(self, context):
            raise KeyError

    observers = [Counter(), Broken(), Counter()]
    with pytest.raises(mindrt.RunError, match=r"the end of the run.*KeyError"):
        Probe().load(chain(1)).run({"x": [1]}, observers=observers)
    assert (observers[0].finished, observers[2].finished) == (1, 1)
