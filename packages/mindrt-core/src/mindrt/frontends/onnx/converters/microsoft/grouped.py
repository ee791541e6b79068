"""onnxruntime's GroupQueryAttention, which also keeps the cache and applies rotary embeddings."""

from collections.abc import Sequence
from typing import Literal

from mindrt import operators as op
from mindrt.frontends.onnx.converters.attention import Attention, for_each_sequence, merge_heads, rotate, split_heads
from mindrt.frontends.onnx.converters.microsoft.attention import refuse
from mindrt.frontends.onnx.converters.operands import dim_of, flattened
from mindrt.frontends.onnx.ranges import NonNegativeFloat, PositiveFloat, PositiveInt
from mindrt.frontends.onnx.registry import MICROSOFT, converter
from mindrt.ir import Dim, Value, dims, dtypes, require


def _cached(past: Value | None, new: Value, starts: Value, capacity: Dim) -> Value:
    """A cache of `capacity` rows: for each sequence its past up to `starts`, then the `new` rows, then zeros."""
    past = past or op.full(op.with_size(new.shape, 2, 0), 0, new.dtype)
    return op.continue_cache(past, new, flattened(starts), length=capacity)


def _checked(numbers: Value, most: Dim) -> Value:
    """`numbers`, read through a range so that one that is negative or above `most` fails the run."""
    return op.take(op.iota(size=most + 1), op.where(op.less(numbers, 0), op.scalar_of(most + 1), numbers), axis=0)


def _given_positions(positions: Value, batch: Dim, length: Dim, is_first_prompt: Dim) -> Value:
    """For [batch, length]. A first prompt counts on from the very first position, and reads no other."""
    steps = op.iota(size=length)
    is_first = op.scalar_of(is_first_prompt, dtypes.BOOL)
    places = op.where(is_first, 0, op.reshape(op.iota(size=batch * length), shape=(batch, length)))
    given = op.take(op.cast(flattened(positions), dtypes.INT64), places, axis=0)
    return op.add(given, op.where(is_first, steps, 0))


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
    num_heads: PositiveInt,
    kv_num_heads: PositiveInt,
    causal: bool = True,
    do_rotary: bool = False,
    k_norm_epsilon: PositiveFloat | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: Literal[0, 4, 8] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: PositiveFloat | None = None,
    qk_norm_epsilon: NonNegativeFloat = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: bool = False,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> Sequence[Value]:
    """Sequences may differ in length, and the cache may have spare room: `last_positions` says where each one ends.

    A layer that shares another's cache has keys and values of length 0: its past holds the new tokens already.
    """
    for name, kind in (("k_quant_type", k_quant_type), ("v_quant_type", v_quant_type)):
        require(kind.upper() in ("NONE", "PER_TENSOR", "PER_CHANNEL"), "{} cannot be {!r}", name, kind)
        refuse(**{f"{name}={kind!r}": kind.upper() != "NONE"})
    require(kv_cache_bit_width == 0, "kv_cache_bit_width must be 0 where the cache is not quantised")
    refuse(k_scale=key_scale, v_scale=value_scale, sliding_window_cache=sliding_window_cache)
    require(num_heads % kv_num_heads == 0, "num_heads, {}, is no multiple of kv_num_heads, {}", num_heads, kv_num_heads)
    require(causal or local_window_size < 0, "local_window_size must be -1 unless causal is 1")
    if key and value:
        query, key, value = (
            split_heads(query, num_heads),
            *(split_heads(x, kv_num_heads, "kv_num_heads") for x in (key, value)),
        )
    else:
        heads = num_heads, kv_num_heads, kv_num_heads
        query, key, value = op.split(split_heads(query, sum(heads)), 1, heads)
    if query_norm and key_norm:
        query = op.rms_norm(query, query_norm, axes=(3,), epsilon=q_norm_epsilon or qk_norm_epsilon)
        key = op.rms_norm(key, key_norm, axes=(3,), epsilon=k_norm_epsilon or qk_norm_epsilon)
    require(all(past.rank == 4 for past in (past_key, past_value) if past), "the past must have four axes")
    batch, _, length, _ = query.shape
    new = key.shape[2]
    fits = dims.either(dims.equal(new, length), dims.equal(new, 0))
    require(fits, "there must be a key for each of {} queries, or none, but there are {}", length, new)
    longest, known = dim_of(total_length), past_key.shape[2] if past_key else 0
    ends = _checked(op.add(for_each_sequence(last_positions, batch), 1), longest)
    # In a first prompt, a sequence that is shorter than the batch's longest is padded at its end.
    counts = _checked(for_each_sequence(query_lengths, batch), length) if query_lengths else op.scalar_of(length)
    starts = op.relu(op.subtract(ends, counts))
    kept = _checked(starts if new == length else op.where(op.equal(op.scalar_of(new), 0), ends, starts), known)
    if do_rotary:
        require(bool(cos and sin and cos.rank == 2), "rotary embeddings need tables of cosines and sines")
        assert cos and sin
        if positions:
            places = _given_positions(positions, batch, length, 0 if query_lengths else dims.equal(longest, length))
        else:
            places = op.add(op.reshape(starts, shape=(batch, 1)), op.iota(size=length))
        angles = op.take(cos, places, axis=0), op.take(sin, places, axis=0)
        query = rotate(query, *angles, rotary_interleaved, 2 * cos.shape[1])
        key_cos, key_sin = (op.narrow(part, 1, 0, new) for part in angles)
        key = rotate(key, key_cos, key_sin, rotary_interleaved, 2 * cos.shape[1])
    capacity = dims.maximum(longest, known)
    keys, values = _cached(past_key, key, kept, capacity), _cached(past_value, value, kept, capacity)
    sink = sink or (op.full((num_heads,), 0, query.dtype) if smooth_softmax == 1 else None)
    plan = Attention(
        query, op.narrow(keys, 2, 0, longest), op.narrow(values, 2, 0, longest), scale or None, softcap, sink
    )
    plan.end_at(ends)
    plan.masks += [op.slice_axis(score_bias, score_bias.rank - 1, 0, longest)] if score_bias else []
    plan.limit(starts, local_window_size - 1 if local_window_size >= 0 else None, 0 if causal else None)
    if causal and not query_lengths:
        # No sequence starts later than the longest, so a kernel need not even look at the keys past this.
        plan.causal_offset = dims.maximum(longest - length, 0)
    scores = [op.cast(_reported_scores(plan, qk_output), query.dtype)] if qk_output else []
    return merge_heads(plan.result()), keys, values, *scores


def _reported_scores(plan: Attention, qk_output: int) -> Value:
    """Before the softmax, onnxruntime reports 0 for the keys that a query does not see."""
    *_, masked, weights = plan.stages()
    if qk_output == 2:
        return weights
    bounds = plan.starts or op.scalar_of(0), plan.ends or op.scalar_of(plan.key.shape[2])
    return op.banded_mask(plan.key.shape[2], masked, op.full((), 0, masked.dtype), *bounds)
