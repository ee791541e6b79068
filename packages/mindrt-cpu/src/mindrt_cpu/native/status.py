"""The words that the threads of one launch have in common, and how they learn that it is to stop.

Only Python knows of Ctrl-C, cancellation and deadlines. So the thread that launched a tape takes the GIL now and then,
wherever in a kernel it is, and calls the run's `check`. If that raises, every thread abandons its work at its next
checkpoint. The exception stays set meanwhile, and is raised when the walk returns, as from any C extension.
"""

from __future__ import annotations

from dataclasses import dataclass

from mindrt_cpu.native.codegen import INT32, INT64, Code, Pointer, Value
from mindrt_cpu.native.system_calls import now
from mindrt_cpu.runtime.pool import SCRATCH_BYTES
from mindrt_cpu.runtime.words import Status

_CHECK_RAISED = -1


def status_after(k: Code, scratch: Value) -> Pointer:
    return k.pointer(scratch + SCRATCH_BYTES, INT64)


def release_gil(k: Code, status: Pointer) -> None:
    status[Status.THREAD_STATE] = k.call_symbol("PyEval_SaveThread", INT64)
    status[Status.NEXT_CHECK] = now(k) + status[Status.CHECK_INTERVAL]


def take_gil(k: Code, status: Pointer) -> None:
    k.call_symbol("PyEval_RestoreThread", INT32, status[Status.THREAD_STATE])


def should_stop(k: Code, status: Value | Pointer, scratch: Value) -> Value:
    """On the launching thread this reads the clock, which takes some 25 ns. On the others it is one load."""
    return k.call(_ShouldStop(), status, scratch).differs(0)


@dataclass(frozen=True)
class _ShouldStop:
    def emit(self, k: Code) -> None:
        address, scratch = k.parameters(2)
        status = k.pointer(address, INT64)
        site = status + Status.SITE
        is_launcher = status_after(k, scratch).address.equals(address)
        with k.when(is_launcher & site.atomic_load().equals(0)), k.when(now(k) >= status[Status.NEXT_CHECK]):
            take_gil(k, status)
            result = k.call_symbol("PyObject_CallNoArgs", INT64, status[Status.CHECK])
            with k.when(result.equals(0)):
                site.atomic_store(_CHECK_RAISED)
            with k.otherwise():
                k.call_symbol("Py_DecRef", INT32, result)
            release_gil(k, status)
        k.give(site.atomic_load())
