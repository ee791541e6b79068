"""How traced tensors lie in memory, and which are views of which. The IR has neither notion, but Torch's callers do."""

import operator
from collections.abc import Sequence

import torch
from torch import fx
from torch._ops import OpOverload

from mindrt import operators as op
from mindrt.frontends.torch.converters.movement import permute
from mindrt.frontends.torch.registry import reshaped
from mindrt.frontends.torch.scalars import hint
from mindrt.ir import Value

Order = tuple[int, ...]

_UNDECLARED_VIEWS = {"aten._unsafe_view.default", "aten.unsafe_split.Tensor", "aten.unsafe_split_with_sizes.default"}


def memory_order(tensor: torch.Tensor) -> Order:
    """The axes from the outermost in memory to the innermost. An axis that takes no room keeps its place."""
    strides = [hint(stride) for stride in tensor.stride()]
    moving = [axis for axis, size in enumerate(tensor.shape) if strides[axis] and hint(size) > 1]
    outermost_first = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(outermost_first) if axis in moving else axis for axis in range(tensor.ndim))


def inverse(order: Sequence[int]) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a block of memory, in some order of the axes."""
    expected = 1
    for axis in reversed(memory_order(tensor)):
        size = hint(tensor.shape[axis])
        if size > 1 and hint(tensor.stride(axis)) != expected:
            return False
        expected *= size
    return True


def with_carrier_axes(order: Order, rank: int) -> Order:
    """An order of a tensor's axes as one of its carrier's, which has one more if the tensor is complex."""
    return (*order, *range(len(order), rank))


def in_memory_order(value: Value, tensor: torch.Tensor) -> Value:
    return permute(None, value, with_carrier_axes(memory_order(tensor), value.rank))


def in_logical_order(value: Value, tensor: torch.Tensor) -> Value:
    return op.transpose(value, permutation=with_carrier_axes(inverse(memory_order(tensor)), value.rank))


def as_memory(value: Value, tensor: torch.Tensor) -> Value:
    """The block of memory that a dense tensor fills, as a vector."""
    return reshaped(in_memory_order(value, tensor), (value.type.size,))


def base_of(node: fx.Node, *, reinterpreted: bool = False) -> fx.Node:
    """The node that owns the memory which `node` views. It may be `node` itself.

    Unless `reinterpreted`, the search stops at a view that gives the bytes another dtype or sign.
    """
    while True:
        view = node.all_input_nodes[0] if node.target is operator.getitem else node
        target = view.target
        if not (isinstance(target, OpOverload) and (target.is_view or str(target) in _UNDECLARED_VIEWS)):
            return node
        viewed = view.all_input_nodes[0]
        if viewed.op == "get_attr" or not (reinterpreted or _meaning(node) == _meaning(viewed)):
            return node
        node = viewed


def _meaning(node: fx.Node) -> tuple[object, ...]:
    tensor = node.meta["val"]
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()
