"""Reads the inputs through which ONNX passes scalars, sizes and axes."""

from mindrt import operators as op
from mindrt.ir import Dim, Value, contents, dims, dims_of, dtypes, require


def as_scalar(x: Value) -> Value:
    """Exporters often give a vector of one element where a scalar is due."""
    require(dims.equal(x.type.size, 1), "expected a single number, not {}", x.type)
    return op.reshape(x, shape=())


def dim_of(x: Value) -> Dim:
    (only,) = dims_of(as_scalar(x))
    return only


def axes_of(x: Value) -> tuple[int, ...]:
    """Axes decide the rank and the kernels, so those that come at run time cost a compilation for each value."""
    op.common_dtype(x, among=dtypes.INTEGERS)
    return () if 0 in x.shape else tuple(map(int, contents(x).flat))


def flattened(x: Value) -> Value:
    return op.reshape(x, shape=(x.type.size,))


def require_all(condition: Value, message: str, *facts: object) -> None:
    """`require` for the contents of tensors. Unless they are known at load, the run waits for the answer."""
    everywhere = op.reduce_min(flattened(condition), axes=(0,))
    require(dim_of(op.cast(everywhere, dtypes.INT64)), message, *facts)


def require_lengths(lengths: Value, longest: Dim) -> None:
    wide = op.cast(lengths, dtypes.INT64)
    within = op.logical_and(op.less_equal(0, wide), op.less_equal(wide, op.scalar_of(longest)))
    require_all(within, "one of sequence_lens is out of range: each must be from 0 to {}", longest)
