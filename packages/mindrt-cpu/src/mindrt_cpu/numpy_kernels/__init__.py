"""A NumPy kernel for every primitive operator: the complete, readable base under the native kernels."""

from mindrt_cpu.numpy_kernels import (  # noqa: F401 (each family fills the table)
    detection,
    draws,
    elementwise,
    indexing,
    linear,
    movement,
    recurrent,
    reductions,
    signal,
    windows,
)
from mindrt_cpu.numpy_kernels.table import NUMPY_KERNELS

__all__ = ["NUMPY_KERNELS"]
