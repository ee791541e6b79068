"""How mindrt's time and memory grow with the batch and the length, and how its time falls with threads."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import zoo
from benchmarks.engines import Mindrt
from benchmarks.latency import contest, milliseconds, player
from benchmarks.processes import Remote, isolated, peak_megabytes, take_turns
from benchmarks.section import Settings, Table
from benchmarks.workloads import WORKLOADS

LARGE_WORKLOADS = ("minilm-1x128", "minilm-32x128", "resnet50", "piper")
BATCHES = {"minilm": (3, 128), "resnet50": (1, 224, 224)}
LENGTHS = (1024, 4096, 16384)

ATTENTION = """
<ir_version: 9, opset_import: ["": 18]>
attention (float[1, 2, n, 64] query, float[1, 2, n, 64] key, float[1, 2, n, 64] value) => (float[1, 2, n, 64] result) {
    scale = Constant<value = float {0.125}>()
    columns = Transpose<perm = [0, 1, 3, 2]>(key)
    scores = MatMul(query, columns)
    scaled = Mul(scores, scale)
    weights = Softmax(scaled)
    result = MatMul(weights, value)
}
"""


def measure(settings: Settings) -> Iterator[Table]:
    yield threads(settings)
    yield batches(settings)
    yield attention(settings)


def threads(settings: Settings) -> Table:
    table = Table(
        "Threads",
        ["Workload", "One thread (ms)", f"{settings.threads} threads (ms)", "Speed-up"],
        note="The target for two threads is 1.7.",
    )
    for name in settings.chosen(LARGE_WORKLOADS):
        path = zoo.path(WORKLOADS[name].model)
        with Remote(player, "mindrt", path, 1) as one, Remote(player, "mindrt", path, settings.threads) as many:
            slow, fast = map(milliseconds, contest({"one": one, "many": many}, name, settings.quick).values())
        table.rows.append([name, slow, fast, slow / fast])
    return table


def batch_timer(model: str, path: Path, sizes: tuple[int, ...], threads: int) -> Callable[[int], tuple[float, float]]:
    """A function that gives one run's milliseconds, and the megabytes that it holds and returns."""
    run = Mindrt(path, threads)
    at_rest = run.model.stats().bytes_held

    def timed(seed: int) -> tuple[float, float]:
        feeds = zoo.feeds(model, *sizes, seed=seed)
        run(feeds)  # wakes the threads and the caches after the pause, which would weigh on the small batch alone
        start = time.perf_counter()
        outputs = run(feeds)
        elapsed = time.perf_counter() - start
        return 1e3 * elapsed, (run.model.stats().bytes_held - at_rest + sum(output.nbytes for output in outputs)) / 1e6

    return timed


def batches(settings: Settings) -> Table:
    table = Table(
        "Ten times the batch",
        ["Model", "Batch", "Time (ms)", "Time grows by", "Memory (MB)", "Memory grows by"],
        note="Memory is the growth of `stats().bytes_held`, plus the outputs. The target for both is at most 11.",
    )
    for model in settings.chosen(BATCHES):
        batch, *rest = BATCHES[model]
        with ExitStack() as stack:
            players = {
                str(size): stack.enter_context(
                    Remote(batch_timer, model, zoo.path(model), (size, *rest), settings.threads)
                )
                for size in (batch, 10 * batch)
            }
            turns = take_turns(players, 1 if settings.quick else 5)
        small, large = ([median(figures) for figures in zip(*played, strict=True)] for played in turns.values())
        table.rows.append([model, " to ".join(players), large[0], large[0] / small[0], large[1], large[1] / small[1]])
    return table


def attention_megabytes(length: int, threads: int) -> float:
    import onnx.parser

    import mindrt

    model = mindrt.load(onnx.parser.parse_model(ATTENTION), threads=threads)
    model.run({name: np.zeros((1, 2, 64, 64), np.float32) for name in model.inputs})
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of compilation
    before = peak_megabytes()
    model.run({name: zoo.normal(np.random.default_rng(0), 1, 2, length, 64) for name in model.inputs})
    return peak_megabytes() - before


def attention(settings: Settings) -> Table:
    return Table(
        "Attention's memory",
        ["Length", "Growth of resident memory (MB)", "A matrix of scores would take (MB)"],
        [[length, isolated(attention_megabytes, length, settings.threads), 8 * length**2 / 1e6] for length in LENGTHS],
        note="Two heads of width 64, written as MatMul, Softmax and MatMul. The growth includes inputs and outputs.",
    )
