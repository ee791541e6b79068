"""A fault at any step settles every promise with an error that names the node, leaks nothing, and passes."""

import gc

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.backend import KernelCallbacks, hookimpl
from mindrt.ir import defer
from tests.core.probe import PATIENCE, STRATEGIES, Probe, chain, floats, graph_of, named, raiser


def build(x, y, untyped):
    total = named("sum", op.add, named("first", op.negative, x), y)
    on_host = named("rounding", op.floor, total)
    return total, *defer(lambda a, b: [named("late", op.multiply, a, b)], [on_host, untyped], 1)


class Watcher:
    def __init__(self, probe):
        self.probe, self.finished = probe, []

    @hookimpl
    def mindrt_kernel_callbacks(self, context):
        return KernelCallbacks(
            lambda event: self.probe.step("before", event.origins[0].name),
            lambda event: self.probe.step("after", event.origins[0].name),
        )

    @hookimpl
    def mindrt_run_finished(self, context):
        self.finished.append([(promise.settled, type(promise.error)) for promise in context.promises])


GOOD = {"x": floats(1, 2), "y": floats(10.5, 20.5), "untyped": floats(2)}
FAULTS = {
    "infer": (None, None, mindrt.InputError, "sum"),
    "resize": (("resize", "sum"), ValueError, mindrt.RunError, "sum"),
    "allocate": (("allocate", ""), MemoryError, mindrt.OutOfMemoryError, "first"),
    "launch": (("launch", "sum"), ValueError, mindrt.RunError, "sum"),
    "launch in an any-type graph": (("launch", "late"), ValueError, mindrt.RunError, "late"),
    "copy": (("download", ""), OSError, mindrt.RunError, "sum"),
    "callback before": (("before", "sum"), KeyError, mindrt.RunError, "sum"),
    "callback after": (("after", "rounding"), KeyError, mindrt.RunError, "rounding"),
    "any-type compilation": (("prepare", "late"), ValueError, mindrt.DeviceError, "late"),
}


@pytest.mark.parametrize("submitted", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_each_step(fault, strategy, submitted):
    step, cause, kind, node = FAULTS[fault]
    probe = Probe(fills=True)
    watcher = Watcher(probe)
    model = probe.load(
        graph_of(build, x=["n"], y=["m"], untyped=None), strategy=strategy, plugins=[watcher], memory_limit=10**6
    )
    run = (lambda feeds: model.submit(feeds).result(PATIENCE)) if submitted else model.run
    if step:
        probe.on[step] = lambda: raiser(cause("injected"))()
    with pytest.raises(kind, match=f"node '{node}'"):
        run(GOOD if step else {**GOOD, "y": floats(1, 2, 3)})
    assert watcher.finished == [[(True, kind)] * 2]
    assert model.stats().bytes_held == 0
    probe.on.clear()
    assert [result.tolist() for result in run(GOOD).values()] == [[9.5, 18.5], [18, 36]]
    if not submitted:  # A worker may still be on its way out of the job.
        gc.collect()
        assert not probe.alive


def test_an_error_that_is_kept_holds_no_buffer():
    probe = Probe()
    model = probe.load(graph_of(build, x=["n"], y=["m"], untyped=None))
    probe.on["launch", "sum"] = lambda: 1 / 0
    with pytest.raises(mindrt.RunError) as kept:
        model.run(GOOD)
    assert isinstance(kept.value.__cause__, ZeroDivisionError)
    assert not probe.alive


def test_a_failed_run_leaves_the_exception_that_its_caller_is_handling_alone():
    def fail(secret):
        raise KeyError

    try:
        fail("kept")
    except KeyError as outer:
        with pytest.raises(mindrt.InputError):
            Probe().load(chain(1)).run({"x": np.ones((1, 1), np.float32)})
        variables = outer.__traceback__.tb_next.tb_frame.f_locals
    assert variables == {"secret": "kept"}
