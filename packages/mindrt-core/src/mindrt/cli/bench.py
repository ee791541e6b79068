"""`mindrt bench`."""

import os
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec

import click
import numpy as np

from mindrt.cli.inputs import Feeds, Inputs
from mindrt.cli.job import Job, takes_inputs, takes_job
from mindrt.cli.terminal import Examples, json_option, note, show_json, show_table, working

Engine = Callable[[Feeds], object]

PERCENTILES = (50, 90, 99)
TURNS = 4
PAUSE = 0.1
"""Seconds between two engines' turns, in which the last one's threads stop spinning."""


@click.command(
    cls=Examples,
    epilog="""
    mindrt bench model.onnx --dim batch=1,8 --dim length=16,128
    mindrt bench model.onnx --input feeds.npz --threads 4 --no-onnxruntime
    """,
)
@takes_inputs
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=2.0,
    show_default=True,
    help="How long to time each engine at each shape.",
)
@click.option("--onnxruntime/--no-onnxruntime", "compare", default=True, help="Time it too, if it is installed.")
@json_option
@takes_job
def bench(job: Job, inputs: Inputs, seconds: float, compare: bool, as_json: bool) -> None:
    """Time a model, beside onnxruntime on the CPU.

    A --dim may list several sizes, and every combination is timed.
    """
    model = job.load()
    peer = _onnxruntime(job) if compare and find_spec("onnxruntime") else None
    rows = []
    for sizes, feeds in inputs.each(model.report().signature):
        label = " ".join(f"{name}={size}" for name, size in sizes.items())
        with working(f"Timing {label}", animated=False):
            model.run(feeds)
            engines = (
                {"mindrt": model.run, "onnxruntime": peer} if peer and _works(peer, feeds) else {"mindrt": model.run}
            )
            times = take_turns(engines, feeds, seconds)
        for engine, milliseconds in times.items():
            percentiles = {f"p{rank}_ms": float(np.percentile(milliseconds, rank)) for rank in PERCENTILES}
            ratio = float(np.median(milliseconds) / np.median(times["mindrt"]))
            figures = {"engine": engine, "runs": len(milliseconds), **percentiles, "ratio": ratio}
            rows.append({"sizes": sizes if as_json else label, **figures})
    if as_json:
        show_json(rows)
    else:
        columns = ("Sizes", "Engine", "Runs", *(f"p{rank} (ms)" for rank in PERCENTILES), "Time over mindrt's")
        show_table(columns, (list(row.values()) for row in rows))


def take_turns(engines: Mapping[str, Engine], feeds: Feeds, seconds: float) -> dict[str, list[float]]:
    """Each engine's milliseconds. Turns spread a slow spell of the machine over both."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(TURNS):
        for name, engine in engines.items():
            time.sleep(PAUSE * (len(engines) - 1))
            end, running = time.perf_counter() + seconds / TURNS, True
            while running:
                start = time.perf_counter()
                engine(feeds)
                times[name].append(1e3 * (time.perf_counter() - start))
                running = time.perf_counter() < end
    return times


def _onnxruntime(job: Job) -> Engine | None:
    from mindrt.frontends import hub

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        peer = import_module("onnxruntime")
        options = peer.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = job.options["threads"] or 0, 4
        path = hub.download(job.source) if job.source.startswith(hub.SCHEME) else job.source
        session = peer.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:  # its errors have no common base
        note(f"onnxruntime cannot load this model: {error}")
        return None
    return lambda feeds: session.run(None, feeds)


def _works(peer: Engine, feeds: Feeds) -> bool:
    try:
        peer(feeds)
    except Exception as error:
        note(f"onnxruntime cannot run these inputs: {error}")
        return False
    return True
