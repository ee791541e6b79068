"""Generated loops against NumPy's kernels: every operator and dtype, views, reductions and gathers."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.errors import OperandError
from mindrt.ir import dtypes
from mindrt_cpu.native import kernels
from mindrt_cpu.native.loops.arithmetic import ELEMENTWISE, FIXED_POWERS, REDUCTIONS
from mindrt_cpu.native.loops.nests import describe_loops
from tests.cpu.guarded import WIDTHS, assert_same, check, compare, graph_of, load_both, load_guarded

COMMON = ("float32", "int64", "bool")
DTYPES = [
    pytest.param(it.name, marks=() if it.name in COMMON else pytest.mark.slow) for it in sorted(dtypes.ALL, key=str)
]


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype in dtypes.FLOATS:
        return np.array([0, -0.0, 1, -1, 0.5, -2.5, 3.5, 2, 7, 1e-3, np.inf, -np.inf, np.nan], dtype)
    if dtype == dtypes.BOOL:
        return np.array([False, True, True])
    return np.array([0, 1, -1, 2, -3, 7, 8, 63, 64, np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)]).astype(
        dtype
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_elementwise_operator_on_edge_values(dtype):
    applied = []

    def everything(x, y):
        results = []
        for operator in ELEMENTWISE.keys() - {op.where, op.relayout}:
            for operands in ((x,), (x, y)):
                try:
                    results.append(operator(*operands))
                    applied.append(operator.name)
                except (OperandError, TypeError):
                    continue
        return results

    _, native, plain = load_both(everything, f"{dtype}[n]", f"{dtype}[n]", fuse=False)
    feeds = dict(zip(native.inputs, (it.ravel() for it in np.meshgrid(*[edge_values(dtype)] * 2)), strict=True))
    assert len(applied) >= 10
    for name, actual, expected in zip(applied, native.run(feeds).values(), plain.run(feeds).values(), strict=True):
        tolerance = {"float64": 1e-14, "float32": 2e-6}.get(dtype, 1e-2)
        if expected.dtype in dtypes.FLOATS:
            np.testing.assert_allclose(
                actual.astype(float), expected.astype(float), tolerance, tolerance / 4, err_msg=name
            )
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_conversion_to_every_dtype(dtype):
    def within_range(x):
        return [(np.abs(x.astype(np.float64)) * 30 % 127).astype(x.dtype)]

    check(lambda x: [op.convert(x, dtype=it) for it in dtypes.ALL], f"{dtype}[n]", adjust=within_range, examples=6)


def test_fixed_powers_agree_with_the_library():
    _, native, plain = load_both(lambda x: [op.power(x, it) for it in (*FIXED_POWERS, 1.5)], "float32[n]")
    compare(native, plain, [edge_values("float32")])


def test_sizes_that_may_or_may_not_broadcast():
    def ones_or_full(x, y):
        return x, np.resize(y, [1 if other % 2 else size for size, other in zip(x.shape, y.shape, strict=True)])

    check(lambda x, y: op.where(op.less(x, y), x, op.exp(y)), "float32[a, b]", "float32[c, d]", adjust=ones_or_full)


VIEWS = {
    "transpose": lambda x: op.transpose(x, permutation=(2, 0, 1)),
    "swap": op.matrix_transpose,
    "outer swap": lambda x: op.transpose(x, permutation=(1, 0, 2)),
    "flip": lambda x: op.flip(x, 2),
    "step": lambda x: op.slice_axis(x, 2, 1, None, 3),
    "tile": lambda x: op.tile(x, (1, 2, 3)),
    "concat": lambda x: op.concat(x, op.negative(x), op.slice_axis(x, 2, 0, 1), axis=2),
    "pad": lambda x: op.pad(x, 1, before=(0, 1, 2), after=(1, 0, 3)),
    "positions": lambda x: op.add(x, op.cast(op.arange(3, x.shape[2], 2), x.dtype)),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("int8", marks=pytest.mark.slow)])
def test_movement(view, dtype):
    check(VIEWS[view], f"{dtype}[a, b, c]", examples=15)


@pytest.mark.parametrize("axes", [(2,), (1,), (0, 2), (0, 1, 2)])
@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(it, marks=pytest.mark.slow) for it in ("int32", "float16"))]
)
def test_reductions(axes, dtype):
    def near_one(x):
        return [(1 + x / 500).astype(x.dtype) if x.dtype in dtypes.FLOATS else x]

    check(
        lambda x: [it(x, axes=axes) for it in REDUCTIONS], f"{dtype}[a, b, c]", sizes={"a": (0, 1, 3)}, adjust=near_one
    )


def test_nan_wins_an_extreme_wherever_it_lies():
    _, native, plain = load_both(lambda x: [op.reduce_max(x, axes=(1,)), op.reduce_min(x, axes=(0,))], "float32[a, b]")
    compare(native, plain, [np.where(np.eye(37, 41), np.nan, 1).astype(np.float32)])


def test_a_vast_empty_tensor_takes_no_time():
    model = mindrt.load(graph_of(lambda x: op.softmax(x, axes=(1,)), "float32[a, b]"))
    assert model.run({"input_0": np.empty((2**44, 0), np.float32)}, timeout=60)["output_0"].shape == (2**44, 0)


def test_the_parts_of_a_concatenation_share_one_kernel():
    model = load_guarded(
        graph_of(lambda *parts: op.concat(*parts, axis=1), *(f"int16[n, {32 * it}]" for it in (1, 2, 5)))
    )
    (step,) = model._main.build.built.steps.values()
    assert len({call.function.symbol for call in step.kernel.calls}) == 1


def test_a_long_sum_keeps_its_accuracy():
    model = load_guarded(graph_of(lambda x: op.reduce_sum(x, axes=(0,)), "float32[n]"))
    total = model.run({"input_0": np.full(3_000_000, 0.1, np.float32)})["output_0"]
    np.testing.assert_allclose(total, 300_000, rtol=1e-6)


@pytest.mark.parametrize("tiles", WIDTHS)
def test_rows_that_are_swept_several_times(tiles):
    def normalised(x, y, scale):
        both = op.add(x, y)
        return op.layer_norm(both, scale, scale, axes=(1,), epsilon=0.1), op.softmax(x, axes=(0,))

    check(normalised, "float32[a, b]", "float32[a, b]", "float32[b]", tiles=tiles, sizes={"b": (0, 1, 7, 64, 9001)})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_softmax_along_rows(dtype):
    check(lambda x: (op.softmax(x, axes=(1,)), op.log_softmax(x, axes=(1,))), f"{dtype}[a, b]")


@pytest.mark.parametrize("axis", [0, 1])
def test_gathers(axis):
    def in_range(x, indices):
        return x, indices % (2 * x.shape[axis]) - x.shape[axis]

    sizes = {"a": (1, 9), "b": (1, 19)}
    check(lambda x, i: op.take(x, i, axis=axis), "float32[a, b]", "int32[c, d]", adjust=in_range, sizes=sizes)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("bad", [5, -6, 2**62, -(2**63)])
def test_a_bad_index_is_named_and_the_model_goes_on(axis, bad):
    _, native, plain = load_both(lambda x, i: op.exp(op.take(x, i, axis=axis)), "float32[n, n]", "int64[m]")
    table, indices = np.ones((5, 5), np.float32), np.zeros(20, np.int64)
    with pytest.raises(mindrt.InputError, match=f"index {bad} is out of range for an axis of size 5"):
        native.run({"input_0": table, "input_1": np.where(np.arange(20) == 11, bad, indices)})
    compare(native, plain, [table, indices])


@pytest.mark.parametrize("strategy", ["merged", "per-kernel"])
def test_strided_unaligned_and_read_only_inputs(strategy):
    model = mindrt.load(graph_of(lambda x: op.matmul(op.exp(x), x), "float32[n, n]"), strategy=strategy)
    x = np.random.default_rng(0).standard_normal((20, 20)).astype(np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for feed in (unaligned, x.T, x[::-2, ::2], np.broadcast_to(x[0], x.shape)):
        assert_same(model.run({"input_0": feed})["output_0"], np.exp(feed) @ feed)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_closely_spaced_elements_are_read_without_passing_either_end(dtype):
    def spaced(x):
        return [op.slice_axis(x, 0, None, None, step) for step in (2, 3, 4, -1, -3)]

    check(spaced, f"{dtype}[n]", sizes={"n": (0, 1, 8, 15, 22, 29, 31, 46, 61, 200)})


def test_twin_reductions_read_along_their_rows(monkeypatch):
    described = []
    monkeypatch.setattr(kernels, "describe_loops", lambda body: described.append(describe_loops(body)) or described[-1])
    check(lambda x: (op.reduce_min(x, axes=(1,)), op.reduce_max(x, axes=(1,))), "float32[n, 96]", examples=3)
    assert [it.lanes_reduced for it in described] == [True]


@pytest.mark.parametrize("classes", [2051, pytest.param(18710, marks=pytest.mark.slow)])
def test_softmax_over_many_classes(classes):
    check(lambda x: op.softmax(x, axes=(1,)), f"float32[n, {classes}]", sizes={"n": (0, 1, 5)}, examples=3)


@pytest.mark.parametrize("tiles", [None, "neon"])
@pytest.mark.parametrize(("indices", "entries"), [("uint8", "int8"), ("int8", "uint8")])
def test_bytes_are_looked_up_in_a_table(indices, entries, tiles, monkeypatch):
    nests = []
    monkeypatch.setattr(kernels, "describe_loops", lambda body: nests.append(body.nest) or describe_loops(body))
    table = np.random.default_rng(0).permutation(256).astype(entries)

    def layer(x):
        return op.take(table, op.cast(x, np.dtype("int32")), axis=0)

    check(layer, f"{indices}[n]", sizes={"n": (0, 1, 19, 4099)}, examples=4, tiles=tiles)
    (nest,) = nests
    assert [nest.steps[step].dtype for access in nest.accesses() for step, _ in access.indirect] == [indices]
