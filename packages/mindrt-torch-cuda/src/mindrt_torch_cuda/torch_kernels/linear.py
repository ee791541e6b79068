"""Matrix products and attention, through cuBLAS and Torch's fused attention."""

import math
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from mindrt.backend import operators as op
from mindrt_torch_cuda.torch_kernels.numerics import float32_sums, in_limbs, settings_lock, working_dtype
from mindrt_torch_cuda.torch_kernels.table import kernel

_UNPLANNED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which Torch prefers on Hopper although it plans afresh for each new length."""


@kernel(op.matmul)
def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`bias` is a row, for two matrices of floats. cuBLAS adds it within the product."""
    if not a.is_floating_point():
        return in_limbs(torch.matmul, a, b)
    product, operands = (torch.matmul, (a, b)) if bias is None else (torch.addmm, (bias, a, b))
    dtype = working_dtype(a)
    if dtype != a.dtype:
        return product(*(x.to(dtype) for x in operands)).to(a.dtype)
    if dtype.itemsize > 2:
        return product(*operands)
    with float32_sums():
        return product(*operands)


def _additive_mask(query: Tensor, keys: int, mask: Tensor | None, causal_offset: int | None) -> Tensor | None:
    """What to add to the scores, with four axes of which the last is whole."""
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_full(mask.shape, -math.inf).masked_fill_(mask, 0)
    if causal_offset is not None:
        future = query.new_full((query.shape[2], keys), -math.inf).triu_(causal_offset + 1)
        mask = future if mask is None else torch.where(future == 0, mask, future)
    if mask is None:
        return None
    return mask.expand(*(1,) * (4 - max(mask.dim(), 1)), *mask.shape[:-1], keys).to(query.dtype)


@kernel(op.attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float,
    causal_offset: int | None,
    zero_masked_rows: bool,
) -> Tensor:
    if 0 in key.shape[1:3]:
        return query.new_zeros((*query.shape[:3], value.shape[3]))
    result_dtype, dtype, group = query.dtype, working_dtype(query), query.shape[1] // key.shape[1]
    key, value = (x.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
    # The fused kernels need aligned rows, which a slice of a larger tensor may not have.
    query, key, value = (x.to(dtype, copy=True, memory_format=torch.contiguous_format) for x in (query, key, value))
    added = _additive_mask(query, key.shape[2], mask, causal_offset)
    if added is not None:
        # They also multiply the scores by log2(e), under which the lowest float would become -inf.
        added = torch.where(added.isinf(), added, added.clamp(min=torch.finfo(dtype).min / 2)).contiguous()
    with ExitStack() as choices:
        if query.is_cuda:
            choices.enter_context(settings_lock)
            choices.enter_context(sdpa_kernel(_UNPLANNED_ATTENTION))
        result = functional.scaled_dot_product_attention(query, key, value, added, scale=scale)
    if added is not None:
        result = result.masked_fill(added.isneginf().all(3, keepdim=True), 0 if zero_masked_rows else math.nan)
    return result.to(result_dtype)


@kernel(op.banded_attention)
def banded_attention(*inputs: Tensor, scale: float, causal_offset: int | None, zero_masked_rows: bool) -> Tensor:
    """It writes the mask out. Having it keeps the operator whole for Triton, which does not."""
    query, key, value, inside, outside, starts, ends = inputs
    positions = torch.arange(key.shape[2], device=key.device)
    mask = torch.where((starts <= positions) & (positions < ends), inside, outside)
    return attention(
        query, key, value, mask, scale=scale, causal_offset=causal_offset, zero_masked_rows=zero_masked_rows
    )
