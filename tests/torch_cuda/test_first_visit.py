"""`make check-gpu` goes on after a step that fails, crashes or hangs, and its report keeps what that step had found."""

import fcntl
import sys

import pytest

from benchmarks import gpu_check, gpu_steps
from benchmarks.gpu_check import Step


def python(code, seconds=60):
    return Step([sys.executable, "-uIS", "-c", f"import os, sys, time; {code}"], seconds)


def test_every_step_is_reported(tmp_path):
    report = tmp_path / "report.md"
    steps = {
        "hangs": python("time.sleep(600)", 0.1),
        "fails": python("print('so far'); raise ValueError('a cause')"),
        "crashes": python("print('last words'); os.kill(os.getpid(), 9)"),
        "reads": python(f"assert '**failed**' in open({str(report)!r}).read()"),
    }
    endings = gpu_check.visit(steps, report)
    assert endings == {"hangs": "out of time", "fails": "failed", "crashes": "crashed (Killed)", "reads": "passed"}
    assert all(part in report.read_text() for part in ("so far", "a cause", "last words", "- hangs: out of time"))


def test_what_a_step_started_ends_with_it(tmp_path):
    with (tmp_path / "lock").open("w") as lock:
        holding = f"import fcntl; fcntl.flock(file := open({lock.name!r}), fcntl.LOCK_EX); os.fork() or time.sleep(600)"
        assert gpu_check.visit({"forks": python(holding)}, tmp_path / "report.md") == {"forks": "passed"}
        fcntl.flock(lock, fcntl.LOCK_EX)


def test_the_steps_fit_into_nine_minutes():
    assert list(gpu_check.SECONDS) == list(gpu_steps.STEPS)
    assert sum(seconds + 1 for seconds in gpu_check.SECONDS.values()) < 9 * 60


@pytest.mark.slow
@pytest.mark.parametrize("step", [gpu_steps.replay, gpu_steps.decoder])
def test_a_rehearsal_finds_no_fault(step):
    pytest.importorskip("transformers")
    assert list(step(gpu_steps.Visit("torch-cpu", float("inf")))) == []
