"""Finds the causal part of an attention mask, which lets a kernel skip the keys that it hides."""

from __future__ import annotations

import math

from mindrt.backend import Dim, Value, constant, dims, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.rewrites.matching import either_order, made_by, number, unbroadcast
from mindrt_graphkernel.rewrites.positions import slack_of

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
    slack = slack_of(visible)
    if slack is None:
        return None
    wanted = (*[0] * (visible.rank - 2), 1, -1)
    axes = zip(slack.shape, slack.strides, wanted, strict=True)
    return slack.offset if all(size == 1 or found == stride for size, found, stride in axes) else None
