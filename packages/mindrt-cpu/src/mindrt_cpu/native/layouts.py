"""The order in memory of each tensor: channels-last from a network's first window on, for as long as that is free.

Loop nests read through any strides, so most nodes take their inputs as they come, and only choose their output's order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from mindrt.backend import DEFAULT_LAYOUT, Fusion, Layout, Node, Operator, Shape, Value, View, dims
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen.dots import left_bytes
from mindrt_cpu.native.windows import planar
from mindrt_cpu.native.windows.byte_images import MOST_PLANES
from mindrt_cpu.runtime.target import Target

Choice: TypeAlias = tuple[Sequence[Layout], Sequence[Layout]]
Order: TypeAlias = Sequence[int]

_WINDOWS = {
    op.convolution: (1, 0),
    op.integer_convolution: (1, 0),
    op.transposed_convolution: (0, 1),
    op.max_pool: (),
    op.sum_pool: (),
}
"""With the weights' axes of channels and of filters, which come last where the weights arrive at run time."""


def choose_layouts(node: Node, offered: Sequence[Layout], target: Target) -> Choice | None:
    if node.operator in _WINDOWS:
        return _for_windows(node, offered, target)
    if len(node.outputs) != 1 or not (rule := _rule_for(node.operator)):
        return None
    if not any(layout.order for layout in offered) and not _moves_last_axis_to_channels(node):
        return None
    return offered, [_layout(node.output.shape, rule(node, offered))]


def _for_windows(node: Node, offered: Sequence[Layout], target: Target) -> Choice:
    source, *others = node.inputs
    if offered[0] == DEFAULT_LAYOUT and _keeps_planes(node, target):
        return offered, [DEFAULT_LAYOUT]
    channels_last = Layout.channels_last(source.rank).order
    # The few planes of a picture in bytes are interleaved by the copy that pads it.
    is_copied = node.operator is op.integer_convolution and node.attributes["groups"] == 1 and left_bytes(target)
    is_picture = is_copied and dims.at_most(source.shape[1], MOST_PLANES)
    is_adjacent = offered[0].strides(source.shape)[1] == 1
    return [
        offered[0] if is_adjacent or is_picture else _layout(source.shape, channels_last),
        *(_layout(it.shape, (*range(2, it.rank), *_WINDOWS[node.operator])) for it in others[:1]),
        *offered[2:],
    ], [_layout(node.output.shape, channels_last)]


def _keeps_planes(node: Node, target: Target) -> bool:
    """Pools, and convolutions with few filters, have a method that reads and writes the default layout."""
    stride = node.integers("strides")[-1]
    dilation = node.integers("dilations")[-1]
    if "window" in node.attributes:
        return planar.suits(node.output.shape[-1], node.integers("window")[-1], stride, dilation)
    is_narrowed = node.info is not None and node.info.compute_dtype is not None
    if node.operator is not op.convolution or node.inputs[1].constant is None or is_narrowed:
        return False
    filters, *lines, window = node.inputs[1].shape
    is_narrow = dims.at_most(filters, planar.few_filters(target))
    return is_narrow and planar.suits(node.output.shape[-1], window, stride, dilation, staged_lines=dims.product(lines))


def _layout(shape: Shape, order: Order) -> Layout:
    """Orders that differ only in their axes of size 1 are the same in memory. The default one saves copies."""
    moving = [axis for axis in order if shape[axis] != 1]
    return DEFAULT_LAYOUT if moving == sorted(moving) else Layout(tuple(order))


def _moves_last_axis_to_channels(node: Node) -> bool:
    """Such a transposition leads from products and normalisations back to convolutions."""
    rank = node.output.rank
    return node.operator is op.transpose and node.integers("permutation") == (0, rank - 1, *range(1, rank - 1))


# The order of a node's output


def _like_an_input(node: Node, offered: Sequence[Layout]) -> Order:
    def weight(pair: tuple[Value, Layout]) -> int:
        return dims.typical(pair[0].type.size)

    alike = [(value, it) for value, it in zip(node.inputs, offered, strict=True) if len(it.order) == node.output.rank]
    return max(alike, key=weight)[1].order if alike else ()


def _resampled(node: Node, offered: Sequence[Layout]) -> Order:
    """Channels that fill no vectors are classes or coordinates, on their way out. They are best turned while small."""
    source = node.inputs[0]
    grows = dims.typical(node.output.type.size) > dims.typical(source.type.size)
    return () if grows and source.rank > 2 and source.shape[1] % 8 != 0 else _like_an_input(node, offered)


def _transposed_in_place(node: Node, offered: Sequence[Layout]) -> Order:
    return list(map(node.integers("permutation").index, offered[0].axes(node.output.rank)))


def _reshaped_in_place(node: Node, offered: Sequence[Layout]) -> Order:
    source, shape = node.inputs[0].shape, node.output.shape
    view = View.dense(source, offered[0]).reshape(shape)
    if view is None:
        # Axes are mixed, so elements must move. If the space is as it was, as after a shuffle, windows follow.
        keeps_space = len(shape) > 2 and shape[2:] == source[2 - len(shape) :]
        return Layout.channels_last(len(shape)).order if keeps_space else ()
    # An axis of size 1 stays behind its neighbour, which is where a broadcast along it repeats whole pixels.
    steps = [float("inf")]
    for size, stride in zip(shape, view.strides, strict=True):
        steps.append(steps[-1] if size == 1 else dims.typical(stride))
    return sorted(range(len(shape)), key=lambda axis: -steps[axis + 1])


Rule: TypeAlias = Callable[[Node, Sequence[Layout]], Order]
_RULES: dict[Operator, Rule] = {
    op.transpose: _transposed_in_place,
    op.reshape: _reshaped_in_place,
    op.concat: _like_an_input,
    op.pad: _like_an_input,
    op.resample: _resampled,
}


def _rule_for(operator: Operator) -> Rule | None:
    if operator.fusion is Fusion.ANCHOR:
        return lambda node, offered: ()
    return _RULES.get(operator, None if operator.fusion in (Fusion.OPAQUE, Fusion.STRUCTURAL) else _like_an_input)
