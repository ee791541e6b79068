"""What mindrt itself costs: for a call, for each operator of a graph, for an eager operator, and for compiling."""

import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import small_models
from benchmarks.processes import Remote, take_turns
from benchmarks.section import Settings, Table

CHAIN_LENGTH = 500
OPERATORS = ("Add", "Mul", "Tanh", "Sub", "Relu")
X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


def measure(settings: Settings) -> Iterator[Table]:
    turns = 3 if settings.quick else 9
    with TemporaryDirectory() as folder:
        yield small_calls(Path(folder), settings.threads, turns)
        yield chain(Path(folder), settings.threads, turns)
        yield eager(turns)
        yield compiling(Path(folder), 1 if settings.quick else 3)


def write_chain(folder: Path, length: int) -> Path:
    """Elementwise operators on `x`, each reading the one before. The binary ones have a small weight each."""
    from onnx import TensorProto, helper, numpy_helper

    generator, nodes, weights = np.random.default_rng(0), [], []
    for index in range(length):
        operator = OPERATORS[index % len(OPERATORS)]
        inputs = [f"value{index - 1}" if index else "x"]
        if operator in ("Add", "Mul", "Sub"):
            centre = 0.1 if operator == "Sub" else 1
            weights.append(numpy_helper.from_array(np.float32(generator.normal(centre, 0.1, 4)), f"weight{index}"))
            inputs.append(weights[-1].name)
        nodes.append(helper.make_node(operator, inputs, [f"value{index}"]))
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 4]) for name in ("x", nodes[-1].output[0])]
    graph = helper.make_graph(nodes, "chain", ends[:1], ends[1:], weights)
    path = folder / f"chain{length}.onnx"
    path.write_bytes(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()
    )
    return path


def timer(function: Callable[[], object], calls: int) -> Callable[[int], tuple[float, np.ndarray]]:
    """Gives the median microseconds of a call, and its result."""
    return lambda turn: (1e6 * median(timeit.repeat(function, number=calls, repeat=9)) / calls, np.asarray(function()))


def chain_timer(engine: str, path: Path, threads: int) -> Callable[[int], tuple[float, np.ndarray]]:
    if engine == "onnxruntime":
        from benchmarks.engines import ENGINES

        run = ENGINES[engine](path, threads)
        return timer(lambda: run({"x": X})[0], 50)
    import mindrt

    model = mindrt.load(path, threads=threads, fuse=engine == "mindrt")
    return timer(lambda: next(iter(model.run({"x": X}).values())), 50)


def small_timer(engine: str, path: Path, threads: int) -> Callable[[int], tuple[float, np.ndarray]]:
    feeds = small_models.feeds(path.stem)
    calls = 1 if path.stem == "loop" else 1000
    if engine == "onnxruntime":
        from benchmarks.engines import ENGINES

        run = ENGINES[engine](path, threads)
        return timer(lambda: run(feeds)[0], calls)
    import mindrt

    model = mindrt.load(path, threads=threads)
    return timer(lambda: model.run(feeds)["y"], calls)


def eager_timer(engine: str) -> Callable[[int], tuple[float, np.ndarray]]:
    if engine == "torch":
        import torch

        x, add = torch.from_numpy(X), torch.add
    else:
        import mindrt

        x, add = mindrt.tensor(X), mindrt.ops.add
    return timer(lambda: add(x, x), 5000)


def compare(table: Table, players: dict[str, Remote], turns: int) -> Table:
    """The first player is the peer."""
    try:
        results = take_turns(players, turns)
    finally:
        for player in players.values():
            player.shutdown()
    (peer, expected), *_ = ((median(time for time, _ in each), each[0][1]) for each in results.values())
    for name, each in results.items():
        own = median(time for time, _ in each)
        table.rows.append([name, own, own / peer])
        if not np.allclose(each[0][1], expected, atol=1e-4):
            table.faults.append(f"{name} gives another result")
    return table


def small_calls(folder: Path, threads: int, turns: int) -> Table:
    table = Table(
        "A small model's call, and a loop's trips",
        ["Model and engine", "Run (µs)", "Times onnxruntime's"],
        note="small-mlp has layers of 32, 64, 64 and 4, with ReLU and softmax, on one row. The loop has "
        f"{small_models.TRIPS:,} trips around one Add of 8 floats. The target is at most 1.",
    )
    for model in ("small-mlp", "loop"):
        path = small_models.write(model, folder)
        engines = ("onnxruntime", "mindrt")
        compare(table, {f"{model}, {it}": Remote(small_timer, it, path, threads) for it in engines}, turns)
    return table


def chain(folder: Path, threads: int, turns: int) -> Table:
    table = Table(
        f"A chain of {CHAIN_LENGTH} operators on a tensor of 8 elements",
        ["Engine", "Run (µs)", "Times onnxruntime's"],
        note="The target is at most 1, and 3 with fusion off.",
    )
    path, engines = write_chain(folder, CHAIN_LENGTH), ("onnxruntime", "mindrt", "mindrt, fuse=False")
    return compare(table, {engine: Remote(chain_timer, engine, path, threads) for engine in engines}, turns)


def eager(turns: int) -> Table:
    table = Table(
        "One eager addition of 8 elements", ["Engine", "Call (µs)", "Times Torch's"], note="The target is at most 2."
    )
    return compare(table, {engine: Remote(eager_timer, engine) for engine in ("torch", "mindrt")}, turns)


def load_timer(path: Path) -> Callable[[int], float]:
    import mindrt

    def timed(turn: int) -> float:
        start = time.perf_counter()
        with mindrt.load(path):
            return time.perf_counter() - start

    timed(0)
    return timed


def compiling(folder: Path, turns: int) -> Table:
    table = Table(
        "Compiling ten times the nodes",
        ["Nodes", "Load (s)", "Grows by"],
        note="The chain above, with a warm kernel cache. The target is at most 15.",
    )
    lengths = (1000, 10_000)
    with (
        Remote(load_timer, write_chain(folder, lengths[0])) as few,
        Remote(load_timer, write_chain(folder, lengths[1])) as many,
    ):
        short, long = map(median, take_turns({"few": few, "many": many}, turns).values())
    table.rows += [[lengths[0], short, None], [lengths[1], long, long / short]]
    return table
