"""A NumPy kernel for every primitive operator: the complete, readable base under the native kernels."""

import numpy as np

from mindrt.backend import Declined, FunctionKernel, Node
from mindrt.backend import operators as op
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

__all__ = ["NUMPY_KERNELS", "kernel_for"]


def kernel_for(node: Node) -> FunctionKernel | Declined:
    if node.operator not in NUMPY_KERNELS.functions:
        from mindrt_cpu.numpy_kernels import boxes, images, small_numbers, text  # noqa: F401 (seldom needed)
    # NumPy reads any strides, so for its kernels one layout is as good as another.
    return FunctionKernel(node, np.array) if node.operator is op.relayout else NUMPY_KERNELS.kernel(node)
