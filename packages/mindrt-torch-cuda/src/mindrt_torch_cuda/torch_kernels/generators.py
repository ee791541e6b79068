"""Operators that have no inputs, and so have to be told their device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mindrt.backend import DType, Operator
from mindrt.backend import operators as op
from mindrt_torch_cuda.tensors import TORCH_DTYPES
from mindrt_torch_cuda.torch_kernels.table import Ints


def _iota(device: torch.device, *, size: int) -> Tensor:
    return torch.arange(size, dtype=torch.int64, device=device)


def _draw(
    distribution: Callable[..., Tensor], device: torch.device, *, shape: Ints, dtype: DType, seeds: op.Seeds
) -> Tensor:
    # The host's generator reads only the low half of a seed.
    seed = seeds.next()
    generator = torch.Generator(device).manual_seed(seed ^ (seed >> 32))
    return distribution(shape, generator=generator, dtype=TORCH_DTYPES[dtype], device=device)


GENERATORS: dict[Operator, Callable[..., Tensor]] = {
    op.iota: _iota,
    op.random_uniform: partial(_draw, torch.rand),
    op.random_normal: partial(_draw, torch.randn),
}
