"""Operators that onnxruntime has fused, written out again. mindrt's own fusion then sees all of the graph."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal, Unpack

from mindrt import operators as op
from mindrt.frontends.onnx.converters import activations, normalisation, windows
from mindrt.frontends.onnx.converters.matrices import gemm
from mindrt.frontends.onnx.converters.recurrent import activation_named
from mindrt.frontends.onnx.ranges import NonNegativeFloat, PositiveInt
from mindrt.frontends.onnx.registry import MICROSOFT, Floats, converter
from mindrt.ir import Value, dtypes, require


def total(*terms: Value | None) -> Value:
    """The sum of those terms that are given."""
    return reduce(op.add, (term for term in terms if term))


@converter("Gelu", "BiasGelu", domain=MICROSOFT)
def gelu(x: Value, bias: Value | None = None) -> Value:
    return op.gelu(total(x, bias))


@converter("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return op.gelu(total(x, bias), approximate=True)


@converter("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


@converter("BiasSplitGelu", domain=MICROSOFT)
def split_gelu(x: Value, bias: Value) -> Value:
    require(x.rank > 0, "cannot split {}", x.type)
    values, gates = op.split(op.add(x, bias), x.rank - 1, (x.shape[-1] // 2,) * 2)
    return op.multiply(values, op.gelu(gates))


@converter("BiasAdd", domain=MICROSOFT)
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return total(x, bias, skip)


@converter("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def scaled_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, transposed: int) -> Value:
        if x.rank < 2:
            return x
        x = op.move_axis(x, 0, -2) if rows_first else x
        return op.matrix_transpose(x) if transposed else x

    product = op.dot(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return product if alpha == 1 else op.multiply(product, alpha)


@converter("FusedGemm", domain=MICROSOFT)
def activated_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    parameters = ([] if given is None else [given] for given in (activation_alpha, activation_beta, activation_gamma))
    return activation_named(activation, *parameters)(
        gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, opset=13)
    )


@converter("FusedConv", domain=MICROSOFT)
def activated_convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    **sliding: Unpack[windows.Convolving],
) -> Value:
    result = total(windows.convolution(x, weight, bias, **sliding), residual)
    if activation == "Clip":
        require(len(activation_params) == 2, "Clip needs two activation_params, not {}", activation_params)
        return op.clip(result, *activation_params)
    alphas, betas = list(activation_params[:1]), list(activation_params[1:])
    return activation_named(activation, alphas, betas)(result) if activation else result


@converter("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: NonNegativeFloat = 1e-12,
) -> Sequence[Value]:
    summed = total(x, bias, skip)
    return *normalisation.layer_norm(summed, scale, shift, epsilon=epsilon, outputs=3), summed


@converter("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: NonNegativeFloat = 1e-12
) -> Sequence[Value]:
    summed = total(x, bias, skip)
    result, inverse_deviation = normalisation.rms_norm(summed, scale, epsilon=epsilon, outputs=2)
    return result, op.full(inverse_deviation.shape, 0, inverse_deviation.dtype), inverse_deviation, summed


@converter("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: NonNegativeFloat = 1e-12,
    mask_index_type: int = 0,
) -> Sequence[Value]:
    """The normalised embeddings, the count of tokens in each sequence, and the embeddings as summed."""
    require(tokens.rank == 2, "the tokens must be [batch, length], not {}", tokens.type)
    batch, length = tokens.shape
    lookups = (token_table, tokens), (position_table, positions or op.iota(size=length)), (segment_table, segments)
    summed = total(*(op.take(table, indices, axis=0) for table, indices in lookups if table and indices))
    present = op.cast(op.equal(mask, 1), dtypes.INT32) if mask else op.full(tokens.shape, 0, dtypes.INT32)
    counts = op.reshape(op.reduce_sum(present, axes=(1,)), shape=(batch,))
    return *normalisation.layer_norm(summed, scale, shift, epsilon=epsilon, outputs=1), counts, summed


@converter("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    activation: Literal[0, 1],
    groups: PositiveInt,
    channels_last: bool = True,
    epsilon: NonNegativeFloat = 1e-5,
) -> Value:
    require(x.rank > 2, "expected images, not {}", x.type)
    images, weights = op.move_axis(x, -1, 1) if channels_last else x, (op.cast(each, x.dtype) for each in (scale, bias))
    result = normalisation.group_norm(images, *weights, num_groups=groups, epsilon=epsilon)
    result = activations.swish(result) if activation else result
    return op.move_axis(result, 1, -1) if channels_last else result


@converter("CDist", domain=MICROSOFT)
def distances(a: Value, b: Value, *, metric: Literal["euclidean", "sqeuclidean"] = "sqeuclidean") -> Value:
    """Between each row of `a` and each of `b`. They are differences of products, which cancel, so float64 is used."""
    require(a.rank == b.rank == 2, "expected two matrices, not {} and {}", a.type, b.type)
    dtype = op.common_dtype(a, b, among=dtypes.FLOATS)
    rows, columns = op.cast(a, dtypes.FLOAT64), op.matrix_transpose(op.cast(b, dtypes.FLOAT64))
    lengths = total(*(op.reduce_sum(op.multiply(x, x), axes=(axis,)) for x, axis in ((rows, 1), (columns, 0))))
    squares = op.maximum(op.subtract(lengths, op.multiply(op.matmul(rows, columns), 2)), 0)
    return op.cast(op.sqrt(squares) if metric == "euclidean" else squares, dtype)
