"""The kernel that converts to and from the numbers of 8 bits or fewer, which ml_dtypes has taught NumPy."""

import numpy as np

from mindrt.backend import Array, DType, dtypes
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.table import kernel


@kernel(op.convert_small)
def convert_small(x: Array, *, dtype: DType) -> Array:
    if x.dtype == dtypes.FLOAT64 and dtype in dtypes.SMALL_FLOATS:
        # ml_dtypes goes through float32, and would round twice. One bit in place of the last 32 keeps that step exact.
        bits = x.view(np.uint64)
        x = np.asarray((bits >> 32 | (bits << 32 != 0)) << 32).view(np.float64)
    return x.astype(dtype)
