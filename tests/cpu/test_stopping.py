"""A launch stops wherever it is, and a kernel's stages follow each other."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from mindrt_cpu.native.codegen import select
from mindrt_cpu.native.program import Buffer
from mindrt_cpu.runtime import tape
from tests.core.probe import raiser
from tests.cpu.direct import record, run
from tests.cpu.test_pool import WORDS, Count, counters


@dataclass(frozen=True)
class Endless:
    """Its chunks from number `quick` on never end."""

    chunks: int
    quick: int

    def emit(self, k):
        (chunk,) = k.split(self.chunks)
        with k.loop_while(lambda: chunk >= self.quick):
            k.checkpoint()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kernel", [Endless(2**50, 2**50), Endless(1, 0), Endless(2**50, 0), Endless(3, 1)], ids=repr)
def test_a_kernel_can_be_stopped_between_its_chunks_and_within_them(kernel, threads):
    words = counters(1)
    with pytest.raises(KeyboardInterrupt):
        run(record(kernel, Count()), words, threads=threads, check=raiser(KeyboardInterrupt))
    assert words[1] == 0
    run(record(Count()), words)
    assert words[1] == 1


@dataclass(frozen=True)
class Doubling:
    """In each stage, every chunk adds its neighbour's number to its own."""

    stages: int
    words: Buffer = WORDS

    def emit(self, k):
        words = k.memory(self.words)
        numbers = k.shared(words.element, 16)
        k.plan_stages(self.stages)
        (chunk,) = k.split(8)
        before = numbers + (k.stage & 1) * 8
        total = select(k.stage > 0, before[chunk] + before[(chunk + 1) % 8], 1)
        k.checkpoint()
        words[chunk] = numbers[(~k.stage & 1) * 8 + chunk] = total


@pytest.mark.parametrize("threads", [1, 3])
def test_a_stage_sees_all_of_the_one_before(threads):
    words = np.zeros(8, np.int64)
    run(record(Doubling(41)), words, threads=threads)
    assert words.tolist() == [2**40] * 8


def test_a_check_may_launch_a_tape_of_its_own(monkeypatch):
    """A signal handler runs within a check."""
    monkeypatch.setattr(tape, "_CHECK_NANOSECONDS", 0)
    inner = record(Doubling(3))
    words, inner_words = np.zeros((2, 8), np.int64)
    run(record(Doubling(11)), words, check=lambda: run(inner, inner_words))
    assert (words.tolist(), inner_words.tolist()) == ([2**10] * 8, [4] * 8)


EXIT_WITHIN_A_KERNEL = """
import threading
from tests.cpu.direct import record, run
from tests.cpu.test_stopping import Endless

inside = threading.Event()
threading.Thread(target=lambda: run(record(Endless(2**50, 2**50)), check=inside.set), daemon=True).start()
inside.wait()
"""


def test_the_interpreter_exits_while_a_kernel_asks_for_the_gil(pytestconfig):
    subprocess.run([sys.executable, "-c", EXIT_WITHIN_A_KERNEL], cwd=pytestconfig.rootpath, check=True, timeout=120)
