"""Operators that combine, order or normalise the elements along axes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mindrt.backend import DType, Node, dtypes
from mindrt.backend import operators as op
from mindrt_torch_cuda.tensors import NUMPY_DTYPES, widened
from mindrt_torch_cuda.torch_kernels.table import TORCH_KERNELS, Ints, kernel

# Given no axes, Torch reduces over all of them, and mindrt over none.


@kernel(op.reduce_sum)
def reduce_sum(x: Tensor, *, axes: Ints) -> Tensor:
    return x.sum(axes, keepdim=True, dtype=x.dtype) if axes else x.clone()


@kernel(
    op.reduce_mean, unless=lambda node: None if node.output.dtype in dtypes.FLOATS else "Torch averages floats only"
)
def reduce_mean(x: Tensor, *, axes: Ints) -> Tensor:
    return x.mean(axes, keepdim=True) if axes else x.clone()


@kernel(op.reduce_product)
def reduce_product(x: Tensor, *, axes: Ints) -> Tensor:
    product = widened(x)
    for axis in axes:
        product = product.prod(axis, keepdim=True)
    return product.to(x.dtype, copy=not axes)


def _extreme(function: Callable[..., Tensor], identity: Callable[[DType], float], x: Tensor, *, axes: Ints) -> Tensor:
    if x.numel() == 0:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return x.new_full(shape, identity(NUMPY_DTYPES[x.dtype]))
    return function(x, axes, keepdim=True) if axes else x.clone()


def _comparable(x: Tensor) -> Tensor:
    return x.to(torch.uint8) if x.dtype == torch.bool else x


TORCH_KERNELS.functions |= {
    op.reduce_max: partial(_extreme, torch.amax, dtypes.lowest),
    op.reduce_min: partial(_extreme, torch.amin, dtypes.highest),
    op.argmax: lambda x, *, axis: _comparable(x).argmax(axis, keepdim=True),
    op.argmin: lambda x, *, axis: _comparable(x).argmin(axis, keepdim=True),
    op.cumulative_sum: lambda x, *, axis: widened(x).cumsum(axis).to(x.dtype),
    op.cumulative_product: lambda x, *, axis: widened(x).cumprod(axis).to(x.dtype),
}


@kernel(op.sort)
def sort(x: Tensor, *, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    elements, positions = _comparable(x).sort(dim=axis, descending=descending, stable=True)
    return elements.to(x.dtype), positions


def _several_axes(node: Node) -> str | None:
    return None if len(node.integers("axes")) == 1 else "Torch's softmax takes one axis"


kernel(op.softmax, unless=_several_axes)(lambda x, *, axes: x.softmax(axes[0]))
# Torch's `log_softmax` rounds a log probability near 0 to 0, which the decomposition does not.


def _not_over_rows(node: Node) -> str | None:
    (x, *weights), axes = node.inputs, node.integers("axes")
    trailing = bool(axes) and axes[0] == x.rank - len(axes)
    if trailing and all(weight.shape == x.shape[axes[0] :] for weight in weights):
        return None
    return "Torch normalises over the last axes, with weights of their shape"


@kernel(op.layer_norm, unless=_not_over_rows)
def layer_norm(x: Tensor, scale: Tensor, bias: Tensor, *, axes: Ints, epsilon: float) -> Tensor:
    return functional.layer_norm(x, scale.shape, scale, bias, epsilon)


@kernel(op.rms_norm, unless=_not_over_rows)
def rms_norm(x: Tensor, scale: Tensor, *, axes: Ints, epsilon: float) -> Tensor:
    return functional.rms_norm(x, list(scale.shape), scale, epsilon)
