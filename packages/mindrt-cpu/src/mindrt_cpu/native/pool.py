"""The process's one pool of threads, which runs the chunks of a kernel.

A caller takes the pool for one kernel, or works alone if another caller has it, so nobody ever waits for the pool.
Each thread has a seat with an equal run of the chunks. It works through its own, which keeps its reads sequential and
its rows in its cache, and then takes from the other seats: a busy or sleeping worker holds up nothing.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import math
import mmap
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mindrt_cpu.native.codegen import INT32, INT64, Code, Index, Pointer, Value
from mindrt_cpu.native.jit import Function
from mindrt_cpu.native.program import SCRATCH_BYTES

_SPIN_NANOSECONDS = 500_000
"""How long a worker looks for more work before it sleeps: enough to bridge the Python between two runs."""
_SPINS_BEFORE_YIELD = 256


class Job(enum.IntEnum):
    """The words that describe the kernel being shared. Groups that are written apart lie on different cache lines."""

    FUNCTION = 0
    ARGUMENTS = 1
    FAULT = 2
    FIRST = 3
    COUNT = 4
    THREADS = 5
    SEATED = 6
    """How many seats have chunks."""
    FINISHED = 16
    TAKEN = 32
    SEATS = 48


class Seat(enum.IntEnum):
    """The words of one thread's seat. The caller has seat 0."""

    REMAINING = 0
    ASLEEP = 1
    MUTEX = 16
    CONDITION = 32
    WORDS = 48


def now(k: Code) -> Value:
    """The monotonic clock, in nanoseconds."""
    reading = k.stack(INT64, 2)
    k.call_symbol("clock_gettime", INT32, k.constant(time.CLOCK_MONOTONIC, INT32), reading)
    return reading[0] * 1_000_000_000 + reading[1]


def _seat(job: Pointer, number: Index) -> Pointer:
    return job + Job.SEATS + number * Seat.WORDS


def relax(k: Code, spins: Value) -> None:
    """One turn of a wait. Now and then it offers the core, in case the thread that is waited for needs it."""
    k.do("call void @llvm.aarch64.hint(i32 1)" if k.target.is_arm else "call void @llvm.x86.sse2.pause()")
    with k.when((spins % _SPINS_BEFORE_YIELD).equals(_SPINS_BEFORE_YIELD - 1)):
        k.call_symbol("sched_yield", INT32)


def _run_chunks(k: Code, job: Pointer, own: Index, scratch: Value) -> None:
    """Claim and run chunks until no seat has any."""
    finished = k.variable(0)
    seated = (job + Job.SEATED).atomic_load()
    with k.loop(0, seated) as turn:
        number = (turn + own) % seated
        counter = _seat(job, number) + Seat.REMAINING
        remaining = k.variable(counter.atomic_load())
        with k.loop_while(lambda: remaining > 0):
            # The job cannot end while a claimed chunk is unreported, so after a claim its words hold still.
            with k.when(counter.atomic_replace(remaining, remaining - 1)):
                chunk = job[Job.FIRST] + job[Job.COUNT] * (number + 1) // job[Job.SEATED] - remaining
                k.call(job[Job.FUNCTION], job[Job.ARGUMENTS], chunk, job[Job.THREADS], scratch, job[Job.FAULT])
                finished += 1
            remaining.set(counter.atomic_load())
    (job + Job.FINISHED).atomic_add(finished)


@dataclass(frozen=True)
class Share:
    """`(pool, function, arguments, first, count, threads, scratch, fault)`: run `count` chunks, with help if free."""

    def emit(self, k: Code) -> None:
        pool, function, arguments, first, count, threads, scratch, fault = k.parameters(8)
        job = k.pointer(pool, INT64)
        with k.when(threads > 1), k.when((job + Job.TAKEN).atomic_replace(0, 1)):
            job[Job.FUNCTION], job[Job.ARGUMENTS], job[Job.FAULT] = function, arguments, fault
            job[Job.FIRST], job[Job.COUNT], job[Job.THREADS], job[Job.FINISHED] = first, count, threads, 0
            (job + Job.SEATED).atomic_store(threads)
            with k.loop(0, threads) as number:
                self._offer(k, _seat(job, number), count * (number + 1) // threads - count * number // threads)
            _run_chunks(k, job, 0, scratch)
            spins = k.variable(0)
            with k.loop_while(lambda: (job + Job.FINISHED).atomic_load() < count):
                relax(k, spins)
                spins += 1
            (job + Job.TAKEN).atomic_store(0)
            k.give()
        with k.loop(first, first + count) as chunk:
            k.call(function, arguments, chunk, threads, scratch, fault)

    @staticmethod
    def _offer(k: Code, seat: Pointer, chunks: Value) -> None:
        (seat + Seat.REMAINING).atomic_store(chunks)
        with k.when((chunks > 0) & (seat + Seat.ASLEEP).atomic_load().equals(1)):
            k.call_symbol("pthread_mutex_lock", INT32, seat + Seat.MUTEX)
            k.call_symbol("pthread_mutex_unlock", INT32, seat + Seat.MUTEX)
            k.call_symbol("pthread_cond_signal", INT32, seat + Seat.CONDITION)


@dataclass(frozen=True)
class Work:
    """`(pool, seat number, scratch)`: a worker's life. It never returns."""

    def emit(self, k: Code) -> None:
        pool, number, scratch = k.parameters(3)
        job = k.pointer(pool, INT64)
        seat = _seat(job, number)
        mutex, condition = seat + Seat.MUTEX, seat + Seat.CONDITION
        k.call_symbol("pthread_mutex_init", INT32, mutex, k.index(0))
        k.call_symbol("pthread_cond_init", INT32, condition, k.index(0))

        def idle() -> Value:
            return (seat + Seat.REMAINING).atomic_load().equals(0)

        with k.loop_while(lambda: number > 0):
            bedtime, spins = now(k) + _SPIN_NANOSECONDS, k.variable(0)
            with k.loop_while(lambda: idle() & (now(k) < bedtime)):
                relax(k, spins)
                spins += 1
            with k.when(idle()):
                # A caller stores its offer and then reads ASLEEP; this does the reverse, so one sees the other.
                k.call_symbol("pthread_mutex_lock", INT32, mutex)
                (seat + Seat.ASLEEP).atomic_store(1)
                with k.when(idle()):
                    k.call_symbol("pthread_cond_wait", INT32, condition, mutex)
                (seat + Seat.ASLEEP).atomic_store(0)
                k.call_symbol("pthread_mutex_unlock", INT32, mutex)
            with k.otherwise():
                _run_chunks(k, job, number, scratch)


class Pages:
    """Zeroed memory that costs nothing until it is touched, and that a forked child does not share."""

    def __init__(self, size: int) -> None:
        self._pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))


class Pool:
    """Seats for `size` threads. Workers start when a run first asks for them, and last as long as the process."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._state = Pages(8 * (Job.SEATS + size * Seat.WORDS))
        self.address = self._state.address
        self._threads = 1
        self._starting = threading.Lock()

    def enlist(self, threads: int, work: Function) -> int:
        """Have up to `threads` threads ready, counting the caller, and return how many that is.

        `work` is the compiled `Work`.
        """
        threads = min(threads, self.size)
        if threads > self._threads:
            with self._starting:
                for number in range(self._threads, threads):
                    self._start_worker(number, work)
        return threads

    def _start_worker(self, number: int, function: Function) -> None:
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


if hasattr(os, "register_at_fork"):
    # A child has none of its parent's workers.
    os.register_at_fork(after_in_child=process_pool.cache_clear)
