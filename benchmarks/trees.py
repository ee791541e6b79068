"""Ensembles of trees, on one row and on many. OpenVINO has no such operators, so the one peer is onnxruntime."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import zoo
from benchmarks.engines import ENGINES
from benchmarks.ensembles import FEATURES
from benchmarks.latency import milliseconds
from benchmarks.processes import Remote, take_turns
from benchmarks.section import Settings, Table
from benchmarks.workloads import Turn

MODELS = {"forest": "Random forest, 100 full trees", "boosted": "XGBoost, 500 trees of depth 6"}
BATCHES = ((1, 2000, 1.0), (10_000, 3, 4.0))
"""The rows of a request, the requests in a turn, and the target."""


def player(engine: str, path: Path, threads: int) -> Callable[[int, int, int], Turn]:
    run = ENGINES[engine](path, threads)

    def play(rows: int, requests: int, seed: int) -> Turn:
        seconds = []
        for x in zoo.normal(np.random.default_rng(seed), requests, rows, FEATURES):
            start = time.perf_counter()
            outputs = run({"X": x})
            seconds.append(time.perf_counter() - start)
        return Turn(seconds, [], outputs[0])

    return play


def measure(settings: Settings) -> Iterator[Table]:
    columns = ["Model", "Rows", "mindrt (ms)", "onnxruntime (ms)", "Ratio to onnxruntime", "Target", "Error"]
    table = Table("Trees", columns, note=f"Each row has {FEATURES} features, and no row comes twice.")
    for recipe, title in MODELS.items():
        path = zoo.exported(recipe, "ensembles")()
        with ExitStack() as stack:
            players = {
                engine: stack.enter_context(Remote(player, engine, path, settings.threads))
                for engine in ("mindrt", "onnxruntime")
            }
            for rows, requests, target in BATCHES:
                turns = {engine: partial(remote, rows, requests) for engine, remote in players.items()}
                ours, theirs = (played[1:] for played in take_turns(turns, 3 if settings.quick else 8).values())
                error = max(zoo.error(own.answer, peer.answer) for own, peer in zip(ours, theirs, strict=True))
                if error > 1e-4:
                    table.faults.append(f"{recipe} differs from onnxruntime by {error:.2g}.")
                own_time, peer_time = milliseconds(ours), milliseconds(theirs)
                table.rows.append([title, rows, own_time, peer_time, peer_time / own_time, target, error])
    yield table
