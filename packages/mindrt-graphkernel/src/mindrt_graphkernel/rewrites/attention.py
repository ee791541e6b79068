"""Recognises `softmax(query @ key.T * scale + mask) @ value`, whose scores then never reach memory.

Scales on the operands, repeated heads and causal masks then become attributes, also of attention that arrived whole.
A mask that is left with a row for each query becomes a band, if it can.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import permutations

from mindrt.backend import DType, Fusion, Node, Shape, Value, constant, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.rewrites.bands import as_band
from mindrt_graphkernel.rewrites.masks import separate_causal
from mindrt_graphkernel.rewrites.matching import (
    DEEPEST,
    MatchContext,
    Rules,
    either_order,
    made_by,
    number,
    operand_of,
    reshaped,
    transposed,
    unbroadcast,
    unscale,
)

ATTENTION = rules = Rules()

_ABSORBING = -1e30
"""Adding a number below this to any score gives that number, so adding it and choosing it are the same."""
_NEGLIGIBLE = -1e8
"""A score below this gets no weight beside a real one. Models that hide keys by choosing it mostly choose -1e9."""
_LARGEST_BIAS = 256
"""A larger constant takes many digits off the scores, which is a way of rounding them."""
_LARGEST_SCALE = 2.0**16
"""Scaling by more, or by less than its inverse, at another step could make a product overflow or vanish."""


@dataclass(frozen=True)
class _Scores:
    """`query @ key.T * scale`, masked. They have the shape `shape`, which a later reshape may have regrouped."""

    query: Value
    key: Value
    shape: Shape
    scale: float = 1.0
    mask: Value | None = None

    def additive_mask(self) -> Value:
        zero = constant(0, self.query.dtype)
        if self.mask is None:
            return zero
        return op.where(self.mask, zero, -math.inf) if self.mask.dtype == dtypes.BOOL else self.mask

    def plus(self, bias: Value, shape: Shape) -> _Scores:
        bias = op.cast(bias, self.query.dtype)
        return replace(self, mask=op.add(self.additive_mask(), bias) if self.mask else bias, shape=shape)

    def only(self, visible: Value, fill: float, shape: Shape) -> _Scores:
        if fill == -math.inf and (self.mask is None or self.mask.dtype == dtypes.BOOL):
            return replace(self, mask=op.logical_and(self.mask, visible) if self.mask else visible, shape=shape)
        return replace(self, mask=op.where(visible, self.additive_mask(), fill), shape=shape)

    def regrouped(self, shape: Shape) -> _Scores:
        """The same matrices under other batch axes."""
        query, key = (_with_batch(x, self.shape[:-2], shape[:-2]) for x in (self.query, self.key))
        mask = self.mask and _mask_with_batch(self.mask, self.shape[:-2], shape[:-2])
        return _Scores(query, key, shape, self.scale, mask)


def _with_batch(matrices: Value, batch: Shape, regrouped: Shape) -> Value:
    each = matrices.shape[-2:]
    if matrices.shape[:-2] != batch:
        matrices = op.broadcast_to(matrices, shape=(*batch, *each))
    return matrices if batch == regrouped else reshaped(matrices, (*regrouped, *each))


def _mask_with_batch(mask: Value, batch: Shape, regrouped: Shape) -> Value:
    if all(size == 1 for size in mask.shape[:-2]):
        return reshaped(mask, mask.shape[-2:])
    return _with_batch(mask, batch, regrouped)


def _is_moderate(scale: float) -> bool:
    return 1 / _LARGEST_SCALE <= scale <= _LARGEST_SCALE


def _rounds_scores(bias: Value) -> bool:
    array = unbroadcast(bias).constant
    return array is not None and bool((array > _LARGEST_BIAS).any())


def _scores(value: Value, context: MatchContext, depth: int = DEEPEST, readers: int = 1) -> _Scores | None:
    """`value` as scores. Only their `readers` may need any step of them, or they would be computed twice."""
    node = value.producer
    if node is None or depth == 0 or value.dtype not in dtypes.FLOATS or context.uses(value) != readers:
        return None
    if node.operator is op.matmul:
        query, columns = node.inputs
        last = columns.rank - 1
        return _Scores(query, transposed(columns, (*range(last - 1), last, last - 1)), value.shape)
    if node.operator is op.convert and node.inputs[0].dtype in dtypes.HALVES and value.dtype not in dtypes.HALVES:
        return _scores(node.inputs[0], context, depth - 1)
    if node.operator is op.reshape and node.inputs[0].shape[-2:] == value.shape[-2:] and 0 not in value.shape:
        found = _scores(node.inputs[0], context, depth - 1)
        # Heads that were split off for the sake of a mask are better left so.
        stays = found and found.mask and len(found.shape) == 4 > value.rank
        return found if stays or not found else found.regrouped(value.shape)

    def earlier(operand: Value) -> _Scores | None:
        found = _scores(operand, context, depth - 1)
        return found if found and found.shape == operand.shape else None

    inner, scale = unscale(value)
    if inner is not value and (found := earlier(inner)) and _is_moderate(found.scale * scale):
        mask = op.multiply(found.mask, scale) if found.mask and found.mask.dtype != dtypes.BOOL else found.mask
        return replace(found, scale=found.scale * scale, mask=mask)
    for term, bias in either_order(value, op.add):
        if (found := earlier(term)) and found.query.dtype == bias.dtype and not _rounds_scores(bias):
            return found.plus(bias, value.shape)
    condition, *choices = node.inputs if node.operator is op.where else (value,)
    for kept, other in permutations(choices, 2):
        fill = number(other)
        if fill is None or not fill <= _NEGLIGIBLE or not (found := earlier(kept)):
            continue
        # Where a choice is the only mask and the last step, any negligible fill gives the same weights.
        if depth == DEEPEST and found.mask is None:
            fill = min(fill, _ABSORBING)
        if fill == -math.inf or (fill <= _ABSORBING and found.query.dtype == value.dtype):
            return found.only(condition if kept is choices[0] else op.logical_not(condition), fill, value.shape)
    return None


def _is_hidden(condition: Value) -> Value | None:
    """`x`, where `condition` is `x == -inf`."""
    return next((x for x, other in either_order(condition, op.equal) if number(other) == -math.inf), None)


def _rows_all_hidden(condition: Value, softmax: Node) -> bool:
    """Whether `condition` says of each row of a softmax's input that all of it, or its greatest, is -inf."""
    condition = unbroadcast(condition)
    peak = _is_hidden(condition)
    row = made_by(peak, op.reduce_max) if peak else made_by(condition, op.reduce_min)
    if row is None or row.attributes != softmax.attributes:
        return False
    return (row.inputs[0] if peak else _is_hidden(row.inputs[0])) is softmax.inputs[0]


def _scores_behind(weights: Value, context: MatchContext) -> tuple[_Scores | None, bool]:
    """The scores whose softmax is `weights`, and whether a guard gives zeros for rows that are wholly masked."""
    guarded, readers, score_readers = False, 1, 1
    dtype = weights.dtype
    for _ in range(DEEPEST):
        node = weights.producer
        if node is None or context.uses(weights) != readers:
            break
        if node.operator is op.softmax and node.integers("axes") == (weights.rank - 1,):
            return _scores(node.inputs[0], context, readers=score_readers), guarded
        if node.operator in (op.convert, op.reshape) and _keeps_rows(node, dtype):
            weights, readers = node.inputs[0], 1
            continue
        if node.operator is not op.where:
            break
        condition, if_true, if_false = node.inputs
        test, softmax = made_by(condition, op.equal), made_by(if_false, op.softmax)
        if test and test.inputs == (if_true, if_true) and number(if_false) == 0:
            # The test for NaN reads the weights twice more.
            weights, readers = if_true, 3
        elif softmax and number(if_true) == 0 and _rows_all_hidden(condition, softmax):
            weights, score_readers = if_false, 2
        else:
            break
        if weights.shape != node.output.shape:
            break
        guarded = True
    return None, False


def _keeps_rows(node: Node, dtype: DType) -> bool:
    """Whether it leaves the weights in their rows, and takes them from no dtype that is coarser than the product's."""
    source = node.inputs[0]
    is_fine = source.dtype == dtype or (source.dtype in dtypes.FLOATS and source.dtype.itemsize > dtype.itemsize)
    return is_fine and source.shape[-2:] == node.output.shape[-2:]


@rules.on(op.matmul)
def attention(node: Node, context: MatchContext) -> Value | None:
    (weights, value), shape = node.inputs, context.callback.output_shape(node)
    scores, guarded = _scores_behind(weights, context)
    if not scores or scores.query.dtype != context.callback.output_type(node) or len(scores.shape) > 4:
        return None
    # Where the mask or the values have more matrices or rows than the product, the queries are repeated to match.
    regrouped = scores.shape != weights.shape
    batch = scores.shape[:-2] if regrouped else shape[:-2]
    if len(batch) > 2 or (regrouped and weights.shape[:-2] != shape[:-2]):
        return None
    if scores.key.shape[-2] not in (scores.shape[-1], value.shape[-2]):
        return None
    full = (*[1] * (2 - len(batch)), *batch)
    query = op.broadcast_to(scores.query, shape=(*batch, shape[-2], scores.query.shape[-1]))
    query, key = (_with_batch(x, batch, full) for x in (query, scores.key))
    result = op.attention(
        query,
        key,
        _with_batch(value, shape[:-2], full),
        scores.mask,
        scale=scores.scale,
        zero_masked_rows=guarded,
    )
    return reshaped((result.producer and attention_operands(result.producer, context)) or result, shape)


def _without_scale(value: Value, context: MatchContext, depth: int = DEEPEST) -> tuple[Value, float]:
    """`value` without the moderate numbers that it was multiplied by, also before views of it were taken."""
    node = value.producer
    if node is None or depth == 0 or context.uses(value) > 1:
        return value, 1.0
    if node.operator.fusion is Fusion.VIEW:
        source, scale = _without_scale(node.inputs[0], context, depth - 1)
        if source is node.inputs[0]:
            return value, 1.0
        if node.operator is op.transpose:
            return transposed(source, node.integers("permutation")), scale
        is_reshape = node.operator is op.reshape
        return reshaped(source, value.shape) if is_reshape else node.operator(source, **node.attributes), scale
    inner, scale = unscale(value)
    if inner is value or not _is_moderate(scale):
        return value, 1.0
    source, earlier = _without_scale(inner, context, depth - 1)
    return (source, scale * earlier) if _is_moderate(scale * earlier) else (inner, scale)


def _plain_transposition(value: Value) -> Value:
    node = made_by(value, op.transpose)
    return transposed(node.inputs[0], node.integers("permutation")) if node else value


def _without_repeated_heads(value: Value) -> Value:
    """Keys or values before each of their heads was repeated for its neighbours."""
    batch, heads, length, size = value.shape
    if (single := unbroadcast(value)).shape == (batch, 1, length, size):
        return single
    repeated = operand_of(value, op.reshape)
    source = repeated and operand_of(repeated, op.broadcast_to)
    if not repeated or not source or source.rank != 5 or source.shape != op.with_size(repeated.shape, 2, 1):
        return value
    groups = source.shape[1]
    fits = groups != 0 and repeated.shape == (batch, groups, heads // groups, length, size)
    return reshaped(source, (batch, groups, length, size)) if fits else value


def _heads_apart(
    query: Value, key: Value, value: Value, mask: Value | None
) -> tuple[Value, Value, Value, Value | None]:
    """The operands with heads and batch as two axes again, if the queries had them so. Merged, they would be copied."""
    source = operand_of(query, op.reshape)
    merged = (1, query.shape[1])
    if not source or source.rank != 4 or source.shape[2:] != query.shape[2:] or key.shape[:2] != merged:
        return query, key, value, mask
    # An empty query can be reshaped to any batch.
    if source.shape[0] * source.shape[1] != query.shape[1]:
        return query, key, value, mask
    key, value = (_with_batch(x, merged, source.shape[:2]) for x in (key, value))
    return source, key, value, mask and _mask_with_batch(mask, merged, source.shape[:2])


@rules.on(op.attention)
def attention_operands(node: Node, context: MatchContext) -> Value | None:
    """Scales on either operand, repeated heads and a causal mask all become attributes."""
    (query, query_scale), (key, key_scale) = (_without_scale(x, context) for x in node.inputs[:2])
    mask = node.inputs[3] if len(node.inputs) > 3 else None
    query, key, value, mask = _heads_apart(query, _plain_transposition(key), node.inputs[2], mask)
    fewer_keys, fewer_values = _without_repeated_heads(key), _without_repeated_heads(value)
    if fewer_keys.shape[1] == fewer_values.shape[1]:
        key, value = fewer_keys, fewer_values
    attributes = {**node.attributes, "scale": node.attribute("scale", float) * query_scale * key_scale}
    if mask and attributes["causal_offset"] is None:
        mask, attributes["causal_offset"] = separate_causal(mask, query.shape[2], key.shape[2])
    shape = context.callback.output_shape(node)
    if mask and _takes_bands(context) and (band := as_band(mask, key.shape[2])):
        return op.reshape(op.banded_attention(query, key, value, *band, **attributes), shape=shape)
    operands = (query, key, value, mask)[: 4 if mask else 3]
    return None if operands == node.inputs else op.reshape(op.attention(*operands, **attributes), shape=shape)


def _takes_bands(context: MatchContext) -> bool:
    """Any other device would only write the mask out again."""
    device = context.callback.context.device
    return bool(device and device.fusion and op.banded_attention in device.fusion.anchors)
