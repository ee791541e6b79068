"""Operators that read or write at positions. Their indices arrive as int64, already wrapped into range."""

import torch
from torch import Tensor

from mindrt.backend import operators as op
from mindrt_torch_cuda.torch_kernels.table import kernel

_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "amax", "minimum": "amin"}

INDEXED = (op.take, op.take_along_axis, op.scatter_along_axis)
"""The second input of each holds positions along the `axis` of the first."""


@kernel(op.take)
def take(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x.index_select(axis, indices.reshape(-1)).reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@kernel(op.take_along_axis)
def take_along_axis(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, indices)


@kernel(op.scatter_along_axis)
def scatter_along_axis(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, combine: str) -> Tensor:
    if combine == "replace":
        return x.contiguous().scatter(axis, indices, updates)
    # CUDA has no atomic operations on bools.
    wide = torch.int32 if x.dtype == torch.bool else x.dtype
    return x.to(wide).contiguous().scatter_reduce(axis, indices, updates.to(wide), _REDUCTIONS[combine]).to(x.dtype)


@kernel(op.nonzero)
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero().reshape(-1)
