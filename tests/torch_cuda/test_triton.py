"""Generated kernels: right in Triton's interpreter or on a GPU, and accepted by its compiler for Hopper."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.backend import Symbol, ValueType, constant, dims, dtypes
from mindrt.errors import OperandError
from mindrt_torch_cuda.triton_kernels.compiler import compile_source
from mindrt_torch_cuda.triton_kernels.expressions import FORMS
from mindrt_torch_cuda.triton_kernels.steps import TritonStep
from tests.torch_cuda.graphs import BATCH, LENGTH, assert_close, build, draw, encoder, kernels, plain, run

HOPPER = 90
INTERPRETED = {"device": "torch-cpu", "device_options": {"triton": "interpret"}}
PAST = Symbol("past")
TOLERANCES = {dtypes.FLOAT16: 2e-3, dtypes.BFLOAT16: 2e-2, dtypes.FLOAT64: 1e-12}


def sources(model):
    return {source for kernel in kernels(model) if isinstance(kernel, TritonStep) for source in kernel.sources}


def check(graph, options, feeds, tolerance=1e-5):
    model, reference = mindrt.load(graph, **options), plain(graph)
    assert all(isinstance(kernel, TritonStep) or kernel.name == "torch reshape" for kernel in kernels(model))
    compiles = model.stats().compiles
    for arrays in feeds:
        assert_close(run(model, arrays), run(reference, arrays), tolerance)
    assert model.stats().compiles == compiles


def every_form(dtype):
    """Each operator that has a form for `dtype`, on two vectors, and conversions that are defined for every value."""

    def function(x, y):
        results = [op.where(op.less(x, y), x, y), op.convert(x, dtype=dtypes.BOOL), op.convert(x, dtype=dtypes.FLOAT32)]
        for (operator, forms), operands in itertools.product(FORMS.items(), [(x,), (x, y)]):
            if operator not in (op.where, op.convert) and any(dtype in among for among, _ in forms):
                try:
                    results.append(operator(*operands))
                except OperandError:
                    continue
        return results

    return build(function, *[ValueType(dtype, (LENGTH,))] * 2)


def awkward_pairs(dtype):
    if dtype in dtypes.FLOATS:
        values = np.array([0, -0.0, 0.5, -0.75, 1, 2.5, -3, 7, np.inf, -np.inf, np.nan]).astype(dtype)
    else:
        ends = np.array([dtypes.lowest(dtype), dtypes.highest(dtype)], dtype)
        values = np.concatenate([np.array([0, 1, -1, 2, 7, -8, 63, 64]).astype(dtype), ends])
    return [grid.ravel() for grid in np.meshgrid(values, values)]


@pytest.mark.parametrize("dtype", sorted(dtypes.ALL - {dtypes.BFLOAT16}, key=str), ids=str)
def test_every_operator_on_awkward_values(generating, dtype):
    check(every_form(dtype), generating, [awkward_pairs(dtype)], TOLERANCES.get(dtype, 1e-6))


def test_constants_keep_their_bits(generating):
    numbers = (-0.0, np.inf, -np.inf, np.nan, 1e-45, 0.1)
    graph = build(lambda x: [op.where(op.less(x, 0), x, constant(number, x.dtype)) for number in numbers], (LENGTH,))
    found = run(mindrt.load(graph, **generating), [np.ones(1, np.float32)])
    assert np.concatenate(found).tobytes() == np.array(numbers, np.float32).tobytes()


NESTS = {
    "broadcast": (lambda x, y, z: op.gelu(op.add(op.multiply(x, y), z)), (BATCH, LENGTH, 5), (LENGTH, 1), (5,)),
    "transposition": (lambda x: op.exp(op.transpose(x, permutation=(2, 0, 1))), (BATCH, LENGTH, 40)),
    "placement": (
        lambda x: op.pad(op.concat(op.flip(x, 1), op.tanh(x), axis=1), 3, before=(1, 0), after=(0, 2)),
        (BATCH, LENGTH),
    ),
    "gather": (lambda x, at: op.take(x, op.negative(at), axis=0), (4, 3), ValueType(dtypes.INT32, (BATCH, LENGTH))),
    "positions": (lambda x: op.add(x, op.cast(op.arange(BATCH, LENGTH), x.dtype)), (BATCH, LENGTH)),
    "layer norm": (lambda x, w: op.layer_norm(x, w, w, axes=(2,), epsilon=1e-5), (BATCH, LENGTH, 24), (24,)),
    "rms norm": (lambda x, w: op.rms_norm(x, w, axes=(1,), epsilon=1e-5), (BATCH, LENGTH), (LENGTH,)),
    "softmax": (lambda x: op.softmax(op.multiply(x, 30), axes=(1,)), (BATCH, LENGTH)),
    "long rows": (lambda x: op.log_softmax(x, axes=(1,)), (BATCH, 9000)),
    "strided rows": (lambda x: op.reduce_sum(op.sin(x), axes=(1,)), (BATCH, LENGTH, 40)),
    "several axes": (lambda x: [op.reduce_max(x, axes=(0, 2)), op.reduce_min(x, axes=(0, 2))], (BATCH, 3, LENGTH)),
    "outer product": (op.matmul, (BATCH, 5, 1), (BATCH, 1, LENGTH)),
    "running sum": (lambda x: op.cumulative_sum(x, axis=0), ValueType(dtypes.UINT8, (LENGTH, BATCH))),
    "integer sum": (lambda x: op.reduce_sum(x, axes=(0, 1)), ValueType(dtypes.INT8, (BATCH, LENGTH))),
    "any": (lambda x: op.reduce_max(x, axes=(1,)), ValueType(dtypes.BOOL, (BATCH, LENGTH))),
}


@pytest.mark.parametrize("name", NESTS)
def test_loop_nests(generating, name):
    graph = build(*NESTS[name])
    shapes = [(1, 1), (3, 131), (2, 0), (0, 2)]
    check(graph, generating, [draw(graph, {BATCH: batch, LENGTH: length}) for batch, length in shapes], 1e-4)


def test_a_running_sum_goes_on_across_blocks_and_wraps_around(generating):
    graph = build(lambda x: op.cumulative_sum(x, axis=1), ValueType(dtypes.INT8, (BATCH, LENGTH, 2)))
    check(graph, generating, [[np.random.default_rng(0).integers(-128, 128, (2, 1100, 2), np.int8)]])


def test_nan_wins_a_maximum(generating):
    graph = build(lambda x: op.reduce_max(x, axes=(1,)), (BATCH, LENGTH))
    check(graph, generating, [[np.array([[1, np.nan, 2], [-np.inf] * 3, [1, 3, 2]], np.float32)]])


def test_no_index_fits_an_empty_axis(generating):
    graph = build(lambda x, at: op.take(x, at, axis=0), (LENGTH,), ValueType(dtypes.INT64, (BATCH,)))
    with pytest.raises(mindrt.InputError, match="out of range for an axis of size 0"):
        run(mindrt.load(graph, **generating), [np.zeros(0, np.float32), np.zeros(2, np.int64)])


def attention(dtype, mask=None, size=24, **attributes):
    """Four heads of queries on two of keys, with sizes that fill no block."""
    shapes = [(BATCH, 4, LENGTH, size), (BATCH, 2, PAST, size), (BATCH, 2, PAST, 10)]
    types = [*(ValueType(dtype, shape) for shape in shapes), *([mask] if mask else [])]
    return build(lambda *inputs: op.attention(*inputs, scale=0.3, **attributes), *types)


def banded(dtype, mask_dtype):
    def attend(query, key, inside, outside):
        own = op.expand_dims(op.iota(size=LENGTH), 1)
        bounds = op.subtract(own, 3), op.add(own, 40)
        return op.banded_attention(query, key, key, inside, outside, *bounds, scale=0.3, zero_masked_rows=True)

    types = [ValueType(dtype, shape) for shape in ((BATCH, 4, LENGTH, 24), (BATCH, 2, PAST, 24))]
    return build(attend, *types, ValueType(mask_dtype, (BATCH, 1, 1, PAST)), ValueType(mask_dtype, (PAST,)))


ATTENTIONS = {
    "banded": lambda dtype: banded(dtype, dtype),
    "banded by bools": lambda dtype: banded(dtype, dtypes.BOOL),
    "plain": lambda dtype: attention(dtype),
    "padded": lambda dtype: attention(dtype, ValueType(dtype, (BATCH, 1, 1, PAST))),
    "causal": lambda dtype: attention(dtype, causal_offset=PAST - LENGTH),
    "hidden rows": lambda dtype: attention(dtype, ValueType(dtypes.BOOL, (LENGTH, 1)), zero_masked_rows=True),
    "boolean": lambda dtype: attention(dtype, ValueType(dtypes.BOOL, (4, LENGTH, PAST)), causal_offset=0),
}


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT16], ids=str)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(generating, name, dtype):
    graph, shapes = ATTENTIONS[name](dtype), [(1, 1, 140), (1, 18, 5), (2, 2, 0)]
    shapes += [(1, 67, 67)] * (dtype == dtypes.FLOAT16)
    feeds = [draw(graph, dict(zip((BATCH, LENGTH, PAST), shape, strict=True))) for shape in shapes]
    check(graph, generating, feeds, TOLERANCES.get(dtype, 1e-5))


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_band_is_not_written_out(precision):
    model = mindrt.load(banded(dtypes.FLOAT32, dtypes.FLOAT32), precision=precision, **INTERPRETED)
    assert "triton attention" in model.explain() and "length, past]" not in model.explain()


@pytest.mark.gpu
def test_bfloat16():
    dtype, options = dtypes.BFLOAT16, {"device": "cuda"}
    check(every_form(dtype), options, [awkward_pairs(dtype)], TOLERANCES[dtype])
    graph = attention(dtype, size=128, causal_offset=PAST - LENGTH)
    check(graph, options, [draw(graph, {BATCH: 2, LENGTH: 300, PAST: 333})], TOLERANCES[dtype])


def test_an_encoder_needs_no_exact_size_and_equal_groups_compile_once():
    model = mindrt.load(encoder(), precision="float16", **INTERPRETED)
    assert not dims.symbols_of(kernel.exact for kernel in kernels(model))
    assert [kernel.name for kernel in kernels(model)].count("torch addmm") >= 1
    assert "embedding" not in "".join(source.text for source in sources(model))


def as_bfloat16(source):
    tensors = tuple(dtypes.BFLOAT16 if dtype == dtypes.FLOAT16 else dtype for dtype in source.tensors)
    return replace(source, text=source.text.replace("tl.float16", "tl.bfloat16"), tensors=tensors)


def compiled(graph, **options):
    found = sources(mindrt.load(graph, **INTERPRETED, **options))
    assert found
    return [compile_source(source, HOPPER) for source in found | set(map(as_bfloat16, found))]


@pytest.mark.parametrize("name", NESTS)
def test_loop_nests_compile_for_hopper(name):
    (step,) = kernels(mindrt.load(build(*NESTS[name]), **INTERPRETED))
    assert all(compile_source(stage.source, HOPPER).asm["cubin"] for stage in step.methods[-1].stages)


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(dtype, marks=[pytest.mark.slow] * (dtype not in (dtypes.INT32, dtypes.BOOL)), id=dtype.name)
        for dtype in sorted(dtypes.ALL - {dtypes.BFLOAT16}, key=str)
    ],
)
def test_every_operator_compiles_for_hopper(dtype):
    assert all(kernel.asm["cubin"] for kernel in compiled(every_form(dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT16], ids=str)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_compiles_for_hopper_without_tf32(name, dtype):
    assert all("tf32" not in kernel.asm["ptx"] for kernel in compiled(ATTENTIONS[name](dtype)))


def test_an_encoder_compiles_to_wide_loads_and_tensor_cores():
    programs = [kernel.asm["ptx"] for kernel in compiled(encoder(), precision="float16")]
    assert sum("wgmma" in ptx for ptx in programs) == 2
    assert sum("ld.global.v4" not in ptx for ptx in programs) <= 2  # the mask, whose rows have any length
