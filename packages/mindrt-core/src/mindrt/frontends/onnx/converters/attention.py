"""Attention and rotary position embeddings, and the pieces that onnxruntime's forms of them share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Annotated, Literal, TypeAlias

from mindrt import operators as op
from mindrt.frontends.onnx.bodies import Body
from mindrt.frontends.onnx.ranges import Natural, Range
from mindrt.frontends.onnx.registry import converter
from mindrt.ir import Dim, DType, Value, constant, dims, dtypes, require
from mindrt.ir.expressions import LARGEST_SIZE

WindowSize: TypeAlias = Annotated[int, Range("-1, for no limit, or more", lambda size: size >= -1)]
RotaryWidth: TypeAlias = Annotated[int, Range("even, and 0 or more", lambda width: width >= 0 and width % 2 == 0)]

_HIDDEN = float("-inf")


def split_heads(x: Value, heads: Dim, attribute: str = "num_heads") -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]. A tensor of rank 4 has that form already."""
    if x.rank == 4:
        return x
    facts = ("cannot split {} into {} heads, as {} asks", x.type, heads, attribute)
    require(x.rank == 3 and dims.less(0, heads), *facts)
    require(dims.equal(x.shape[2] % heads, 0), *facts)
    return op.move_axis(op.reshape(x, shape=(*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def merge_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return op.reshape(op.move_axis(x, 1, 2), shape=(batch, length, heads * size))


def after_past(past: Value | None, new: Value) -> Value:
    return op.concat(past, new, axis=2) if past else new


def for_each_sequence(numbers: Value, batch: Dim) -> Value:
    """One integer for each sequence of the batch, shaped to broadcast over the scores."""
    op.common_dtype(numbers, among=dtypes.INTEGERS)
    return op.reshape(op.cast(numbers, dtypes.INT64), shape=(batch, 1, 1, 1))


@dataclass
class Attention:
    """One attention, on [batch, heads, length, size], as a converter puts it together."""

    query: Value
    key: Value
    value: Value
    scale: float | None = None
    softcap: float = 0.0
    sink: Value | None = None
    """For each head, the score of one more key, whose value is zero."""
    masks: list[Value] = field(default_factory=list)
    """Each holds bools, or floats to add to the scores."""
    causal_offset: Dim | None = None
    starts: Value | None = None
    ends: Value | None = None
    """Each query sees its keys from `starts` up to `ends`, which broadcast to [batch, 1, queries, 1]."""
    beyond: Value | None = None
    """If given, the other keys are not hidden but get it added in place of the masks, which must hold floats."""
    zero_masked_rows: bool = True

    def __post_init__(self) -> None:
        if self.scale is None and isinstance(size := self.query.shape[3], int):
            self.scale = max(size, 1) ** -0.5
        elif self.scale is None:
            wide = op.widened(self.query)
            self.query = op.cast(op.multiply(wide, op.rsqrt(op.scalar_of(size, wide.dtype))), self.query.dtype)
            self.scale = 1.0

    @property
    def key_positions(self) -> Value:
        return op.iota(size=self.key.shape[2])

    @property
    def query_positions(self) -> Value:
        return op.expand_dims(op.iota(size=self.query.shape[2]), 1)

    def limit(self, offset: Dim | Value, behind: int | None = None, ahead: int | None = None) -> None:
        """Let query `i` see only keys so far behind and ahead of key `i + offset`."""
        if ahead is not None and not isinstance(offset, Value):
            self.causal_offset, ahead = offset + min(ahead, LARGEST_SIZE), None
        if behind is None and ahead is None:
            return
        own = op.add(self.query_positions, offset if isinstance(offset, Value) else op.scalar_of(offset))
        if behind is not None:
            self.starts = op.subtract(own, min(behind, LARGEST_SIZE))
        if ahead is not None:
            self.end_at(op.add(own, min(ahead, LARGEST_SIZE) + 1))

    def end_at(self, ends: Value) -> None:
        self.ends = op.minimum(self.ends, ends) if self.ends else ends

    def result(self) -> Value:
        if self.softcap > 0 or self.sink:
            values = op.repeat_heads(op.widened(self.value), self.query.shape[1])
            return op.cast(
                op.matmul(self.stages()[-1], op.cast(values, op.widened(self.query).dtype)), self.query.dtype
            )
        operands = self.query, self.key, op.cast(self.value, self.query.dtype)
        attributes = {
            "scale": self.scale,
            "causal_offset": self.causal_offset,
            "zero_masked_rows": self.zero_masked_rows,
        }
        if band := self._band():
            return op.banded_attention(*operands, *band, **attributes)
        return op.attention(*operands, self._mask(), **attributes)

    def stages(self) -> Sequence[Value]:
        """The scores as first scaled, then capped, then masked, and then as weights."""
        assert self.scale is not None
        keys = op.repeat_heads(op.widened(self.key), self.query.shape[1])
        scaled = op.multiply(op.matmul(op.widened(self.query), op.matrix_transpose(keys)), self.scale)
        capped = op.multiply(op.tanh(op.divide(scaled, self.softcap)), self.softcap) if self.softcap > 0 else scaled
        band = self._band()
        mask = op.banded_mask(self.key.shape[2], *band) if band else self._mask()
        every = masked = op.mask_scores(capped, mask, self.causal_offset)
        if self.sink:
            sinks = op.broadcast_to(op.expand_dims(op.widened(self.sink), 1, 2), shape=(*masked.shape[:3], 1))
            every = op.concat(masked, sinks, axis=3)
        weights = op.narrow(op.softmax_or_zeros(every), 3, 0, masked.shape[3])
        return scaled, capped, masked, weights

    def _band(self) -> tuple[Value, Value, Value, Value] | None:
        """The last operands of `banded_attention`, if there are bounds."""
        if not (self.starts or self.ends):
            return None
        if self.beyond is None:
            inside = self._mask() or constant(True)
            outside = constant(False if inside.dtype == dtypes.BOOL else _HIDDEN, inside.dtype)
        else:
            inside = self._mask() or constant(0, self.query.dtype)
            outside = self.beyond
        return inside, outside, self.starts or op.scalar_of(0), self.ends or op.scalar_of(self.key.shape[2])

    def _mask(self) -> Value | None:
        flags = [mask for mask in self.masks if mask.dtype == dtypes.BOOL]
        terms = [op.cast(mask, self.query.dtype) for mask in self.masks if mask.dtype != dtypes.BOOL]
        visible = reduce(op.logical_and, flags) if flags else None
        bias = reduce(op.add, terms) if terms else None
        return op.where(visible, bias, _HIDDEN) if visible and bias else visible or bias


@converter("Attention", since=23)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: Natural = 0,
    q_num_heads: Natural = 0,
    left_window_size: WindowSize = -1,
    right_window_size: WindowSize = -1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[0, 1, 10, 11, 16] = 0,
    outputs: int,
) -> Sequence[Value]:
    """The softmax is always computed in at least 32 bits, whatever `softmax_precision` asks."""
    require(bool(past_key) == bool(past_value), "the past keys and values must be given together")
    require(not (past_key and key_counts), "nonpad_kv_seqlen cannot be used together with past keys")
    keys = after_past(past_key, split_heads(key, kv_num_heads, "kv_num_heads"))
    values = after_past(past_value, split_heads(value, kv_num_heads, "kv_num_heads"))
    plan = Attention(split_heads(query, q_num_heads, "q_num_heads"), keys, values, scale, softcap)
    if mask:
        plan.masks.append(_lengthened(mask, keys.shape[2]))
    offset: Dim | Value = past_key.shape[2] if past_key else 0
    if key_counts:
        counts = for_each_sequence(key_counts, query.shape[0])
        plan.end_at(counts)
        offset = op.subtract(counts, op.scalar_of(plan.query.shape[2]))
    behind, ahead = (size if size >= 0 else None for size in (left_window_size, right_window_size))
    plan.limit(offset, behind, 0 if is_causal else ahead)
    scores = [op.cast(plan.stages()[qk_matmul_output_mode], query.dtype)] if outputs > 3 else []
    return merge_heads(plan.result()) if query.rank == 3 else plan.result(), keys, values, *scores


def _lengthened(mask: Value, keys: Dim) -> Value:
    """A mask may stop short of the last keys, and then hides them."""
    missing = dims.maximum(keys - mask.shape[-1], 0) if mask.rank else 0
    if missing == 0:
        return mask
    fill, nothing = _HIDDEN if mask.dtype in dtypes.FLOATS else dtypes.lowest(mask.dtype), (0,) * mask.rank
    return op.pad(mask, fill, before=nothing, after=(*nothing[1:], missing))


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool, width: Dim = 0) -> Value:
    """Turn pairs among the first `width` features of each head by angles of [batch, length, pairs].

    `x` is [batch, heads, length, size]. A pair is two neighbours if `interleaved`, otherwise one from each half.
    """
    require(cos.rank == sin.rank == 3, "the cosines {} and sines {} do not fit {}", cos.type, sin.type, x.type)
    size = x.shape[3]
    pairs = (size if width == 0 else width) // 2
    require(
        dims.both(dims.less_equal(0, width), dims.less_equal(2 * pairs, size)),
        "cannot rotate rotary_embedding_dim = {} features of {}",
        width,
        x.type,
    )
    for table in (cos, sin):
        require(dims.equal(table.shape[2], pairs), "{} does not hold an angle for each of {} pairs", table.type, pairs)
        op.require_broadcasts_to(table.shape[:2], (x.shape[0], x.shape[2]))
    cos, sin, wide = op.expand_dims(op.widened(cos), 1), op.expand_dims(op.widened(sin), 1), op.widened(x)
    step = 2 if interleaved else 1
    first, second = (op.narrow(wide, 3, start, pairs, step) for start in (0, 1 if interleaved else pairs))
    parts = [
        op.cast(op.subtract(op.multiply(first, cos), op.multiply(second, sin)), x.dtype),
        op.cast(op.add(op.multiply(first, sin), op.multiply(second, cos)), x.dtype),
    ]
    if interleaved:
        parts = [op.reshape(op.stack(parts, 4), shape=(*x.shape[:3], 2 * pairs))]
    if size != 2 * pairs:
        parts.append(op.narrow(x, 3, 2 * pairs, size - 2 * pairs))
    return op.reshape(op.concat(*parts, axis=3) if len(parts) > 1 else parts[0], shape=x.shape)


@converter("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: bool = False,
    num_heads: Natural = 0,
    rotary_embedding_dim: RotaryWidth = 0,
) -> Value:
    if positions:
        cos, sin = op.take(cos, positions, axis=0), op.take(sin, positions, axis=0)
    turned = rotate(split_heads(x, num_heads), cos, sin, interleaved, rotary_embedding_dim)
    return turned if x.rank == 4 else op.reshape(op.move_axis(turned, 1, 2), shape=x.shape)


@converter("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    query: Value,
    key: Value,
    value: Value,
    *,
    scale: float | None = None,
    softmax_precision: DType | None = None,
    score_mod: Body | None = None,
    prob_mod: Body | None = None,
) -> Value:
    require(query.rank == key.rank == value.rank == 4, "expected the shapes [batch, heads, length, size]")
    dtype = op.common_dtype(query, key, value, among=dtypes.FLOATS)
    working = dtypes.accumulator(dtype) if softmax_precision is None else softmax_precision
    query, key, value = (op.cast(x, working) for x in (query, key, value))
    attention = Attention(query, key, value, scale, zero_masked_rows=False)
    if not (score_mod or prob_mod):
        return op.cast(attention.result(), dtype)
    keys, values = (op.repeat_heads(x, query.shape[1]) for x in (attention.key, attention.value))
    scores = op.multiply(op.matmul(attention.query, op.matrix_transpose(keys)), attention.scale)
    weights = op.softmax(_modified(scores, score_mod), axes=(3,))
    return op.cast(op.matmul(_modified(weights, prob_mod), values), dtype)


def _modified(x: Value, modifier: Body | None) -> Value:
    results = [result for result in modifier(x) if isinstance(result, Value)] if modifier else [x]
    require(len(results) == 1, "a modifier must give one tensor")
    op.require_exact_shape(results[0], x.shape, "a modifier's result")
    return results[0]
