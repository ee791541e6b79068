"""The thread pool and the tape: every chunk runs once, callers never wait for each other, and a walk can be stopped."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from mindrt_cpu.native import system_calls
from mindrt_cpu.native.program import Buffer
from mindrt_cpu.runtime import pool, tape
from tests.cpu.direct import buffer, record, run

WORDS = buffer(0, np.int64)


@pytest.fixture(scope="module")
def five_threads():
    return pool.Pool(5)


@pytest.fixture(autouse=True)
def more_threads_than_cores(five_threads, monkeypatch):
    monkeypatch.setattr(tape, "process_pool", lambda: five_threads)


@dataclass(frozen=True)
class Count:
    """Word 0 is the number of chunks. Each adds one to a word of its own."""

    words: Buffer = WORDS

    def emit(self, k):
        words = k.memory(self.words)
        (chunk,) = k.split(words[0])
        (words + chunk + 1).atomic_add(1)


@dataclass(frozen=True)
class Meet:
    """Each chunk waits until as many as word 1 says have arrived, and notes its thread's scratch."""

    chunks: int
    words: Buffer = WORDS

    def emit(self, k):
        words = k.memory(self.words)
        (chunk,) = k.split(self.chunks)
        words.atomic_add(1)
        with k.loop_while(lambda: words.atomic_load() < words[1]):
            system_calls.offer_core(k)
        words[chunk + 2] = k.scratch(words.element, 1).address


@dataclass(frozen=True)
class Fail:
    def emit(self, k):
        (chunk,) = k.split(1000)
        with k.when(chunk.equals(777)):
            k.fail(3, chunk)


def counters(chunks):
    return np.array([chunks] + [0] * (chunks + 1))


@pytest.mark.parametrize("threads", [1, 2, 3, 5, 64])
def test_every_chunk_runs_once(threads):
    recorded = record(Count(), Count())
    for chunks in (0, 1, 2, 3, 7, 128, 5001):
        words = counters(chunks)
        run(recorded, words, threads=threads)
        assert words[1:].tolist() == [2] * chunks + [0]


def test_threads_run_at_once_each_with_its_own_scratch():
    words = np.array([0, 4, 0, 0, 0, 0])
    run(record(Meet(4)), words, threads=4)
    assert len(set(words[2:])) == 4


def test_a_run_keeps_to_its_share_of_the_pool():
    run(record(Count()), counters(100), threads=5)
    words = np.zeros(502, np.int64)
    run(record(Meet(500)), words, threads=2)
    assert len(set(words[2:])) <= 2


def test_a_caller_works_alone_while_another_holds_the_pool():
    # Each caller has two chunks. No chunk ends until three have begun, which needs both callers inside at once.
    words, recorded = np.array([0, 3, 0, 0]), record(Meet(2))
    with ThreadPoolExecutor(2) as callers:
        list(callers.map(lambda _: run(recorded, words), range(2)))
    assert words[0] == 4


def test_concurrent_callers_never_mix():
    recorded = record(*[Count()] * 50)

    def count(chunks):
        words = counters(chunks)
        run(recorded, words, threads=1 + chunks % 5)
        return words[1:].tolist() == [50] * chunks + [0]

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(count, range(2, 60)))


@pytest.mark.parametrize("allowed", [0, 1])
def test_the_pool_makes_do_with_the_threads_that_start(monkeypatch, allowed):
    starts = [threading.Thread.start] * allowed

    def start(thread):
        if not starts:
            raise RuntimeError("can't start new thread")
        starts.pop()(thread)

    fresh = pool.Pool(4)
    monkeypatch.setattr(tape, "process_pool", lambda: fresh)
    monkeypatch.setattr(threading.Thread, "start", start)
    words = np.array([0, 1 + allowed, *[0] * 50])
    run(record(Meet(50)), words, threads=4)
    assert (words[0], len(set(words[2:]))) == (50, 1 + allowed)


def test_workers_wake_from_their_sleep():
    for _ in range(3):
        words = np.array([0, 3, 0, 0, 0])
        run(record(Meet(3)), words, threads=3)
        assert len(set(words[2:])) == 3
        time.sleep(0.02)


def test_a_fault_names_its_step_and_stops_the_tape():
    words = counters(1)
    with pytest.raises(tape.TapeFault) as raised:
        run(record(Count(), Fail(), Count()), words)
    assert (raised.value.step, raised.value.site, raised.value.value) == (1, 3, 777)
    assert words[1] == 1


def test_a_long_kernel_returns_to_python_and_can_be_stopped():
    @dataclass(frozen=True)
    class Endless:
        def emit(self, k):
            k.split(2**50)

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(record(Endless()), check=interrupt)


FORK_THEN_EXIT = """
import os, threading, numpy as np
from mindrt_cpu.runtime import pool
from tests.cpu.direct import record, run
from tests.cpu.test_pool import Count, Meet, counters

pool.usable_cores = lambda: 2
meet = lambda: run(record(Meet(2)), np.array([0, 2, 0, 0]))
meet()
if (child := os.fork()) == 0:
    meet()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
busy = record(*[Count()] * 1000)
threading.Thread(target=lambda: [run(busy, counters(50)) for _ in range(10**6)], daemon=True).start()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_workers_and_the_interpreter_exits_in_mid_run(pytestconfig):
    subprocess.run([sys.executable, "-c", FORK_THEN_EXIT], cwd=pytestconfig.rootpath, check=True, timeout=120)


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({}, False),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
    ],
)
def test_the_default_size_follows_affinity_and_quota(tmp_path, monkeypatch, files, limited):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4}, raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert pool.usable_cores(tmp_path) == (1 if limited else 3)
