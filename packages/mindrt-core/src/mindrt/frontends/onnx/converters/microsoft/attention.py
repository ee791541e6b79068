"""onnxruntime's forms of attention and of rotary embeddings."""

from collections.abc import Sequence

import ml_dtypes

from mindrt import operators as op
from mindrt.errors import UnsupportedError
from mindrt.frontends.onnx.converters.attention import (
    Attention,
    RotaryWidth,
    after_past,
    for_each_sequence,
    merge_heads,
    rotate,
    split_heads,
)
from mindrt.frontends.onnx.converters.microsoft.fused import total
from mindrt.frontends.onnx.converters.operands import dim_of, flattened
from mindrt.frontends.onnx.converters.quantised import for_columns, integer_matmul
from mindrt.frontends.onnx.ranges import Natural, PositiveInt, PositiveInts
from mindrt.frontends.onnx.registry import MICROSOFT, converter
from mindrt.ir import Dim, Shape, Value, constant, dims, require
from mindrt.ir.scope import current


def refuse(**features: object) -> None:
    for name, wanted in features.items():
        if wanted:
            raise UnsupportedError(
                f"{current().place}: mindrt does not support {name}. Use the model as it was before onnxruntime's "
                "optimiser, or export it without that feature."
            )


def _mask_padding(plan: Attention, mask: Value | None, penalty: float) -> None:
    """Add `penalty` to the scores of the keys that `mask` leaves out.

    A vector holds each sequence's end, then perhaps each one's start, or offsets that only packed inputs need. Any
    other mask is 0 for the keys to leave out.
    """
    if mask is None:
        return
    batch, _, queries, _ = plan.query.shape
    keys = plan.key.shape[2]
    if mask.shape == (batch,):
        visible = op.less(plan.key_positions, for_each_sequence(mask, batch))
    elif mask.rank == 1:
        has_starts = dims.equal(mask.shape[0], 2 * batch)
        has_ends_only = dims.either(dims.equal(mask.shape[0], batch), dims.equal(mask.shape[0], 3 * batch + 2))
        facts = (
            "for a batch of {0}, the mask must hold {0}, 2 * {0} or 3 * {0} + 2 numbers, not {1}",
            batch,
            mask.type,
        )
        require(dims.either(has_starts, has_ends_only), *facts)
        bounds = op.fit_axis(op.narrow(mask, 0, 0, batch + has_starts * batch), 0, 2 * batch)
        ends, starts = (for_each_sequence(part, batch) for part in op.split(bounds, 0, (batch, batch)))
        visible = op.logical_and(op.less_equal(starts, plan.key_positions), op.less(plan.key_positions, ends))
    elif mask.rank == 4:
        visible = op.less(0, op.slice_axis(op.slice_axis(mask, 3, 0, keys), 2, keys - queries, keys))
    else:
        require(mask.rank in (2, 3), "{} is no mask", mask.type)
        visible = op.less(0, op.expand_dims(mask, *range(1, 5 - mask.rank)))
    if mask.rank == 2 and mask.shape[1] != keys:
        # A mask of one column is a placeholder.
        visible = op.logical_or(visible, op.equal(op.scalar_of(mask.shape[1]), 1))
    plan.masks.append(op.where(visible, 0, constant(penalty, plan.query.dtype)))


def _hide_future(plan: Attention, past: Dim, score_bias: Value | None) -> None:
    """The future's mask is the lowest float, and so ties with padding that is as low. The last query sees all keys."""
    queries, keys, dtype = plan.query.shape[2], plan.key.shape[2], plan.query.dtype
    if not plan.masks and past + queries == keys:
        plan.limit(past, ahead=0)
        return
    is_last = op.equal(plan.query_positions, op.scalar_of(queries - 1))
    plan.end_at(op.where(is_last, op.scalar_of(keys), op.add(plan.query_positions, op.scalar_of(past + 1))))
    lowest = constant(ml_dtypes.finfo(dtype).min, dtype)  # type: ignore[no-untyped-call]
    plan.beyond = total(lowest, score_bias and op.cast(score_bias, dtype))


def _add_masks(
    plan: Attention, mask: Value | None, penalty: float, score_bias: Value | None, past: Dim, unidirectional: bool
) -> None:
    plan.zero_masked_rows = False
    _mask_padding(plan, mask, penalty)
    plan.masks += [score_bias] if score_bias else []
    if unidirectional:
        _hide_future(plan, past, score_bias)


def _self_attention(
    projected: Value, widths: Shape, heads: int, past: Value | None, scale: float
) -> tuple[Attention, Dim]:
    """Attention among merged projections, and the length of the past."""
    require(projected.rank == 3, "cannot split {} into three projections", projected.type)
    if widths:
        fits = len(widths) == 3 and widths[0] == widths[1] and dims.equal(sum(widths), projected.shape[2])
        require(fits, "qkv_hidden_sizes {} do not fit {}", widths, projected.type)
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
    num_heads: PositiveInt,
    do_rotary: bool = False,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: bool = False,
    qkv_hidden_sizes: PositiveInts = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int,
) -> Sequence[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    plan, offset = _self_attention(total(op.matmul(x, weights), bias), qkv_hidden_sizes, num_heads, past, scale)
    _add_masks(plan, mask, mask_filter_value, score_bias, offset, unidirectional)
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
    num_heads: PositiveInt,
    do_rotary: bool = False,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: bool = False,
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int,
) -> Sequence[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    factor = op.multiply(for_columns(x_scale), for_columns(weight_scale))
    projected = op.add(op.dequantize(integer_matmul(x, weights, x_zero, weight_zero), factor), bias)
    plan, offset = _self_attention(projected, (), num_heads, past, scale)
    _add_masks(plan, mask, mask_filter_value, None, offset, unidirectional)
    return _with_present(plan, outputs)


def _unpacked(packed: Value, count: int) -> list[Value]:
    """The tensors of [batch, length, heads * size] that are packed as [batch, length, heads, count, size]."""
    batch, length, heads, _, size = packed.shape
    return [op.reshape(part, shape=(batch, length, heads * size)) for part in op.split(packed, 3, (1,) * count)]


def _written_into(buffer: Value, new: Value, start: Dim) -> Value:
    require(buffer.rank == 4, "the past must have four axes")
    end, room = start + new.shape[2], buffer.shape[2]
    fits = dims.both(dims.less_equal(0, start), dims.less_equal(end, room))
    require(fits, "past_sequence_length is {}, which leaves no room for {} in {}", start, new.type, buffer.type)
    return op.concat(op.narrow(buffer, 2, 0, start), new, op.narrow(buffer, 2, end, room - end), axis=2)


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
    num_heads: PositiveInt,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int,
) -> Sequence[Value]:
    """With a `past_length`, the past is a buffer with spare room, of which so much is in use."""
    refuse(cache_indirection=cache_indirection)
    require(bool(past_key) == bool(past_value), "the past keys and values must be given together")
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
    known = 0 if not past_key else dim_of(past_length) if past_length else past_key.shape[2]
    length = known + parts[1].shape[2]
    if past_key and past_value and past_length:
        present = [_written_into(past, new, known) for past, new in ((past_key, parts[1]), (past_value, parts[2]))]
    else:
        present = [after_past(past_key, parts[1]), after_past(past_value, parts[2])]
    keys, values = (op.narrow(each, 2, 0, length) if past_length else each for each in present)
    plan = Attention(parts[0], keys, values, scale or None)
    _add_masks(plan, mask, mask_filter_value, score_bias, known, unidirectional)
    scores = [op.cast(plan.stages()[2], query.dtype)] if outputs > 3 else []
    return merge_heads(plan.result()), *present, *scores


def _with_rows_of(table: Value, pairs: Dim) -> Value:
    """onnxruntime reads a table that is wider than the rotated part as if its rows were only so long."""
    if table.shape[1] == pairs:
        return table
    rows = table.shape[0]
    require(dims.less_equal(pairs, table.shape[1]), "{} is too narrow for rotary_embedding_dim", table.type)
    return op.reshape(op.narrow(flattened(table), 0, 0, rows * pairs), shape=(rows, pairs))


@converter("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_at(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: bool = False,
    is_packed_batching: bool = False,
    num_heads: Natural = 0,
    rotary_embedding_dim: RotaryWidth = 0,
    scale: float = 1.0,
) -> Value:
    """A lone position is that of the first token. Like onnxruntime, this takes no notice of `scale`.

    Without `rotary_embedding_dim`, as much of each head is rotated as the tables cover.
    """
    require(x.rank in (3, 4) and cos.rank == sin.rank == 2, "cannot rotate {} by {}", x.type, cos.type)
    if positions.rank < 2:
        positions = op.add(op.reshape(positions, shape=(1, 1)), op.iota(size=x.shape[-2]))
    heads = split_heads(x, num_heads or (x.shape[2] // dims.maximum(2 * cos.shape[1], 1)))
    width = rotary_embedding_dim or 2 * cos.shape[1]
    fits = dims.either(dims.equal(2 * cos.shape[1], width), dims.equal(2 * cos.shape[1], heads.shape[3]))
    require(fits, "{} has angles neither for rotary_embedding_dim, {}, nor for a whole head", cos.type, width)
    cos, sin = (op.take(_with_rows_of(table, width // 2), positions, axis=0) for table in (cos, sin))
    turned = rotate(heads, cos, sin, interleaved, width)
    return turned if x.rank == 4 else merge_heads(turned)
