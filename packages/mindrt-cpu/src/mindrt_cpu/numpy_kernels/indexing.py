"""Kernels that read or write at positions held in tensors."""

from contextlib import suppress

import numpy as np

from mindrt.backend import Array, KernelError
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.table import kernel

_COMBINERS: dict[str, np.ufunc] = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def checked(indices: Array, size: int) -> Array:
    if indices.size and not (-size <= int(indices.min()) and int(indices.max()) < size):
        wide = indices.astype(np.int64)
        raise KernelError.bad_index(int(wide[(wide < -size) | (wide >= size)][0]), size)
    return indices


@kernel(op.take)
def take(x: Array, indices: Array, *, axis: int) -> Array:
    # NumPy checks the indices by itself, in less time, unless it has nothing to copy.
    with suppress(IndexError):
        if x.size:
            return x.take(indices, axis)
    return x.take(checked(indices, x.shape[axis]), axis)


def _positions(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """For each element of `indices` its own position, with that element in the place of `axis`."""
    own = np.indices(indices.shape, sparse=True)
    return (*own[:axis], checked(indices, x.shape[axis]), *own[axis + 1 :])


@kernel(op.take_along_axis)
def take_along_axis(x: Array, indices: Array, *, axis: int) -> Array:
    return x[_positions(x, indices, axis)]


@kernel(op.scatter_along_axis, widen=True)
def scatter_along_axis(x: Array, indices: Array, updates: Array, *, axis: int, combine: op.Combine) -> Array:
    result, positions = x.copy(), _positions(x, indices, axis)
    if combine == "replace":
        result[positions] = updates
    else:
        _COMBINERS[combine].at(result, positions, updates)
    return result


@kernel(op.nonzero)
def nonzero(x: Array) -> Array:
    return np.flatnonzero(x != 0).astype(np.int64, copy=False)
