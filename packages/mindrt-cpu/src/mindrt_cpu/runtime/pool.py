"""The process's one pool of threads: its size, its workers, and the words that they share with callers.

What the threads do with those words is machine code, which `native/pool.py` writes.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import math
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mindrt.backend import after_fork
from mindrt_cpu.runtime.system import Pages

if TYPE_CHECKING:
    from mindrt_cpu.runtime.tape import Callee

SCRATCH_BYTES = 2 << 20
"""What each thread has for a chunk's own use. Kernels work in blocks that fit, whatever their sizes."""


class Sharing(enum.IntEnum):
    """The words that describe the kernel being shared. Groups that are written apart lie on different cache lines."""

    FUNCTION = 0
    ARGUMENTS = 1
    FAULT = 2
    FIRST = 3
    COUNT = 4
    THREADS = 5
    ACTIVE = 6
    """How many queues have chunks."""
    FINISHED = 16
    TAKEN = 32
    QUEUES = 48


class WorkQueue(enum.IntEnum):
    """The words of one thread's queue. The caller has queue 0."""

    REMAINING = 0
    ASLEEP = 1
    MUTEX = 16
    CONDITION = 32
    WORDS = 48


class Pool:
    """Queues for `size` threads. Workers start when a run first asks for them, and last as long as the process."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._state = Pages(8 * (Sharing.QUEUES + size * WorkQueue.WORDS))
        self.address = self._state.address
        self._threads = 1
        self._starting = threading.Lock()

    def enlist(self, threads: int, work: Callee) -> int:
        """Have up to `threads` threads ready, counting the caller, and return how many that is.

        `work` is the compiled `Work`.
        """
        if threads > self.size:
            threads = self.size
        if threads > self._threads:
            with self._starting:
                try:
                    for number in range(self._threads, threads):
                        self._start_worker(number, work)
                except RuntimeError:
                    # The process may have no more threads, so the pool makes do with those that it has.
                    self.size = threads = self._threads
        return threads

    def _start_worker(self, number: int, function: Callee) -> None:
        scratch = Pages(SCRATCH_BYTES)
        # Workers outlive the interpreter's shutdown, which must not free what they use.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, function, scratch)))
        work = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(function.address)
        arguments = (self.address, number, scratch.address)
        threading.Thread(target=work, args=arguments, name=f"mindrt-cpu-{number}", daemon=True).start()
        self._threads = number + 1


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, and no more than its container's quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        # No quota is a missing file, "max" or -1.
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


@functools.cache
def process_pool() -> Pool:
    return Pool(usable_cores())


# A child has none of its parent's workers.
after_fork(process_pool.cache_clear)
