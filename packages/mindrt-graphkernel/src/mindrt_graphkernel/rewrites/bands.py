"""Reads an attention mask as one row for a band of each query's keys, and one for the rest.

Exporters compute a mask element by element, from comparisons of positions and from rows such as the padding. Evaluating
that once for each outcome of the comparisons gives the rows, whatever the arithmetic and the fill are.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from mindrt.backend import Dim, Fusion, Node, Value, View, constant, dims, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.rewrites.matching import made_by, number, unbroadcast
from mindrt_graphkernel.rewrites.positions import linear, slack_of

_MOST_STEPS = 48
_ENDLESS = 2**62


class Band(NamedTuple):
    """The last operands of `banded_attention`."""

    inside: Value
    outside: Value
    starts: Value
    ends: Value


class _Comparison(NamedTuple):
    """`key < boundary` if `holds_before`, else the opposite."""

    boundary: Value
    holds_before: bool


def as_band(mask: Value, keys: Dim) -> Band | None:
    comparisons = _comparisons_behind(mask, keys)
    boundaries = list(dict.fromkeys(comparison.boundary for comparison in comparisons.values()))
    if len(boundaries) not in (1, 2):
        return None
    rows = {}
    for sides in product((True, False), repeat=len(boundaries)):
        is_before = dict(zip(boundaries, sides, strict=True))
        outcomes = {value: is_before[found.boundary] == found.holds_before for value, found in comparisons.items()}
        rows[sides] = _row_given(mask, outcomes)
    if len(boundaries) == 1:
        return Band(rows[True,], rows[False,], constant(0, dtypes.INT64), boundaries[0])
    for sides, (starts, ends) in (((False, True), boundaries), ((True, False), boundaries[::-1])):
        if len({row for other, row in rows.items() if other != sides}) == 1:
            return Band(rows[sides], rows[True, True], starts, ends)
    return None


def _is_row(value: Value) -> bool:
    return value.rank < 2 or value.shape[-2] == 1


def _comparisons_behind(mask: Value, keys: Dim) -> dict[Value, _Comparison]:
    """The comparisons through which alone `mask` depends on the query. There are none if it does so in other ways."""
    found, seen, waiting = {}, set[Value](), [mask]
    while waiting:
        value = waiting.pop()
        if _is_row(value) or value in seen:
            continue
        seen.add(value)
        node = value.producer
        if comparison := _as_comparison(value, keys):
            found[value] = comparison
        elif node and _keeps_positions(node, keys) and len(seen) < _MOST_STEPS:
            waiting += node.inputs
        else:
            return {}
    return found


def _keeps_positions(node: Node, keys: Dim) -> bool:
    """Whether each element is computed from those of its own query and key."""
    if node.operator.fusion is Fusion.ELEMENTWISE or node.operator is op.broadcast_to:
        return True
    if node.operator not in (op.reshape, op.strided_slice, op.pad):
        return False
    before, after = node.inputs[0].shape, node.output.shape
    if node.operator is op.reshape:
        return (1,) * (len(after) - len(before)) + before == after
    if before[:-1] != after[:-1]:
        return False
    if node.operator is op.pad:
        return node.attributes["mode"] == "constant" and set(node.dims("before")) == {0}
    # A slice that happened to leave one key would be repeated for all of them.
    leaves_enough = after[-1] in (keys, dims.minimum(keys, before[-1]))
    return leaves_enough and set(node.dims("starts")) == {0} and set(node.dims("steps")) == {1}


def _row_given(mask: Value, outcomes: Mapping[Value, bool]) -> Value:
    """The row that `mask` would repeat if each of its comparisons had one outcome throughout."""
    rows = {value: constant(outcome) for value, outcome in outcomes.items()}

    def evaluate(value: Value) -> Value:
        if value not in rows and value.producer and not _is_row(value):
            rows[value] = _on_rows(value.producer, [evaluate(operand) for operand in value.producer.inputs])
        return rows.get(value, value)

    return evaluate(mask)


def _on_rows(node: Node, rows: list[Value]) -> Value:
    operator, first = node.operator, rows[0]
    if operator in (op.broadcast_to, op.reshape):
        return first
    if operator in (op.strided_slice, op.pad):
        whole = op.broadcast_to(first, shape=(*first.shape[:-1], node.inputs[0].shape[-1]))
        if operator is op.strided_slice:
            return op.narrow(whole, whole.rank - 1, 0, node.output.shape[-1])
        nothing = (0,) * whole.rank
        return op.pad(whole, rows[1], before=nothing, after=(*nothing[1:], node.dims("after")[-1]))
    if operator is op.where and first.scalar is not None:
        return rows[1] if first.scalar else rows[2]
    if operator in (op.logical_and, op.logical_or):
        for one, other in (rows, rows[::-1]):
            if (known := number(one)) is not None:
                return other if known == (operator is op.logical_and) else constant(bool(known))
    return operator(*rows, **node.attributes)


def _as_comparison(value: Value, keys: Dim) -> _Comparison | None:
    if value.dtype != dtypes.BOOL or not (found := _of_positions(value) or _with_a_column(value)):
        return None
    if value.shape[-1] == keys:
        return found
    # If the comparison turns out to have one key, that stands for all.
    covers_all = op.less_equal(op.scalar_of(value.shape[-1]), found.boundary)
    return found._replace(boundary=op.where(covers_all, _ENDLESS, found.boundary))


def _of_positions(value: Value) -> _Comparison | None:
    """A comparison that is linear in the positions of the query and the key, or a constant triangle."""
    slack = slack_of(value)
    if slack is None or not _varies_only_within_matrices(slack) or slack.strides[-1] not in (1, -1):
        return None
    queries, (by_query, by_key) = value.shape[-2], slack.strides[-2:]
    if by_key == -1:
        return _Comparison(op.expand_dims(op.arange(slack.offset + 1, queries, by_query), 1), True)
    return _Comparison(op.expand_dims(op.arange(-slack.offset, queries, -by_query), 1), False)


def _varies_only_within_matrices(view: View) -> bool:
    return all(size == 1 or stride == 0 for size, stride in zip(view.shape[:-2], view.strides, strict=False))


def _with_a_column(value: Value) -> _Comparison | None:
    """The key's position against a number that is computed or fed for each query."""
    node = made_by(value, op.less, op.less_equal)
    if node is None:
        return None
    left, right = map(unbroadcast, node.inputs)
    for positions, column in ((left, right), (right, left)):
        if column.shape[-1:] != (1,) or positions.shape[-1:] != value.shape[-1:] or not _counts_keys(positions):
            continue
        includes_equal = (node.operator is op.less_equal) == (positions is left)
        boundary = op.add(op.minimum(column, _ENDLESS), 1) if includes_equal else column
        return _Comparison(boundary, positions is left)
    return None


def _counts_keys(value: Value) -> bool:
    found = linear(value) if _is_row(value) else None
    return found is not None and _varies_only_within_matrices(found) and (found.offset, found.strides[-1]) == (0, 1)
