"""submit, deadlines, cancellation, limits, pickling, fork and Ctrl-C."""

import array
import asyncio
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import weakref
from concurrent import futures
from functools import partial

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.actors.workers import WORKERS, Clock, Workers
from mindrt.backend import constant
from mindrt.ir import defer
from mindrt.serving import submission
from tests.core.probe import PATIENCE, Gate, Probe, chain, floats, graph_of, named, only, raiser
from tests.smoke.tiny import tiny_feeds, tiny_model

X = {"x": floats(1, 2)}


@pytest.fixture
def held():
    """A Model whose first kernel waits at a gate."""
    probe, gate = Probe(), Gate()
    probe.on["launch", "0"] = gate
    yield probe, gate
    gate.open()


def test_submit_copies_host_feeds(held):
    probe, gate = held
    model, x, rows = probe.load(chain(1)), floats(1, 2), [3.0, 4.0]
    first, second = model.submit({"x": x}), model.submit({"x": rows})
    x[:], rows[0] = 0, 0
    gate.open()
    assert [only(future.result(PATIENCE)).tolist() for future in (first, second)] == [[-1, -2], [-3, -4]]


def test_bad_feeds_come_back_through_the_future():
    model = Probe().load(chain(1), max_pending=1)
    for feeds in ({}, {"x": np.ones(2)}, {"x": np.ones((1, 1), np.float32)}, {"x": np.array(["a"])}, None):
        assert isinstance(model.submit(feeds).exception(PATIENCE), mindrt.InputError)
    assert only(model.submit(X).result(PATIENCE)).tolist() == [-1, -2]


def test_past_max_pending_submit_raises_and_a_cancellation_makes_room(held):
    probe, gate = held
    model = probe.load(chain(1), max_pending=2)
    first, second = model.submit(X), model.submit(X)
    with pytest.raises(mindrt.OverloadedError, match="max_pending"):
        model.submit(X)
    assert second.cancel()
    third = model.submit(X)
    gate.open()
    assert not futures.wait([first, second, third], PATIENCE).not_done


def test_cancel_stops_a_run_under_way(held):
    probe, gate = held
    finished = threading.Event()

    class Finish(mindrt.observers.Observer):
        def mindrt_run_finished(self, context):
            finished.set()

    model = probe.load(chain(3))
    future = model.submit(X, observers=[Finish()])
    gate.wait()
    assert future.running()
    assert future.cancel()
    gate.open()
    assert finished.wait(PATIENCE)
    assert future.cancelled()
    assert probe.names("launch") == ["0"]
    assert only(model.run(X)).tolist() == [-1, -2]


def test_a_timeout_includes_the_wait_in_the_queue(held):
    probe, gate = held
    model = probe.load(chain(1))
    busy = [model.submit(X) for _ in range(WORKERS._most)]
    error = model.submit(X, timeout=0.01).exception(PATIENCE)
    assert isinstance(error, mindrt.DeadlineExceeded)
    assert isinstance(error, TimeoutError)
    assert "waiting in the queue" in str(error)
    gate.open()
    futures.wait(busy, PATIENCE)
    assert len(probe.names("launch")) == len(busy)


@pytest.mark.parametrize("timeout", [-1, "soon", float("nan")])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(mindrt.InputError, match="timeout"):
        Probe().load(chain(1)).run(X, timeout=timeout)


def test_asyncio_can_await_and_cancel(held):
    probe, gate = held
    model = probe.load(chain(1))

    async def serve():
        dropped, kept = model.submit(X), model.submit(X)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(dropped), 0.01)
        gate.open()
        return await asyncio.wrap_future(kept), dropped

    results, dropped = asyncio.run(serve())
    assert only(results).tolist() == [-1, -2]
    assert dropped.cancelled()


def test_a_list_of_outputs_runs_only_what_it_needs():
    probe = Probe()
    model = probe.load(graph_of(lambda x: [named("a", op.negative, x), named("b", op.add, x, x)], x=["n"]))
    assert {name: array.tolist() for name, array in model.run(X, outputs=["output_1"]).items()} == {"output_1": [2, 4]}
    assert probe.names("launch") == ["b"]
    compiles = model.stats().compiles
    model.run(X, outputs=["output_1"])
    assert model.stats().compiles == compiles
    assert list(model.run(X, outputs=["output_1", "output_0"])) == ["output_1", "output_0"]
    for outputs, message in ((["output_2"], "no output 'output_2'"), ("output_0", "a list of names")):
        with pytest.raises(mindrt.InputError, match=message):
            model.run(X, outputs=outputs)


def test_results_can_stay_on_the_device_and_be_fed_back():
    model, x = mindrt.load(graph_of(lambda x: [op.add(x, x), x], x=["n"])), floats(1, 2)
    doubled, same = model.run({"x": x}, to_host=False).values()
    x[:] = 0
    assert (type(doubled), doubled.device, same.tolist()) == (mindrt.Tensor, "cpu", [1, 2])
    assert model.run({"x": doubled})["output_0"].tolist() == [4, 8]


def test_close_cancels_what_is_pending_and_frees_the_weights(held):
    probe, _ = held
    with probe.load(chain(2)) as model:
        future = model.submit(X)
    assert future.cancelled()
    for use in (model.run, model.submit):
        with pytest.raises(mindrt.RunError, match="closed"):
            use(X)
    model.close()

    weight = np.ones(10_000, np.float32)
    model, alive = Probe().load(graph_of(lambda x: op.add(x, constant(weight)), x=[1])), weakref.ref(weight)
    weight = None
    assert alive() is not None
    model.close()
    assert alive() is None


def test_a_model_pickles_with_its_options():
    model, feeds = mindrt.load(tiny_model(), strategy="per-kernel"), tiny_feeds(2, 5)
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(only(copy.run(feeds)), only(model.run(feeds)))
    assert copy.explain() == model.explain()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_model_works_after_a_fork_amid_other_runs():
    model, feeds = mindrt.load(tiny_model(), max_pending=64), tiny_feeds(64, 64)
    expected = only(model.submit(feeds, timeout=PATIENCE).result())

    def child():
        for results in (model.run(feeds), model.submit(feeds, timeout=PATIENCE).result()):
            np.testing.assert_array_equal(only(results), expected)

    busy = [model.submit(feeds) for _ in range(64)]
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(PATIENCE)
    assert process.exitcode == 0
    assert not futures.wait(busy, PATIENCE).not_done


def test_ctrl_c_stops_a_long_run():
    weight = np.eye(512, dtype=np.float32)

    def build(count, x):
        op.python_call.many(count, function=lambda n: n > 1 and interrupter.start(), count=0)
        return op.loop(count, constant(True), [x], lambda trip, going, y: [going, op.matmul(y, weight)])

    interrupter = threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT))
    model = mindrt.load(graph_of(build, count=(np.int64, []), x=["n", 512]))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.run({"count": 2**60, "x": weight}, timeout=PATIENCE)
    finally:
        signal.signal(signal.SIGINT, previous)
    np.testing.assert_array_equal(only(model.run({"count": 1, "x": weight})), weight)


def test_many_threads_get_the_serial_answers():
    model = mindrt.load(tiny_model())
    requests = [tiny_feeds(1 + index % 4, 1 + index * 7 % 50, seed=index) for index in range(200)]
    serial = [only(model.run(feeds)) for feeds in requests]
    with futures.ThreadPoolExecutor(8) as pool:
        for result, expected in zip(pool.map(model.run, requests), serial, strict=True):
            np.testing.assert_array_equal(only(result), expected)


def test_a_dropped_model_is_collected():
    model = mindrt.load(tiny_model())
    model.run(tiny_feeds(1, 2))
    alive = weakref.ref(model._main.build.actors)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("buffer", [lambda x: x, memoryview])
def test_submit_copies_any_kind_of_buffer(held, buffer):
    probe, gate = held
    numbers = array.array("f", [1, 2])
    future = probe.load(chain(1)).submit({"x": buffer(numbers)})
    numbers[0] = 9
    gate.open()
    assert only(future.result(PATIENCE)).tolist() == [-1, -2]


def test_a_slow_callback_does_not_delay_another_deadline(held):
    probe, _ = held
    model, callback = probe.load(chain(1)), Gate()
    model.submit(X, timeout=0.3).add_done_callback(callback)
    callback.wait()
    assert isinstance(model.submit(X, timeout=0.01).exception(PATIENCE / 2), mindrt.DeadlineExceeded)
    callback.open()


def test_a_worker_outlives_a_callback_that_exits(caplog):
    workers, done = Workers(1), threading.Event()
    for work in (sys.exit, done.set):
        workers.add(type("Task", (), {"work": staticmethod(work)})())
    assert done.wait(PATIENCE)
    assert "SystemExit" in caplog.text


def test_a_model_whose_runs_never_end_does_not_starve_others(held):
    probe, gate = held
    started = threading.Semaphore(0)
    probe.on["upload", ""] = started.release
    busy = probe.load(chain(1))
    stuck = [busy.submit(X) for _ in range(3 * WORKERS._most)]
    assert all(started.acquire(timeout=PATIENCE) for _ in range(WORKERS._most))

    # Its share is half of the workers, so two of its runs can meet.
    other = Probe()
    other.on["launch", "0"] = partial(threading.Barrier(2).wait, PATIENCE)
    model = other.load(chain(1))
    for future in [model.submit(X) for _ in range(6)]:
        assert only(future.result(PATIENCE)).tolist() == [-1, -2]
    assert sum(future.running() for future in stuck) == WORKERS._most
    gate.open()
    assert not futures.wait(stuck, PATIENCE).not_done


def test_where_no_thread_starts_run_works_and_submit_says_why(monkeypatch):
    for module in (submission, mindrt.actors.system):
        monkeypatch.setattr(module, "WORKERS", Workers(4))
        monkeypatch.setattr(module, "CLOCK", Clock())
    mindrt.actors.system._WATCH.renew()
    graph = graph_of(lambda x: [op.negative(x), op.add(x, x), op.multiply(x, x)], x=["n"])
    model = Probe().load(graph, strategy="per-kernel", max_pending=1)
    with monkeypatch.context() as no_threads:
        no_threads.setattr(threading.Thread, "start", raiser(RuntimeError("can't start new thread")))
        assert model.run(X, timeout=PATIENCE)["output_2"].tolist() == [1, 4]
        for timeout in (None, PATIENCE):
            with pytest.raises(mindrt.OverloadedError, match="needs a thread"):
                model.submit(X, timeout=timeout)
    assert model.submit(X, timeout=PATIENCE).result()["output_2"].tolist() == [1, 4]


def test_a_timeout_too_large_for_a_float_is_none():
    assert only(Probe().load(chain(1)).run(X, timeout=10**400)).tolist() == [-1, -2]


def test_ctrl_c_at_any_point_is_heard_and_forgets_no_compilation():
    """Each trial raises at the start of one more call within mindrt, which is where Python looks for signals."""
    model = Probe().load(graph_of(lambda x: defer(lambda y: [op.exp(y)], [x], 1), x=None), memory_limit=1 << 20)
    model.run(X)
    compiles = model.stats().compiles
    for point in itertools.count():
        calls = itertools.count()

        def interrupt(frame, event, argument, point=point, calls=calls):
            in_mindrt = frame.f_globals["__name__"].startswith("mindrt.")
            if in_mindrt and event in ("call", "c_return") and next(calls) == point:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            model.run(X)
        except KeyboardInterrupt:
            continue
        finally:
            sys.setprofile(None)
        break
    assert next(calls) == point > 0
    assert model.stats().compiles == compiles
