"""Kernels with one row or one output: all threads get work, results stay the same, and there are checks within."""

import ctypes
import functools

import numpy as np
import pytest

from mindrt import operators as op
from mindrt.backend import RunControl, constant
from mindrt_cpu.runtime import tape
from mindrt_cpu.runtime.pool import Pool, Sharing
from tests.cpu.guarded import assert_same, graph_of, load_both, load_guarded
from tests.cpu.test_lines import with_ties_and_nans

THREADS = 5
LONG = 400_003
RANDOM = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape, np.float32).astype(dtype)


def integers(*shape, below=9, dtype=np.float32):
    """Their sums are exact, in any order."""
    return RANDOM.integers(0, below, shape).astype(dtype)


def attend(query, key, value, *mask, **attributes):
    return op.attention(query, key, value, *mask, scale=0.5, **attributes)


def attention_case(queries, masked=False, **attributes):
    def feeds():
        mask = np.arange(9001) // 2500 % 2 == 1
        return [floats(1, 2, queries, 20), floats(1, 1, 9001, 20), floats(1, 1, 9001, 24), *([mask] if masked else [])]

    types = ["float32[1, 2, n, 20]", "float32[1, 1, m, 20]", "float32[1, 1, m, 24]", *(["bool[m]"] if masked else [])]
    return functools.partial(attend, **attributes), types, feeds


def suppress(boxes, scores):
    return op.suppress_overlaps(boxes, scores, constant(np.float32(0.05)), constant(np.float32(-1)), limit=40)


def crowd():
    """One class keeps its limit, and the other has so few candidates that it ends in the first stage."""
    scores = np.round(abs(floats(1, 2, 25_001)) * 4)
    scores[0, 1, 10:] = -2
    return [floats(1, 25_001, 4), scores]


def window(operator, *operands, **attributes):
    return operator(*operands, strides=(1, 1), dilations=(1, 1), before=(0, 0), after=(0, 0), **attributes)


def centre(x):
    mean = op.reduce_sum(x, axes=(0, 2))
    return op.subtract(x, op.reshape(mean, shape=(1, x.shape[1], 1))), mean


CASES = {
    "sum of a broadcast": (
        lambda a, b: op.reduce_sum(op.absolute(op.subtract(a, b)), axes=(0, 1)),
        ["float32[n, 1]", "float32[m]"],
        lambda: [integers(701, 1), integers(603)],
    ),
    "sum of floats": (lambda x: op.reduce_sum(op.exp(x), axes=(0,)), ["float32[n]"], lambda: [floats(LONG)]),
    "maximum of bools": (lambda x: op.reduce_max(x, axes=(0,)), ["bool[n]"], lambda: [np.arange(LONG) == 300_000]),
    "sums of columns": (
        lambda x: op.reduce_sum(x, axes=(0,)),
        ["int32[n, m]"],
        lambda: [integers(9001, 99, dtype="i")],
    ),
    "two axes": (centre, ["float32[b, c, n]"], lambda: [integers(3, 2, 70_001)]),
    "softmax": (lambda x: op.softmax(x, axes=(1,)), ["float32[b, n]"], lambda: [floats(2, LONG)]),
    "softmax of columns": (lambda x: op.softmax(x, axes=(0,)), ["float32[n, 16]"], lambda: [floats(9001, 16)]),
    "running sum": (lambda x: op.cumulative_sum(x, axis=0), ["float32[n]"], lambda: [integers(LONG)]),
    "running sum of floats": (
        lambda x: op.cumulative_sum(x, axis=0),
        ["float64[n]"],
        lambda: [floats(LONG, dtype="d")],
    ),
    "running products of columns": (
        lambda x: op.cumulative_product(x, axis=0),
        ["int32[n, m]"],
        lambda: [2 * integers(LONG, 3, dtype="i") + 1],
    ),
    "argmax": (lambda x: op.argmax(x, axis=1), ["float32[b, n]"], lambda: [integers(2, LONG, below=90_000)]),
    "argmin of columns": (
        lambda x: op.argmin(x, axis=0),
        ["float32[n, m]"],
        lambda: [np.where(integers(LONG, 3, below=LONG) < 1, np.nan, integers(LONG, 3, below=90_000))],
    ),
    "top-k": (lambda x: op.top_k.many(x, axis=0, count=99), ["float32[n]"], lambda: [integers(LONG, below=20_000)]),
    "top-k of NaNs": (
        lambda x: op.top_k.many(x, axis=0, count=7),
        ["float16[n, 1]"],
        lambda: with_ties_and_nans(floats(LONG, 1, dtype=np.float16)),
    ),
    "top-k of columns": (
        lambda x: op.top_k.many(x, axis=0, count=9, descending=False),
        ["int32[n, m]"],
        lambda: [integers(LONG, 2, below=90_000, dtype="i")],
    ),
    "scatter": (
        functools.partial(op.scatter_along_axis, axis=0),
        ["float32[n, m]", "int64[k, m]", "float32[k, m]"],
        lambda: [floats(9, 1300), integers(99, 1300, dtype="q"), floats(99, 1300)],
    ),
    "suppression": (suppress, ["float32[1, n, 4]", "float32[1, c, n]"], crowd),
    "thin attention": attention_case(1),
    "thin attention, masked": attention_case(2, masked=True),
    "attention, causal": attention_case(21, causal_offset=5000),
    "attention, masked": attention_case(21, masked=True),
    "dot product": (op.matmul, ["float32[1, k]", "float32[k, 1]"], lambda: [integers(1, LONG), integers(LONG, 1)]),
    "thin product": (
        op.matmul,
        ["float32[b, 2, k]", "float32[b, k, m]"],
        lambda: [integers(2, 2, 50_001), integers(2, 50_001, 35)],
    ),
    "deep product": (
        op.matmul,
        ["float64[b, n, k]", "float64[b, k, m]"],
        lambda: [integers(2, 11, 50_001, dtype="d"), integers(2, 50_001, 35, dtype="d")],
    ),
    "deep product of bytes": (
        lambda a, b: op.integer_matmul(a, b, constant(np.uint8(3)), constant(np.int8(1))),
        ["uint8[n, k]", "int8[k, m]"],
        lambda: [integers(3, 200_001, dtype="B"), integers(200_001, 5, dtype="b")],
    ),
    "pool": (
        functools.partial(window, op.max_pool, window=(50, 50)),
        ["float32[1, 165, h, w]"],
        lambda: [floats(1, 165, 50, 51)],
    ),
    "convolution": (
        functools.partial(window, op.convolution),
        ["float32[1, 8, h, w]", "float32[3, 8, 111, 111]"],
        lambda: [integers(1, 8, 112, 111), integers(3, 8, 111, 111)],
    ),
}


@functools.cache
def wide_pool():
    return Pool(THREADS)


@pytest.fixture
def offers(monkeypatch):
    """At each check, of which there are now as many as can be, how many chunks the pool was last offered."""
    counts = []
    count = ctypes.c_int64.from_address(wide_pool().address + 8 * Sharing.COUNT)
    count.value = 0
    monkeypatch.setattr(tape, "process_pool", wide_pool)
    monkeypatch.setattr(tape, "_CHECK_NANOSECONDS", 0)
    monkeypatch.setattr(RunControl, "check", lambda _: counts.append(count.value))
    return counts


def results(model, feeds):
    return list(model.run({f"input_{index}": feed for index, feed in enumerate(feeds)}).values())


@pytest.mark.parametrize("tiles", [None, pytest.param("neon", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_threads_share_a_row_and_change_no_bit(name, tiles, offers):
    function, types, make_feeds = CASES[name]
    feeds = make_feeds()
    graph, native, plain = load_both(function, *types, tiles=tiles)
    shared = results(native, feeds)
    assert max(offers) >= 4
    for actual, expected in zip(shared, results(plain, feeds), strict=True):
        assert_same(actual, expected)
    for threads in (1, 2):
        for actual, expected in zip(results(load_guarded(graph, tiles, threads=threads), feeds), shared, strict=True):
            np.testing.assert_array_equal(actual, expected)


def apart():
    corners = np.arange(4000, dtype=np.float32)[:, None] * 2 + np.float32([0, 0, 1, 1])
    return [corners[None], np.ones((1, 1, 4000), np.float32)]


ONE_CHUNK = {
    "pool": (
        functools.partial(window, op.sum_pool, window=(300, 300)),
        ["float32[1, 16, h, w]"],
        lambda: [np.zeros((1, 16, 300, 460), "f")],
    ),
    "running product": (lambda x: op.cumulative_product(x, axis=0), ["float32[n]"], lambda: [np.ones(1 << 20, "f")]),
    "top-k": (lambda x: op.top_k.many(x, axis=0, count=3), ["float32[n]"], lambda: [floats(LONG)]),
    "softmax": (lambda x: op.softmax(x, axes=(0,)), ["float32[n]"], lambda: [floats(1 << 20)]),
    "scatter": (
        functools.partial(op.scatter_along_axis, axis=0),
        ["int8[n]", "int32[k]", "int8[k]"],
        lambda: [np.zeros(1, "b"), np.zeros(1 << 20, "i"), np.ones(1 << 20, "b")],
    ),
    "suppression": (
        lambda boxes, scores: op.suppress_overlaps(boxes, scores, *[constant(np.float32(0.5))] * 2, limit=4000),
        ["float32[1, n, 4]", "float32[1, 1, n]"],
        apart,
    ),
}


@pytest.mark.parametrize("name", ONE_CHUNK)
def test_a_long_chunk_has_checks_within(name, offers):
    function, types, make_feeds = ONE_CHUNK[name]
    model = load_guarded(graph_of(function, *types), threads=1)
    results(model, make_feeds())
    assert len(offers) >= 15


@pytest.mark.parametrize("mask", [np.array([True, False]), np.float32([0, -3e38])], ids=["bool", "additive"])
def test_the_hidden_end_of_a_long_cache_is_skipped(mask):
    """If its NaNs were multiplied, they would reach the result."""
    graph = graph_of(attend, "float32[1, 1, n, 16]", *["float32[1, 1, m, 16]"] * 2, f"{mask.dtype}[m]")
    cache = np.ones((1, 1, 9000, 16), np.float32)
    cache[:, :, 1000:] = np.nan
    (result,) = results(load_guarded(graph), [floats(1, 1, 20, 16), cache, cache, np.repeat(mask, [100, 8900])])
    np.testing.assert_allclose(result, 1, rtol=1e-6)
