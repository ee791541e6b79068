"""Cases for products, attention, convolution and pooling, on floats and on quantised numbers."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Unpack

import numpy as np

from mindrt import operators as op
from mindrt.ir import Array, Sizes, dtypes
from mindrt.ir.dtypes import BOOL, FLOAT32, FLOATS, INT8, INT32, INT64, UINT8
from mindrt.testing.cases import Case, Draw, Sample, sample
from mindrt.testing.table.reductions import log_softmax

Integers = tuple[int, ...]


def _products(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(7, 9), draw(9, 19))
    yield sample(draw(3, 0), draw(0, 2))
    yield sample(draw(2, 1, 3, 5), draw(4, 5, 6))
    yield sample(draw(2, 13, 20), draw(20, 35)).fixed(1)
    yield sample(draw.of(np.ones((1, 4096))), draw.of(np.ones((4096, 1))))
    yield sample(draw(3, 4), draw(5, 6)).refused("cannot multiply")


def _attentions(draw: Draw) -> Iterator[Sample]:
    operands = draw(2, 4, 5, 16), draw(2, 2, 19, 16), draw(2, 2, 19, 8)
    usual = {"scale": 0.25, "causal_offset": None, "zero_masked_rows": False}
    yield sample(*operands, **usual)
    yield sample(*operands, draw(2, 1, 1, 19), **usual).fixed()
    yield sample(*operands, **{**usual, "causal_offset": 14}).fixed()
    for zeros in (False, True):
        # The first query sees no key.
        yield sample(*operands, Draw(BOOL)(5, 19), scale=0.25, causal_offset=-1, zero_masked_rows=zeros).fixed()


def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *,
    scale: float,
    causal_offset: int | None,
    zero_masked_rows: bool,
) -> object:
    key, value = (x.repeat(query.shape[1] // max(x.shape[1], 1), axis=1) for x in (key, value))
    scores = np.einsum("bhqd,bhkd->bhqk", query, key) * scale
    if mask is not None:
        scores += np.where(mask, 0, -np.inf) if mask.dtype == BOOL else mask
    if causal_offset is not None:
        scores += np.where(np.tri(scores.shape[2], scores.shape[3], causal_offset), 0, -np.inf)
    weights = np.exp(log_softmax(scores, axes=(3,)))
    return (np.nan_to_num(weights) if zero_masked_rows else weights) @ value


def _banded_attentions(draw: Draw) -> Iterator[Sample]:
    operands = draw(2, 4, 5, 16), draw(2, 2, 19, 16), draw(2, 2, 19, 8)
    usual = {"scale": 0.25, "causal_offset": None, "zero_masked_rows": True}
    starts = np.array([[-(2**40)], [0], [3], [9], [19]], np.int64)
    ends = np.array([7, 2**40], np.int64).reshape(2, 1, 1, 1)
    yield sample(*operands, draw(2, 1, 1, 19), draw(19), starts, ends, **usual).fixed()
    yield sample(*operands, Draw(BOOL)(4, 1, 19), np.array(False), starts, ends, **usual).fixed()
    yield sample(*operands, draw(19), draw(), starts, ends, **{**usual, "causal_offset": 10}).fixed()


def _banded_attention(*inputs: Array, scale: float, causal_offset: int | None, zero_masked_rows: bool) -> object:
    query, key, value, inside, outside, starts, ends = inputs
    positions = np.arange(key.shape[2])
    mask = np.where((starts <= positions) & (positions < ends), inside, outside)
    return _attention(
        query, key, value, mask, scale=scale, causal_offset=causal_offset, zero_masked_rows=zero_masked_rows
    )


def _packed_attentions(draw: Draw) -> Iterator[Sample]:
    # A constant, since the rules shuffle the feeds, and bounds have to rise.
    starts = np.array([0, 19, 19, 21, 26], np.int64)
    keys = draw(1, 2, 26, 16), draw(1, 2, 26, 8), starts
    usual = {"length": 19, "packs_queries": True, "scale": 0.25, "causal_offset": None, "zero_masked_rows": True}
    band = np.arange(-2, 17).reshape(19, 1), np.arange(1, 20).reshape(19, 1)
    yield sample(draw(1, 4, 26, 16), *keys, draw(4, 1, 1, 19), **usual).fixed(3)
    yield sample(draw(1, 4, 26, 16), *keys, **{**usual, "causal_offset": 0}).fixed(3)
    yield sample(draw(1, 4, 26, 16), *keys, Draw(BOOL)(4, 1, 1, 19), np.array(False), *band, **usual).fixed(3)
    yield sample(draw(4, 4, 3, 16), *keys, draw(4, 4, 3, 19), **{**usual, "packs_queries": False}).fixed(3)


def _packed_attention(
    *inputs: Array, length: int, packs_queries: bool, scale: float, causal_offset: int | None, zero_masked_rows: bool
) -> object:
    query, key, value, starts, *masks = inputs
    result = np.zeros((*query.shape[:3], value.shape[3]))
    full = (len(starts) - 1, query.shape[1], length if packs_queries else query.shape[2], length)
    for sentence, (first, last) in enumerate(pairwise(starts)):
        keys = np.s_[:, :, first:last]
        rows = keys if packs_queries else np.s_[sentence : sentence + 1]
        own = [np.broadcast_to(it, full)[sentence, :, : query[rows].shape[2], : last - first] for it in masks]
        if first < last:
            result[rows] = (_banded_attention if len(own) == 4 else _attention)(
                query[rows],
                key[keys],
                value[keys],
                *own,
                scale=scale,
                causal_offset=causal_offset,
                zero_masked_rows=zero_masked_rows,
            )
    return result


_LINE = op.Geometry(strides=(2,), dilations=(1,), before=(1,), after=(2,))
_SAME = op.Geometry(strides=(1, 1), dilations=(1, 1), before=(1, 1), after=(1, 1))
_UNEVEN = op.Geometry(strides=(2, 1), dilations=(1, 2), before=(0, 2), after=(1, 0))
_VOLUME = op.Geometry(strides=(1, 2, 1), dilations=(1, 1, 1), before=(0, 0, 1), after=(0, 1, 0))


def _taps(window: Integers, counts: Integers, space: Integers, geometry: op.Geometry) -> Iterator[tuple[Integers, ...]]:
    """Each (position of a window, tap, place in `space` under that tap), leaving out the padding."""
    for position in np.ndindex(counts):
        for tap in np.ndindex(window):
            place = np.multiply(position, geometry["strides"]) + np.multiply(tap, geometry["dilations"])
            place -= Sizes().of(geometry["before"])
            if ((place >= 0) & (place < space)).all():
                yield position, tap, tuple(place)


def _at(x: Array, place: Integers) -> Array:
    """The matrix at one place of the spatial axes, as a view."""
    return np.asarray(np.moveaxis(x, (0, 1), (-2, -1))[place])


def _growth(window: Integers, geometry: op.Geometry) -> Array:
    """What the padding adds to each axis, less the span of the window."""
    padding = np.add(Sizes().of(geometry["before"]), Sizes().of(geometry["after"]))
    return np.asarray(padding - np.subtract(window, 1) * geometry["dilations"] - 1)


def _counts(x: Array, window: Integers, geometry: op.Geometry) -> Integers:
    return tuple((x.shape[2:] + _growth(window, geometry)) // geometry["strides"] + 1)


def _ungrouped(weight: Array, groups: int) -> Array:
    """The weight with zeros between the channels of different groups."""
    own = np.arange(len(weight))[:, None] // (len(weight) // groups) == np.arange(groups).repeat(weight.shape[1])
    return np.asarray(np.concatenate([weight] * groups, axis=1) * own.reshape(*own.shape, *[1] * (weight.ndim - 2)))


def _convolutions(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(2, 3, 9), draw(5, 3, 4), **_LINE, groups=1)
    yield sample(draw(1, 3, 6, 7), draw(18, 3, 3, 3), **_SAME, groups=1).fixed(1)
    yield sample(draw(2, 4, 5, 6), draw(6, 2, 2, 3), **_UNEVEN, groups=2).fixed(1)
    yield sample(draw(1, 9, 4, 5), draw(9, 1, 3, 3), **_SAME, groups=9).fixed(1)
    yield sample(draw(1, 2, 3, 4, 3), draw(3, 2, 2, 2, 2), **_VOLUME, groups=1).fixed()
    yield sample(draw(2, 3, 9), draw(5, 2, 4), **_LINE, groups=1).refused("does not fit")


def _convolution(x: Array, weight: Array, *, groups: int, **geometry: Unpack[op.Geometry]) -> Array:
    weight, counts = _ungrouped(weight, groups), _counts(x, weight.shape[2:], geometry)
    result = np.zeros((len(x), len(weight), *counts), x.dtype)
    for position, tap, place in _taps(weight.shape[2:], counts, x.shape[2:], geometry):
        _at(result, position)[:] += _at(x, place) @ _at(weight, tap).T
    return result


def _transposed_convolutions(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(2, 3, 6), draw(3, 5, 4), **_LINE, groups=1)
    yield sample(draw(1, 3, 6), draw(3, 18, 4), **{**_LINE, "before": (-1,), "after": (-2,)}, groups=1).fixed(1)
    yield sample(draw(2, 4, 3, 5), draw(4, 3, 2, 3), **_UNEVEN, groups=2).fixed(1)


def _transposed_convolution(x: Array, weight: Array, *, groups: int, **geometry: Unpack[op.Geometry]) -> Array:
    weight, window = _ungrouped(weight, groups), weight.shape[2:]
    space = tuple(np.subtract(x.shape[2:], 1) * geometry["strides"] - _growth(window, geometry))
    result = np.zeros((len(x), weight.shape[1], *space))
    for position, tap, place in _taps(window, x.shape[2:], space, geometry):
        _at(result, place)[:] += _at(x, position) @ _at(weight, tap)
    return result


def _pools(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(2, 3, 9), window=(4,), **_LINE)
    yield sample(draw(2, 9, 5, 7), window=(2, 3), **_UNEVEN).fixed()
    yield sample(draw(1, 2, 3, 4, 3), window=(3, 2, 2), **_VOLUME)
    if draw.dtype in FLOATS:
        yield sample(draw.of([[[-1, -2, -3, -4, np.nan, -5]]]), window=(4,), **_LINE)


def _pool(combine: np.ufunc, identity: float, x: Array, window: Integers, **geometry: Unpack[op.Geometry]) -> Array:
    result = np.full((*x.shape[:2], *_counts(x, window, geometry)), identity, x.dtype)
    for position, _, place in _taps(window, result.shape[2:], x.shape[2:], geometry):
        _at(result, position)[:] = combine(_at(result, position), _at(x, place))
    return result


def _bytes(draw: Draw, dtype: dtypes.DType, *shape: int) -> Array:
    return draw.integers(int(dtypes.lowest(dtype)), int(dtypes.highest(dtype)) + 1, *shape, dtype=dtype)


def _integer_products(draw: Draw) -> Iterator[Sample]:
    own = draw.dtype
    for other in (INT8, UINT8):
        shapes = (own, 2, 7, 37), (other, 37, 19), (own,), (other, 19)
        yield sample(*(_bytes(draw, *shape) for shape in shapes)).fixed(1, 3)
        # Pairs of these products overflow 16 bits.
        largest = np.full((1, 70), dtypes.highest(own), own), np.full((70, 2), dtypes.highest(other), other)
        yield sample(*largest, np.zeros((), own), np.zeros((), other)).fixed(1, 3)
    yield sample(*(_bytes(draw, own, *shape) for shape in ((3, 5), (5, 4), (3, 1), ())))


def _integer_convolutions(draw: Draw) -> Iterator[Sample]:
    pointwise = op.Geometry(strides=(1, 1), dilations=(1, 1), before=(0, 0), after=(0, 0))
    for weight, geometry in (
        ((6, 4, 2, 3), _UNEVEN),
        ((6, 4, 1, 1), pointwise),
        ((6, 2, 2, 3), _UNEVEN),
        ((4, 1, 3, 3), _SAME),
    ):
        shapes = (draw.dtype, 2, 4, 5, 6), (INT8, *weight), (draw.dtype,), (INT8, weight[0], 1, 1, 1)
        yield sample(*(_bytes(draw, *shape) for shape in shapes), **geometry, groups=4 // weight[1]).fixed(1, 3)


def _block_products(draw: Draw) -> Iterator[Sample]:
    for bits in (2, 4, 8):
        operands = draw(2, 3, 50), _bytes(draw, UINT8, 19, 2, 4 * bits), draw.of(draw(19, 2) / 2 ** (bits + 2))
        yield sample(*operands, bits=bits).fixed(1, 2)
        yield sample(*operands, draw.of(draw.integers(0, 2**bits, 19, 2)), bits=bits).fixed(1, 2, 3)


def _roundable_block_products(draw: Draw) -> Iterator[Sample]:
    """Each block of a row is bytes already, so the result is the same whether or not a kernel rounds it."""
    for bits in (2, 4, 8):
        rows = draw.integers(-127, 128, 2, 5, 50)
        rows[..., ::32] = 127
        weights = _bytes(draw, UINT8, 19, 2, 4 * bits), draw.of(draw(19, 2) / 2 ** (bits + 2))
        yield sample(draw.of(rows / 64), *weights, bits=bits).fixed(1, 2)
        yield sample(draw.of(rows / 64), *weights, draw.of(draw.integers(0, 2**bits, 19, 2)), bits=bits).fixed(1, 2, 3)


def _blocks(draw: Draw) -> Iterator[Sample]:
    for product in _block_products(draw):
        yield sample(*product.inputs[1:], depth=50, **product.attributes)


def _block_product(a: Array, packed: Array, scales: Array, zeros: Array | None = None, *, bits: int) -> object:
    return a @ _block_weights(packed, scales, zeros, bits=bits, depth=a.shape[-1]).T


def _block_weights(packed: Array, scales: Array, zeros: Array | None = None, *, bits: int, depth: int) -> Array:
    digits = np.unpackbits(packed, axis=-1, bitorder="little").reshape(*scales.shape, -1, bits)
    centred = digits @ 2 ** np.arange(bits) - (2 ** (bits - 1) if zeros is None else zeros[..., None])
    return np.reshape(centred * scales[..., None], (len(packed), -1))[:, :depth]


def _scaled_bytes(draw: Draw) -> Iterator[Sample]:
    for shape in ((), (3, 1)):
        scale = np.full(shape, 0.3, FLOAT32)
        yield sample(_bytes(draw, draw.dtype, 2, 3, 37), scale, _bytes(draw, draw.dtype, *shape))


def _numbers_to_round(draw: Draw) -> Iterator[Sample]:
    """Quarters have ties, and reach past both limits."""
    x = (draw.integers(-1200, 1200, 3, 150) / 4).astype(FLOAT32)
    x[:, 3:8] = np.nan, np.inf, -np.inf, 3e9, -3e9
    for shape in ((), (3, 1), (150,)):
        yield sample(x, _bytes(draw, draw.dtype, *shape))


def _rounded_to_bytes(x: Array, zero: Array) -> object:
    limits = np.iinfo(zero.dtype)
    return np.fmin(np.fmax(np.rint(x) + zero, limits.min), limits.max)


def _dynamic_quantisation(x: Array) -> tuple[object, ...]:
    """In float32, since a rounding there can move a result by a whole step."""
    x = x.astype(FLOAT32)
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / np.float32(255) or np.float32(1)
    zero = np.rint(-low / scale)
    return np.clip(np.rint(x / scale) + zero, 0, 255), scale, zero


CASES = (
    Case(op.matmul, FLOATS | {INT32, INT64}, _products, np.matmul),
    Case(op.attention, FLOATS, _attentions, _attention),
    Case(op.banded_attention, FLOATS, _banded_attentions, _banded_attention),
    Case(op.packed_attention, FLOATS, _packed_attentions, _packed_attention),
    Case(op.convolution, FLOATS | {INT32}, _convolutions, _convolution),
    Case(op.transposed_convolution, FLOATS, _transposed_convolutions, _transposed_convolution),
    Case(
        op.max_pool,
        FLOATS | {INT8, UINT8},
        _pools,
        lambda x, **geometry: _pool(np.maximum, dtypes.lowest(x.dtype), x, **geometry),
        exact=True,
    ),
    Case(op.sum_pool, FLOATS, _pools, lambda x, **geometry: _pool(np.add, 0, x, **geometry)),
    Case(
        op.integer_matmul,
        {INT8, UINT8},
        _integer_products,
        lambda a, b, a_zero, b_zero: (a.astype(int) - a_zero) @ (b.astype(int) - b_zero),
    ),
    Case(
        op.integer_convolution,
        {INT8, UINT8},
        _integer_convolutions,
        lambda x, weight, x_zero, zero, **rest: _convolution(x.astype(int) - x_zero, weight.astype(int) - zero, **rest),
    ),
    Case(op.dequantize_bytes, {INT8, UINT8}, _scaled_bytes, lambda x, scale, zero: (x.astype(INT32) - zero) * scale),
    Case(op.round_to_bytes, {INT8, UINT8}, _numbers_to_round, _rounded_to_bytes, exact=True),
    Case(op.block_matmul, FLOATS, _block_products, _block_product),
    Case(op.dequantize_blocks, FLOATS, _blocks, _block_weights),
    Case(op.rounded_block_matmul, FLOATS, _roundable_block_products, _block_product),
    Case(
        op.dynamic_quantize,
        {FLOAT32},
        lambda draw: [sample(draw(3, 37)), sample(np.abs(draw(2, 5))), sample(draw.of([[0, 0]]))],
        _dynamic_quantisation,
    ),
)
