"""Operators that draw random numbers. Devices differ in their generators, so only the distributions are the same."""

import itertools
import os
import struct

from mindrt.ir import DType, Fusion, Operator, Shape, ValueType, dtypes, require
from mindrt.operators.rules import require_shape


class Seeds:
    """The seeds of one node's launches: a kernel takes the next each time. With a `seed`, the series repeats."""

    def __init__(self, seed: float | None = None) -> None:
        self._seed = seed
        self._launches = itertools.count()

    def next(self) -> int:
        """A number below 2**63."""
        if self._seed is None:
            # Asking the system each time keeps forked processes from drawing alike.
            return int.from_bytes(os.urandom(8)) >> 1
        return (int.from_bytes(struct.pack(">d", self._seed)) + next(self._launches)) % 2**63

    def __repr__(self) -> str:
        return f"Seeds({self._seed})"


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
