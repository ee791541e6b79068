"""Runs kernels on uint16, uint32 and uint64, which Torch can store and convert but hardly compute with."""

from collections.abc import Callable

import torch
from torch import Tensor

from mindrt.backend import Node, Operator, dtypes
from mindrt.backend import operators as op
from mindrt_torch_cuda.tensors import TORCH_DTYPES
from mindrt_torch_cuda.torch_kernels.table import Function

_BARE = frozenset({torch.uint16, torch.uint32, torch.uint64})
_TOP_BIT = -(2**63)

_ORDERING = {
    *(op.less, op.less_equal, op.maximum, op.minimum, op.reduce_max, op.reduce_min),
    *(op.argmax, op.argmin, op.sort, op.max_pool),
}
"""These need only the order of their operands. Flipping the top bit gives int64 the order of uint64."""


def _shift_right(x: Tensor, count: Tensor) -> Tensor:
    copies_of_sign = torch.bitwise_left_shift(x >> 63, 63 - count) << 1
    return ((x >> count) ^ copies_of_sign).masked_fill((count < 0) | (count > 63), 0)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    # Half of `x` is not negative, and twice its quotient is at most one short.
    guess = torch.div((x >> 1) & ~_TOP_BIT, y.clamp(min=1), rounding_mode="trunc").masked_fill(y < 0, 0) << 1
    return (guess + (((x - guess * y) ^ _TOP_BIT) >= (y ^ _TOP_BIT))).masked_fill(y == 0, 0)


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    return (x - _divide(x, y) * y).masked_fill(y == 0, 0)


_ON_UINT64: dict[Operator, Callable[..., Tensor]] = {
    op.absolute: torch.clone,
    op.sign: lambda x: (x != 0).long(),
    op.shift_right: _shift_right,
    op.divide: _divide,
    op.remainder: _remainder,
    op.fmod: _remainder,
    # Modulo 2**64, exponents from 2**62 on repeat with that period.
    op.power: lambda x, y: torch.pow(x, torch.where(y < 0, y & ~_TOP_BIT | 2**62, y)),
}
"""The operators that give other bits for uint64 than for int64, written on int64."""


def with_unsigned(node: Node, function: Function) -> Function:
    """`function`, made to work on the node's dtypes: through int64, where they are unsigned and wider than a byte."""
    given = {TORCH_DTYPES[value.dtype] for value in node.inputs}
    if given.isdisjoint(_BARE) or node.operator in (op.convert, op.reinterpret):
        return function
    inner = _ON_UINT64.get(node.operator, function) if torch.uint64 in given else function
    ordering = node.operator in _ORDERING or node.attributes.get("combine") in ("maximum", "minimum")
    wanted = [value.dtype for value in node.outputs]

    def signed(x: Tensor) -> Tensor:
        if x.dtype == torch.uint64:
            return x.view(torch.int64) ^ _TOP_BIT if ordering else x.view(torch.int64)
        return x.long() if x.dtype in _BARE else x

    def restored(x: Tensor, dtype: dtypes.DType) -> Tensor:
        if dtype == dtypes.UINT64:
            return (x ^ _TOP_BIT if ordering else x).view(torch.uint64)
        return x.to(TORCH_DTYPES[dtype])

    def through_int64(*inputs: Tensor, **attributes: object) -> tuple[Tensor, ...]:
        results = inner(*map(signed, inputs), **attributes)
        return tuple(map(restored, (results,) if isinstance(results, Tensor) else results, wanted))

    return through_int64
