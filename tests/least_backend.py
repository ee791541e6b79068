"""The least that a backend can be: three methods, immutable arrays, and kernels that return new ones.

Its arrays are not NumPy's, so core fails on it wherever it assumes that they are. Use it with
`mindrt.load(model, device="least", plugins=[least_backend])`.
"""

import math
from dataclasses import dataclass

import numpy as np

from mindrt.backend import DeviceContext, DeviceFactory, KernelError, KernelTable, dtypes, hookimpl
from mindrt.backend import operators as op


@dataclass(frozen=True, eq=False)
class Frozen:
    """An array that has nothing but its type and its bytes."""

    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes


def freeze(array):
    array = np.asarray(array)
    return Frozen(array.dtype, array.shape, array.tobytes())


def thaw(array):
    return np.frombuffer(array.data, array.dtype).reshape(array.shape)


def on_frozen(function):
    return np.errstate(all="ignore")(lambda *inputs, **attributes: freeze(function(*map(thaw, inputs), **attributes)))


def take(x, indices, *, axis):
    size = x.shape[axis]
    for index in indices.flat:
        if not -size <= index < size:
            raise KernelError.bad_index(int(index), size)
    return x.take(indices, axis)


def strided_slice(x, *, starts, shape, steps):
    return x[np.ix_(*(start + step * np.arange(size) for start, size, step in zip(starts, shape, steps, strict=True)))]


ON_ANY_DTYPE = {
    **{each: getattr(np, each.name) for each in (op.add, op.subtract, op.multiply, op.where, op.equal, op.less)},
    op.reshape: lambda x, *, shape: x.reshape(shape),
    op.transpose: lambda x, *, permutation: x.transpose(permutation),
    op.broadcast_to: np.broadcast_to,
    op.strided_slice: strided_slice,
    op.concat: lambda *parts, axis: np.concatenate(parts, axis),
    op.convert: lambda x, *, dtype: x.astype(dtype),
    op.iota: lambda *, size: np.arange(size),
    op.take: take,
}
ON_FLOAT32 = {
    **{each: getattr(np, each.name) for each in (op.divide, op.sqrt, op.exp, op.matmul)},
    op.erf: np.vectorize(math.erf, otypes=[np.float32]),
    op.reduce_sum: lambda x, *, axes: x.sum(axes, keepdims=True),
    op.reduce_max: lambda x, *, axes: x.max(axes, keepdims=True, initial=-np.inf),
}


def not_float32(node):
    return None if node.output.dtype == dtypes.FLOAT32 else "only float32 is supported"


KERNELS = KernelTable("least", {each: on_frozen(function) for each, function in ON_ANY_DTYPE.items()})
for each, function in ON_FLOAT32.items():
    KERNELS.register(each, unless=not_float32)(on_frozen(function))


class LeastDevice(DeviceContext):
    def upload(self, array):
        return freeze(array)

    def download(self, array):
        return thaw(array)

    def kernel(self, node):
        return KERNELS.kernel(node)


@hookimpl
def mindrt_devices():
    return [DeviceFactory("least", LeastDevice, "the least backend, for tests")]
