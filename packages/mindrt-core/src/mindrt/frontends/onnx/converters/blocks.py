"""Weights that are quantised in blocks, or to fewer than 8 bits, in the packed form that `op.block_matmul` reads."""

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.bits import pack
from mindrt.ir import Array, Value, constant, dtypes

_BLOCK_OF_A_ROW = 128
"""Where a whole row has one scale. Repeating it for each such block adds a sixteenth to 4-bit weights."""
_WORD_BITS = 32
"""Kernels read blocks by the word."""


def as_blocks(x: Value, scale: Value, zero: Value | None, axis: int, block_size: int) -> Value | None:
    """DequantizeLinear of a constant matrix of integers as `op.dequantize_blocks`, or None if it has no such form."""
    parameters = [op.from_small(each) for each in (scale, zero) if each]
    is_small = x.dtype in dtypes.SMALL_INTEGERS or (x.dtype in op.BYTES and block_size > 0)
    if not is_small or x.constant is None or x.rank != 2 or 0 in x.shape:
        return None
    if any(each.constant is None or each.type.size != scale.type.size for each in parameters):
        return None
    bits = dtypes.bit_width(x.dtype)
    if scale.type.size == 1:
        along, block_size = 0, 0
    else:
        along = op.positive_axis(axis, 2) if block_size else 1 - op.positive_axis(axis, 2)
    codes = x.constant.T if along == 0 else x.constant
    columns, depth = codes.shape
    block = block_size or min(_BLOCK_OF_A_ROW, depth + -depth % _WORD_BITS)
    if block * bits % _WORD_BITS or block >= 2 * max(depth, _WORD_BITS):
        return None
    blocks = -(-depth // block)
    if scale.shape not in ([op.with_size(x.shape, along, blocks)] if block_size else [(), (1,), (columns,)]):
        return None

    def for_each_block(parameter: Value) -> Value:
        if not block_size:
            return op.broadcast_to(op.reshape(parameter, shape=(parameter.type.size, 1)), shape=(columns, blocks))
        given = op.reshape(parameter, shape=scale.shape)
        return op.matrix_transpose(given) if along == 0 else given

    offset = -int(dtypes.lowest(x.dtype))
    zeros = None
    if zero is None or not np.any(parameters[1].constant):
        zeros = None if offset else op.full((columns, blocks), 0, scale.dtype)
    else:
        zeros = for_each_block(op.add(op.cast(parameters[1], scale.dtype), offset))
    packed = constant(packed_rows(codes, blocks * block).reshape(columns, blocks, -1))
    weights = op.dequantize_blocks(packed, for_each_block(scale), zeros, bits=bits, depth=depth)
    return op.matrix_transpose(weights) if along == 0 else weights


def packed_rows(numbers: Array, width: int) -> Array:
    """Bytes with the bits of `numbers`, whose last axis is filled up to `width`. Signed integers are made unsigned."""
    bits = dtypes.bit_width(numbers.dtype)
    codes = np.zeros((*numbers.shape[:-1], width), np.uint8)
    is_signed = numbers.dtype not in dtypes.SMALL_FLOATS and dtypes.lowest(numbers.dtype) < 0
    # Turning the sign bit over adds half of the range.
    np.bitwise_xor(numbers.view(np.uint8), is_signed << (bits - 1), out=codes[..., : numbers.shape[-1]])
    return pack(codes.reshape(-1), bits).reshape(*numbers.shape[:-1], width * bits // 8)
