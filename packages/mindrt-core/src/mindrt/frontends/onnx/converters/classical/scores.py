"""What the models of `ai.onnx.ml` share: rows of features, long attributes, the transforms of scores, and labels."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.registry import Ints, Strings
from mindrt.ir import Array, DType, Value, constant, dtypes, require

Transform: TypeAlias = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
Long: TypeAlias = tuple[object, ...]
"""A list that may have millions of elements, so that `numbers` checks it as a whole."""

_NEARLY_ZERO = 1e-7


def numbers(given: Long | Array, dtype: DType, what: str) -> Array:
    array = np.asarray(given).reshape(-1)
    kinds = "biuf" if dtype in dtypes.FLOATS else "biu"
    require(not array.size or array.dtype.kind in kinds, "the attribute {!r} must hold numbers of {}", what, dtype)
    return array.astype(dtype)


def are_within(array: Array, start: int, stop: int) -> bool:
    return bool(((array >= start) & (array < stop)).all())


def as_rows(x: Value, dtype: DType) -> Value:
    """[rows, features], where a vector is one row."""
    require(x.rank in (1, 2), "expected one row of features or several, not {}", x.type)
    op.common_dtype(x, among=dtypes.NUMBERS)
    return op.cast(x if x.rank == 2 else op.expand_dims(x, 0), dtype)


def as_matrix(given: Long, rows: int, dtype: DType, what: str) -> Array:
    array = numbers(given, dtype, what)
    require(rows > 0 and array.size > 0 and array.size % rows == 0, "{} {} do not make {} rows", array.size, what, rows)
    return array.reshape(rows, -1)


def transformed(scores: Value, transform: Transform) -> Value:
    return _TRANSFORMS[transform](scores)


def _softmax_without_zeros(scores: Value) -> Value:
    counts = op.greater(op.absolute(scores), _NEARLY_ZERO)
    return op.softmax(op.where(counts, scores, -math.inf), axes=(1,))


def _probit(p: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, as in ONNX's reference. It is good to 0.2%."""
    a = 0.147
    centred = op.subtract(op.multiply(p, 2), 1)
    logarithm = op.log(op.multiply(op.subtract(1, centred), op.add(centred, 1)))
    middle = op.add(op.multiply(logarithm, 0.5), 2 / (math.pi * a))
    root = op.sqrt(op.subtract(op.multiply(middle, middle), op.divide(logarithm, a)))
    return op.multiply(op.sign(centred), op.sqrt(op.multiply(op.maximum(op.subtract(root, middle), 0), 2)))


_TRANSFORMS: dict[Transform, Callable[[Value], Value]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: op.softmax(scores, axes=(1,)),
    "LOGISTIC": op.sigmoid,
    "SOFTMAX_ZERO": _softmax_without_zeros,
    "PROBIT": _probit,
}


def both_classes(score: Value, *, is_probability: bool) -> Value:
    """[rows, 2] from the second class's [rows, 1]. It is arithmetic, so that it fuses with what is around it."""
    signed = op.multiply(score, constant([-1, 1], score.dtype))
    return op.add(signed, constant([1, 0], score.dtype)) if is_probability else signed


def class_labels(ints: Ints, strings: Strings) -> Array:
    require(bool(ints) != bool(strings), "it must have class labels, either as integers or as strings")
    return np.array(ints, dtypes.INT64) if ints else np.array(strings, dtypes.STRING)


def label_of_best(scores: Value, labels: Array) -> Value:
    return op.take(constant(labels), op.squeeze(op.argmax(scores, axis=1), 1), axis=0)


def label_of_side(score: Value, boundary: float, labels: Array) -> Value:
    """The second label where the [rows, 1] score is above the boundary, and else the first."""
    return op.take(constant(labels), op.cast(op.greater(op.squeeze(score, 1), boundary), dtypes.INT64), axis=0)
