"""onnxruntime's forms of attention and of rotary embeddings."""

from collections.abc import Sequence
from typing import Literal

from mindrt import operators as op
from mindrt.errors import UnsupportedError
from mindrt.frontends.onnx.converters.attention import (
    Attention,
    after_past,
    for_each_sequence,
    merge_heads,
    rotate,
    split_heads,
)
from mindrt.frontends.onnx.converters.microsoft.fused import total
from mindrt.frontends.onnx.converters.operands import dim_of
from mindrt.frontends.onnx.converters.quantised import for_columns, integer_matmul
from mindrt.frontends.onnx.registry import MICROSOFT, Ints, converter
from mindrt.ir import Dim, Shape, Value, constant, dims, require
from mindrt.ir.scope import current


def _refuse(**features: object) -> None:
    for name, wanted in features.items():
        if wanted:
            raise UnsupportedError(
                f"{current().place}: mindrt does not support {name}. Use the model as it was before onnxruntime's "
                "optimiser, or export it without that feature."
            )


def _mask_padding(plan: Attention, mask: Value | None, penalty: float) -> None:
    """Add `penalty` to the scores of the keys that `mask` leaves out.

    A vector holds each sequence's end, then perhaps each one's start. Any other mask is 0 for the keys to leave out.
    """
    if mask is None:
        return
    batch, _, queries, _ = plan.query.shape
    keys = plan.key.shape[2]
    if mask.rank == 1:
        sizes = dims.either(dims.equal(mask.shape[0], batch), dims.equal(mask.shape[0], 2 * batch))
        require(sizes, "the mask {} must hold one or two numbers for each of {} sequences", mask.type, batch)
        ends, starts = (
            for_each_sequence(part, batch) for part in op.split(op.fit_axis(mask, 0, 2 * batch), 0, (batch, batch))
        )
        visible = op.logical_and(op.less_equal(starts, plan.key_positions), op.less(plan.key_positions, ends))
    elif mask.rank == 4:
        visible = op.less(0, op.slice_axis(op.slice_axis(mask, 3, 0, keys), 2, keys - queries, keys))
    else:
        require(mask.rank in (2, 3), "{} is no mask", mask.type)
        visible = op.less(0, op.expand_dims(mask, *range(1, 5 - mask.rank)))
    plan.masks.append(op.where(visible, 0, constant(penalty, plan.query.dtype)))


def _self_attention(
    projected: Value, widths: Shape, heads: int, past: Value | None, scale: float
) -> tuple[Attention, Dim]:
    """Attention among merged projections, and the length of the past."""
    require(projected.rank == 3 and len(widths) in (0, 3), "cannot split {} into three projections", projected.type)
    query, *new = (split_heads(x, heads) for x in op.split(projected, 2, widths or (projected.shape[2] // 3,) * 3))
    require(not past or past.rank == 5, "the past must be [2, batch, heads, length, size]")
    key, value = (after_past(past and op.pick(past, 0, index), x) for index, x in enumerate(new))
    return Attention(query, key, value, scale or None), past.shape[3] if past else 0


def _with_present(plan: Attention, outputs: int) -> Sequence[Value]:
    return merge_heads(plan.result()), *([op.stack([plan.key, plan.value], 0)] if outputs > 1 else [])


@converter("Attention", domain=MICROSOFT)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: bool = False,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: bool = False,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int,
) -> Sequence[Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    plan, offset = _self_attention(total(op.matmul(x, weights), bias), qkv_hidden_sizes, num_heads, past, scale)
    _mask_padding(plan, mask, mask_filter_value)
    plan.masks += [score_bias] if score_bias else []
    plan.limit(offset, ahead=0 if unidirectional else None)
    return _with_present(plan, outputs)


@converter("QAttention", domain=MICROSOFT)
def quantised_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: bool = False,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: bool = False,
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int,
) -> Sequence[Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    factor = op.multiply(for_columns(x_scale), for_columns(weight_scale))
    projected = op.add(op.dequantize(integer_matmul(x, weights, x_zero, weight_zero), factor), bias)
    plan, offset = _self_attention(projected, (), num_heads, past, scale)
    _mask_padding(plan, mask, mask_filter_value)
    plan.limit(offset, ahead=0 if unidirectional else None)
    return _with_present(plan, outputs)


def _unpacked(packed: Value, count: int) -> list[Value]:
    """The tensors of [batch, length, heads * size] that are packed as [batch, length, heads, count, size]."""
    batch, length, heads, _, size = packed.shape
    return [op.reshape(part, shape=(batch, length, heads * size)) for part in op.split(packed, 3, (1,) * count)]


@converter("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int,
) -> Sequence[Value]:
    _refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)
    if query.rank == 5:
        query, key, value = _unpacked(query, 3)
    elif key and key.rank == 5:
        key, value = _unpacked(key, 2)
    parts = [split_heads(part, num_heads) for part in (query, key, value) if part]
    require(len(parts) == 3, "the keys or the values are missing")
    if bias:
        require(bias.rank == 1, "the bias must be a vector, not {}", bias.type)
        biases = op.split(bias, 0, tuple(part.shape[1] * part.shape[3] for part in parts))
        # Keys and values that are already in heads come from a cache, and hold their bias.
        parts = [
            part if given.rank == 4 else split_heads(op.add(given, own), num_heads)
            for part, given, own in zip(parts, filter(None, (query, key, value)), biases, strict=True)
        ]
    plan = Attention(parts[0], after_past(past_key, parts[1]), after_past(past_value, parts[2]), scale or None)
    _mask_padding(plan, mask, mask_filter_value)
    plan.masks += [score_bias] if score_bias else []
    plan.limit(past_key.shape[2] if past_key else 0, ahead=0 if unidirectional else None)
    scores = [op.cast(plan.stages()[2], query.dtype)] if outputs > 3 else []
    return merge_heads(plan.result()), plan.key, plan.value, *scores


def _cached(past: Value | None, new: Value, starts: Value, capacity: Dim) -> Value:
    """A cache of `capacity` rows: for each sequence its past up to `starts`, then the `new` rows, then zeros."""
    batch, heads, length, size = new.shape
    rows = op.concat(new, op.full((batch, heads, 1, size), 0, new.dtype), axis=2)

    def after_start(first: Dim, count: Dim) -> Value:
        return op.subtract(op.expand_dims(op.arange(first, count), 1), starts)

    def new_rows(places: Value) -> Value:
        chosen = op.minimum(op.relu(places), op.scalar_of(length))
        return op.take_along_axis(rows, op.broadcast_to(chosen, shape=(batch, heads, places.shape[2], size)), axis=2)

    if past is None:
        return new_rows(after_start(0, capacity))
    # Only the few new rows are gathered, so the past is read once, on its way into the result.
    known = past.shape[2]
    within, beyond = after_start(0, known), after_start(known, capacity - known)
    return op.concat(op.where(op.less(within, 0), past, new_rows(within)), new_rows(beyond), axis=2)


def _checked(numbers: Value, most: Dim) -> Value:
    """`numbers`, read through a range so that one above `most` fails the run."""
    return op.take(op.iota(size=most + 1), numbers, axis=0)


@converter("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
    sink: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
    query_lengths: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: bool = True,
    do_rotary: bool = False,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: bool = False,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> Sequence[Value]:
    """Sequences may differ in length, and the cache may have spare room: `last_positions` says where each one ends."""
    _refuse(
        k_scale=key_scale, v_scale=value_scale, query_seqlens=query_lengths, sliding_window_cache=sliding_window_cache
    )
    if key and value:
        query, key, value = split_heads(query, num_heads), *(split_heads(x, kv_num_heads) for x in (key, value))
    else:
        counts = num_heads, kv_num_heads, kv_num_heads
        query, key, value = op.split(split_heads(query, sum(counts)), 1, counts)
    if query_norm and key_norm:
        query = op.rms_norm(query, query_norm, axes=(3,), epsilon=qk_norm_epsilon)
        key = op.rms_norm(key, key_norm, axes=(3,), epsilon=qk_norm_epsilon)
    require(all(past.rank == 4 for past in (past_key, past_value) if past), "the past must have four axes")
    batch, _, length, _ = query.shape
    longest, known = dim_of(total_length), past_key.shape[2] if past_key else 0
    ends = _checked(op.add(for_each_sequence(last_positions, batch), 1), longest)
    # In a first prompt, a sequence that is shorter than the batch's longest is padded at its end.
    starts = _checked(op.relu(op.subtract(ends, op.scalar_of(length))), known)
    if do_rotary:
        require(bool(cos and sin and cos.rank == 2), "rotary embeddings need tables of cosines and sines")
        assert cos and sin
        places = positions or op.add(op.reshape(starts, shape=(batch, 1)), op.iota(size=length))
        angles = op.take(cos, places, axis=0), op.take(sin, places, axis=0)
        query, key = (rotate(x, *angles, rotary_interleaved, 2 * cos.shape[1]) for x in (query, key))
    capacity = dims.maximum(longest, known)
    keys, values = _cached(past_key, key, starts, capacity), _cached(past_value, value, starts, capacity)
    sink = sink or (op.full((num_heads,), 0, query.dtype) if smooth_softmax == 1 else None)
    plan = Attention(
        query, op.narrow(keys, 2, 0, longest), op.narrow(values, 2, 0, longest), scale or None, softcap, sink
    )
    plan.masks.append(op.less(plan.key_positions, ends))
    plan.masks += [op.slice_axis(score_bias, score_bias.rank - 1, 0, longest)] if score_bias else []
    plan.limit(starts, local_window_size - 1 if local_window_size > 0 else None, 0 if causal else None)
    scores = [op.cast(plan.stages()[2 + (qk_output == 2)], query.dtype)] if qk_output else []
    return merge_heads(plan.result()), keys, values, *scores


@converter("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_at(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: bool = False,
    is_packed_batching: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A lone position is that of the first token. Like onnxruntime, this takes no notice of `scale`."""
    require(x.rank in (3, 4) and cos.rank == 2, "cannot rotate {} by {}", x.type, cos.type)
    if positions.rank < 2:
        positions = op.add(op.reshape(positions, shape=(1, 1)), op.iota(size=x.shape[-2]))
    heads = num_heads or (x.shape[2] // dims.maximum(2 * cos.shape[1], 1))
    angles = op.take(cos, positions, axis=0), op.take(sin, positions, axis=0)
    turned = rotate(split_heads(x, heads), *angles, interleaved, rotary_embedding_dim)
    return turned if x.rank == 4 else merge_heads(turned)
