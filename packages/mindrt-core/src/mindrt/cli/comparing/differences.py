"""Measures of how far one result is from another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mindrt.ir import Array, dtypes


def difference(actual: object, expected: object) -> float:
    """The largest between two tensors, or any lists or dicts of them, as a share of the largest value above 1.

    It is infinite where the shapes, the integers, or the places of NaN and the infinities are unlike.
    """
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        pairs = ((actual[key], expected[key]) for key in expected)
        return max((difference(*pair) for pair in pairs), default=0.0) if actual.keys() == expected.keys() else np.inf
    if isinstance(actual, list) and isinstance(expected, list):
        return max(map(difference, actual, expected), default=0.0) if len(actual) == len(expected) else np.inf
    ours, theirs = np.asarray(actual), np.asarray(expected)
    if ours.shape != theirs.shape:
        return np.inf
    if theirs.dtype not in dtypes.FLOATS:
        is_same = np.array_equal(ours, theirs) if theirs.dtype.hasobject else ours.tobytes() == theirs.tobytes()
        return 0.0 if is_same else np.inf
    if (finite := _finite_parts(ours, theirs)) is None:
        return np.inf
    return float(np.abs(finite[0] - finite[1]).max(initial=0) / np.abs(finite[1]).max(initial=1))


def relative_error(actual: object, expected: object) -> float:
    """The norm of the difference over that of what is expected. For integers, the share that differ."""
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray) and actual.shape == expected.shape):
        return difference(actual, expected)
    if expected.dtype not in dtypes.FLOATS:
        return float(np.mean(actual != expected)) if expected.size else 0.0
    if (finite := _finite_parts(actual, expected)) is None:
        return np.inf
    error, norm = np.linalg.norm(finite[0] - finite[1]), np.linalg.norm(finite[1])
    return float(error / norm) if norm else np.inf if error else 0.0


@dataclass(frozen=True)
class OutputError:
    """The last two are over the rows along the last axis, and None where there are no such rows of floats."""

    relative_error: float
    least_cosine: float | None = None
    same_largest: float | None = None
    """The share of rows whose largest element is in the same place."""

    @staticmethod
    def of(actual: object, expected: object) -> "OutputError":
        error = relative_error(actual, expected)
        if not (isinstance(expected, np.ndarray) and expected.dtype in dtypes.FLOATS and np.isfinite(error)):
            return OutputError(error)
        if not expected.size or not expected.ndim or expected.shape[-1] == 1:
            return OutputError(error)
        sides = [np.asarray(side, np.float64) for side in (actual, expected)]
        same_largest = float(np.mean(sides[0].argmax(axis=-1) == sides[1].argmax(axis=-1)))
        ours, theirs = (np.nan_to_num(side, posinf=0, neginf=0) for side in sides)
        norms = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
        both_zero = np.asarray((ours == theirs).all(axis=-1), np.float64)
        cosines = np.divide(np.vecdot(ours, theirs), norms, out=both_zero, where=norms > 0)
        return OutputError(error, float(cosines.min()), same_largest)


def _finite_parts(actual: Array, expected: Array) -> Sequence[Array] | None:
    """In float64. None unless the other elements are the same."""
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    is_alike = np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
    return (ours[finite], theirs[finite]) if is_alike else None
