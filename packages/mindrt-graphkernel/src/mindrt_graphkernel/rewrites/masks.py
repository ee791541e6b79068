"""Finds the causal part of an attention mask, which lets a kernel skip the keys that it hides."""

from __future__ import annotations

import math

import numpy as np

from mindrt.backend import Array, Dim, Fusion, Value, View, constant, dims, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.rewrites.matching import DEEPEST, either_order, made_by, number, operand_of, unbroadcast

_HIDING = -1e30
"""A score below this gets no weight, in a row in which any key is visible."""


def separate_causal(mask: Value, queries: Dim, keys: Dim) -> tuple[Value | None, Dim | None]:
    """What is left of `mask`, if anything, and the `causal_offset` that stands for the rest, if there is one."""
    mask = unbroadcast(mask)
    if number(mask) == (mask.dtype == dtypes.BOOL):
        return None, None
    if mask.dtype == dtypes.BOOL:
        return _separate_condition(mask, queries, keys)
    for term, bias in either_order(mask, op.add):
        visible, fill = _as_choice(unbroadcast(term)) or (None, 0.0)
        if visible and fill == -math.inf and (offset := _causal_offset(visible, queries, keys)) is not None:
            return bias, offset
    visible, fill = _as_choice(mask) or (None, 0.0)
    if visible is None:
        return mask, None
    rest, offset = _separate_condition(visible, queries, keys)
    # A finite fill gives equal weights to all the keys of a row that is wholly hidden, so such rows must not occur.
    if rest is None and (fill == -math.inf or offset is None or dims.at_most(0, offset)):
        return None, offset
    if rest and offset is not None and fill == -math.inf:
        return op.where(rest, op.full((), 0, mask.dtype), fill), offset
    return mask, None


def _as_choice(mask: Value) -> tuple[Value, float] | None:
    """`visible` and `fill`, where a float mask is `where(visible, 0, fill)`."""
    if mask.constant is not None and mask.constant.size:
        highest_hidden = float(mask.constant.max(where=mask.constant != 0, initial=-math.inf))
        return (constant(mask.constant == 0), highest_hidden) if highest_hidden <= _HIDING else None
    if not (choice := made_by(mask, op.where)):
        return None
    condition, if_true, if_false = choice.inputs[0], number(choice.inputs[1]), number(choice.inputs[2])
    if if_true is None or if_false is None or max(if_true, if_false) != 0 or min(if_true, if_false) > _HIDING:
        return None
    return (condition, if_false) if if_true == 0 else (op.logical_not(condition), if_true)


def _separate_condition(visible: Value, queries: Dim, keys: Dim) -> tuple[Value | None, Dim | None]:
    visible = unbroadcast(visible)
    if number(visible):
        return None, None
    if (offset := _causal_offset(visible, queries, keys)) is not None:
        return None, offset
    for part, rest in either_order(visible, op.logical_and):
        if (offset := _causal_offset(unbroadcast(part), queries, keys)) is not None:
            return None if number(rest) else rest, offset
    return visible, None


def _causal_offset(visible: Value, queries: Dim, keys: Dim) -> Dim | None:
    """`offset`, where `visible[..., query, key]` is `key <= query + offset`."""
    if visible.rank < 2 or visible.shape[-2:] != (queries, keys):
        return None
    slack = _slack(visible)
    if slack is None:
        return None
    wanted = (*[0] * (visible.rank - 2), 1, -1)
    axes = zip(slack.shape, slack.strides, wanted, strict=True)
    return slack.offset if all(size == 1 or found == stride for size, found, stride in axes) else None


def _slack_of_triangle(visible: Array) -> View | None:
    """Models keep a triangle of their greatest length as a constant, and slice it."""
    if visible.size == 0 or visible.ndim < 2:
        return None
    queries, keys = visible.shape[-2:]
    offset = int(visible.reshape(-1, keys)[0].sum()) - 1
    is_triangle = (visible == np.tri(queries, keys, offset, dtype=bool)).all()
    return View(visible.shape, (*[0] * (visible.ndim - 2), 1, -1), offset) if is_triangle else None


def _slack(condition: Value, depth: int = DEEPEST) -> View | None:
    """A linear function of position, as strides and an offset, that is not negative exactly where `condition` holds."""
    node = condition.producer
    if node is None or depth == 0:
        return None if condition.constant is None else _slack_of_triangle(condition.constant)
    if opposite := operand_of(condition, op.logical_not):
        found = _slack(opposite, depth - 1)
        return found and View(found.shape, tuple(-stride for stride in found.strides), -found.offset - 1)
    if node.operator.view_rule:
        found = _slack(node.inputs[0], depth - 1)
        return found and node.operator.view_rule(found, **node.attributes)
    if node.operator not in (op.less, op.less_equal):
        return None
    found = _sum(node.inputs[1], node.inputs[0], -1, condition, depth - 1)
    return found and View(found.shape, found.strides, found.offset - (node.operator is op.less))


def _sum(first: Value, second: Value, sign: int, result: Value, depth: int) -> View | None:
    left, right = _linear(first, depth), _linear(second, depth)
    if left is None or right is None:
        return None
    left, right = left.broadcast_to(result.shape), right.broadcast_to(result.shape)
    strides = tuple(a + sign * b for a, b in zip(left.strides, right.strides, strict=True))
    return View(result.shape, strides, left.offset + sign * right.offset)


def _linear(value: Value, depth: int) -> View | None:
    """An int64 tensor as a linear function of position."""
    node, flat = value.producer, (0,) * value.rank
    if value.dtype != dtypes.INT64 or depth == 0:
        return None
    if node is None:
        return None if value.constant is None else _linear_constant(value.constant)
    if node.operator is op.iota:
        return View(value.shape, (1,))
    if node.operator is op.sizes:
        return View(value.shape, flat, node.dims("elements")[0]) if value.type.size == 1 else None
    if node.operator.fusion is Fusion.VIEW and node.operator.view_rule:
        found = _linear(node.inputs[0], depth - 1)
        return found and node.operator.view_rule(found, **node.attributes)
    if node.operator in (op.add, op.subtract):
        return _sum(node.inputs[0], node.inputs[1], 1 if node.operator is op.add else -1, value, depth - 1)
    return None


def _linear_constant(array: Array) -> View | None:
    """A small constant that counts up by one along its only long axis, or that is one number."""
    if array.size == 0 or array.size not in (1, *array.shape) or abs(first := int(array.flat[0])) > 2**48:
        return None
    counts = np.array_equal(array.ravel(), np.arange(first, first + array.size))
    return View(array.shape, tuple(int(size != 1) for size in array.shape), first) if counts else None
