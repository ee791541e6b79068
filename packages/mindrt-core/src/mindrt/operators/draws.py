"""Operators that draw random numbers. Devices differ in their generators, so only the distributions are the same."""

from mindrt.ir import DType, Fusion, Operator, Shape, ValueType, dtypes, require
from mindrt.ir.seeds import Seeds as Seeds
from mindrt.operators.rules import require_shape


def _drawn(*, shape: Shape, dtype: DType, seeds: Seeds) -> ValueType:
    """The result has `shape` and `dtype`, which is float32 or float64. Each launch seeds its generator with
    `seeds.next()`. Devices differ in their generators, so only the distributions are the same.
    """
    require_shape(shape)
    require(dtype in (dtypes.FLOAT32, dtypes.FLOAT64), "cannot draw numbers of the type {}", dtype)
    return ValueType(dtype, shape)


random_uniform = Operator(
    "random_uniform", _drawn, Fusion.OPAQUE, random=True, summary="Random numbers from 0 up to, and without, 1."
)
random_normal = Operator(
    "random_normal", _drawn, Fusion.OPAQUE, random=True, summary="Normal random numbers, with mean 0 and variance 1."
)
