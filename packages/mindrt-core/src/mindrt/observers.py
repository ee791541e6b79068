"""Observers: pass them to `run` or `submit`, or to `load` as plugins to have them watch every run."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mindrt.actors.context import KernelCallbacks, KernelEvent, OpContext
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import RunError
from mindrt.hooks.observer import Observer
from mindrt.ir import dtypes, printable
from mindrt.ir.graph import name_origins

__all__ = ["KernelCallbacks", "KernelEvent", "NanCheck", "Observer", "ProfileRow", "Profiler"]


@dataclass(frozen=True)
class ProfileRow:
    """One kernel's totals."""

    kernel: str
    nodes: str
    device: str
    calls: int
    seconds: float


@dataclass(frozen=True, slots=True)
class _Span:
    name: str
    start: float
    seconds: float
    thread: int
    run: int
    nodes: str = ""
    device: str = ""


class Profiler(Observer):
    """Times every kernel. The table covers all its runs, and the trace their last `most_events` launches.

    An observed run launches its kernels one by one and waits for each, so it is slower than an ordinary one.
    """

    def __init__(self, *, most_events: int = 1_000_000) -> None:
        self._spans: deque[_Span] = deque(maxlen=most_events)
        self._totals: dict[tuple[str, str, str], tuple[int, float]] = {}
        self._starts: dict[object, float] = {}
        self._lock = threading.Lock()

    def mindrt_run_started(self, context: OpContext) -> None:
        self._starts[context] = time.perf_counter()

    def mindrt_kernel_callbacks(self, context: OpContext) -> KernelCallbacks:
        starts: dict[int, float] = {}

        def before(event: KernelEvent) -> None:
            starts[id(event)] = time.perf_counter()

        def after(event: KernelEvent) -> None:
            for device in context.devices:
                device.synchronize(context)
            start = starts.pop(id(event))
            seconds, key = time.perf_counter() - start, (event.kernel, name_origins(event.origins), event.device)
            self._spans.append(
                _Span(event.kernel, start, seconds, threading.get_native_id(), context.sequence, *key[1:])
            )
            with self._lock:
                calls, total = self._totals.get(key, (0, 0.0))
                self._totals[key] = (calls + 1, total + seconds)

        return KernelCallbacks(before, after)

    def mindrt_run_finished(self, context: OpContext) -> None:
        if (start := self._starts.pop(context, None)) is not None:
            seconds = time.perf_counter() - start
            self._spans.append(_Span("run", start, seconds, threading.get_native_id(), context.sequence))

    def rows(self) -> list[ProfileRow]:
        """The slowest first."""
        with self._lock:
            rows = [ProfileRow(*key, *totals) for key, totals in self._totals.items()]
        return sorted(rows, key=lambda row: -row.seconds)

    def table(self) -> str:
        rows = self.rows()
        total, width = sum(row.seconds for row in rows), max((len(row.kernel) for row in rows), default=6)
        lines = [f"{'ms':>10} {'share':>6} {'calls':>7}  {'kernel':{width}}  {'device':9}  nodes"]
        for row in rows:
            figures = f"{row.seconds * 1e3:10.3f} {row.seconds / total:6.1%} {row.calls:7}"
            lines.append(printable(f"{figures}  {row.kernel:{width}}  {row.device:9}  {row.nodes}"))
        return "\n".join(lines)

    def trace(self) -> dict[str, object]:
        """The launches in Chrome's trace format, which Perfetto opens. Its times are in microseconds."""
        spans = sorted(self._spans.copy(), key=lambda span: span.start)
        events = [
            {
                "name": span.name,
                "cat": span.device or "run",
                "ph": "X",
                "ts": (span.start - spans[0].start) * 1e6,
                "dur": span.seconds * 1e6,
                "pid": os.getpid(),
                "tid": span.thread,
                "args": {"run": span.run, "nodes": span.nodes},
            }
            for span in spans
        ]
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.trace()), encoding="utf-8")

    def __str__(self) -> str:
        return self.table()


class NanCheck(Observer):
    """Fails a run with a `RunError` that names the first node to give a NaN.

    To see inside fused kernels it runs an unfused build of the graph, which is compiled on first use.
    """

    unfused = True

    def mindrt_kernel_callbacks(self, context: OpContext) -> KernelCallbacks:
        def count(tensor: DeviceTensor) -> int:
            return int(np.isnan(context.read(tensor)).sum()) if tensor.dtype in dtypes.FLOATS else 0

        def after(event: KernelEvent) -> None:
            for tensor in event.outputs:
                if found := count(tensor):
                    inherited = any(map(count, event.inputs))
                    cause = (
                        "A feed or a weight that it reads has NaN already." if inherited else "Its inputs have none."
                    )
                    raise RunError(f"{name_origins(event.origins)} gave {found} NaN in {tensor.type}. {cause}")

        return KernelCallbacks(after=after)
