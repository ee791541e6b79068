"""For the serving section: whether Ctrl-C is ever lost, and how soon a deadline stops each family of kernels."""

import re
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import mindrt
from benchmarks import zoo
from mindrt.backend import Builder, Symbol, Value, ValueType, constant
from mindrt.backend import operators as op
from mindrt.options import Precision

DEADLINE = 0.05
LONG_RUN = 1.0
"""Seconds that a case must outlast, to show that its deadline fell within the kernel."""


def resident_megabytes() -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def model_of(
    function: Callable[..., object], feeds: Sequence[np.ndarray], threads: int, precision: Precision | None = None
) -> mindrt.Model:
    """Its inputs are `input_0` and so on. Their sizes above 1,024 are symbolic, and equal ones share a symbol."""
    symbols = {size: Symbol(f"n{size}") for feed in feeds for size in feed.shape if size > 1024}
    with Builder() as builder:
        types = [ValueType(feed.dtype, tuple(symbols.get(size, size) for size in feed.shape)) for feed in feeds]
        results = function(*map(builder.input, types))
        graph = builder.finish(results if isinstance(results, Sequence) else [results])
    return mindrt.load(graph, threads=threads, precision=precision)


@dataclass
class Interrupts:
    lost: int = 0
    leaks: int = 0
    """How many left `bytes_held` changed."""
    megabytes: float = 0.0
    """The growth of resident memory."""


def interrupts(threads: int, count: int) -> Interrupts:
    """Half fall on MiniLM, and half on a graph so small that they land in Python, or where a result is dropped.

    A timer's signal has Ctrl-C's handler, since a timer can land within microseconds of any moment.
    """
    rows = np.ones((8, 1024), np.float32)
    small = model_of(lambda x: op.softmax(op.cumulative_sum(x, axis=1), axes=(1,)), [rows], threads)
    minilm = mindrt.load(zoo.path("minilm"), threads=threads)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    outcome = Interrupts()
    for model, feeds in ((small, {"input_0": rows}), (minilm, zoo.feeds("minilm", 1, 16))):
        for _ in range(3):
            model.run(feeds)
        held = model.stats().bytes_held
        resident = resident_megabytes()
        for delay in np.random.default_rng(0).uniform(1e-5, 5e-3, count // 2):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                give_up = time.monotonic() + 1
                while time.monotonic() < give_up:
                    model.run(feeds)
                outcome.lost += 1
            except KeyboardInterrupt:
                outcome.leaks += model.stats().bytes_held != held
        outcome.megabytes += resident_megabytes() - resident
    return outcome


def zeros(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """Pages that are only read take no memory, so the inputs may be huge."""
    return np.zeros(shape, dtype)


def pairs(size: int, dtype: type) -> list[np.ndarray]:
    """A column and a row, whose sum has `size` squared elements."""
    return [np.ones((size, 1), dtype), np.ones((1, size), dtype)]


def boxes_apart(count: int) -> list[np.ndarray]:
    corners = np.arange(count, dtype=np.float32)[:, None] * 2 + np.float32([0, 0, 1, 1])
    return [corners[None], np.ones((1, 1, count), np.float32)]


def suppress(boxes: Value, scores: Value) -> Value:
    half = constant(np.float32(0.5))
    return op.suppress_overlaps(boxes, scores, half, half, limit=boxes.shape[1])


def weights(*shape: int, dtype: type = np.float32) -> Value:
    return constant(np.random.default_rng(0).integers(0, 100, shape).astype(dtype))


def unpadded(operator: Callable[..., Value], *operands: Value, **attributes: object) -> Value:
    return operator(*operands, strides=(1, 1), dilations=(1, 1), before=(0, 0), after=(0, 0), **attributes)


def channels_first(x: Value) -> Value:
    return op.transpose(x, permutation=(0, 3, 1, 2))


def byte_product(x: Value) -> Value:
    return op.integer_matmul(x, weights(1024, 32768, dtype=np.int8), constant(np.uint8(1)), constant(np.int8(0)))


def block_product(x: Value) -> Value:
    return op.block_matmul(x, weights(8192, 32, 16, dtype=np.uint8), weights(8192, 32), bits=4)


def byte_convolution(x: Value) -> Value:
    filters = weights(256, 256, 7, 7, dtype=np.int8)
    return unpadded(op.integer_convolution, channels_first(x), filters, constant(np.uint8(1)), constant(np.int8(0)))


def convolution(filters: int, side: int) -> Callable[[Value], Value]:
    return lambda x: unpadded(op.convolution, channels_first(x), weights(filters, x.shape[3], side, side))


def attend(query: Value, keys: Value) -> Value:
    return op.attention(query, keys, keys, scale=0.125)


def attend_packed(tokens: Value, starts: Value) -> Value:
    return op.packed_attention(tokens, tokens, tokens, starts, length=tokens.shape[2], packs_queries=True, scale=0.125)


def depthwise_bytes(x: Value) -> Value:
    filters = weights(64, 1, 15, 255, dtype=np.int8)
    zero_points = (constant(np.uint8(1)), constant(np.int8(0)))
    return unpadded(op.integer_convolution, channels_first(x), filters, *zero_points, groups=64)


def walk_trees(x: Value) -> Value:
    """All 100,000 trees are the same chain of 100 branches."""
    children = np.int32([[following, -1] for following in (*range(1, 100), -1)])
    branches = (zeros(100, dtype=np.int32), np.ones(100, np.float32), zeros(100, dtype=np.bool_), children)
    tables = (zeros(100_000, dtype=np.int32), *branches, zeros(1, dtype=np.int32), np.ones((1, 1), np.float32))
    return op.tree_votes(x, *map(constant, tables), targets=1, depth=100, combine="add")


def whole_image_regions(count: int, side: int) -> list[np.ndarray]:
    everywhere = np.ones((count, 7, side), np.float32)
    return [zeros(1, 64, side, side), zeros(count, dtype=np.int64), everywhere, everywhere]


FAMILIES: dict[str, tuple[Callable[..., object], Callable[[], list[np.ndarray]]]] = {
    "Elementwise, 16,384 x 16,384": (lambda a, b: op.sinh(op.add(a, b)), lambda: pairs(16_384, np.float32)),
    "Sum of all of tanh(a + b), 120,000 x 120,000": (
        lambda a, b: op.reduce_sum(op.tanh(op.add(a, b)), axes=(0, 1)),
        lambda: pairs(120_000, np.float32),
    ),
    "Softmax of one row of 2^28": (
        lambda a, b: op.softmax(op.sinh(op.add(a, b)), axes=(0, 1)),
        lambda: pairs(16_384, np.float32),
    ),
    "Running sum of 2^29": (partial(op.cumulative_sum, axis=0), lambda: [zeros(1 << 29, dtype=np.float16)]),
    "Argmax of 2^30 x 2": (partial(op.argmax, axis=0), lambda: [zeros(1 << 30, 2, dtype=np.int8)]),
    "Top 128 of 2^25 in rising order": (
        partial(op.top_k.many, axis=0, count=128),
        lambda: [np.arange(1 << 25, dtype=np.int32)],
    ),
    "Sort of one line of 2^26": (partial(op.sort.many, axis=0), lambda: [np.arange(1 << 26, 0, -1)]),
    "Fourier transform of one signal of 2^24 + 1": (op.fourier_transform, lambda: [zeros((1 << 24) + 1, 2)]),
    "Trees, 100,000 of depth 100": (walk_trees, lambda: [zeros(2000, 1)]),
    "Regions that each cover 256 x 256": (op.resample_regions, lambda: whole_image_regions(2000, 256)),
    "Scatter of 2^29 onto one element": (
        partial(op.scatter_along_axis, axis=0, combine="add"),
        lambda: [zeros(1), zeros(1 << 29, dtype=np.int32), zeros(1 << 29)],
    ),
    "Suppression of 150,000 boxes that do not overlap": (suppress, lambda: boxes_apart(150_000)),
    "Attention over 80,000 tokens": (attend, lambda: [zeros(1, 1, 80_000, 64)] * 2),
    "Attention of 8 queries over 2^26 keys": (attend, lambda: [zeros(1, 8, 1, 16), zeros(1, 1, 1 << 26, 16)]),
    "Attention within one sentence of 80,000": (
        attend_packed,
        lambda: [zeros(1, 1, 80_000, 64), np.array([0, 80_000])],
    ),
    "Product with constant weights": (lambda x: op.matmul(x, weights(4096, 4096)), lambda: [zeros(65_536, 4096)]),
    "Product of 8,192 x 8,192": (op.matmul, lambda: [zeros(8192, 8192)] * 2),
    "Product of 256 x 2^21 x 256": (op.matmul, lambda: [zeros(256, 1 << 21), zeros(1 << 21, 256)]),
    "Product of bytes": (byte_product, lambda: [zeros(16_384, 1024, dtype=np.uint8)]),
    "Product with 4-bit blocks": (block_product, lambda: [zeros(32_768, 1024)]),
    "Convolution, direct": (convolution(256, 7), lambda: [zeros(1, 512, 512, 256)]),
    "Convolution, by Winograd's method": (convolution(512, 3), lambda: [zeros(1, 4096, 128, 512)]),
    "Convolution of bytes": (byte_convolution, lambda: [zeros(1, 768, 768, 256, dtype=np.uint8)]),
    "Convolution of bytes, depthwise": (depthwise_bytes, lambda: [zeros(1, 1536, 1536, 64, dtype=np.uint8)]),
    "Convolution of one plane": (
        lambda x: unpadded(op.convolution, x, weights(1, 1, 31, 31)),
        lambda: [zeros(1, 1, 16_384, 16_384)],
    ),
    "Pooling, in windows of 300 x 300": (
        lambda x: unpadded(op.max_pool, channels_first(x), window=(300, 300)),
        lambda: [zeros(1, 800, 800, 32)],
    ),
    "LSTM of 1,024 over 20,000 steps": (
        lambda x, state: op.lstm.many(op.reshape(x, shape=(x.shape[0], 1, 4096)), weights(1024, 4096), state, state),
        lambda: [zeros(20_000, 4, 1024), zeros(1, 1024)],
    ),
}
NARROWED: dict[str, tuple[Precision, ...]] = {
    "Attention over 80,000 tokens": ("bfloat16",),
    "Product with constant weights": ("bfloat16", "int8"),
    "Product with 4-bit blocks": ("int8",),
    "Convolution, direct": ("bfloat16", "int8"),
}
"""The families that have other kernels under a precision."""


def deadlines(threads: int, quick: bool) -> dict[str, tuple[float | None, bool]]:
    """For each family, when its deadline was raised, at the latest of a few tries, and whether the run is long."""
    found = {}
    for name, (function, make_feeds) in FAMILIES.items():
        arrays = make_feeds()
        feeds = {f"input_{index}": array for index, array in enumerate(arrays)}
        for precision in (None, *NARROWED.get(name, ())):
            with model_of(function, arrays, threads, precision) as model:
                delays = [raised_after(model, feeds, DEADLINE) for _ in range(1 if quick else 3)]
                is_long = quick or raised_after(model, feeds, LONG_RUN) is not None
            found[f"{name}, in {precision}" if precision else name] = (None if None in delays else max(delays), is_long)
    return found


def raised_after(model: mindrt.Model, feeds: dict[str, np.ndarray], timeout: float) -> float | None:
    """None if the run ended in time."""
    start = time.perf_counter()
    try:
        model.run(feeds, timeout=timeout)
    except mindrt.DeadlineExceeded:
        return time.perf_counter() - start
    return None
