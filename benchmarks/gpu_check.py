"""A first visit to a GPU: `python -m benchmarks.gpu_check [step ...]`, offline and within nine minutes.

The steps go from the most telling to the least. Each has a process and a time limit of its own, and writes straight
into the report, so a crash or a hang loses only the rest of that step.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

SECONDS = {
    "minilm": 45,
    "replay": 35,
    "decoder": 90,
    "minilm-latency": 90,
    "changing-lengths": 90,
    "bert-latency": 105,
    "operators": 75,
}
"""The functions of `benchmarks.gpu_steps`, and the time that each is sure of. It may also use what others left."""


class Step(NamedTuple):
    command: Sequence[str]
    """The seconds that it has are appended."""
    seconds: float


def run_step(command: Sequence[str], seconds: float, report: TextIO) -> str:
    """How it ended. Whatever it has started ends with it."""
    process = subprocess.Popen(
        [*command, str(seconds)], stdout=report, stderr=report, cwd=Path(__file__).parents[1], start_new_session=True
    )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver may not even die.
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
    return f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed" if status else "passed"


def visit(steps: Mapping[str, Step], file: Path) -> dict[str, str]:
    """Run the steps, show each one's part of the report as it ends, and return how each did."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("")
    endings, deadline = {}, time.monotonic()
    with file.open("a", buffering=1) as report, file.open(errors="replace") as written:
        for name, step in steps.items():
            start = time.monotonic()
            deadline += step.seconds
            report.write(f"## {name}\n\n```\n")
            endings[name] = run_step(step.command, max(deadline - start, 0), report)
            report.write(f"```\n\n**{endings[name]}** after {time.monotonic() - start:.0f} s\n\n")
            print(written.read(), end="", flush=True)
        report.write("## Summary\n\n" + "".join(f"- {name}: {ending}\n" for name, ending in endings.items()))
        print(written.read())
    return endings


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", epilog=f"Steps: {', '.join(SECONDS)}.")
    parser.add_argument("steps", nargs="*", help="by default, all")
    parser.add_argument("--device", default="cuda", help="torch-cpu is a rehearsal, on shallow models")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--slower", type=float, default=1, help="multiplies the time limits")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(SECONDS):
        parser.error(f"there is no step {', '.join(unknown)}. {parser.epilog}")
    # As an exception, so that the step under way is ended too.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    os.environ["HF_HUB_OFFLINE"] = "1"
    command = [sys.executable, "-u", "-m", "benchmarks.gpu_steps", arguments.device]
    steps = {name: Step([*command, name], SECONDS[name] * arguments.slower) for name in arguments.steps or SECONDS}
    return any(ending != "passed" for ending in visit(steps, arguments.report).values())


if __name__ == "__main__":
    sys.exit(main())
