"""A repeated run and a loop's trips that pass no actor, held against the same through the actors."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mindrt
from mindrt import operators as op
from mindrt.backend import constant, dtypes
from tests.core.probe import floats, graph_of, named, only
from tests.smoke.tiny import tiny_feeds, tiny_model, tiny_reference


def python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_qualname))
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


def warmed(model, feeds, **keywords):
    for _ in range(3):
        model.run(feeds, **keywords)
    return model


@pytest.mark.parametrize("outputs", [None, ["weights"]])
def test_a_repeated_run_passes_no_actor(outputs):
    feeds = tiny_feeds(2, 3)
    model = warmed(mindrt.load(tiny_model()), feeds)
    before = model.stats()
    calls = python_calls(lambda: model.run(feeds, outputs=outputs))
    assert len(calls) <= 12 and not any("Actor" in name for name in calls), calls
    after = model.stats()
    assert (after.launches, after.cache_hits) == (before.launches // 3 * 4, before.cache_hits + 1)
    assert after.bytes_held == before.bytes_held
    np.testing.assert_allclose(only(model.run(feeds)), tiny_reference(feeds), atol=1e-5)


def test_a_repeated_run_takes_and_refuses_what_a_first_one_does():
    feeds = tiny_feeds(2, 3)
    model = warmed(mindrt.load(tiny_model()), feeds)
    expected = only(model.run(feeds))
    strided = {name: np.repeat(array, 2, 0)[::2] for name, array in feeds.items()}
    for same in (strided, feeds | {"ids": feeds["ids"].tolist()}, feeds | {"ids": feeds["ids"].astype(">i8")}):
        for _ in range(3):
            np.testing.assert_array_equal(only(model.run(same)), expected)
    refused = [
        (feeds | {"ids": feeds["ids"] + 50}, r"node 'embed'.*out of range"),
        (feeds | {"ids": feeds["ids"].astype(np.int32)}, "the model takes int64"),
        (feeds | {"scale": feeds["scale"][:1]}, "'batch' is 2"),
        ({"ids": feeds["ids"], "scales": feeds["scale"]}, "Did you mean"),
    ]
    for bad, message in refused * 3:
        with pytest.raises(mindrt.InputError, match=message):
            model.run(bad)
    model.trim()
    np.testing.assert_array_equal(only(model.run(feeds)), expected)
    model.close()
    with pytest.raises(mindrt.RunError, match="closed"):
        model.run(feeds)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: op.reshape(op.matmul(x, x), shape=(4,)),
        lambda x, y: [op.matmul(y, x), op.matmul(x, op.matmul(y, y))],
        lambda x, y: [op.add(x, x), op.add(x, x)],
        lambda x, y: [op.add(x, y), x],
    ],
)
def test_repeated_results_are_right_and_the_callers_own(build):
    graph = graph_of(build, x=[2, 2], y=[2, 2])
    model, plain = mindrt.load(graph), mindrt.load(graph, device_options={"native": False})
    earlier = []
    for turn in range(4):
        feeds = {"x": np.float32([[1, 2], [3, turn]]), "y": np.float32([[5, 6], [turn, 8]])}
        for result, right in zip(model.run(feeds).values(), plain.run(feeds).values(), strict=True):
            np.testing.assert_array_equal(result, right, strict=True)
            assert not any(np.shares_memory(result, other) for other in (*earlier, *feeds.values()))
            earlier.append(result)


def test_repeated_runs_on_many_threads_never_mix():
    model = mindrt.load(tiny_model())

    def agrees(seed):
        feeds = tiny_feeds(8, 16, seed)
        return np.allclose(only(model.run(feeds)), tiny_reference(feeds), atol=1e-5)

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(agrees, range(300)))


def loop_of(step, **options):
    def build(trips, a, b):
        return op.loop(trips, constant(True), [a, b], lambda trip, going, *carried: step(trip, going, *carried, a))

    return mindrt.load(graph_of(build, trips=(dtypes.INT64, []), a=["n"], b=["n"]), **options)


def as_float(trip):
    return op.cast(trip, dtypes.FLOAT32)


BODIES = {
    "one addition": lambda trip, going, a, b, outer: [going, op.add(a, b), b],
    "an exchange": lambda trip, going, a, b, outer: [going, b, op.add(a, b), a],
    "one value twice": lambda trip, going, a, b, outer: [going, *[op.add(a, outer)] * 3],
    "the trip's number": lambda trip, going, a, b, outer: [going, op.add(a, as_float(trip)), outer, trip],
    "a condition": lambda trip, going, a, b, outer: [op.less(trip, 6), op.subtract(b, a), a, op.expand_dims(b, 0)],
    "a constant": lambda trip, going, a, b, outer: [constant(True), op.negative(a), b, constant(floats(4, 5))],
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("fuse", [True, False])
def test_trips_on_the_device_give_what_trips_through_actors_do(name, fuse):
    native, plain = loop_of(BODIES[name], fuse=fuse), loop_of(BODIES[name], device_options={"native": False})

    @settings(max_examples=12)
    @given(st.sampled_from([0, 1, 2, 7, 30]), st.sampled_from([0, 1, 5, 3000]))
    def agree(trips, size):
        feeds = {"trips": trips, "a": np.arange(size, dtype=np.float32), "b": np.ones(2 * size, np.float32)[::2]}
        for result, right in zip(native.run(feeds).values(), plain.run(feeds).values(), strict=True):
            np.testing.assert_array_equal(result, right, strict=True)
        assert feeds["a"].tolist() == list(range(size)) and (feeds["b"] == 1).all()

    agree()
    feeds = {"a": floats(1, 2), "b": floats(3, 4)}
    few, many = (python_calls(lambda it=trips: native.run(feeds | {"trips": it})) for trips in (2, 500))
    assert len(many) <= len(few)


def test_a_bad_index_in_a_late_trip_names_its_node():
    model = loop_of(lambda trip, going, a, b, outer: [going, op.add(a, named("pick", op.take, outer, trip, axis=0)), b])
    feeds = {"a": floats(1, 2, 3), "b": floats(0, 0, 0)}
    assert model.run(feeds | {"trips": 3})["output_0"].tolist() == [7, 8, 9]
    with pytest.raises(mindrt.InputError, match=r"node 'pick'.*index 3 is out of range for an axis of size 3"):
        model.run(feeds | {"trips": 9})


def test_what_endless_trips_emit_counts_against_the_limit():
    model = loop_of(BODIES["an exchange"], memory_limit=1 << 20)
    with pytest.raises(mindrt.OutOfMemoryError, match="memory_limit"):
        model.run({"trips": 2**62, "a": floats(0), "b": floats(0)})
    assert model.run({"trips": 3, "a": floats(1), "b": floats(1)})["output_2"].tolist() == [[1], [1], [2]]
