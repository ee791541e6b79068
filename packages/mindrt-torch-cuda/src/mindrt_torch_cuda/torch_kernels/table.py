"""The table to which each family adds its functions."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

from mindrt.backend import KernelTable

Ints: TypeAlias = tuple[int, ...]
Function: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]

TORCH_KERNELS = KernelTable("torch")
"""No function reads a value on the host or moves one from there, so each can be captured in a CUDA graph.

The exceptions are those whose output shape depends on the data. None is called when all its outputs are empty.
"""

kernel = TORCH_KERNELS.register
