"""Keeps Torch's products as exact as their dtype, whatever the process has set, and leaves the settings as found."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product as pairs_of

import torch
from torch import Tensor

_LOSSY_SUMS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_LIMB_BITS = 16

settings_lock = threading.RLock()
"""Held while a setting of the whole process is changed, so that two runs cannot restore each other's values."""


@contextmanager
def float32_sums() -> Iterator[None]:
    """Forbid cuBLAS, meanwhile, to add partial sums in 16 bits. It has no such choice for one call."""
    settings = torch.backends.cuda.matmul
    with settings_lock:
        allowed = [name for name in _LOSSY_SUMS if getattr(settings, name)]
        try:
            for name in allowed:
                setattr(settings, name, False)
            yield
        finally:
            for name in allowed:
                setattr(settings, name, True)


def working_dtype(x: Tensor, host_operation: str = "matmul") -> torch.dtype:
    """The dtype in which to multiply floats such as `x`."""
    if x.dtype == torch.float64 or (x.is_cuda and x.dtype != torch.float32):
        return x.dtype
    # Where the process lets float32 products lose bits, as TF32 does, float64 avoids that. Switching the setting off
    # for a moment is no way out: Torch has two interfaces to it, and other threads fail while they disagree.
    settings = torch.backends.cuda.matmul if x.is_cuda else getattr(torch.backends.mkldnn, host_operation)
    return torch.float32 if settings.fp32_precision in ("none", "ieee") else torch.float64


def in_limbs(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A product of integers, which CUDA lacks, from exact float64 products of their 16-bit pieces. It wraps around."""
    bits = 8 * a.element_size()
    shifts = range(0, bits, _LIMB_BITS)
    left, right = ({shift: ((x.long() >> shift) & (2**_LIMB_BITS - 1)).double() for shift in shifts} for x in (a, b))
    total, *others = (
        product(left[i], right[j]).round().long() << (i + j) for i, j in pairs_of(shifts, shifts) if i + j < bits
    )
    return sum(others, total).to(a.dtype)
