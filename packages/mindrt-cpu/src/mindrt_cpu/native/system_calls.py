"""The calls that generated code makes for the time and to sleep, in each system's own terms."""

from __future__ import annotations

from dataclasses import dataclass

from mindrt_cpu.native.codegen import INT32, INT64, Code, Pointer, Value
from mindrt_cpu.runtime.target import WINDOWS

_NANOSECONDS = 1_000_000_000
_MONOTONIC_CLOCKS = {"linux": 1, "darwin": 6}
_FOR_EVER = -1

SYSTEMS = (*_MONOTONIC_CLOCKS, WINDOWS)


def now(k: Code) -> Value:
    """The monotonic clock, in nanoseconds. It may tick as seldom as once a microsecond."""
    reading = k.stack(INT64, 2)
    if k.target.system == WINDOWS:
        k.call_symbol("QueryPerformanceCounter", INT32, reading)
        k.call_symbol("QueryPerformanceFrequency", INT32, reading + 1)
        seconds, ticks = divmod(reading[0], reading[1])
        return seconds * _NANOSECONDS + ticks * _NANOSECONDS // reading[1]
    k.call_symbol("clock_gettime", INT32, k.constant(_MONOTONIC_CLOCKS[k.target.system], INT32), reading)
    return reading[0] * _NANOSECONDS + reading[1]


@dataclass(frozen=True)
class ReadClock:
    """`()`: the time. It is the least function that calls the system."""

    def emit(self, k: Code) -> None:
        k.give(now(k))


def offer_core(k: Code) -> None:
    _call(k, "sched_yield", "SwitchToThread")


def initialise(k: Code, condition: Pointer, mutex: Pointer) -> None:
    """Make a condition and a mutex of zeroed memory, which on Windows they are already."""
    if k.target.system != WINDOWS:
        k.call_symbol("pthread_mutex_init", INT32, mutex, k.index(0))
        k.call_symbol("pthread_cond_init", INT32, condition, k.index(0))


def lock(k: Code, mutex: Pointer) -> None:
    _call(k, "pthread_mutex_lock", "AcquireSRWLockExclusive", mutex)


def unlock(k: Code, mutex: Pointer) -> None:
    _call(k, "pthread_mutex_unlock", "ReleaseSRWLockExclusive", mutex)


def signal(k: Code, condition: Pointer) -> None:
    _call(k, "pthread_cond_signal", "WakeConditionVariable", condition)


def wait(k: Code, condition: Pointer, mutex: Pointer) -> None:
    if k.target.system == WINDOWS:
        k.call_symbol("SleepConditionVariableSRW", INT32, condition, mutex, k.constant(_FOR_EVER, INT32), k.index(0))
    else:
        k.call_symbol("pthread_cond_wait", INT32, condition, mutex)


def _call(k: Code, in_posix: str, in_windows: str, *arguments: Pointer) -> None:
    k.call_symbol(in_windows if k.target.system == WINDOWS else in_posix, INT32, *arguments)
