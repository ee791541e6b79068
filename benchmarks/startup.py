"""From a new process to the first result with a folder of compiled programs, and what processes then share."""

import json
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import small_models, zoo
from benchmarks.footprint import compile_bytecode
from benchmarks.section import Settings, Table

TARGETS = {"minilm": 1.5, "resnet50": 1.5, "piper": 1.5, "smollm2": 1.5, "silero": 0.8, "small-mlp": 0.8}
"""onnxruntime's time over mindrt's."""
SHARING_PROCESSES = 4


@dataclass(frozen=True)
class Started:
    """A process that has its first result, and is still alive."""

    pid: int
    seconds: float
    facts: dict[str, object]

    def megabytes(self, file: str, field: str) -> float:
        return (
            int(re.findall(rf"^{field}:\s*(\d+)", Path(f"/proc/{self.pid}/{file}").read_text(), re.M)[0]) * 1024 / 1e6
        )


@dataclass(frozen=True)
class Subject:
    """A model with its feeds and its folder."""

    path: Path
    scratch: Path
    threads: int

    @staticmethod
    def of(model: str, scratch: Path, threads: int) -> "Subject":
        is_small = model not in zoo.MODELS
        scratch.mkdir()
        (scratch / "feeds").write_bytes(pickle.dumps(small_models.feeds(model) if is_small else zoo.feeds(model)))
        return Subject(small_models.write(model, scratch) if is_small else zoo.path(model), scratch, threads)

    @contextmanager
    def started(self, engine: str) -> Iterator[Started]:
        script = Path(__file__).with_name("first_result.py")
        arguments = (engine, self.path, self.scratch / "feeds", self.threads, self.scratch / "compiled")
        command = [sys.executable, "-P", script, *map(str, arguments)]
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        born = time.perf_counter()
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
            process.stdout.readline()
            seconds = time.perf_counter() - born
            yield Started(process.pid, seconds, json.loads(process.stdout.readline()))


def measure(settings: Settings) -> Iterator[Table]:
    compile_bytecode()
    turns = 3 if settings.quick else 9
    table = Table(
        "Starting from a folder of compiled programs",
        ["Model", "mindrt (s)", "onnxruntime (s)", "Ratio", "Target", "Peak (MB)", "onnxruntime (MB)", "Peak over its"],
        note=f"From the start of a new Python process to its first result: the median of {turns}, taken in turns. The "
        "peak is resident memory until then, and its target is at most 1.1. It is checked that each load compiles "
        "nothing, imports neither onnx nor llvmlite, and gives the bits of the load that filled the folder.",
    )
    with TemporaryDirectory() as scratch:
        subjects = {it: Subject.of(it, Path(scratch, it), settings.threads) for it in settings.chosen(TARGETS)}
        for model, subject in subjects.items():
            print(f"starting {model}", file=sys.stderr)
            add_row(table, model, subject, turns)
        yield table
        if "smollm2" in subjects:
            yield sharing(subjects["smollm2"])


def add_row(table: Table, model: str, subject: Subject, turns: int) -> None:
    with subject.started("mindrt") as fresh:
        expected = {"bits": fresh.facts["bits"], "compiles": 0, "imports": []}
    seconds: dict[str, list[float]] = {"mindrt": [], "onnxruntime": []}
    peaks = {}
    for engine in [*seconds] * turns:
        with subject.started(engine) as process:
            seconds[engine].append(process.seconds)
            peaks[engine] = process.megabytes("status", "VmHWM")
        if engine == "mindrt" and process.facts != expected:
            table.faults.append(f"{model} from the folder: {process.facts}, and not {expected}.")
    own, peer = map(median, seconds.values())
    table.rows.append(
        [model, own, peer, peer / own, TARGETS[model], *peaks.values(), peaks["mindrt"] / peaks["onnxruntime"]]
    )


def sharing(subject: Subject) -> Table:
    table = Table(
        "Processes on one entry of SmolLM2",
        ["Processes", "Proportional memory (MB)", "Times one's"],
        note="The sum of their proportional set sizes, after a first result each. The target is under 1.4.",
    )
    for count in (1, SHARING_PROCESSES):
        with ExitStack() as alive:
            processes = [alive.enter_context(subject.started("mindrt")) for _ in range(count)]
            total = sum(process.megabytes("smaps_rollup", "Pss") for process in processes)
        table.rows.append([count, total, total / table.rows[0][1] if table.rows else None])
    return table
