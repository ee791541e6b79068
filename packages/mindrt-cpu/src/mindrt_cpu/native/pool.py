"""The code with which the pool's threads share the chunks of a kernel.

A caller takes the pool for one kernel, or works alone while another caller has it, so nobody ever waits for the pool.
Each thread has a queue with an equal run of the chunks. It works through its own, which keeps its reads sequential and
its rows in its cache, and then takes from the other queues: a busy or sleeping worker holds up nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mindrt_cpu.native import system_calls
from mindrt_cpu.native.codegen import BOOL, INT64, Code, Index, Pointer, Value, select
from mindrt_cpu.native.status import should_stop
from mindrt_cpu.native.system_calls import now
from mindrt_cpu.runtime.pool import Sharing, WorkQueue

_SPIN_NANOSECONDS = 500_000
"""How long a worker looks for more work before it sleeps: enough to bridge the Python between two runs."""
_SPINS_BEFORE_YIELD = 256


def _queue(job: Pointer, number: Index) -> Pointer:
    return job + Sharing.QUEUES + number * WorkQueue.WORDS


def relax(k: Code, spins: Value) -> None:
    """One turn of a wait. Now and then it offers the core, in case the thread that is waited for needs it."""
    k.do("call void @llvm.aarch64.hint(i32 1)" if k.target.is_arm else "call void @llvm.x86.sse2.pause()")
    with k.when((spins % _SPINS_BEFORE_YIELD).equals(_SPINS_BEFORE_YIELD - 1)):
        system_calls.offer_core(k)


def wait_for(counter: Pointer, count: Value, now_and_then: Callable[[], object]) -> None:
    """Spin until other threads have counted so far. The one that waits may be the only one that can hear Ctrl-C."""
    k = counter.code
    spins = k.variable(0)
    with k.loop_while(lambda: counter.atomic_load() < count):
        relax(k, spins)
        spins += 1
        with k.when((spins % _SPINS_BEFORE_YIELD).equals(0)):
            now_and_then()


def _run_chunks(k: Code, job: Pointer, own: Index, scratch: Value) -> None:
    """Claim and run chunks until no queue has any. If the launch is to stop, claim the rest and run none of them."""
    finished = k.variable(0)
    stopped = k.variable(k.constant(False, BOOL))
    active = (job + Sharing.ACTIVE).atomic_load()
    with k.loop(0, active) as turn:
        number = (turn + own) % active
        counter = _queue(job, number) + WorkQueue.REMAINING
        remaining = k.variable(counter.atomic_load())
        with k.loop_while(lambda: remaining > 0):
            claimed = select(stopped, remaining, 1)
            # The job cannot end while a claimed chunk is unreported, so after a claim its words hold still.
            with k.when(counter.atomic_replace(remaining, remaining - claimed)):
                finished += claimed
                with k.when(~stopped):
                    chunk = job[Sharing.FIRST] + job[Sharing.COUNT] * (number + 1) // job[Sharing.ACTIVE] - remaining
                    k.call(
                        job[Sharing.FUNCTION],
                        job[Sharing.ARGUMENTS],
                        chunk,
                        job[Sharing.THREADS],
                        scratch,
                        job[Sharing.FAULT],
                    )
                    stopped.set(should_stop(k, job[Sharing.FAULT], scratch))
            remaining.set(counter.atomic_load())
    (job + Sharing.FINISHED).atomic_add(finished)


@dataclass(frozen=True)
class Share:
    """`(pool, function, arguments, chunks, threads, scratch, status)`: run the chunks, with help once it is free."""

    def emit(self, k: Code) -> None:
        pool, function, arguments, chunks, threads, scratch, status = k.parameters(7)
        job = k.pointer(pool, INT64)
        taken = job + Sharing.TAKEN
        with k.loop(0, chunks) as first:
            with k.when((threads > 1) & taken.atomic_load().equals(0)), k.when(taken.atomic_replace(0, 1)):
                job[Sharing.FUNCTION] = function
                job[Sharing.ARGUMENTS] = arguments
                job[Sharing.FAULT] = status
                job[Sharing.FIRST] = first
                job[Sharing.COUNT] = count = chunks - first
                job[Sharing.THREADS] = threads
                job[Sharing.FINISHED] = 0
                (job + Sharing.ACTIVE).atomic_store(threads)
                with k.loop(0, threads) as number:
                    self._offer(k, _queue(job, number), count * (number + 1) // threads - count * number // threads)
                _run_chunks(k, job, 0, scratch)
                wait_for(job + Sharing.FINISHED, count, now_and_then=lambda: should_stop(k, status, scratch))
                taken.atomic_store(0)
                k.give()
            k.call(function, arguments, first, threads, scratch, status)
            with k.when(should_stop(k, status, scratch)):
                k.give()

    @staticmethod
    def _offer(k: Code, queue: Pointer, chunks: Value) -> None:
        (queue + WorkQueue.REMAINING).atomic_store(chunks)
        with k.when((chunks > 0) & (queue + WorkQueue.ASLEEP).atomic_load().equals(1)):
            system_calls.lock(k, queue + WorkQueue.MUTEX)
            system_calls.unlock(k, queue + WorkQueue.MUTEX)
            system_calls.signal(k, queue + WorkQueue.CONDITION)


@dataclass(frozen=True)
class Work:
    """`(pool, queue number, scratch)`: a worker's life. It never returns."""

    def emit(self, k: Code) -> None:
        pool, number, scratch = k.parameters(3)
        job = k.pointer(pool, INT64)
        queue = _queue(job, number)
        mutex, condition = queue + WorkQueue.MUTEX, queue + WorkQueue.CONDITION
        system_calls.initialise(k, condition, mutex)

        def idle() -> Value:
            return (queue + WorkQueue.REMAINING).atomic_load().equals(0)

        with k.loop_while(lambda: number > 0):
            bedtime, spins = now(k) + _SPIN_NANOSECONDS, k.variable(0)
            with k.loop_while(lambda: idle() & (now(k) < bedtime)):
                relax(k, spins)
                spins += 1
            with k.when(idle()):
                # A caller stores its offer and then reads ASLEEP; this does the reverse, so one sees the other.
                system_calls.lock(k, mutex)
                (queue + WorkQueue.ASLEEP).atomic_store(1)
                with k.when(idle()):
                    system_calls.wait(k, condition, mutex)
                (queue + WorkQueue.ASLEEP).atomic_store(0)
                system_calls.unlock(k, mutex)
            with k.otherwise():
                _run_chunks(k, job, number, scratch)
