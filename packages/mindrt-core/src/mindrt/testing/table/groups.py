"""Cases for groups of operators that fusion joins, with each kind of step and of access that their loops can have."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mindrt import operators as op
from mindrt.ir import Array, Value
from mindrt.ir.dtypes import FLOAT32, HALVES, INT32
from mindrt.testing.cases import Case, Draw, Sample, sample

_SIZES = ((3, 37), (2711, 37), (5, 64))
"""Rows and columns. The second makes 100,000 elements."""


def _samples(inputs: Callable[[Draw, int, int], Sequence[Array]], *weights: int) -> Callable[[Draw], Iterator[Sample]]:
    def samples(draw: Draw) -> Iterator[Sample]:
        for rows, columns in _SIZES:
            yield replace(sample(*inputs(draw, rows, columns)), tied=True)
        yield sample(*inputs(draw, 7, 19)).fixed(*weights)

    return samples


def _chain(x: Value, row: Value, column: Value) -> Sequence[Value]:
    shifted = op.subtract(x, row)
    return shifted, op.add(op.multiply(shifted, column), 3)


def _views(x: Value, y: Value) -> Value:
    rows, columns = x.shape
    return op.add(op.narrow(op.matrix_transpose(y), 1, columns - 1, columns, -1), op.narrow(x, 0, rows - 1, 1))


def _rows(x: Value, row: Value) -> Sequence[Value]:
    scaled = op.multiply(x, row)
    top = op.reduce_max(scaled, axes=(1,))
    return op.subtract(scaled, top), op.add(op.reduce_sum(scaled, axes=(1,)), top)


def _rows_exactly(x: Array, row: Array) -> tuple[Array, ...]:
    top = (x * row).max(1, keepdims=True)
    return x * row - top, (x * row).sum(1, keepdims=True) + top


def _pointwise(x: Value, weight: Value, bias: Value) -> Value:
    return op.relu(op.add(op.convolution(x, weight, strides=(1,), dilations=(1,), before=(0,), after=(0,)), bias))


def _group(
    title: str,
    samples: Callable[[Draw], Iterator[Sample]],
    build: Callable[..., Value | Sequence[Value]],
    reference: Callable[..., object],
) -> Case:
    return Case(op.fused, {FLOAT32, INT32}, samples, reference, build=build, title=f"fused {title}")


def _product(
    title: str,
    samples: Callable[[Draw], Iterator[Sample]],
    build: Callable[..., Value],
    reference: Callable[..., object],
) -> Case:
    return replace(_group(title, samples, build, reference), dtypes={FLOAT32})


GROUPS = (
    _group(
        "broadcasts",
        _samples(lambda draw, rows, columns: (draw(rows, columns), draw(columns), draw(rows, 1)), 1),
        _chain,
        lambda x, row, column: (x - row, (x - row) * column + 3),
    ),
    _group(
        "views",
        _samples(lambda draw, rows, columns: (draw(rows, columns), draw(columns, rows))),
        _views,
        lambda x, y: y.T[:, ::-1] + x[-1:],
    ),
    _group(
        "reductions",
        _samples(lambda draw, rows, columns: (draw(rows, columns), draw(columns)), 1),
        _rows,
        _rows_exactly,
    ),
    _group(
        "gather",
        _samples(
            lambda draw, rows, columns: (
                draw(11, columns),
                draw.integers(-11, 11, rows, dtype=INT32),
                draw(rows, columns),
            ),
            0,
        ),
        lambda table, indices, x: op.add(op.take(table, indices, axis=0), x),
        lambda table, indices, x: table[indices] + x,
    ),
    _group(
        "concatenation",
        _samples(lambda draw, rows, columns: (draw(rows, columns), draw(rows, 2))),
        lambda x, y: op.concat(op.multiply(x, x), op.add(y, 1), axis=1),
        lambda x, y: np.concatenate([x * x, y + 1], axis=1),
    ),
    _product(
        "bias",
        _samples(lambda draw, rows, columns: (draw(rows, 9), draw(9, columns), draw(columns)), 1, 2),
        lambda x, weight, bias: op.add(op.matmul(x, weight), bias),
        lambda x, weight, bias: x @ weight + bias,
    ),
    _product(
        "product",
        _samples(lambda draw, rows, columns: (draw(9, rows), draw(9, columns), draw(rows, columns)), 1),
        lambda x, weight, other: op.relu(op.subtract(other, op.matmul(op.matrix_transpose(x), weight))),
        lambda x, weight, other: np.maximum(other - x.T @ weight, 0),
    ),
    _product(
        "convolution",
        _samples(lambda draw, rows, columns: (draw(2, 9, rows), draw(columns, 9, 1), draw(columns, 1)), 1, 2),
        _pointwise,
        lambda x, weight, bias: np.maximum(weight[..., 0] @ x + bias, 0),
    ),
    Case(
        op.fused,
        HALVES,
        _samples(lambda draw, rows, columns: (draw(rows, columns), Draw(FLOAT32)(columns))),
        lambda x, row: x * row,
        build=lambda x, row: op.cast(op.multiply(op.widened(x), row), x.dtype),
        title="fused conversions",
    ),
)
