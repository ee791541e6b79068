"""Ctrl-C is heard wherever it lands, and leaves no memory behind."""

import gc
import itertools
import sys
import weakref

import numpy as np
import pytest

import mindrt
from mindrt.finalizers import finalize
from tests.core.probe import STRATEGIES
from tests.smoke.tiny import tiny_feeds, tiny_model


def interrupted(function, point):
    """Call it with an interrupt at the `point`th place where Python looks for signals. False if it has too few."""
    places = itertools.count()
    sent = []

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and frame.f_globals is not globals() and next(places) == point:
            sent.append(frame.f_code.co_qualname)
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert not sent, f"an interrupt was lost in {sent[0]}"
    return False


@pytest.fixture
def no_collections():
    """The collector would run the finalisers of other tests' garbage."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize(("limit", "timeout"), [(None, None), (None, 600), (1 << 30, None)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_interrupt_anywhere_is_heard_and_leaves_bytes_held_as_it_was(strategy, limit, timeout):
    model = mindrt.load(tiny_model(), strategy=strategy, memory_limit=limit, threads=1)
    feeds = tiny_feeds(64, 16)
    expected = model.run(feeds)
    held = model.stats().bytes_held
    assert held > 0 or strategy == "per-kernel"
    point = 0
    while interrupted(lambda: model.run(feeds, timeout=timeout), point):
        assert model.stats().bytes_held == held, point
        point += 1
    is_direct = (strategy, limit, timeout) == ("merged", None, None)
    assert 10 < point < 50 if is_direct else point > 50
    for name, result in model.run(feeds).items():
        np.testing.assert_array_equal(result, expected[name])


def test_dropping_a_result_runs_no_python():
    results = [mindrt.load(tiny_model()).run(tiny_feeds(512, 16))]
    assert not interrupted(results.clear, 0)


def test_finalize_calls_once_and_keeps_nothing():
    target = np.ones(3)
    argument = np.ones(3)
    calls = []
    finalize(target, calls.append, argument)
    alive = weakref.ref(argument)
    targets = [target]
    del target, argument
    assert not calls
    assert not interrupted(targets.clear, 0)
    assert len(calls) == 1
    calls.clear()
    assert alive() is None
