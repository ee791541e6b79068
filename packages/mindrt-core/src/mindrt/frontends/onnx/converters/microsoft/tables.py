"""The converter for GatherBlockQuantized, which looks rows up in a table that is quantised in blocks."""

from typing import Literal

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.converters.blocks import packed_rows
from mindrt.frontends.onnx.converters.quantised import spread
from mindrt.frontends.onnx.ranges import Natural
from mindrt.frontends.onnx.registry import MICROSOFT, converter
from mindrt.ir import Value, constant, dims, dtypes, require, static


@converter("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: Natural = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the chosen rows are unpacked. Unlike Gather, it is defined to give zeros for an index that is out of range.

    A table of uint8 has several numbers of `bits` bits in each byte, as have its zeros.
    """
    op.common_dtype(table, *filter(None, [zeros]), among=dtypes.SMALL | {dtypes.UINT8})
    axis, along = (op.positive_axis(each, table.rank) for each in (gather_axis, quantize_axis))
    require(scales.rank == table.rank, "the scales {} do not fit {}", scales.type, table.type)
    shape, is_bytes = table.shape, table.dtype == dtypes.UINT8
    if is_bytes:
        require(axis < along == table.rank - 1, "a table of uint8 must be quantised along its last axis only")
        shape = op.with_size(shape, along, shape[along] * (8 // bits))
    require(block_size > 0 or table.dtype in dtypes.SMALL_FLOATS, "block_size must be positive for integers")
    block = block_size or max(static(shape[along], table), 1)
    blocks = op.with_size(shape, along, dims.ceil_divide(shape[along], block))

    rows = op.scalar_of(shape[axis], indices.dtype)
    exists = op.logical_and(op.less_equal(op.negative(rows), indices), op.less(indices, rows))
    indices = op.where(exists, op.where(op.less(indices, 0), op.add(indices, rows), indices), 0)

    def chosen(parameter: Value) -> Value:
        return op.take(parameter, op.divide(indices, block) if along == axis else indices, axis=axis)

    def for_each_number(parameter: Value) -> Value:
        return (
            parameter
            if along == axis
            else spread(parameter, numbers, along + (along > axis) * (indices.rank - 1), block)
        )

    if is_bytes:
        numbers = op.unpack_bits(chosen(table), bits, shape[along])
        zero = zeros and op.unpack_bits(chosen(zeros), bits, blocks[along])
    else:
        numbers = _take_small(table, indices, axis)
        zero = zeros and chosen(op.broadcast_to(op.from_small(zeros), shape=blocks))
    scale = chosen(op.broadcast_to(scales, shape=blocks))
    default = constant(2 ** (bits - 1)) if is_bytes else None
    result = op.dequantize(numbers, for_each_number(scale), for_each_number(zero) if zero else default)
    return op.where(op.expand_dims(exists, *range(axis + 1 - table.rank, 0)), result, 0)


def _take_small(table: Value, indices: Value, axis: int) -> Value:
    """`op.from_small` of a look-up. A constant table stays in bytes, which any device can hold."""
    if table.constant is None or (axis == table.rank - 1 and dtypes.bit_width(table.dtype) < 8):
        return op.from_small(op.take(table, indices, axis=axis))
    bits, width = dtypes.bit_width(table.dtype), table.constant.shape[-1]
    if 8 % bits or bits == 8:
        codes = op.take(constant(table.constant.view(np.uint8)), indices, axis=axis)
    else:
        packed = constant(packed_rows(table.constant, width + -width % (8 // bits)))
        codes = op.unpack_bits(op.take(packed, indices, axis=axis), bits, width)
    if table.dtype in dtypes.SMALL_INTEGERS:
        return op.add(op.cast(codes, dtypes.INT8), dtypes.lowest(table.dtype))
    meanings = np.arange(2**bits, dtype=np.uint8).view(table.dtype).astype(np.float32)
    return op.take(constant(meanings), op.cast(codes, dtypes.INT32), axis=0)
