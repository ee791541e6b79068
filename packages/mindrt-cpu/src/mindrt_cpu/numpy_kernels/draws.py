"""Kernels that draw random numbers."""

import numpy as np

from mindrt.backend import Array, DType
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.table import kernel


@kernel(op.random_uniform)
def random_uniform(*, shape: tuple[int, ...], dtype: DType, seeds: op.Seeds) -> Array:
    return np.random.default_rng(seeds.next()).random(shape, dtype)


@kernel(op.random_normal)
def random_normal(*, shape: tuple[int, ...], dtype: DType, seeds: op.Seeds) -> Array:
    return np.random.default_rng(seeds.next()).standard_normal(shape, dtype)
