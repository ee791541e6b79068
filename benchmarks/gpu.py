"""The device `cuda` against Torch's eager mode, a graph captured by hand, and `torch.compile`.

A request goes from host input to the first token's or the pooled vector on the host. Every engine starts with empty
caches. `--device torch-cpu` is a dry run of this code, whose figures mean nothing.
"""

import operator
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from benchmarks.processes import Remote, Result, take_turns
from benchmarks.section import Settings, Table

SIZES = {"minilm": 128, "bert": 128, "resnet50": 224}
STREAM = "minilm-stream"
WORKLOADS = (*SIZES, STREAM)

OURS, EAGER, CAPTURED, GRAPHED, COMPILED = "mindrt", "eager", "captured", "reduce-overhead", "default"
LEAST_COSINE = 0.999
_DRY_SIZE = 32


def _open(cache: str, *arguments: object) -> Callable[..., object]:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{cache}/inductor", TRITON_CACHE_DIR=f"{cache}/triton")
    from benchmarks.gpu_engines import Engine

    return Engine(*arguments)


def _side_by_side(calls: Mapping[str, Callable[[], Result]]) -> dict[str, Result]:
    with ThreadPoolExecutor(len(calls)) as threads:
        return dict(zip(calls, threads.map(operator.call, calls.values()), strict=True))


@contextmanager
def _engines(names: Sequence[str], model: str, device: str, size: int, changing: bool) -> Iterator[dict[str, Remote]]:
    with ExitStack() as stack:
        caches = {name: stack.enter_context(tempfile.TemporaryDirectory()) for name in names}
        # Importing Torch and building the model are not measured, and so can be done side by side.
        yield _side_by_side(
            {
                name: lambda name=name: stack.enter_context(
                    Remote(_open, caches[name], name, model, device, size, changing)
                )
                for name in names
            }
        )


def _faults(workload: str, reports: Mapping[str, dict], peer: str) -> list[str]:
    from benchmarks.gpu_models import least_cosine

    cosine = least_cosine(reports[OURS]["result"], reports[peer]["result"])
    return [] if cosine >= LEAST_COSINE else [f"{workload}: the cosine against {peer} is {cosine:.4f}"]


def _fixed_shapes(models: Sequence[str], settings: Settings, dry: bool) -> Iterator[Table]:
    turns, count = (2, 2) if dry else (3, 20) if settings.quick else (7, 50)
    names = (OURS, EAGER, CAPTURED, GRAPHED)
    latency = Table("GPU: fixed shapes, float16, ms a request", ("Workload", *names, "Against the faster graph"))
    start_up = Table(
        "GPU: seconds from load to the first result, with empty caches",
        ("Model", OURS, GRAPHED, "Ratio"),
        note="mindrt starts from the bytes of an ONNX file, and torch.compile from the module.",
    )
    for model in models:
        size = _DRY_SIZE if dry else SIZES[model]
        with _engines(names, model, settings.device, size, changing=False) as engines:
            first = {name: engine([(1, size)], 0)["seconds"][0] for name, engine in engines.items()}
            start_up.rows.append((model, first[OURS], first[GRAPHED], first[GRAPHED] / first[OURS]))
            for batch in (1, 2 if dry else 32):
                for engine in engines.values():
                    engine([(batch, size)] * 5, 0)
                played = take_turns({name: partial(it, [(batch, size)] * count) for name, it in engines.items()}, turns)
                ms = {name: 1e3 * np.median([turn["seconds"] for turn in played[name]]).item() for name in names}
                workload, last = f"{model} {batch} x {size}", {name: played[name][-1] for name in names}
                latency.rows.append((workload, *ms.values(), min(ms[CAPTURED], ms[GRAPHED]) / ms[OURS]))
                latency.faults += _faults(workload, last, EAGER)
                latency.note = f"On {last[OURS]['processor']}."
    yield from (latency, start_up)


def _changing_lengths(settings: Settings, dry: bool) -> Table:
    count, longest = (6, _DRY_SIZE) if dry else (60 if settings.quick else 300, 512)
    shapes = [(1, length) for length in np.random.default_rng(0).integers(4, longest + 1, count).tolist()]
    with _engines((OURS, COMPILED, GRAPHED), "minilm", settings.device, longest, changing=True) as engines:
        started = _side_by_side({name: partial(engine, [(1, longest // 4)], 0) for name, engine in engines.items()})
        # reduce-overhead records a shape at its second coming, so the last two passes are warm.
        played = take_turns({name: partial(engine, shapes) for name, engine in engines.items()}, 5)
    table = Table(
        f"GPU: MiniLM on {count} lengths from 4 to {longest}, float16, ms a request",
        (
            "Engine",
            "First pass, mean",
            "Against 'default'",
            "First pass, slowest",
            "Warm, mean",
            "Device MB",
            "Compilations",
        ),
        note=f"On {started[OURS]['processor']}, after one request. 'default' is torch.compile's default mode.",
        faults=_faults(STREAM, {name: turns[-1] for name, turns in played.items()}, COMPILED),
    )
    for name, (first, *_, before_last, last) in played.items():
        cold, warm = first["seconds"], before_last["seconds"] + last["seconds"]
        compiles = last["compiles"] - started[name]["compiles"] if name == OURS else None
        mean, *others = (1e3 * seconds for seconds in (statistics.mean(cold), max(cold), statistics.mean(warm)))
        table.rows.append(
            (name, mean, sum(played[COMPILED][0]["seconds"]) / sum(cold), *others, last["megabytes"], compiles)
        )
    return table


def measure(settings: Settings) -> Iterator[Table]:
    import mindrt

    mindrt.tensor(0, device=settings.device)  # Says why, where the device cannot be used.
    dry = settings.device == "torch-cpu"
    if models := settings.chosen(SIZES):
        yield from _fixed_shapes(models, settings, dry)
    if settings.chosen([STREAM]):
        yield _changing_lengths(settings, dry)
