"""Reads integer tensors and comparisons as linear functions of position, each held as a view's strides and offset."""

import numpy as np

from mindrt.backend import Array, Dim, Fusion, Shape, Value, View, dims, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.rewrites.matching import DEEPEST, either_order, operand_of


def always_holds(condition: Value) -> bool:
    """Whether a comparison of positions is true everywhere, at all sizes."""
    slack = slack_of(condition)
    return slack is not None and all(dims.at_most(0, part) for part in (slack.offset, *slack.strides))


def _slack_of_triangle(visible: Array) -> View | None:
    """Models keep a triangle of their greatest length as a constant, and slice it."""
    if visible.size == 0 or visible.ndim < 2:
        return None
    queries, keys = visible.shape[-2:]
    offset = int(visible.reshape(-1, keys)[0].sum()) - 1
    is_triangle = (visible == np.tri(queries, keys, offset, dtype=bool)).all()
    return View(visible.shape, (*[0] * (visible.ndim - 2), 1, -1), offset) if is_triangle else None


def slack_of(condition: Value, depth: int = DEEPEST) -> View | None:
    """A linear function that is not negative exactly where `condition` holds."""
    node = condition.producer
    if node is None or depth == 0:
        return None if condition.constant is None else _slack_of_triangle(condition.constant)
    if opposite := operand_of(condition, op.logical_not):
        found = slack_of(opposite, depth - 1)
        return found and View(found.shape, tuple(-stride for stride in found.strides), -found.offset - 1)
    if node.operator.view_rule:
        found = slack_of(node.inputs[0], depth - 1)
        return found and node.operator.view_rule(found, **node.attributes)
    if node.operator not in (op.less, op.less_equal):
        return None
    found = _sum(node.inputs[1], node.inputs[0], -1, condition, depth - 1)
    return found and View(found.shape, found.strides, found.offset - (node.operator is op.less))


def _sum(first: Value, second: Value, sign: int, result: Value, depth: int) -> View | None:
    left, right = linear(first, depth), linear(second, depth)
    if left is None or right is None:
        return None
    left, right = left.broadcast_to(result.shape), right.broadcast_to(result.shape)
    strides = tuple(a + sign * b for a, b in zip(left.strides, right.strides, strict=True))
    return View(result.shape, strides, left.offset + sign * right.offset)


def linear(value: Value, depth: int = DEEPEST) -> View | None:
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
        found = linear(node.inputs[0], depth - 1)
        return found and node.operator.view_rule(found, **node.attributes)
    if node.operator is op.multiply:
        return _scaled(value, depth - 1)
    if node.operator in (op.add, op.subtract):
        return _sum(node.inputs[0], node.inputs[1], 1 if node.operator is op.add else -1, value, depth - 1)
    return None


def _scaled(product: Value, depth: int) -> View | None:
    for term, factor in either_order(product, op.multiply):
        if factor.type.size == 1 and (times := linear(factor, depth)) and (found := linear(term, depth)):
            found = found.broadcast_to(product.shape)
            strides = tuple(stride * times.offset for stride in found.strides)
            # Far from where int64 would wrap around: only a size is a factor, and only of plain positions.
            is_small = dims.at_most(0, times.offset) and dims.at_most(times.offset, 2**48) and found.offset == 0
            return View(product.shape, strides) if is_small and set(found.strides) <= {0, 1} else None
    return None


def counts_up(indices: Value, count: Dim) -> Shape | None:
    """The shape in which the numbers below `count` lie in order, if `indices` are those, perhaps repeated."""
    if (array := indices.constant) is not None:
        return array.shape if array.size == count and np.array_equal(array.ravel(), np.arange(array.size)) else None
    if (found := linear(indices)) is None or found.offset != 0:
        return None
    shape = tuple(1 if stride == 0 else size for size, stride in zip(found.shape, found.strides, strict=True))
    axes = zip(shape, found.strides, View.dense(shape).strides, strict=True)
    is_dense = all(size == 1 or stride == wanted for size, stride, wanted in axes)
    return shape if is_dense and dims.product(shape) == count else None


def _linear_constant(array: Array) -> View | None:
    """A small constant that counts up by one along its only long axis, or that is one number."""
    if array.size == 0 or array.size not in (1, *array.shape) or abs(first := int(array.flat[0])) > 2**48:
        return None
    counts = np.array_equal(array.ravel(), np.arange(first, first + array.size))
    return View(array.shape, tuple(int(size != 1) for size in array.shape), first) if counts else None
