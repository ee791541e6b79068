"""The matrix product."""

import math

import numpy as np

from mindrt.backend import Array, dtypes
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.table import kernel


def _magnitude(x: Array) -> int:
    return max(-int(x.min(initial=0)), int(x.max(initial=0)))


@kernel(op.matmul, widen=True)
def matmul(a: Array, b: Array) -> Array:
    if a.dtype in dtypes.INTEGERS:
        # BLAS is tens of times faster than NumPy's integer loops, and exact while every sum fits the significand.
        bound = _magnitude(a) * _magnitude(b) * a.shape[-1]
        for exact, bits in ((np.float32, 24), (np.float64, 53)):
            if bound <= 2**bits:
                return matmul(a.astype(exact), b.astype(exact)).astype(np.int64).astype(a.dtype)
    if b.ndim == 2:
        # One large product, where NumPy would make a small one for each matrix of the batch.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return np.reshape(rows @ b, (*a.shape[:-1], b.shape[-1]))
    return np.asarray(a @ b)
