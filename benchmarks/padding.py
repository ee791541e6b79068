"""What `skip_padding` costs a batch that has no padding, and what it gains a library whose code is unchanged."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics

import numpy as np

from benchmarks import latency, zoo
from benchmarks.engines import Mindrt, Narrow
from benchmarks.processes import Remote, isolated, take_turns
from benchmarks.section import Settings, Table
from benchmarks.workloads import MASK, WORKLOADS, Turn, fixed, play

NAMES = ("unpadded-32x128", "unpadded-1x16", "ragged-bytes", "fastembed")
PARAGRAPHS = 128
BATCH = 32
LOADS = 4

Player = Callable[[int], Turn]


def unpadded(threads: int, batch: int, length: int, rounds: int) -> tuple[list[Turn], list[Turn]]:
    """The turns with `skip_padding`, and without.

    Where a load's weights happen to lie in memory moves its time by 3%, which is all that is to be measured. So each
    kind is loaded several times, and all take short turns in one process.
    """
    runs = [Mindrt(zoo.path("minilm"), threads, skip_padding=it) for it in (MASK, None) * LOADS]
    workload = replace(WORKLOADS["minilm-32x128"], script=fixed(batch, length), requests=1 if batch > 1 else 30)
    full = {MASK: np.ones((batch, length), np.int64)}
    turns = [play(workload, lambda feeds, run=run: run(feeds | full), seed) for seed in range(rounds) for run in runs]
    return turns[len(runs) :: 2], turns[len(runs) + 1 :: 2]


def ragged(engine: str, threads: int, narrow: Narrow | None = None) -> Player:
    return partial(latency.player(engine, zoo.path("minilm"), threads, narrow, MASK), "minilm-ragged")


def paragraphs() -> list[str]:
    """The prose of Python's reference manual, in its own order."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n") if not block.startswith(" "))
    return [" ".join(block.split()) for block in blocks if block.rstrip().endswith(".")]


def embedder(threads: int, options: Mapping[str, str] | None) -> Player:
    """fastembed, from text to vectors. With `options`, they are given to `install` first."""
    if options is not None:
        import mindrt.compat.onnxruntime

        mindrt.compat.onnxruntime.install(**options)
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import cached_assets_path

    source = ModelSource(hf=zoo.MINILM)
    TextEmbedding.add_custom_model(zoo.MINILM, PoolingType.MEAN, True, source, dim=384, model_file="onnx/model.onnx")
    model = TextEmbedding(zoo.MINILM, cache_dir=str(cached_assets_path("mindrt", "zoo", "fastembed")), threads=threads)
    corpus = paragraphs()

    def embed(seed: int) -> Turn:
        texts = np.random.default_rng(seed).choice(corpus, PARAGRAPHS, replace=False).tolist()
        start = time.perf_counter()
        vectors = np.array(list(model.embed(texts, batch_size=BATCH)))
        return Turn([(time.perf_counter() - start) * BATCH / PARAGRAPHS], [0], vectors)

    return embed


def contest(builds: Mapping[str, Callable[[], Player]], quick: bool) -> dict[str, list[Turn]]:
    """Each player's turns, less the first, which warms it up."""
    with ExitStack() as stack:
        players = {name: stack.enter_context(Remote(build)) for name, build in builds.items()}
        return {name: turns[1:] for name, turns in take_turns(players, 3 if quick else 6).items()}


def add_row(
    table: Table, names: tuple[str, str], turns: Mapping[str, list[Turn]], target: float | None, bound: float
) -> None:
    """`names` are the workload's and the baseline's. `bound` is what the error may be."""
    ours, theirs = (turns[name] for name in names)
    own, baseline = latency.milliseconds(ours), latency.milliseconds(theirs)
    error = max(zoo.error(a.answer, b.answer) for a, b in zip(ours, theirs, strict=True))
    if error > bound:
        table.faults.append(f"{names[0]} differs from {names[1]} by {error:.2g}.")
    table.rows.append([names[0], own, names[1], baseline, baseline / own, target, error])


def measure(settings: Settings) -> Iterator[Table]:
    threads = settings.threads
    table = Table(
        "With `skip_padding`",
        ["Workload", "mindrt (ms)", "Baseline", "Baseline (ms)", "Ratio", "Target", "Error"],
        note=f"All are MiniLM. fastembed is timed from text to vectors, on paragraphs in batches of {BATCH}. "
        "It sorts them by length, which leaves little padding.",
    )
    for name in settings.chosen(NAMES):
        print(f"timing {name}", file=sys.stderr)
        if name == "fastembed":
            options = {name: {"skip_padding": MASK}, f"{name}-bytes": {"skip_padding": MASK, "precision": "int8"}}
            builds = {it: partial(embedder, threads, options.get(it)) for it in (*options, "onnxruntime")}
            turns = contest(builds, settings.quick)
            add_row(table, (name, "onnxruntime"), turns, None, 1e-4)
            add_row(table, (f"{name}-bytes", "onnxruntime"), turns, 3.0, 0.02)
        elif name == "ragged-bytes":
            peers = {f"{peer}, float32": partial(ragged, peer, threads) for peer in settings.peers}
            turns = contest({name: partial(ragged, "mindrt", threads, Narrow("int8")), **peers}, settings.quick)
            add_row(table, (name, min(peers, key=lambda peer: latency.milliseconds(turns[peer]))), turns, 6.0, 0.1)
        else:
            batch, length = map(int, name.removeprefix("unpadded-").split("x"))
            names = (name, "mindrt without it")
            both = isolated(unpadded, threads, batch, length, 3 if settings.quick else 13)
            add_row(table, names, dict(zip(names, both, strict=True)), 0.97, 1e-5)
    if table.rows:
        yield table
