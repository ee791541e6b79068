"""Elements of fewer than 8 bits as files hold them: one after the other, with a byte's low bits first."""

import math

import numpy as np

from mindrt.ir import Array, DType, dtypes


def byte_count(dtype: DType, shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) * dtypes.bit_width(dtype) // 8)


def is_packed(dtype: DType) -> bool:
    return dtypes.bit_width(dtype) < 8


def unpack(data: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    """The tensor whose bytes in a file are `data`."""
    bits, count = dtypes.bit_width(dtype), math.prod(shape)
    if bits >= 8:
        return data.view(dtype).reshape(shape)
    if 8 % bits:
        singly = np.unpackbits(data, count=count * bits, bitorder="little").reshape(count, bits)
        return np.packbits(singly, axis=1, bitorder="little").view(dtype).reshape(shape)
    codes = np.stack([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis=-1)
    return codes.reshape(-1)[:count].view(dtype).reshape(shape)


def pack(codes: Array, bits: int) -> Array:
    """The bytes of a vector of uint8 `codes`, of which only the low `bits` bits count."""
    if 8 % bits:
        return np.packbits(np.unpackbits(codes[:, None], axis=1, count=bits, bitorder="little"), bitorder="little")
    together = 8 // bits
    packed = np.zeros(-(-codes.size // together), np.uint8)
    for place in range(together):
        part = codes[place::together]
        packed[: part.size] |= (part & (2**bits - 1)) << (place * bits)
    return packed
