"""Converters for support vector machines.

They compute in float64, as libsvm does: a distance is a difference of products here, and sums of kernels cancel too.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.converters.classical import scores
from mindrt.frontends.onnx.converters.classical.scores import Long, Transform
from mindrt.frontends.onnx.ranges import Natural, Naturals
from mindrt.frontends.onnx.registry import ML, Floats, Ints, Strings, converter
from mindrt.ir import Array, Value, constant, dtypes, require
from mindrt.ir.dtypes import FLOAT32, FLOAT64

KernelType: TypeAlias = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]

_MOST_WEIGHTS = 2**28
# These three are libsvm's, whose probabilities depend on where it stops refining them.
_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS = 100
_TOLERANCE = 0.005


def _kernels(x: Value, vectors: Array, kind: KernelType, parameters: Floats) -> Value:
    """[rows, vectors]"""
    require(len(parameters) in (0, 3), "kernel_params must be gamma, coef0 and degree, not {}", parameters)
    gamma, offset, degree = parameters or (0, 0, 0)
    rows = scores.as_rows(x, FLOAT64)
    products = op.matmul(rows, constant(vectors.T))
    if kind == "LINEAR":
        return products
    if kind == "RBF":
        squares = op.add(op.reduce_sum(op.multiply(rows, rows), axes=(1,)), constant(np.vecdot(vectors, vectors)))
        return op.exp(op.multiply(op.subtract(squares, op.multiply(products, 2)), -gamma))
    affine = op.add(op.multiply(products, gamma), offset)
    return op.power(affine, degree) if kind == "POLY" else op.tanh(affine)


@converter("SVMRegressor", domain=ML)
def regress(
    x: Value,
    *,
    coefficients: Long,
    rho: Floats,
    n_supports: Natural = 0,
    support_vectors: Long = (),
    kernel_type: KernelType = "LINEAR",
    kernel_params: Floats = (),
    one_class: bool = False,
    post_transform: Transform = "NONE",
) -> Value:
    if n_supports:
        vectors = scores.as_matrix(support_vectors, n_supports, FLOAT64, "support_vectors")
        features = _kernels(x, vectors, kernel_type, kernel_params)
    else:
        features = scores.as_rows(x, FLOAT64)
    score = op.add(op.matmul(features, constant(scores.as_matrix(coefficients, 1, FLOAT64, "coefficients").T)), rho[0])
    if one_class:
        return op.where(op.greater(score, 0), 1, constant(-1, FLOAT32))
    return op.cast(scores.transformed(score, post_transform), FLOAT32)


@converter("SVMClassifier", domain=ML)
def classify(
    x: Value,
    *,
    coefficients: Long,
    rho: Floats,
    vectors_per_class: Naturals = (),
    support_vectors: Long = (),
    kernel_type: KernelType = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: Transform = "NONE",
) -> Sequence[Value]:
    """Each pair of classes has a score, and votes. Without support vectors it is a linear model."""
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not sum(vectors_per_class):
        weights = scores.as_matrix(coefficients, classes, FLOAT64, "coefficients")
        raw = op.add(op.matmul(scores.as_rows(x, FLOAT64), constant(weights.T)), rho[0])
        return scores.label_of_best(raw, labels), op.cast(scores.transformed(raw, post_transform), FLOAT32)
    require(len(vectors_per_class) == classes > 1, "vectors_per_class must have a count for each of the classes")
    pairs = classes * (classes - 1) // 2
    require(len(rho) == pairs, "it has {} rho for {} pairs of classes", len(rho), pairs)
    require(len(prob_a) == len(prob_b) in (0, pairs), "prob_a and prob_b must each have {} numbers, or none", pairs)
    vectors = scores.as_matrix(support_vectors, sum(vectors_per_class), FLOAT64, "support_vectors")
    weights = _weights_by_pair(scores.as_matrix(coefficients, classes - 1, FLOAT64, "coefficients"), vectors_per_class)
    kernels = _kernels(x, vectors, kernel_type, kernel_params)
    margins = op.add(op.matmul(kernels, constant(weights)), constant(rho, FLOAT64))
    first_wins = op.greater(margins, 0)
    wins = _by_classes(op.cast(first_wins, FLOAT32), op.cast(op.logical_not(first_wins), FLOAT32), classes)
    label = scores.label_of_best(op.squeeze(op.reduce_sum(wins, axes=(2,)), 2), labels)
    if prob_a:
        odds = op.add(op.multiply(margins, constant(prob_a, FLOAT64)), constant(prob_b, FLOAT64))
        first = op.clip(op.sigmoid(op.negative(odds)), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        raw = _coupled(_by_classes(first, op.subtract(1, first), classes), classes)
    else:
        raw = margins if pairs > 1 else scores.both_classes(margins, is_probability=False)
    return label, op.cast(scores.transformed(raw, post_transform), FLOAT32)


def _weights_by_pair(coefficients: Array, counts: Naturals) -> Array:
    """[vectors, pairs]. In the file each vector has one coefficient for each class but its own."""
    firsts, seconds = np.triu_indices(len(counts), 1)
    facts = ("it has {} coefficients in a row for {} support vectors", coefficients.shape[1], sum(counts))
    require(coefficients.shape[1] == sum(counts), *facts)
    require(sum(counts) * len(firsts) <= _MOST_WEIGHTS, "it has too many support vectors for so many classes")
    owners = np.repeat(np.arange(len(counts)), counts)[:, None]
    for_second = np.where(owners == seconds, coefficients.T[:, firsts], 0)
    return np.where(owners == firsts, coefficients.T[:, seconds - 1], for_second)


def _by_classes(first: Value, second: Value, classes: int) -> Value:
    """[rows, class, rival], with a diagonal of zeros, from the [rows, pairs] of each pair's first and second class."""
    firsts, seconds = np.triu_indices(classes, 1)
    places = np.full((classes, classes), 2 * len(firsts))
    places[firsts, seconds] = np.arange(len(firsts))
    places[seconds, firsts] = np.arange(len(firsts)) + len(firsts)
    zeros = op.full((first.shape[0], 1), 0, first.dtype)
    return op.take(op.concat(first, second, zeros, axis=1), constant(places, dtypes.INT64), axis=1)


def _coupled(pairwise: Value, classes: int) -> Value:
    """Each class's probability, by the second method of Wu, Lin and Weng (2004).

    That minimises `p @ q @ p` over the `p` that sum to 1, one class at a time, and stops for each row by itself.
    """
    losses = op.matrix_transpose(pairwise)
    on_diagonal = op.equal(op.expand_dims(op.iota(size=classes), 1), op.iota(size=classes))
    squares = op.reduce_sum(op.multiply(losses, losses), axes=(2,))
    q = op.where(on_diagonal, squares, op.negative(op.multiply(pairwise, losses)))

    def times_q(p: Value) -> Value:
        return op.squeeze(op.reduce_sum(op.multiply(q, op.expand_dims(p, 1)), axes=(2,)), 2)

    def excess(p: Value, slopes: Value) -> Value:
        return op.subtract(op.reduce_sum(op.multiply(p, slopes), axes=(1,)), slopes)

    def adjust(chosen: Value, going: Value, p: Value, slopes: Value) -> Sequence[Value]:
        row = op.take(q, chosen, axis=1)
        own_excess, own_curvature = (op.take(each, chosen, axis=1) for each in (excess(p, slopes), row))
        step = op.expand_dims(op.divide(own_excess, own_curvature), 1)
        moved = op.where(op.equal(op.iota(size=classes), chosen), op.add(p, step), p)
        total = op.add(step, 1)
        return going, op.divide(moved, total), op.divide(op.add(slopes, op.multiply(step, row)), total)

    def sweep(trip: Value, going: Value, p: Value) -> Sequence[Value]:
        slopes = times_q(p)
        is_rough = op.greater_equal(op.reduce_max(op.absolute(excess(p, slopes)), axes=(1,)), _TOLERANCE / classes)
        refined, _ = op.loop(op.scalar_of(classes), constant(True), [p, slopes], adjust)
        return op.reshape(op.reduce_max(is_rough, axes=(0,)), shape=()), op.where(is_rough, refined, p)

    even = op.full(pairwise.shape[:2], 1 / classes, FLOAT64)
    return op.loop(op.scalar_of(max(_MOST_SWEEPS, classes)), constant(True), [even], sweep)[0]
