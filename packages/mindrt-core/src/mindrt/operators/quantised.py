"""Quantised numbers, which stand for `(integer - zero) * scale`, and the products that work on them directly."""

from collections.abc import Sequence

import numpy as np

from mindrt.ir import Dim, DType, Fusion, Shape, Value, ValueType, constant, dims, dtypes, operator, require
from mindrt.operators.elementwise import (
    add,
    bitwise_and,
    cast,
    divide,
    equal,
    less,
    maximum,
    minimum,
    multiply,
    negative,
    rint,
    shift_right,
    subtract,
    where,
    widened,
)
from mindrt.operators.linear import matmul
from mindrt.operators.movement import expand_dims, matrix_transpose, narrow, reshape
from mindrt.operators.reductions import reduce_max, reduce_min
from mindrt.operators.rules import broadcast_shapes, common_dtype, require_broadcasts_to, require_exact_shape
from mindrt.operators.windows import Steps, convolution

BYTES = frozenset({dtypes.INT8, dtypes.UINT8})


def saturate(x: Value, dtype: DType) -> Value:
    """Whole floats as integers of `dtype`, which stop at its limits. NaN becomes the lowest."""
    x, low = cast(x, dtypes.FLOAT64) if dtype.itemsize > 2 else widened(x), dtypes.lowest(dtype)
    return cast(minimum(where(less(low, x), x, low), dtypes.highest(dtype)), dtype)


@operator(Fusion.ELEMENTWISE)
def round_to_bytes(x: Value, zero: Value) -> ValueType:
    """float32 `x` rounded to even, plus `zero`, as the int8 or uint8 of `zero`. The operands broadcast.

    Results stop at the dtype's limits, and NaN becomes the lowest.
    """
    common_dtype(x, among={dtypes.FLOAT32})
    return ValueType(common_dtype(zero, among=BYTES), broadcast_shapes(x.shape, zero.shape))


def _round_in_floats(x: Value, zero: Value) -> Value:
    return saturate(add(rint(x), cast(zero, x.dtype)), zero.dtype)


round_to_bytes.decomposes(_round_in_floats)


def round_to_integers(x: Value, zero: Value) -> Value:
    """`round_to_bytes` for any floats and any integers."""
    x = widened(x)
    return round_to_bytes(x, zero) if x.dtype == dtypes.FLOAT32 and zero.dtype in BYTES else _round_in_floats(x, zero)


def quantize(x: Value, scale: Value, zero: Value) -> Value:
    """`x / scale` rounded to even, plus `zero`, in the dtype of `zero`. The operands broadcast."""
    return round_to_integers(divide(x, scale), zero)


def dequantize(x: Value, scale: Value, zero: Value | None = None) -> Value:
    """`(x - zero) * scale`, in the dtype of `scale`. The operands broadcast."""
    wide = dtypes.accumulator(scale.dtype)
    centred = cast(x, wide) if zero is None else subtract(cast(x, wide), cast(zero, wide))
    return cast(multiply(centred, widened(scale)), scale.dtype)


@operator(folds=False)
def dequantize_bytes(x: Value, scale: Value, zero: Value) -> ValueType:
    """`(x - zero) * scale` in float32, kept whole so that a product that reads it can find the bytes.

    `x` and `zero` are both int8 or both uint8, and `scale` is float32. `scale` and `zero` broadcast to `x`.
    """
    common_dtype(x, zero, among=BYTES)
    for parameter in (scale, zero):
        require_broadcasts_to(parameter.shape, x.shape)
    return ValueType(common_dtype(scale, among={dtypes.FLOAT32}), x.shape)


dequantize_bytes.decomposes(dequantize)


@operator()
def dynamic_quantize(x: Value) -> Sequence[ValueType]:
    """`x` as uint8, then the scale and the zero that spread the range of `x` and 0 over all 256 values.

    `x` is float32. With `low = min(x, 0)` and `high = max(x, 0)` over all of it, the scale is the float32 scalar `(high
    - low) / 255`, or 1 if they are equal. The zero is the uint8 scalar `rint(-low / scale)`. Each element becomes
    `rint(x / scale) + zero`, clipped to 0 and 255.
    """
    common_dtype(x, among={dtypes.FLOAT32})
    return ValueType(dtypes.UINT8, x.shape), ValueType(x.dtype, ()), ValueType(dtypes.UINT8, ())


@dynamic_quantize.decomposes
def _(x: Value) -> Sequence[Value]:
    axes = tuple(range(x.rank))
    # Row by row first: threads can share that, and it can join a normalisation that produces `x`.
    low = minimum(reshape(reduce_min(reduce_min(x, axes=axes[-1:]), axes=axes), shape=()), 0)
    high = maximum(reshape(reduce_max(reduce_max(x, axes=axes[-1:]), axes=axes), shape=()), 0)
    scale = where(equal(low, high), 1, divide(subtract(high, low), 255))
    zero = saturate(rint(negative(divide(low, scale))), dtypes.UINT8)
    return quantize(x, scale, zero), scale, zero


def _as_int32(x: Value, zero: Value, zero_shape: Shape) -> Value:
    """For a type rule: what stands for `x - zero`."""
    common_dtype(x, zero, among=BYTES)
    require_broadcasts_to(zero.shape, zero_shape)
    return Value(ValueType(dtypes.INT32, x.shape))


def _centred(x: Value, zero: Value) -> Value:
    return subtract(cast(x, dtypes.INT32), cast(zero, dtypes.INT32))


@operator(Fusion.ANCHOR, folds=False)
def integer_matmul(a: Value, b: Value, a_zero: Value, b_zero: Value) -> ValueType | Sequence[ValueType | None]:
    """`matmul(a - a_zero, b - b_zero)` in int32, exactly. Each side is int8 or uint8, as is its zero.

    The zeros broadcast: there is at most one for each row of `a`, and one for each column of `b`.
    """
    return matmul.type_rule(
        _as_int32(a, a_zero, (*a.shape[:-1], 1)), _as_int32(b, b_zero, (*b.shape[:-2], 1, *b.shape[-1:]))
    )


@integer_matmul.decomposes
def _(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    return matmul(_centred(a, a_zero), _centred(b, b_zero))


@operator(Fusion.ANCHOR, folds=False)
def integer_convolution(
    x: Value,
    weight: Value,
    x_zero: Value,
    weight_zero: Value,
    *,
    strides: Steps,
    dilations: Steps,
    before: Shape,
    after: Shape,
    groups: int = 1,
) -> ValueType | Sequence[ValueType | None]:
    """`convolution(x - x_zero, weight - weight_zero)` in int32, exactly.

    `x_zero` is a scalar, and `weight_zero` broadcasts with at most one for each filter.

    Each side is int8 or uint8, as is its zero. Padding stands for `x_zero`, so it adds nothing.
    """
    for_each_filter = (*weight.shape[:1], *[1] * (weight.rank - 1))
    operands = _as_int32(x, x_zero, ()), _as_int32(weight, weight_zero, for_each_filter)
    return convolution.type_rule(
        *operands, strides=strides, dilations=dilations, before=before, after=after, groups=groups
    )


@integer_convolution.decomposes
def _(x: Value, weight: Value, x_zero: Value, weight_zero: Value, **geometry: object) -> Value:
    return convolution(_centred(x, x_zero), _centred(weight, weight_zero), **geometry)


def unpack_bits(packed: Value, bits: int, count: Dim) -> Value:
    """The first `count` numbers of `bits` bits in each row of bytes. A byte's low bits come first."""
    shifts = constant(np.arange(0, 8, bits), dtypes.UINT8)
    numbers = bitwise_and(shift_right(expand_dims(packed, -1), shifts), 2**bits - 1)
    rows = reshape(numbers, shape=(*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
    require(dims.less_equal(count, rows.shape[-1]), "the rows of {} do not hold {} numbers", packed.type, count)
    return narrow(rows, rows.rank - 1, 0, count)


def _require_blocks(packed: Value, scales: Value, zeros: Value | None, bits: int, depth: Dim) -> None:
    require(bits in (2, 4, 8), "the weights must have 2, 4 or 8 bits, not {}", bits)
    facts = ("the {}-bit blocks {} do not hold rows of {} numbers", bits, packed.type, depth)
    require(packed.rank == 3 and packed.dtype == dtypes.UINT8, *facts)
    require(dims.less_equal(depth, packed.shape[1] * packed.shape[2] * (8 // bits)), *facts)
    for part in filter(None, (scales, zeros)):
        require_exact_shape(part, packed.shape[:2], "the scales and zeros")
        common_dtype(scales, part, among=dtypes.FLOATS)


@operator(folds=False)
def dequantize_blocks(packed: Value, scales: Value, zeros: Value | None = None, *, bits: int, depth: Dim) -> ValueType:
    """The weights of `block_matmul` as floats [columns, depth], kept whole so that a product can find the blocks."""
    _require_blocks(packed, scales, zeros, bits, depth)
    return ValueType(scales.dtype, (packed.shape[0], depth))


@dequantize_blocks.decomposes
def _from_blocks(packed: Value, scales: Value, zeros: Value | None = None, *, bits: int, depth: Dim) -> Value:
    columns, blocks, block_bytes = packed.shape
    block = block_bytes * (8 // bits)
    zero = constant(2 ** (bits - 1)) if zeros is None else expand_dims(zeros, 2)
    weights = dequantize(unpack_bits(packed, bits, block), expand_dims(scales, 2), zero)
    return narrow(reshape(weights, shape=(columns, blocks * block)), 1, 0, depth)


@operator(Fusion.ANCHOR, folds=False)
def block_matmul(a: Value, packed: Value, scales: Value, zeros: Value | None = None, *, bits: int) -> ValueType:
    """`a` times a matrix each of whose columns is quantised in blocks, to unsigned numbers of 2, 4 or 8 bits.

    `packed` is uint8 [columns, blocks, bytes], as `unpack_bits` reads it, and its last block may reach past the depth
    of `a`. `scales` and `zeros` are [columns, blocks], in the dtype of `a`. The default zero is `2 ** (bits - 1)`.

    A weight is `(number - zero) * scale`, and a byte's low bits come first. `a` is [..., rows, depth], of floats, and
    the result is [..., rows, columns].
    """
    require(a.rank >= 2, "cannot multiply {} by the {}-bit blocks {}", a.type, bits, packed.type)
    _require_blocks(packed, scales, zeros, bits, a.shape[-1])
    return ValueType(common_dtype(a, scales), (*a.shape[:-1], packed.shape[0]))


@block_matmul.decomposes
def _(a: Value, packed: Value, scales: Value, zeros: Value | None = None, *, bits: int) -> Value:
    return matmul(a, matrix_transpose(_from_blocks(packed, scales, zeros, bits=bits, depth=a.shape[-1])))


@operator(Fusion.ANCHOR, folds=False)
def rounded_block_matmul(a: Value, packed: Value, scales: Value, zeros: Value | None = None, *, bits: int) -> ValueType:
    """`block_matmul`, for which a kernel may round each block of a row of `a` to int8, with a scale of its own."""
    return block_matmul.type_rule(a, packed, scales, zeros, bits=bits)  # type: ignore[return-value]  # it has one result


rounded_block_matmul.decomposes(block_matmul)
