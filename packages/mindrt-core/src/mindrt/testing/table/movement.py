"""Cases for the operators that rearrange, index or make elements."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from mindrt import operators as op
from mindrt.ir import Array, dtypes
from mindrt.ir.dtypes import ALL, INT32, INT64, NUMBERS
from mindrt.testing.cases import Case, Draw, Sample, sample

Integers = tuple[int, ...]


def _blocks(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(1, 1, 1))
    yield sample(draw(2, 3, 17))
    yield sample(draw.edges()[None, None])


def _transposes(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(19, 35), permutation=(1, 0))
    yield sample(draw(2, 3, 4, 5), permutation=(2, 0, 3, 1))


def _slices(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(4, 9), starts=(1, 2), shape=(2, 3), steps=(1, 3)).fixed()
    yield sample(draw(4, 9), starts=(3, 8), shape=(4, 5), steps=(-1, -2)).fixed()
    yield sample(draw(4, 9), starts=(4, -1), shape=(0, 0), steps=(1, -1)).fixed()


def _sliced(x: Array, *, starts: Integers, shape: Integers, steps: Integers) -> Array:
    return x[np.ix_(*(start + step * np.arange(size) for start, size, step in zip(starts, shape, steps, strict=True)))]


def _parts(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(2, 5), draw(3, 5), axis=0)
    yield sample(draw(3, 2), draw(3, 0), draw(3, 17), axis=1)
    yield sample(draw(2, 5), draw(3, 4), axis=0).refused("cannot concatenate")


def _paddings(draw: Draw) -> Iterator[Sample]:
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield sample(draw(3, 5), draw(), before=(1, 0), after=(2, 3), mode=mode)
        yield sample(draw(1, 2), draw(), before=(1, 0), after=(2, 3), mode=mode)


def _padded(
    x: Array, fill: Array, *, before: Integers, after: Integers, mode: Literal["constant", "reflect", "edge", "wrap"]
) -> Array:
    amounts = list(zip(before, after, strict=True))
    return np.pad(x, amounts, constant_values=fill) if mode == "constant" else np.pad(x, amounts, mode)


def _takes(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(5, 3), draw.integers(-5, 5), axis=0)
    yield sample(draw(7, 19), draw.integers(-7, 7, 2, 4), axis=0).fixed(0)
    yield sample(draw(2, 5, 3), draw.integers(-5, 5, 6, dtype=INT32), axis=1)
    for index in (5, -6):
        yield sample(draw(2, 5, 3), np.array([0, index], INT32), axis=1).refused("out of range")
    yield sample(draw(5, 3), np.array(2**32), axis=0).refused("out of range")


def _takes_along(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(4, 5), draw.integers(-5, 5, 3, 7), axis=1)
    yield sample(draw(4, 5), draw.integers(-4, 4, 2, 5, dtype=INT32), axis=0)
    yield sample(draw(4, 5), np.array([[0, 5]]), axis=1).refused("out of range")


def _place(position: Integers, indices: Array, axis: int) -> Integers:
    return (*position[:axis], int(indices[position]), *position[axis + 1 :])


def _taken_along(x: Array, indices: Array, *, axis: int) -> Array:
    elements = [x[_place(position, indices, axis)] for position in np.ndindex(indices.shape)]
    return np.array(elements, x.dtype).reshape(indices.shape)


def _scatters(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(4, 5), np.array([[4, 0], [-2, 1], [2, 3]]), draw(3, 2), axis=1, combine="replace")
    for combine in ("add", "multiply", "maximum", "minimum") if draw.dtype in NUMBERS else ():
        yield sample(draw(4, 5), draw.integers(-4, 4, 3, 5), draw(3, 5), axis=0, combine=combine)
    yield sample(draw(4, 5), np.array([[0, -6]]), draw(1, 2), axis=1, combine="replace").refused("out of range")


def _scattered(x: Array, indices: Array, updates: Array, *, axis: int, combine: str) -> Array:
    result, function = x.copy(), (lambda old, new: new) if combine == "replace" else getattr(np, combine)
    for position in np.ndindex(indices.shape):
        place = _place(position, indices, axis)
        result[place] = function(result[place], updates[position])
    return result


def _draws(draw: Draw) -> Iterator[Sample]:
    yield sample(shape=(200, 100), dtype=draw.dtype, seeds=op.Seeds(0))


def _mean_and_spread(x: Array) -> object:
    """To one decimal, which 20,000 draws give with all but certainty."""
    return [round(float(x.mean()), 1), round(float(x.std()), 1)]


def _caches(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(2, 3, 4, 5), draw(2, 3, 2, 5), np.array([4, 1]), length=7)
    yield sample(draw(1, 1, 0, 3), draw(1, 1, 2, 3), np.array(0), length=2).fixed()


def _continued(past: Array, rows: Array, starts: Array, *, length: int) -> Array:
    result = np.zeros((*past.shape[:2], length, past.shape[3]), past.dtype)
    for sequence, start in enumerate(np.broadcast_to(starts, past.shape[:1])):
        result[sequence, :, :start] = past[sequence, :, :start]
        result[sequence, :, start : start + rows.shape[2]] = rows[sequence]
    return result


CASES = (
    Case(
        op.reshape,
        ALL,
        _blocks,
        lambda x: x.reshape(x.shape[0] * x.shape[1], x.shape[2]),
        exact=True,
        build=lambda x: op.reshape(x, shape=(x.shape[0] * x.shape[1], x.shape[2])),
    ),
    Case(op.transpose, ALL, _transposes, lambda x, *, permutation: x.transpose(permutation), exact=True),
    Case(
        op.broadcast_to,
        ALL,
        _blocks,
        lambda x: np.stack([x, x]),
        exact=True,
        build=lambda x: op.broadcast_to(x, shape=(2, *x.shape)),
    ),
    Case(op.strided_slice, ALL, _slices, _sliced, exact=True),
    Case(op.concat, ALL, _parts, lambda *parts, axis: np.concatenate(parts, axis), exact=True),
    Case(op.continue_cache, ALL, _caches, _continued, exact=True),
    Case(op.pad, ALL, _paddings, _padded, exact=True),
    Case(op.iota, {INT64}, _blocks, lambda x: np.arange(x.size), build=lambda x: op.iota(size=x.type.size)),
    Case(op.take, ALL, _takes, np.take, exact=True),
    Case(op.take_along_axis, ALL, _takes_along, _taken_along, exact=True),
    Case(op.scatter_along_axis, ALL, _scatters, _scattered),
    Case(
        op.nonzero,
        ALL,
        lambda draw: [sample(draw(37)), sample(draw.edges()), sample(draw.of([0, 0]))],
        lambda x: np.array([index for index, element in enumerate(x) if element != 0], INT64),
    ),
    Case(op.random_uniform, dtypes.FLOATS - dtypes.HALVES, _draws, lambda **_: [0.5, 0.3], summary=_mean_and_spread),
    Case(op.random_normal, dtypes.FLOATS - dtypes.HALVES, _draws, lambda **_: [0.0, 1.0], summary=_mean_and_spread),
)
