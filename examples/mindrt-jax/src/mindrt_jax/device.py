"""The device and its kernels. Softmax, attention and the normalisations need none: mindrt builds them from these."""

import jax
import jax.numpy as jnp
import numpy as np

from mindrt.backend import Declined, DeviceContext, FunctionKernel, KernelError, KernelTable, dtypes
from mindrt.backend import operators as op

# JAX narrows int64 and float64 unless it is told not to. This tells it for our calls only, and not for the user's.
in_64_bits = jax.enable_x64(True)

SAME_NAME = (
    *(op.negative, op.absolute, op.sign, op.floor, op.ceil, op.rint, op.sqrt, op.exp, op.expm1, op.log, op.log1p),
    *(op.sin, op.cos, op.tanh, op.add, op.subtract, op.multiply, op.maximum, op.minimum, op.where),
    *(op.equal, op.less, op.less_equal, op.logical_not, op.logical_and, op.logical_or, op.reshape, op.broadcast_to),
)
KERNELS = KernelTable("jax", {each: getattr(jnp, each.name) for each in SAME_NAME})
KERNELS.functions |= {
    op.erf: jax.lax.erf,
    op.convert: lambda x, *, dtype: x.astype(dtype),
    op.iota: lambda *, size: jnp.arange(size, dtype=jnp.int64),
    op.transpose: lambda x, *, permutation: x.transpose(permutation),
    op.concat: lambda *parts, axis: jnp.concatenate(parts, axis),
    op.reduce_sum: lambda x, *, axes: x.sum(axes, dtypes.accumulator(x.dtype), keepdims=True).astype(x.dtype),
    op.reduce_max: lambda x, *, axes: x.max(axes, keepdims=True, initial=x.dtype.type(dtypes.lowest(x.dtype))),
}


def on_integers(node):
    """JAX divides integers, and raises them to powers, by other rules than mindrt's."""
    return None if node.output.dtype in dtypes.FLOATS else "integers are not supported"


KERNELS.register(op.divide, unless=on_integers)(jnp.divide)
KERNELS.register(op.power, unless=on_integers)(jnp.power)


@KERNELS.register(op.matmul)
def matmul(a, b):
    # On an accelerator, JAX would otherwise multiply float32 in fewer bits.
    return jnp.matmul(a, b, precision="highest", preferred_element_type=dtypes.accumulator(a.dtype)).astype(a.dtype)


@KERNELS.register(op.strided_slice)
def strided_slice(x, *, starts, shape, steps):
    onwards = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return onwards[tuple(slice(size) for size in shape)]


@KERNELS.register(op.take)
def take(x, indices, *, axis):
    # JAX never refuses an index, and a wrong token must not become a silently wrong answer.
    size, on_host = x.shape[axis], np.asarray(indices)
    outside = on_host[(on_host < -size) | (on_host >= size)]
    if outside.size:
        raise KernelError.bad_index(int(outside[0]), size)
    return jnp.take(x, indices, axis)


class JaxDevice(DeviceContext):
    """JAX's arrays are immutable, and its calls return before their work is done: `download` waits for it."""

    @in_64_bits
    def upload(self, array):
        return jnp.array(array)

    def download(self, array):
        return np.asarray(array)

    def kernel(self, node):
        kernel = KERNELS.kernel(node)
        if isinstance(kernel, Declined):
            return kernel
        return FunctionKernel(node, in_64_bits(kernel.function), kernel.name)
