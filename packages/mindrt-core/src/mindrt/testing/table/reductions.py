"""Cases for the operators that combine, order or normalise the elements along axes."""

from collections.abc import Iterator

import numpy as np

from mindrt import operators as op
from mindrt.ir import Array, dtypes
from mindrt.ir.dtypes import ALL, FLOATS, NUMBERS
from mindrt.testing.cases import Case, Draw, Reference, Sample, sample

Axes = tuple[int, ...]


def _rows(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(3, 37), axes=(1,))
    yield sample(draw(3, 4, 5), axes=(0, 2))
    yield sample(draw(9, 19), axes=(0,)).fixed()
    if draw.dtype in FLOATS:
        yield sample(draw.of([[1, np.nan, 2], [1, -np.inf, 2], [-900, -901, -902]]), axes=(1,))


def _reducible(draw: Draw) -> Iterator[Sample]:
    yield from _rows(draw)
    yield sample(draw(2, 0), axes=(1,))
    # A sum that is kept in 16 bits stops growing long before this.
    yield sample(draw.of(np.ones((1, 4096))), axes=(1,))


def _reduced(function: np.ufunc) -> Reference:
    return lambda x, *, axes: function.reduce(x, axes, keepdims=True)


def _mean(x: Array, *, axes: Axes) -> Array:
    mean: Array = x.astype(np.float64).sum(axes, keepdims=True) / np.prod([x.shape[axis] for axis in axes])
    if x.dtype not in FLOATS and np.isnan(mean).any():
        raise ValueError("no integer is the mean of nothing")
    return mean if x.dtype in FLOATS else np.trunc(mean)


def _lines(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(3, 19), axis=1)
    yield sample(draw(5, 4), axis=0)
    yield sample(draw.of([[1, 0, 1, 0]]), axis=1)
    if draw.dtype in FLOATS:
        yield sample(draw.of([[1, np.nan, 2, np.nan], [-np.inf] * 4]), axis=1)


def _orders(draw: Draw) -> Iterator[Sample]:
    for descending in (False, True):
        for line in (*_lines(draw), sample(np.tile(draw.edges(), (1, 2)), axis=1)):
            yield sample(*line.inputs, **line.attributes, descending=descending)


def _sorted(x: Array, *, axis: int, descending: bool) -> tuple[Array, Array]:
    lines = np.moveaxis(x, axis, -1)
    order = np.empty(lines.shape, np.int64)
    for index in np.ndindex(lines.shape[:-1]):
        keys = [(True, 0) if element != element else (False, element) for element in lines[index].tolist()]
        order[index] = sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)
    order = np.moveaxis(order, -1, axis)
    return np.take_along_axis(x, order, axis), order


def _tops(draw: Draw) -> Iterator[Sample]:
    for order in _orders(draw):
        if not order.error:
            yield sample(*order.inputs, **order.attributes, count=min(2, *order.inputs[0].shape))
    for descending in (False, True):
        yield sample(draw(100, 2), axis=0, count=5, descending=descending)
    yield sample(draw(3), axis=0, count=4, descending=True).refused("cannot take 4 elements")


def _top(x: Array, *, axis: int, count: int, descending: bool) -> tuple[Array, ...]:
    return tuple(result.take(np.arange(count), axis) for result in _sorted(x, axis=axis, descending=descending))


def log_softmax(x: Array, *, axes: Axes) -> Array:
    shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axes, keepdims=True)))


def _norms(draw: Draw, weights: int) -> Iterator[Sample]:
    yield sample(draw(3, 37), *(draw(37) for _ in range(weights)), axes=(1,), epsilon=1e-5).fixed(
        *range(1, weights + 1)
    )
    yield sample(draw(2, 3, 4, 5), *(draw(3, 1, 1) for _ in range(weights)), axes=(2, 3), epsilon=0.5)
    # Far from zero, the mean of squares cancels against the squared mean, and 16-bit squares overflow.
    yield sample(draw.of([[1024, 1032, 1040, 1016]]), *(draw(4) for _ in range(weights)), axes=(1,), epsilon=1e-5)


def _rms_norm(x: Array, scale: Array, *, axes: Axes, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt(_mean(x * x, axes=axes) + epsilon) * scale)


CASES = (
    Case(op.reduce_sum, NUMBERS, _reducible, _reduced(np.add)),
    Case(op.reduce_product, NUMBERS, _reducible, _reduced(np.multiply)),
    Case(
        op.reduce_max,
        ALL,
        _reducible,
        lambda x, *, axes: x.max(axes, keepdims=True, initial=dtypes.lowest(x.dtype)),
        exact=True,
    ),
    Case(
        op.reduce_min,
        ALL,
        _reducible,
        lambda x, *, axes: x.min(axes, keepdims=True, initial=dtypes.highest(x.dtype)),
        exact=True,
    ),
    Case(op.reduce_mean, NUMBERS, _rows, _mean),
    Case(op.argmax, NUMBERS, _lines, lambda x, *, axis: x.argmax(axis, keepdims=True)),
    Case(op.argmin, NUMBERS, _lines, lambda x, *, axis: x.argmin(axis, keepdims=True)),
    Case(op.cumulative_sum, NUMBERS, _lines, np.cumsum),
    Case(op.cumulative_product, NUMBERS, _lines, np.cumprod),
    Case(op.sort, NUMBERS, _orders, _sorted, exact=True),
    Case(op.top_k, NUMBERS, _tops, _top, exact=True),
    Case(op.softmax, FLOATS, _rows, lambda x, *, axes: np.exp(log_softmax(x, axes=axes))),
    Case(op.log_softmax, FLOATS, _rows, log_softmax),
    Case(
        op.layer_norm,
        FLOATS,
        lambda draw: _norms(draw, 2),
        lambda x, scale, bias, *, axes, epsilon: (
            _rms_norm(x - _mean(x, axes=axes), scale, axes=axes, epsilon=epsilon) + bias
        ),
    ),
    Case(op.rms_norm, FLOATS, lambda draw: _norms(draw, 1), _rms_norm),
)
