"""MiniLM on a stream of lengths under `torch.compile(backend="mindrt")`, against eager mode and Inductor."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks import zoo
from benchmarks.processes import Remote, take_turns
from benchmarks.section import Settings, Table

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LENGTHS = range(4, 129)

EAGER, INDUCTOR, TRACING = "eager", "Inductor, frozen", "Torch's tracing alone"
ENGINES = {
    EAGER: None,
    TRACING: {"backend": "aot_eager"},
    INDUCTOR: {"backend": "inductor"},
    "mindrt, live weights": {"backend": "mindrt"},
    "mindrt, frozen": {"backend": "mindrt", "options": {"freeze": True}},
}


class Engine:
    """One way to run the model, in a process of its own."""

    def __init__(self, name: str, threads: int, cache: str) -> None:
        # Empty caches make the first call a cold start.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, MINDRT_CACHE_DIR=cache)
        os.environ["TORCHINDUCTOR_FREEZING"] = str(int(name == INDUCTOR))
        import torch
        from transformers import AutoModel

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        module, how = AutoModel.from_pretrained(MODEL).eval(), ENGINES[name]
        self._run = torch.compile(module, **how) if how else module

    def __call__(self, seed: int, count: int) -> tuple[float, np.ndarray]:
        """The mean seconds of `count` requests, and the last result."""
        import torch

        random, total = np.random.default_rng(seed), 0.0
        for length in random.choice(LENGTHS, count):
            feeds = {name: torch.from_numpy(array) for name, array in zoo.sentences(random, 1, length).items()}
            for tensor in feeds.values():
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
            start = time.perf_counter()
            result = self._run(**feeds).last_hidden_state
            total += time.perf_counter() - start
        return total / count, result.numpy()


def measure(settings: Settings) -> Iterator[Table]:
    turns, count = (3, 15) if settings.quick else (9, 40)
    names = [name for name in ENGINES if not (settings.quick and name in (INDUCTOR, TRACING))]
    with ExitStack() as stack:
        engines, first_calls = {}, {}
        for name in names:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            engines[name] = stack.enter_context(Remote(Engine, name, settings.threads, cache))
            first_calls[name] = engines[name](turns, 1)[0]
            engines[name](turns + 1, count)
        players = {name: partial(_play, engine, count) for name, engine in engines.items() if name != TRACING}
        played = take_turns(players, turns)

    def speed_up(name: str, peer: str) -> float | None:
        if name not in played or peer not in played:
            return None
        return statistics.median(theirs[0] / ours[0] for ours, theirs in zip(played[name], played[peer], strict=True))

    table = Table(
        "torch.compile: MiniLM, batch 1, lengths from 4 to 128",
        ("Engine", "ms a request", "Against eager", "Against Inductor", "First call, s"),
        note="The targets: frozen, 1.6 against eager and 1.2 against Inductor; live, 1.0 against eager; "
        "and a first call within 4 s of Torch's tracing alone. Every cache starts empty.",
    )
    for name in names:
        milliseconds = 1000 * statistics.median(turn[0] for turn in played[name]) if name in played else None
        table.rows.append((name, milliseconds, speed_up(name, EAGER), speed_up(name, INDUCTOR), first_calls[name]))
    for name, results in played.items():
        error = max(zoo.error(ours[1], theirs[1]) for ours, theirs in zip(results, played[EAGER], strict=True))
        if not error <= 1e-4:
            table.faults.append(f"{name} differs from eager mode by {error:.1e}")
    yield table


def _play(engine: Remote, count: int, turn: int) -> tuple[float, np.ndarray]:
    return engine(turn, count)
