"""Removes nodes that do nothing, and brings equal computations to one form so that later rules need know only that.

Each rule holds for every input, NaN, infinities and signed zeros included, and leaves the shape as it was.
"""

import math

import numpy as np

from mindrt.backend import DType, Node, Value, View, constant, dims, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.rewrites.matching import (
    DEEPEST,
    MatchContext,
    Rules,
    either_order,
    is_near,
    made_by,
    number,
    operand_of,
    reshaped,
    transposed,
    unbroadcast,
    unscale,
)
from mindrt_graphkernel.rewrites.positions import always_holds, counts_up

SIMPLIFICATIONS = rules = Rules()


@rules.on(op.reshape)
def reshape_of_reshape(node: Node, context: MatchContext) -> Value | None:
    return reshaped(node.inputs[0], node.output.shape) if made_by(node.inputs[0], op.reshape) else None


@rules.on(op.transpose)
def transpose_of_transpose(node: Node, context: MatchContext) -> Value | None:
    return transposed(node.inputs[0], node.integers("permutation")) if made_by(node.inputs[0], op.transpose) else None


@rules.on(op.reshape)
def transpose_between_reshapes(node: Node, context: MatchContext) -> Value | None:
    """Exporters swap two axes by merging the others, transposing and splitting them again. One reshape is enough."""
    middle, shape = made_by(node.inputs[0], op.transpose), context.callback.output_shape(node)
    if not middle or not made_by(middle.inputs[0], op.reshape) or 0 in shape:
        return None
    strides = View.dense(middle.inputs[0].shape).strides
    seen = View(middle.output.shape, tuple(strides[axis] for axis in middle.integers("permutation"))).reshape(shape)
    order = seen and _order_in_memory(seen)
    if not order:
        return None
    source = reshaped(middle.inputs[0], tuple(shape[axis] for axis in order))
    return transposed(source, [order.index(axis) for axis in range(len(order))])


def _order_in_memory(view: View) -> list[int] | None:
    """The axes of a dense view, the outermost first. Those of size 1 keep their places."""
    by_stride = {stride: axis for axis, stride in enumerate(view.strides) if view.shape[axis] != 1}
    order, step = list(range(len(view.shape))), dims.product(())
    for place in reversed([axis for axis in order if view.shape[axis] != 1]):
        if step not in by_stride:
            return None
        order[place] = by_stride[step]
        step *= view.shape[order[place]]
    return order


@rules.on(op.broadcast_to)
def broadcast_of_broadcast(node: Node, context: MatchContext) -> Value | None:
    source = operand_of(node.inputs[0], op.broadcast_to)
    return source and op.broadcast_to(source, shape=node.output.shape)


@rules.on(op.strided_slice)
def slice_of_slice(node: Node, context: MatchContext) -> Value | None:
    if not (earlier := made_by(node.inputs[0], op.strided_slice)):
        return None
    axes = list(
        zip(earlier.dims("starts"), earlier.dims("steps"), node.dims("starts"), node.dims("steps"), strict=True)
    )
    starts = tuple(first + step * start for first, step, start, _ in axes)
    steps = tuple(step * again for _, step, _, again in axes)
    return op.strided_slice(earlier.inputs[0], starts=starts, shape=node.output.shape, steps=steps)


@rules.on(op.strided_slice)
def slice_of_concat(node: Node, context: MatchContext) -> Value | None:
    """A slice that lies within one part reads that part, also where the parts were transposed together."""
    swap, starts, steps = made_by(node.inputs[0], op.transpose), node.dims("starts"), node.dims("steps")
    joined = made_by(swap.inputs[0] if swap else node.inputs[0], op.concat)
    if not joined or len(joined.inputs) > DEEPEST:
        return None
    order = swap.integers("permutation") if swap else range(len(starts))
    axis = order.index(joined.attribute("axis", int))
    start, count = starts[axis], node.output.shape[axis]
    for part in joined.inputs if steps[axis] == 1 else ():
        size = part.shape[order[axis]]
        if dims.at_most(0, start) and dims.at_most(start + count, size):
            starts = op.with_size(starts, axis, start)
            return op.strided_slice(transposed(part, order), starts=starts, shape=node.output.shape, steps=steps)
        start -= size
    return None


@rules.on(op.take)
def take_in_order(node: Node, context: MatchContext) -> Value | None:
    """Transformers reads its padding mask as `mask[sentences, positions]`, with every one of both."""
    (x, indices), axis = node.inputs, node.attribute("axis", int)
    if (order := counts_up(indices, x.shape[axis])) is None:
        return None
    return op.broadcast_to(reshaped(x, (*x.shape[:axis], *order, *x.shape[axis + 1 :])), shape=node.output.shape)


@rules.on(op.concat)
def concat_of_fewer(node: Node, context: MatchContext) -> Value | None:
    axis = node.attribute("axis", int)
    parts = [part for part in node.inputs if part.shape[axis] != 0]
    if len(parts) == 1 and parts[0].shape == node.output.shape:
        return parts[0]
    return op.concat(*parts, axis=axis) if 1 < len(parts) < len(node.inputs) else None


@rules.on(op.concat)
def concat_of_neighbours(node: Node, context: MatchContext) -> Value | None:
    """Slices that were split from one tensor, and stand side by side again, are one part."""
    axis = node.attribute("axis", int)
    parts = [node.inputs[0]]
    for part in node.inputs[1:]:
        both = _joined_slices(parts[-1], part, axis)
        parts[-1:] = [both] if both else [parts[-1], part]
    return op.concat(*parts, axis=axis) if len(parts) < len(node.inputs) else None


def _joined_slices(first: Value, second: Value, axis: int) -> Value | None:
    lower, upper = (made_by(part, op.strided_slice) for part in (first, second))
    if not lower or not upper or lower.inputs != upper.inputs or {*lower.dims("steps"), *upper.dims("steps")} != {1}:
        return None
    starts = lower.dims("starts")
    shape = op.with_size(first.shape, axis, first.shape[axis] + second.shape[axis])
    are_adjacent = upper.dims("starts") == op.with_size(starts, axis, starts[axis] + first.shape[axis])
    if not are_adjacent or shape != op.with_size(second.shape, axis, shape[axis]):
        return None
    return op.strided_slice(lower.inputs[0], starts=starts, shape=shape, steps=lower.dims("steps"))


@rules.on(op.pad)
def pad_by_nothing(node: Node, context: MatchContext) -> Value | None:
    return node.inputs[0] if all(amount == 0 for amount in (*node.dims("before"), *node.dims("after"))) else None


@rules.on(op.less, op.less_equal)
def decided_comparison(node: Node, context: MatchContext) -> Value | None:
    """Libraries write "every query may see every key" as `position >= 0`."""
    return op.full(context.callback.output_shape(node), True, dtypes.BOOL) if always_holds(node.output) else None


@rules.on(op.multiply, op.divide, op.power, op.add, op.subtract, op.logical_and, op.logical_or)
def neutral_operand(node: Node, context: MatchContext) -> Value | None:
    neutral, commutes = _NEUTRAL[node.operator]
    for x, other in (node.inputs, node.inputs[::-1])[: 1 + commutes]:
        found = number(other)
        if found == neutral and (x.dtype not in dtypes.FLOATS or math.copysign(1, found) == math.copysign(1, neutral)):
            return op.broadcast_to(x, shape=context.callback.output_shape(node))
    return None


_NEUTRAL = {
    op.multiply: (1.0, True),
    op.divide: (1.0, False),
    op.power: (1.0, False),
    op.add: (-0.0, True),  # adding +0.0 would turn -0.0 into +0.0
    op.subtract: (0.0, False),
    op.logical_and: (1.0, True),
    op.logical_or: (0.0, True),
}
"""The operand that changes nothing, and whether it may stand on either side."""


@rules.on(op.negative, op.logical_not)
def double_negation(node: Node, context: MatchContext) -> Value | None:
    return operand_of(node.inputs[0], node.operator)


@rules.on(op.reduce_max)
def any_of_negation(node: Node, context: MatchContext) -> Value | None:
    """`any(not x)` as `not all(x)`, so that it cancels against a `not` around it."""
    source = operand_of(node.inputs[0], op.logical_not)
    return source and op.logical_not(op.reduce_min(source, **node.attributes))


@rules.on(op.reduce_sum, op.reduce_product, op.reduce_max, op.reduce_min)
def reduction_of_nothing(node: Node, context: MatchContext) -> Value | None:
    (x,), dtype = node.inputs, node.output.dtype
    if all(x.shape[axis] != 0 for axis in node.integers("axes")):
        return None
    identities = {op.reduce_product: 1, op.reduce_max: dtypes.lowest(dtype), op.reduce_min: dtypes.highest(dtype)}
    return op.full(node.output.shape, identities.get(node.operator, 0), dtype)


@rules.on(op.power)
def small_power(node: Node, context: MatchContext) -> Value | None:
    x, exponent = node.inputs
    if x.shape != node.output.shape or exponent.scalar not in (2, 3):
        return None
    square = op.multiply(x, x)
    return square if exponent.scalar == 2 else op.multiply(square, x)


@rules.on(op.where)
def decided_choice(node: Node, context: MatchContext) -> Value | None:
    condition, if_true, if_false = node.inputs
    if opposite := operand_of(condition, op.logical_not):
        return op.where(opposite, if_false, if_true)
    known = number(condition)
    return None if known is None else op.broadcast_to(if_true if known else if_false, shape=node.output.shape)


@rules.on(op.equal, op.convert, op.subtract, op.multiply)
def function_of_a_choice(node: Node, context: MatchContext) -> Value | None:
    """Masks pass through several numbers on their way from a condition to a bias. Only the last two matter."""
    tensors = [operand for operand in node.inputs if operand.scalar is None]
    choice = made_by(tensors[0], op.where) if len(tensors) == 1 else None
    if choice is None:
        return None
    results = []
    for chosen in map(number, choice.inputs[1:]):
        if chosen is None:
            return None
        operands = (constant(chosen, x.dtype) if x is choice.output else x for x in node.inputs)
        results.append(node.operator(*operands, **node.attributes))
    if any(result.scalar is None for result in results):
        return None
    condition, outcomes = choice.inputs[0], [result.scalar for result in results]
    if context.callback.output_type(node) != dtypes.BOOL or outcomes[0] == outcomes[1]:
        result = op.where(condition, *results)
    else:
        result = condition if outcomes[0] else op.logical_not(condition)
    return op.broadcast_to(result, shape=context.callback.output_shape(node))


@rules.on(op.convert)
def convert_of_convert(node: Node, context: MatchContext) -> Value | None:
    """Only a conversion that loses nothing may be skipped: 0.2 is True, but is False once it has been an integer."""
    dtype, wide = context.callback.output_type(node), context.callback.input_type(node)
    if dtype == wide:
        return node.inputs[0]
    source = operand_of(node.inputs[0], op.convert)
    return op.cast(source, dtype) if source and _holds_all_of(wide, source.dtype) else None


def _holds_all_of(wide: DType, narrow: DType) -> bool:
    if narrow in dtypes.FLOATS:
        return wide in dtypes.FLOATS and wide.itemsize > narrow.itemsize
    return narrow == dtypes.BOOL or (wide in dtypes.INTEGERS and np.can_cast(narrow, wide))


@rules.on(op.where, op.convert, op.logical_not, op.equal, op.subtract, op.multiply)
def broadcast_last(node: Node, context: MatchContext) -> Value | None:
    """The steps that turn a padding mask into a bias work on one row, rather than on a copy of it for each query."""
    operands = [unbroadcast(operand) for operand in node.inputs]
    if sum(operand.type.size != 1 for operand in operands) != 1 or tuple(operands) == node.inputs:
        return None
    return op.broadcast_to(node.operator(*operands, **node.attributes), shape=context.callback.output_shape(node))


@rules.on(op.divide, op.multiply)
def mean_from_sum(node: Node, context: MatchContext) -> Value | None:
    inner, scale = unscale(node.output)
    total = made_by(inner, op.reduce_sum)
    if total is None or context.callback.input_type(total) in dtypes.HALVES:
        return None
    axes, shape = total.integers("axes"), context.callback.input_shape(total)
    count = dims.product(shape[axis] for axis in axes)
    is_mean = isinstance(count, int) and is_near(scale * count, 1, inner)
    return op.reduce_mean(total.inputs[0], axes=axes) if is_mean else None


@rules.on(op.concat)
def halves_swapped(node: Node, context: MatchContext) -> Value | None:
    """Rotary embedding's `concat(-x[half:], x[:half])` as a view times signs, which fuses with what is around it."""
    axis, shape = node.attribute("axis", int), context.callback.output_shape(node)
    negated = operand_of(node.inputs[0], op.negative)
    if len(node.inputs) != 2 or not negated:
        return None
    upper, lower = (made_by(part, op.strided_slice) for part in (negated, node.inputs[1]))
    if not upper or not lower or upper.inputs != lower.inputs or negated.shape != lower.output.shape:
        return None
    half, starts, ones = negated.shape[axis], lower.dims("starts"), (1,) * len(shape)
    adjacent = upper.dims("starts") == op.with_size(starts, axis, starts[axis] + half)
    if not adjacent or upper.dims("steps") != ones or lower.dims("steps") != ones or negated.dtype not in dtypes.FLOATS:
        return None
    whole = op.strided_slice(lower.inputs[0], starts=starts, shape=shape, steps=ones)
    swapped = op.flip(op.reshape(whole, shape=(*shape[:axis], 2, half, *shape[axis + 1 :])), axis)
    signs = constant(np.reshape([-1, 1], (2, *ones[axis:])), negated.dtype)
    return op.reshape(op.multiply(swapped, signs), shape=shape)


@rules.on(op.reshape)
def product_of_flattened_rows(node: Node, context: MatchContext) -> Value | None:
    """A linear layer that was flattened to matrices gets its axes back, so that what follows can be its epilogue."""
    shape, product, bias = context.callback.output_shape(node), context.sole(node.inputs[0], op.matmul), None
    for term, other in either_order(node.inputs[0], op.add):
        if other.shape == shape[-1:] and context.uses(node.inputs[0]) == 1 and context.sole(term, op.matmul):
            product, bias = term.producer, other
    if product is None or product.output.rank != 2 or len(shape) <= 2 or product.output.shape[-1] != shape[-1]:
        return None
    left, right = product.inputs
    if not isinstance(shape[-1], int) or shape[-1] == 0:
        return None
    result = op.matmul(reshaped(left, (*shape[:-1], left.shape[-1])), right)
    return op.add(result, bias) if bias else result
