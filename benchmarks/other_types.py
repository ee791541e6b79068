"""Models whose values are not plain numbers: labels, text, maps, and weights of 4 bits."""

import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import zoo
from benchmarks.engines import ENGINES
from benchmarks.processes import Remote, take_turns
from benchmarks.section import Settings, Table

ROWS = 10_000
WIDTH, BLOCK = 2048, 32
ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
WORDS = np.array([f"Word{number}" for number in range(20_000)], object)

Workload = tuple[list[onnx.NodeProto], np.ndarray, dict[str, np.ndarray]]
"""Nodes from `x` to `y`, the feed, and the weights."""


def zip_map(rows: int, classes: int) -> Workload:
    node = helper.make_node("ZipMap", ["x"], ["y"], domain=ML, classlabels_strings=WORDS[:classes].tolist())
    return [node], np.random.default_rng(0).random((rows, classes), np.float32), {}


def one_hot() -> Workload:
    node = helper.make_node("OneHotEncoder", ["x"], ["y"], domain=ML, cats_strings=WORDS[:50].tolist())
    return [node], np.random.default_rng(0).choice(WORDS[:60], (ROWS, 1)), {}


def word_counts(documents: int) -> Workload:
    """As skl2onnx writes a CountVectorizer with pairs of words."""
    random = np.random.default_rng(0)
    texts = [" ".join(WORDS[random.zipf(1.3, 100) % len(WORDS)]) for _ in range(documents)]
    singles = [word.lower() for word in WORDS[:10_000]]
    pairs = [word for first in singles[:100] for second in singles[:100] for word in (first, second)]
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0, "ngram_counts": [0, len(singles)]}
    tokens = {"tokenexp": "[a-zA-Z0-9_]+", "mark": 0, "mincharnum": 1, "pad_value": "#"}
    grams = {"pool_strings": singles + pairs, "ngram_indexes": range(len(singles) + len(pairs) // 2), "mode": "TF"}
    nodes = [
        helper.make_node("StringNormalizer", ["x"], ["lower"], case_change_action="LOWER", locale="C.UTF-8"),
        helper.make_node("Tokenizer", ["lower"], ["tokens"], domain=MICROSOFT, **tokens),
        helper.make_node("TfIdfVectorizer", ["tokens"], ["y"], **grams, **lengths),
    ]
    return nodes, np.array(texts, object), {}


def four_bits(rows: int, *, as_qdq: bool) -> Workload:
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (WIDTH, WIDTH), np.uint8)
    scales = random.random((WIDTH, WIDTH // BLOCK), np.float32) / 100
    x = random.standard_normal((rows, WIDTH), np.float32)
    if as_qdq:
        dequantise = helper.make_node("DequantizeLinear", ["q", "scales"], ["w"], axis=0, block_size=BLOCK)
        weights = {"q": (codes.T.astype(np.int8) - 8).astype("int4"), "scales": scales.T}
        return [dequantise, helper.make_node("MatMul", ["x", "w"], ["y"])], x, weights
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(WIDTH, -1, BLOCK // 2)
    sizes = {"K": WIDTH, "N": WIDTH, "block_size": BLOCK}
    node = helper.make_node("MatMulNBits", ["x", "q", "scales"], ["y"], domain=MICROSOFT, **sizes)
    return [node], x, {"q": packed, "scales": scales}


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "ZipMap, 1 row of 3": partial(zip_map, 1, 3),
    "ZipMap, 10,000 rows of 3": partial(zip_map, ROWS, 3),
    "ZipMap, 10,000 rows of 10": partial(zip_map, ROWS, 10),
    "OneHotEncoder, 10,000 strings": one_hot,
    "Word counts, 1 text": partial(word_counts, 1),
    "Word counts, 200 texts": partial(word_counts, 200),
    "int4 QDQ product, 1 row": partial(four_bits, 1, as_qdq=True),
    "The same as MatMulNBits": partial(four_bits, 1, as_qdq=False),
}


def write(name: str, path: Path) -> np.ndarray:
    """Writes a workload's model, and gives its feed."""
    nodes, x, weights = WORKLOADS[name]()
    declared = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), ["n", *x.shape[1:]])
    tensors = [numpy_helper.from_array(array, key) for key, array in weights.items()]
    graph = helper.make_graph(nodes, name, [declared], [onnx.ValueInfoProto(name="y")], tensors)
    opsets = [helper.make_opsetid(*each) for each in (("", 21), (ML, 1), (MICROSOFT, 1))]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
    return x


def player(engine: str, threads: int) -> Callable[[str, int], tuple[float, np.ndarray]]:
    """Gives the median milliseconds of a call, and some of its result as numbers."""
    loaded: dict[str, Callable[[], Any]] = {}

    def play(name: str, turn: int) -> tuple[float, np.ndarray]:
        if name not in loaded:
            with TemporaryDirectory() as folder:
                x = write(name, Path(folder, "model.onnx"))
                loaded[name] = partial(ENGINES[engine](Path(folder, "model.onnx"), threads), {"x": x})
        (result,) = loaded[name]()
        rows = [[row[key] for key in sorted(row)] for row in result[:20]] if isinstance(result, list) else result[:20]
        return 1e3 * median(timeit.repeat(loaded[name], "gc.enable()", number=1, repeat=7)), np.asarray(rows)

    return play


def measure(settings: Settings) -> Iterator[Table]:
    table = Table(
        "Labels, text and 4-bit weights",
        ["Workload", "mindrt (ms)", "onnxruntime (ms)", "Ratio"],
        note="onnxruntime rounds the activations of the QDQ product to bytes, and mindrt does not.",
    )
    with Remote(player, "mindrt", settings.threads) as ours, Remote(player, "onnxruntime", settings.threads) as theirs:
        for name in WORKLOADS:
            players = {"mindrt": partial(ours, name), "onnxruntime": partial(theirs, name)}
            turns = take_turns(players, 2 if settings.quick else 8).values()
            own, peer = (median(time for time, _ in played[1:]) for played in turns)
            table.rows.append([name, own, peer, peer / own])
            if (error := zoo.error(*(played[0][1] for played in turns))) > (0.02 if "QDQ" in name else 1e-5):
                table.faults.append(f"{name} differs from onnxruntime by {error:.2g}.")
    yield table
