"""Samples of 100,000 elements, at which kernels split their work into blocks and narrow counters wrap around."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from mindrt import operators as op
from mindrt.errors import OperandError
from mindrt.ir import Array, Operator, dtypes
from mindrt.testing.cases import Axes, Case, Draw, Sample, sample
from mindrt.testing.trials import expected_of

LARGE = 100_003
"""A prime, so that no block size divides it."""
_MOST_GROWN = 2


def _whole(draw: Draw, *shape: int) -> Array:
    """Whole numbers, whose long sums are exact in whatever order a device adds them."""
    return draw.of(draw.integers(0 if draw.dtype in dtypes.UNSIGNED else -1, 2, *shape))


def _with_far_extremes(draw: Draw) -> Array:
    rows = _whole(draw, 2, LARGE)
    rows[0, -2:] = rows[1, 70_000:70_002] = draw.of([5, -5])
    return rows


_LONG: Mapping[Operator, Callable[[Draw], Sequence[Sample]]] = {
    **dict.fromkeys(
        (op.reduce_sum, op.reduce_mean, op.reduce_max, op.reduce_min),
        lambda draw: [sample(_with_far_extremes(draw), axes=(1,)), sample(_with_far_extremes(draw).T, axes=(0,))],
    ),
    **dict.fromkeys((op.argmax, op.argmin, op.cumulative_sum), lambda draw: [sample(_with_far_extremes(draw), axis=1)]),
    op.sort: lambda draw: [sample(draw(1, LARGE), axis=1, descending=False)],
    op.top_k: lambda draw: [sample(draw(1, LARGE), axis=1, count=2, descending=True)],
    op.matmul: lambda draw: [
        sample(_whole(draw, 2, LARGE), _whole(draw, LARGE, 3)),
        sample(_whole(draw, 331, 317), _whole(draw, 317, 337)),
    ],
    op.take: lambda draw: [sample(draw(2, LARGE, 1), draw.integers(-LARGE, LARGE, 99, dtype=dtypes.INT32), axis=1)],
    op.strided_slice: lambda draw: [sample(draw(3, LARGE), starts=(1, 1), shape=(2, LARGE - 1), steps=(1, 1)).fixed()],
    op.pad: lambda draw: [sample(draw(2, LARGE), draw(), before=(1, 2), after=(0, 3), mode="constant")],
    op.iota: lambda draw: [sample(draw(1, 1, LARGE))],
    op.nonzero: lambda draw: [sample(_whole(draw, 2 * LARGE))],
    op.dynamic_quantize: lambda draw: [sample(_with_far_extremes(draw) + 5)],
}
"""Samples that are long along an axis whose elements are not independent of each other."""


def large_samples(case: Case, small: Sample, draw: Draw) -> Iterator[tuple[Sample, list[Array]]]:
    """Each with its right results."""
    yield from islice(_grown(case, small), _MOST_GROWN)
    for long in _LONG[case.operator](draw) if case.operator in _LONG else ():
        yield long, expected_of(case, long)


def _grown(case: Case, small: Sample) -> Iterator[tuple[Sample, list[Array]]]:
    """`small` with its rows repeated in a random order, for each axis along which the operator takes rows one by one.

    The results are then the small ones in that order. So a slow reference never sees a large input, and no sum gets
    longer than the tolerances allow for.
    """
    expected = expected_of(case, small)
    for size, axes in small.axis_groups():
        if size > 1 and (result_axes := _axes_that_follow(case, small, size, axes, expected)):
            row = max(small.inputs[index].size for index, _ in axes) // size
            positions = np.random.default_rng(0).integers(size, size=LARGE // max(row, 1) + 1)
            results = [result.take(positions, axis) for result, axis in zip(expected, result_axes, strict=True)]
            yield small.along(axes, positions), results


def _axes_that_follow(case: Case, small: Sample, size: int, axes: Axes, expected: Sequence[Array]) -> list[int] | None:
    """For each result, the axis that is rearranged as the inputs' `axes` are."""
    if case.summary or len({index for index, _ in axes}) < len(axes):
        return None
    positions = np.array([size - 1, *range(size), 0])
    try:
        rearranged = expected_of(case, small.along(axes, positions))
    except (OperandError, IndexError, ValueError):
        return None
    found = []
    for before, after in zip(expected, rearranged, strict=True):
        candidates = (axis for axis in range(before.ndim) if before.shape[axis] == size)
        axis = next((axis for axis in candidates if _agree(before.take(positions, axis), after)), None)
        if axis is None:
            return None
        found.append(axis)
    return found


def _agree(a: Array, b: Array) -> bool:
    return a.shape == b.shape and np.allclose(a.astype(float), b.astype(float), 1e-6, 1e-6, equal_nan=True)
