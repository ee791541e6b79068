"""AnyTypeKernelActor, and `jit` and `python_call` on top of it."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt import ops
from mindrt.compiler import templates
from mindrt.ir import contents, defer
from mindrt.program import table
from tests.core.probe import PATIENCE, Gate, Probe, floats, graph_of, named, only

NUMPY_ONLY = {"device_options": {"native": False}}
"""With no native kernels, `compiles` counts graph builds alone."""


def doubling(builds):
    def double(x):
        builds.append(x.type)
        return [named("double", op.add, x, x)]

    return graph_of(lambda x: defer(double, [x], 1), x=None)


def test_float_int_float_compiles_twice_and_a_new_shape_not_at_all():
    builds = []
    model = mindrt.load(doubling(builds), **NUMPY_ONLY)
    loaded = model.stats().compiles
    for x in (floats(1, 2), np.array([1, 2]), floats(1, 2), floats(1, 2, 3), floats()):
        result = only(model.run({"x": x}))
        assert (result.dtype, result.tolist()) == (x.dtype, (2 * x).tolist())
    assert model.stats().compiles - loaded == len(builds) == 2
    model.run({"x": np.ones((1, 1), np.float32)})
    assert len(builds) == 3


def test_typed_inputs_do_not_enter_the_key():
    graph = graph_of(lambda x, y: defer(lambda a, b: [op.add(a, b)], [x, y], 1), x=None, y=["n"])
    model = mindrt.load(graph)
    for y in (floats(1), floats(1, 2)):
        assert only(model.run({"x": floats(5), "y": y})).tolist() == (5 + y).tolist()
    assert [line.strip() for line in model.explain().splitlines() if line.endswith("]:")] == ["for float32[?]:"]


def test_a_graph_that_depends_on_contents_is_keyed_by_them():
    def build(x, axis):
        return defer(lambda a, b: [op.reduce_sum(a, axes=(int(contents(b)),))], [x, axis], 1)

    model, x = mindrt.load(graph_of(build, x=["n", "m"], axis=(np.int64, []))), np.eye(2, 3, dtype=np.float32)
    for axis in (0, 1, 0):
        assert only(model.run({"x": x, "axis": axis})).tolist() == x.sum(axis, keepdims=True).tolist()


def test_concurrent_first_calls_compile_once():
    builds, probe, gate = [], Probe(), Gate()
    model = probe.load(doubling(builds))
    probe.on["prepare", "double"] = gate
    started = threading.Semaphore(0)
    probe.on["upload", ""] = started.release
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(model.run, {"x": floats(index)}) for index in range(4)]
        gate.wait()
        assert all(started.acquire(timeout=PATIENCE) for _ in futures)
        gate.open()
        assert [only(future.result()).item() for future in futures] == [0, 2, 4, 6]
    assert len(builds) == 1


def test_a_failed_compilation_is_not_cached_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(table, "MOST_VARIANTS", 2)
    builds = []
    model = mindrt.load(doubling(builds), **NUMPY_ONLY)
    for _ in range(2):
        with pytest.raises(mindrt.InputError, match="node 'double': expected numbers, not bool"):
            model.run({"x": np.array([True])})
    assert len(builds) == 2
    for rank in (0, 1, 2, 2, 0):
        model.run({"x": np.ones((1,) * rank)})
    assert len(builds) == 6


def test_a_result_is_copied_back_from_a_fallback_device():
    model = Probe().load(graph_of(lambda x: defer(lambda a: [op.tanh(a)], [x], 1), x=None))
    result = only(model.run({"x": floats(0)}, to_host=False))
    assert (result.device, result.tolist()) == ("probe", [0])
    assert "copy from cpu to probe" in model.explain()


@mindrt.jit
def layer(x, w):
    return ops.tanh(x @ w)


def test_jit_compiles_once_for_each_dtype_and_rank():
    generator, counts = np.random.default_rng(0), []
    for dtype, rows, depth in ((np.float32, 2, 3), (np.float32, 1, 5), (np.float64, 2, 3), (np.float32, 0, 2)):
        x, w = generator.normal(size=(rows, depth)).astype(dtype), generator.normal(size=(depth, 4)).astype(dtype)
        result = layer(mindrt.tensor(x), w)
        assert (type(result), result.dtype) == (mindrt.Tensor, dtype)
        np.testing.assert_allclose(result, np.tanh(x @ w), atol=1e-5)
        counts.append(layer.stats().compiles)
    assert counts[0] == counts[1] < counts[2] == counts[3]
    assert pickle.loads(pickle.dumps(layer)) is layer


def test_jit_names_the_line_and_the_argument():
    with pytest.raises(mindrt.InputError, match=r"matmul at .*test_any_type.py:\d+: cannot multiply.*from input 'w'"):
        layer(np.ones((2, 3), np.float32), np.ones((4, 5), np.float32))


def test_jit_takes_and_returns_any_nesting():
    function = mindrt.jit(lambda pair, *, named: {"sum": pair[0] + named["a"], "rest": [pair[1], None, 2]})
    result = function((floats(1), floats(2)), named={"a": floats(10)})
    assert (result["sum"].tolist(), result["rest"][0].tolist(), result["rest"][1]) == ([11], [2], None)
    assert int(result["rest"][2]) == 2


def test_a_number_is_an_input_until_python_needs_it():
    function = mindrt.jit(lambda x, scale, axis: ops.sum(x * (scale + 1), axis=axis), **NUMPY_ONLY)
    x = np.eye(2, 3, dtype=np.float32)
    for scale, axis, compiles in ((1.0, 0, 1), (2.5, 0, 1), (2.5, 1, 2), (4.0, 0, 2)):
        result = function(x, scale, axis)
        assert (result.dtype, result.tolist()) == (np.float32, (x * (scale + 1)).sum(axis).tolist())
        assert function.stats().compiles == compiles


def test_sizes_stay_symbolic():
    @mindrt.jit(**NUMPY_ONLY)
    def function(x):
        rows, columns = x.shape
        return x.reshape(rows * columns) / columns**0.5 + ops.arange(x.size, dtype=x.dtype), x[: rows - 1]

    for shape in ((2, 4), (3, 9)):
        x = np.ones(shape, np.float32)
        scaled, fewer = function(x)
        assert (scaled.dtype, fewer.shape) == (np.float32, (shape[0] - 1, shape[1]))
        np.testing.assert_allclose(scaled, 1 / shape[1] ** 0.5 + np.arange(x.size), rtol=1e-6)
    assert function.stats().compiles == 1


@pytest.mark.parametrize(
    "function",
    [lambda x: x if x.sum() > 0 else -x, lambda x: x if x.shape[0] == 2 else -x, float, np.asarray, list],
)
def test_python_cannot_look_at_a_traced_value(function):
    with pytest.raises(mindrt.MindrtError, match=r"ops\.cond"):
        mindrt.jit(lambda x: function(x))(floats(1, 2))


def test_a_traced_value_cannot_leave_its_function():
    kept = []
    mindrt.jit(lambda x: kept.append(x))(floats(1))
    for use in (lambda: kept[0] + 1, lambda: mindrt.jit(lambda y: y + kept[0])(floats(1))):
        with pytest.raises(mindrt.InputError, match="outside the function"):
            use()


def test_jit_functions_nest_and_capture_arrays_by_value():
    weight = floats(1, 2)
    inner = mindrt.jit(lambda x: x * weight)
    outer = mindrt.jit(lambda x: inner(x) + inner(x))
    assert outer(floats(1, 1)).tolist() == [2, 4]
    weight[:] = 0
    assert outer(floats(1, 1)).tolist() == [2, 4]


def test_what_follows_a_python_call_is_compiled_for_the_types_that_it_returns():
    returns = iter([floats(1, 2), np.array([[3]], np.int32), floats(1, 2, 3)])
    function = mindrt.jit(lambda x: ops.sum(ops.python_call(lambda _: next(returns), x) * 2, axis=0), **NUMPY_ONLY)
    results = [function(floats(0)) for _ in range(3)]
    assert [(result.dtype, result.tolist()) for result in results] == [
        (np.float32, 6),
        (np.int64, [6]),
        (np.float32, 12),
    ]
    assert function.stats().compiles == 3


def test_a_chain_of_python_calls_builds_each_link_once(monkeypatch):
    built = []
    instantiate = templates.inline
    monkeypatch.setattr(
        templates, "inline", lambda graph, *inputs: built.extend(graph.nodes) or instantiate(graph, *inputs)
    )

    def chain(x, links):
        total = x
        for _ in range(links):
            x = ops.python_call(lambda array: array + 1, x) * 2
            total = total + x
        return total

    counts = []
    for links in (10, 40):
        built.clear()
        result = mindrt.jit(lambda x, links=links: chain(x, links), **NUMPY_ONLY)(np.zeros(2, np.int64))
        assert result.tolist() == [sum(2 ** (link + 2) - 2 for link in range(links))] * 2
        counts.append(len(built))
    assert 0 < counts[1] < 5 * counts[0]


@pytest.mark.parametrize("strategy", ["merged", "per-kernel"])
def test_python_calls_keep_their_order_and_cannot_change_a_tensor(strategy):
    calls = []

    def note(name):
        def function(array):
            calls.append(name)
            array[...] = 0
            return array

        return function

    @mindrt.jit(strategy=strategy)
    def function(x):
        first = ops.python_call(note("first"), ops.exp(ops.exp(x)))
        ops.python_call(note("second"), first + 1, results=0)
        ops.python_call(note("third"), x, results=0)
        return x + 1

    assert function(floats(1)).tolist() == [2]
    assert calls == ["first", "second", "third"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: "text", "not a tensor"),
        (lambda x: (x, x), "2 results, not 1"),
    ],
)
def test_a_python_call_that_goes_wrong_is_named(function, message):
    with pytest.raises(mindrt.RunError, match=rf"python_call at .*test_any_type.py.*{message}"):
        mindrt.jit(lambda x: ops.python_call(function, x))(floats(1))
