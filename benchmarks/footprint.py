"""What each model costs besides its runs: time to the first result, peak memory, and compilations for new shapes."""

import compileall
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import zoo
from benchmarks.engines import ENGINES, Mindrt
from benchmarks.processes import isolated, peak_megabytes
from benchmarks.section import Settings, Table
from benchmarks.workloads import HELD_OUT, WORKLOADS, play

MODELS = ("minilm", "minilm-int8", "resnet50", "smollm2", "piper", "silero", "magika", "mobilenet")
"""The zoo's others are measured when they are named."""


@dataclass(frozen=True)
class Life:
    """Of one process."""

    seconds_to_result: float
    megabytes: float
    later_compiles: int


def live(engine: str, model: str, path: Path, threads: int, kernel_cache: str, born: float) -> Life:
    os.environ["MINDRT_CACHE_DIR"] = kernel_cache
    run = ENGINES[engine](path, threads)
    run(zoo.feeds(model))
    seconds = time.time() - born

    def compiles() -> int:
        return run.model.stats().compiles if isinstance(run, Mindrt) else 0

    before = compiles()
    for feeds in zoo.samples(model)[1:]:
        run(feeds)
    for workload in (WORKLOADS | HELD_OUT).values():
        if workload.model == workload.peers_model == model:
            play(replace(workload, requests=max(2, workload.requests // 2)), run, seed=0)
    return Life(seconds, peak_megabytes(), compiles() - before)


def compile_bytecode() -> None:
    """pip does this for the peer. An editable install under PYTHONDONTWRITEBYTECODE would parse at every start."""
    for package in filter(None, map(find_spec, ("mindrt", "mindrt_cpu", "mindrt_graphkernel", "benchmarks"))):
        compileall.compile_dir(Path(package.origin).parent, quiet=1)


def measure(settings: Settings) -> Iterator[Table]:
    compile_bytecode()
    table = Table(
        "Start-up and memory",
        [
            "Model",
            "Empty cache (s)",
            "Warm cache (s)",
            "onnxruntime (s)",
            "Peak (MB)",
            "onnxruntime (MB)",
            "Peak over onnxruntime's",
            "With a warm cache",
            "Compilations for new shapes",
        ],
        note="Times run from the start of a new Python process to its first result, with an empty and a warm kernel "
        "cache. The peak is resident memory over the model's workloads and sample shapes, in the larger of those two "
        "processes. The targets are 10 s and 3 s (for MiniLM, 4 s and 1.5 s), 1.25 times onnxruntime's peak, and no "
        "compilation.",
    )
    for model in settings.chosen(zoo.MODELS if settings.names else MODELS[:1] if settings.quick else MODELS):
        print(f"starting {model}", file=sys.stderr)
        path = zoo.path(model)
        with tempfile.TemporaryDirectory() as cache:
            # The peer goes first, so that the model's file is in the page cache when mindrt's clock starts.
            peer, cold, warm = (
                isolated(live, engine, model, path, settings.threads, cache, time.time())
                for engine in ("onnxruntime", "mindrt", "mindrt")
            )
        peak = max(cold.megabytes, warm.megabytes)
        times = [life.seconds_to_result for life in (cold, warm, peer)]
        ratios = [megabytes / peer.megabytes for megabytes in (peak, warm.megabytes)]
        table.rows.append([model, *times, peak, peer.megabytes, *ratios, cold.later_compiles])
    yield table
