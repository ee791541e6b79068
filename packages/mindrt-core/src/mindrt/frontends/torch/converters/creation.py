"""Operators that make a tensor from numbers, or copy one."""

from mindrt import operators as op
from mindrt.frontends.torch.registry import Number, converter, operand, reshaped
from mindrt.ir import Value, ValueType, dtypes


@converter("alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "prims.convert_element_type", "prims.view_of")
def same_elements(out: ValueType, x: Value, *how: object) -> Value:
    return x


@converter("copy", "fill", "full", "full_like")
def filled(out: ValueType, like: object, source: Number, *how: object) -> Value:
    value = operand(source, out.dtype)
    # Assignment may drop leading axes of size 1.
    kept = value.shape[max(value.rank - len(out.shape), 0) :]
    return op.broadcast_to(reshaped(value, kept), shape=out.shape)


converter("scalar_tensor")(lambda out, x: operand(x, out.dtype))
converter("new_full")(lambda out, like, shape, fill: filled(out, like, fill))
converter("ones", "ones_like", "new_ones")(lambda out, *_: filled(out, None, 1))
converter(
    "zero", "zeros", "zeros_like", "new_zeros", "_efficientzerotensor", "empty", "empty_like",
    "empty_strided", "new_empty", "new_empty_strided", "empty_permuted",
)(lambda out, *_: filled(out, None, 0))  # fmt: skip


@converter("arange.start", "arange.start_step")
def arange(out: ValueType, start: Number, stop: Number | None, step: Number = 1) -> Value:
    dtype = dtypes.FLOAT64 if out.dtype in dtypes.FLOATS else dtypes.INT64
    positions = op.cast(op.iota(size=out.shape[0]), dtype)
    scaled = positions if step == 1 else op.multiply(positions, operand(step, dtype))
    return scaled if start == 0 else op.add(scaled, operand(start, dtype))


converter("arange.default")(lambda out, stop: arange(out, 0, stop))
converter("prims.iota")(lambda out, count, *, start, step: arange(out, start, None, step))


converter("view.dtype")(lambda out, x, dtype: x if x.dtype == out.dtype else op.reinterpret(x, dtype=out.dtype))
