"""Attention, under each name that Torch gives it, and the fused layers of `torch.nn`'s transformers."""

import math
from collections.abc import Sequence

from mindrt import operators as op
from mindrt.frontends.torch.converters.linear import linear
from mindrt.frontends.torch.converters.movement import swap_axes
from mindrt.frontends.torch.registry import Number, Unconvertible, converter, fixed, operand, reshaped
from mindrt.ir import Dim, Shape, Value, ValueType, dims, dtypes


def _plain_mask(mask: Value) -> Value:
    """Undo what Torch's kernels need and ours do not: a mask is expanded, and a bool one becomes 0 and -inf."""
    source = mask.producer
    if source and source.operator is op.broadcast_to:
        return _plain_mask(source.inputs[0])
    if source and source.operator is op.where:
        condition, if_true, if_false = source.inputs
        if (if_true.scalar, if_false.scalar) == (0, -math.inf):
            return _plain_mask(condition)
    return mask


def _scaled_query(query: Value, scale: Number | None) -> tuple[Value, float]:
    """The query and a fixed scale. One that changes from call to call is multiplied in."""
    size = query.shape[-1]
    if scale is None:
        scale = 1 / math.sqrt(size or 1) if isinstance(size, int) else op.rsqrt(op.scalar_of(size, dtypes.FLOAT64))
    if isinstance(scale, int | float):
        return query, scale
    return op.multiply(query, operand(scale, query.dtype)), 1.0


def _scores(query: Value, key: Value, mask: Value | None, causal: bool, scale: float) -> Value:
    keys = op.matrix_transpose(op.repeat_heads(op.widened(key), query.shape[1]))
    scores = op.multiply(op.matmul(op.widened(query), keys), scale)
    if mask is not None:
        scores = op.where(mask, scores, -math.inf) if mask.dtype == dtypes.BOOL else op.add(scores, op.widened(mask))
    if causal:
        visible = op.less_equal(op.iota(size=key.shape[2]), op.expand_dims(op.iota(size=query.shape[2]), 1))
        scores = op.where(visible, scores, -math.inf)
    return scores


def _attend(
    query: Value, key: Value, value: Value, mask: Value | None, dropout: Number, causal: bool, scale: Number | None
) -> Value:
    if fixed(dropout, "dropout"):
        raise Unconvertible("it draws random numbers")
    query, factor = _scaled_query(query, scale)
    if mask is not None:
        mask = _plain_mask(mask if mask.dtype == dtypes.BOOL else op.cast(mask, query.dtype))
    offset = 0 if causal else None
    return op.attention(query, key, value, mask, scale=factor, causal_offset=offset, zero_masked_rows=mask is not None)


@converter("_scaled_dot_product_flash_attention_for_cpu")
def on_cpu(
    out: ValueType,
    query: Value,
    key: Value,
    value: Value,
    dropout: Number,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: Number | None,
) -> list[Value]:
    """The second result is the log of each row's sum. It is dropped where nothing reads it, which is nearly always."""
    scaled, factor = _scaled_query(query, scale)
    scores = _scores(scaled, key, attn_mask, causal, factor)
    peak = op.reduce_max(scores, axes=(3,))
    total = op.add(peak, op.log(op.reduce_sum(op.exp(op.subtract(scores, peak)), axes=(3,))))
    return [
        _attend(query, key, value, attn_mask, dropout, causal, scale),
        op.where(op.equal(peak, -math.inf), 0, total),
    ]


@converter("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def on_gpu(
    out: ValueType,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    for_backward: bool,
    dropout: Number,
    causal: bool,
    *debug: bool,
    scale: Number | None,
) -> list[Value]:
    """The further results serve only Torch's backward kernels, which `decompositions` replaces."""
    return [_attend(query, key, value, mask, dropout, causal, scale)]


@converter("_scaled_dot_product_flash_attention")
def flash(
    out: ValueType, query: Value, key: Value, value: Value, dropout: Number, causal: bool, debug: bool, *, scale: Number
) -> list[Value]:
    if causal and query.shape[2] != key.shape[2]:
        raise Unconvertible("its causal mask is aligned with the last key")
    return [_attend(query, key, value, None, dropout, causal, scale)]


@converter("scaled_dot_product_attention")
def general(
    out: ValueType,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: Number,
    causal: bool,
    *,
    scale: Number | None,
    enable_gqa: bool,
) -> Value:
    """Exported programs keep the public form, which takes any rank and broadcasts."""
    padded: Shape = (1,) * (4 - len(out.shape)) + out.shape
    batch, heads = padded[:-3], padded[-3]

    def with_four_axes(x: Value, heads: Dim | None = None) -> Value:
        own_heads, rows, columns = (1, 1, 1, *x.shape)[-3:]
        spread = (*batch, own_heads if heads is None else heads, rows, columns)
        return reshaped(op.broadcast_to(x, shape=spread), (dims.product(batch), *spread[-3:]))

    shared = None if enable_gqa else heads
    mask = with_four_axes(mask) if mask and mask.rank > 3 and len(out.shape) > 4 else mask
    operands = with_four_axes(query, heads), with_four_axes(key, shared), with_four_axes(value, shared)
    return _attend(*operands, mask, dropout, causal, scale)


@converter("_native_multi_head_attention")
def multi_head(
    out: ValueType,
    query: Value,
    key: Value,
    value: Value,
    size: int,
    heads: int,
    weight: Value,
    bias: Value,
    out_weight: Value,
    out_bias: Value,
    hidden: Value | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Value, Value | None]:
    """`hidden` marks the keys that may not be seen. Of type 1 it is [batch, keys], and otherwise broadcasts."""
    parts: Sequence[Value]
    if query is key is value:
        parts = op.split(linear(query, weight, bias), 2, (size,) * 3)
    else:
        layers = op.split(weight, 0, (size,) * 3), op.split(bias, 0, (size,) * 3)
        parts = list(map(linear, (query, key, value), *layers))
    queries, keys, values = (swap_axes(None, reshaped(x, (*x.shape[:2], heads, size // heads)), 1, 2) for x in parts)
    mask = hidden and op.logical_not(op.cast(hidden, dtypes.BOOL))
    if mask and mask_type == 1 and mask.rank == 2:
        mask = op.expand_dims(mask, 1, 2)
    scale = 1 / math.sqrt(size // heads)
    mixed = reshaped(swap_axes(None, op.attention(queries, keys, values, mask, scale=scale), 1, 2), query.shape)
    weights = op.softmax(_scores(queries, keys, mask, False, scale), axes=(3,)) if need_weights else None
    averaged = op.reduce_mean(weights, axes=(1,)) if weights and average_weights else weights
    return linear(mixed, out_weight, out_bias), averaged


@converter("_transformer_encoder_layer_fwd")
def encoder_layer(
    out: ValueType,
    x: Value,
    size: int,
    heads: int,
    weight: Value,
    bias: Value,
    out_weight: Value,
    out_bias: Value,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Value,
    first_shift: Value,
    second_scale: Value,
    second_shift: Value,
    up_weight: Value,
    up_bias: Value,
    down_weight: Value,
    down_bias: Value,
    hidden: Value | None,
    mask_type: int | None,
) -> Value:
    def attend(x: Value) -> Value:
        return multi_head(
            out, x, x, x, size, heads, weight, bias, out_weight, out_bias, hidden, False, False, mask_type
        )[0]

    def feed_forward(x: Value) -> Value:
        return linear((op.gelu if use_gelu else op.relu)(linear(x, up_weight, up_bias)), down_weight, down_bias)

    for block, scale, shift in ((attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)):
        if norm_first:
            x = op.add(x, block(op.layer_norm(x, scale, shift, axes=(2,), epsilon=epsilon)))
        else:
            x = op.layer_norm(op.add(x, block(x)), scale, shift, axes=(2,), epsilon=epsilon)
    return x
