"""Elementwise operators. Most are Torch's own; the rest differ from it on a zero divisor or on NaN."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mindrt.backend import DType
from mindrt.backend import operators as op
from mindrt_torch_cuda.tensors import TORCH_DTYPES
from mindrt_torch_cuda.torch_kernels.table import TORCH_KERNELS, kernel

_SAME_NAME = (
    *(op.negative, op.absolute, op.floor, op.ceil, op.sqrt, op.exp, op.expm1, op.log, op.log1p, op.erf, op.sigmoid),
    *(op.sin, op.cos, op.tan, op.asin, op.acos, op.atan, op.sinh, op.cosh, op.tanh, op.asinh, op.acosh, op.atanh),
    *(op.add, op.subtract, op.multiply, op.atan2, op.maximum, op.minimum, op.less, op.less_equal, op.where),
    *(op.logical_not, op.logical_and, op.logical_or, op.bitwise_and, op.bitwise_or, op.bitwise_xor),
)
TORCH_KERNELS.functions |= {operator: getattr(torch, operator.name) for operator in _SAME_NAME} | {
    op.rint: torch.round,
    op.power: torch.pow,
    op.equal: torch.eq,
    op.shift_left: torch.bitwise_left_shift,
    op.shift_right: torch.bitwise_right_shift,
}


@kernel(op.sign)
def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign())


def _harmless(divisor: Tensor) -> Tensor:
    """Integer divisors, with 1 for those that can trap: zero, and -1 under the lowest integer."""
    trapping = (divisor == 0) | (divisor == -1) if divisor.dtype.is_signed else divisor == 0
    return divisor.masked_fill(trapping, 1)


@kernel(op.divide)
def divide(x: Tensor, y: Tensor) -> Tensor:
    if x.is_floating_point():
        return x / y
    divisor = _harmless(y)
    # Dividing by -1 is multiplying by it, and dividing by 0 gives 0.
    return torch.where(divisor == y, torch.div(x, divisor, rounding_mode="trunc"), x * y)


def _left_over(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return function(x, y if y.is_floating_point() else _harmless(y))


kernel(op.remainder)(partial(_left_over, torch.remainder))
kernel(op.fmod)(partial(_left_over, torch.fmod))


@kernel(op.convert)
def convert(x: Tensor, *, dtype: DType) -> Tensor:
    return x.to(TORCH_DTYPES[dtype], copy=True)


@kernel(op.reinterpret)
def reinterpret(x: Tensor, *, dtype: DType) -> Tensor:
    return x.clone().view(TORCH_DTYPES[dtype])


@kernel(op.gelu)
def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    return functional.gelu(x, approximate="tanh" if approximate else "none")
