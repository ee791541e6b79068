"""Matrix products.

Torch flattens a batch into rows before `mm` and into one axis before `bmm`, and restores it after. Multiplying at the
rank from before makes those reshapes cancel, so that a product stands next to its epilogue, as in an ONNX graph.
"""

import math
import string
from collections.abc import Sequence
from typing import cast

from mindrt import operators as op
from mindrt.frontends.torch.converters.elementwise import power
from mindrt.frontends.torch.registry import Number, before_reshapes, converter, operand, reshaped
from mindrt.ir import Shape, Value, ValueType, dims


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = op.matmul(x, op.matrix_transpose(weight))
    return product if bias is None else op.add(product, bias)


def _unflattened(x: Value, kept: int) -> Value:
    """`x` from before it was reshaped, if that left its last `kept` axes alone."""
    earlier = before_reshapes(x)
    return earlier if earlier.rank > x.rank and earlier.shape[-kept:] == x.shape[-kept:] else x


def _unexpanded(x: Value) -> Value:
    """`x` from before its batch was broadcast."""
    if x.producer and x.producer.operator is op.broadcast_to and x.producer.inputs[0].shape[-2:] == x.shape[-2:]:
        return x.producer.inputs[0]
    return x


@converter("mm")
def product(out: ValueType, a: Value, b: Value, *dtype: object) -> Value:
    return op.matmul(op.cast(_unflattened(a, 1), out.dtype), op.cast(b, out.dtype))


@converter("bmm")
def batched_product(out: ValueType, a: Value, b: Value, *dtype: object) -> Value:
    left, right = _unflattened(op.cast(a, out.dtype), 2), _unflattened(op.cast(b, out.dtype), 2)
    batch: Shape = max(left.shape[:-2], right.shape[:-2], key=len)
    left, right = (_unexpanded(reshaped(x, (*batch, *x.shape[-2:]))) for x in (left, right))
    return op.broadcast_to(op.matmul(left, right), shape=(*batch, *out.shape[-2:]))


def _accumulated(out: ValueType, base: Value, total: Value, beta: Number, alpha: Number) -> Value:
    """`beta * base + alpha * total`, where `total` may still have its unflattened shape."""
    if alpha != 1:
        total = op.multiply(total, operand(alpha, total.dtype))
    if beta == 0:
        return total
    base = op.cast(base, total.dtype)
    if dims.product(base.shape[:-1]) != 1:
        total = reshaped(total, out.shape)
    return op.add(total, base if beta == 1 else op.multiply(base, operand(beta, base.dtype)))


@converter("addmm")
def add_product(out: ValueType, base: Value, a: Value, b: Value, *dtype: object, beta: Number, alpha: Number) -> Value:
    return _accumulated(out, base, product(out, a, b), beta, alpha)


@converter("baddbmm")
def add_batched_product(
    out: ValueType, base: Value, a: Value, b: Value, *dtype: object, beta: Number, alpha: Number
) -> Value:
    return _accumulated(out, base, batched_product(out, a, b), beta, alpha)


@converter("addbmm")
def add_products(out: ValueType, base: Value, a: Value, b: Value, *, beta: Number, alpha: Number) -> Value:
    return _accumulated(out, base, op.reduce_sum(op.matmul(op.widened(a), op.widened(b)), axes=(0,)), beta, alpha)


@converter("addmv")
def add_vector_product(out: ValueType, base: Value, a: Value, b: Value, *, beta: Number, alpha: Number) -> Value:
    return _accumulated(out, base, op.dot(a, b), beta, alpha)


converter("mv", "dot", "vdot")(lambda out, a, b: op.dot(a, b))
converter("_int_mm")(product)


@converter("_trilinear")
def triple_product(out: ValueType, a: Value, b: Value, c: Value, *axes: Sequence[int] | int) -> Value:
    """What `bilinear` and its gradients come to. `axes` are those that each factor lacks, and those to sum over."""
    *missing, summed = cast("list[Sequence[int]]", axes[:4])
    letters = string.ascii_lowercase[: a.rank + len(missing[0])]
    *factors, result = (
        "".join(it for axis, it in enumerate(letters) if axis not in gone) for gone in (*missing, summed)
    )
    return op.einsum(f"{','.join(factors)}->{result}", a, b, c)


@converter("_cdist_forward")
def distances(out: ValueType, a: Value, b: Value, order: float, mode: object) -> Value:
    gaps = op.absolute(op.subtract(op.expand_dims(a, -2), op.expand_dims(b, -3)))
    last = (gaps.rank - 1,)
    if order == math.inf:
        return op.relu(op.reduce_max(gaps, axes=last))
    if order == 0:
        return op.reduce_sum(op.sign(gaps), axes=last)
    return power(out, op.reduce_sum(power(out, gaps, order), axes=last), 1 / order)
