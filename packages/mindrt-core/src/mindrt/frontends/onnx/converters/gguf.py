"""DequantizePacked, for GGUF's common formats.

Each decoder maps blocks of bytes, [blocks, bytes], to their float32 numbers.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mindrt import operators as op
from mindrt.errors import UnsupportedError
from mindrt.frontends.onnx.registry import Ints, converter
from mindrt.ir import DType, Value, constant, dims, dtypes, require
from mindrt.ir.scope import current

_FLOAT32 = dtypes.FLOAT32
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _half(blocks: Value, start: int) -> Value:
    low, high = (op.cast(op.narrow(blocks, 1, start + byte, 1), dtypes.UINT16) for byte in (0, 1))
    return op.cast(op.reinterpret(op.bitwise_or(low, op.shift_left(high, 8)), dtype=dtypes.FLOAT16), _FLOAT32)


def _fields(blocks: Value, start: int, size: int, bits: int, run: int) -> Value:
    """The numbers in `size` bytes. Each `run` of bytes gives all its lowest fields first, then all the next."""
    runs = op.reshape(op.narrow(blocks, 1, start, size), shape=(blocks.shape[0], size // run, 1, run))
    shifted = op.shift_right(runs, constant(np.arange(0, 8, bits)[:, None], dtypes.UINT8))
    return op.reshape(op.bitwise_and(shifted, 2**bits - 1), shape=(blocks.shape[0], size * 8 // bits))


def _signed(blocks: Value, start: int, size: int) -> Value:
    return op.cast(op.reinterpret(op.narrow(blocks, 1, start, size), dtype=dtypes.INT8), _FLOAT32)


def _joined(low: Value, high: Value) -> Value:
    return op.bitwise_or(low, op.shift_left(high, 4))


def _uniform(blocks: Value, *, bits: int, offset: bool) -> Value:
    """A scale and perhaps an offset, then perhaps the fifth bits, then the low four."""
    start = 4 if offset else 2
    numbers = _fields(blocks, start + 4 * (bits - 4), 16, 4, 16)
    if bits == 5:
        numbers = _joined(numbers, _fields(blocks, start, 4, 1, 1))
    if offset:
        return op.add(op.dequantize(numbers, _half(blocks, 0)), _half(blocks, 2))
    return op.dequantize(numbers, _half(blocks, 0), constant(2 ** (bits - 1)))


def _looked_up(table: object, numbers: Value) -> Value:
    return op.take(constant(np.asarray(table), _FLOAT32), op.cast(numbers, dtypes.INT32), axis=0)


def _microscaled(blocks: Value) -> Value:
    scales = _looked_up(2.0 ** np.arange(-128, 128), op.narrow(blocks, 1, 0, 1))
    return op.multiply(scales, _looked_up(_DOUBLED_FLOAT4, _fields(blocks, 1, 16, 4, 16)))


def _nested(blocks: Value, *, bits: int) -> Value:
    """Eight groups, each with a scale and a minimum of 6 bits, which the block's two floats scale in their turn."""
    numbers = _fields(blocks, 16 + 32 * (bits - 4), 128, 4, 32)
    if bits == 5:
        numbers = _joined(numbers, _fields(blocks, 16, 32, 1, 32))
    factors = []
    for index, low in enumerate(op.split(_fields(blocks, 12, 4, 4, 4), 1, (4, 4))):
        shared = op.narrow(blocks, 1, 4 + 4 * index, 4)
        six_bits = op.concat(op.bitwise_and(shared, 63), _joined(low, op.shift_right(shared, 6)), axis=1)
        factors.append(op.expand_dims(op.dequantize(six_bits, _half(blocks, 2 * index)), 2))
    return op.subtract(op.dequantize(op.reshape(numbers, shape=(blocks.shape[0], 8, 32)), factors[0]), factors[1])


def _two_bits(blocks: Value) -> Value:
    """Sixteen groups, each with a scale and a minimum of 4 bits."""
    numbers = op.reshape(_fields(blocks, 16, 64, 2, 32), shape=(blocks.shape[0], 16, 16))
    parts = enumerate(op.split(_fields(blocks, 0, 16, 4, 16), 1, (16, 16)))
    scales, minima = (op.expand_dims(op.dequantize(part, _half(blocks, 80 + 2 * index)), 2) for index, part in parts)
    return op.subtract(op.dequantize(numbers, scales), minima)


def _three_bits(blocks: Value) -> Value:
    numbers = op.bitwise_or(_fields(blocks, 32, 64, 2, 32), op.shift_left(_fields(blocks, 0, 32, 1, 32), 2))
    six_bits = _joined(_fields(blocks, 96, 8, 4, 8), _fields(blocks, 104, 4, 2, 4))
    scales = op.expand_dims(op.dequantize(six_bits, _half(blocks, 108), constant(32)), 2)
    return op.dequantize(op.reshape(numbers, shape=(blocks.shape[0], 16, 16)), scales, constant(4))


def _six_bits(blocks: Value) -> Value:
    numbers = _joined(_fields(blocks, 0, 128, 4, 64), _fields(blocks, 128, 64, 2, 32))
    scales = op.expand_dims(op.multiply(_half(blocks, 208), _signed(blocks, 192, 16)), 2)
    return op.dequantize(op.reshape(numbers, shape=(blocks.shape[0], 16, 16)), scales, constant(32))


class _Format(NamedTuple):
    numbers: int
    bytes: int
    decode: Callable[[Value], Value]


_FORMATS = {
    "gguf:q4_0": _Format(32, 18, partial(_uniform, bits=4, offset=False)),
    "gguf:q4_1": _Format(32, 20, partial(_uniform, bits=4, offset=True)),
    "gguf:q5_0": _Format(32, 22, partial(_uniform, bits=5, offset=False)),
    "gguf:q5_1": _Format(32, 24, partial(_uniform, bits=5, offset=True)),
    "gguf:q8_0": _Format(32, 34, lambda b: op.multiply(_half(b, 0), _signed(b, 2, 32))),
    "gguf:q8_1": _Format(32, 36, lambda b: op.multiply(_half(b, 0), _signed(b, 4, 32))),
    "gguf:iq4_nl": _Format(
        32, 18, lambda b: op.multiply(_half(b, 0), _looked_up(_NONLINEAR, _fields(b, 2, 16, 4, 16)))
    ),
    "gguf:mxfp4": _Format(32, 17, _microscaled),
    "gguf:q2_k": _Format(256, 84, _two_bits),
    "gguf:q3_k": _Format(256, 110, _three_bits),
    "gguf:q4_k": _Format(256, 144, partial(_nested, bits=4)),
    "gguf:q5_k": _Format(256, 176, partial(_nested, bits=5)),
    "gguf:q6_k": _Format(256, 210, _six_bits),
}


@converter("DequantizePacked", since=29)
def dequantize_packed(x: Value, *, format: str, shape: Ints, output_dtype: DType = _FLOAT32) -> Value:
    if format not in _FORMATS:
        raise UnsupportedError(
            f"{current().place}: mindrt cannot read the format {format!r}, only {', '.join(_FORMATS)}."
        )
    numbers, size, decode = _FORMATS[format]
    op.require_shape(shape)
    op.common_dtype(x, among={dtypes.UINT8})
    require(len(shape) > 0 and shape[-1] % numbers == 0, "the rows of {} are not whole blocks of {}", shape, numbers)
    count = dims.product(shape) // numbers
    op.require_exact_shape(x, (count * size,), "the packed bytes")
    return op.cast(op.reshape(decode(op.reshape(x, shape=(count, size))), shape=shape), output_dtype)
