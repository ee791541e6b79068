"""Converters for linear models."""

from collections.abc import Sequence

from mindrt import operators as op
from mindrt.frontends.onnx.converters.classical import scores
from mindrt.frontends.onnx.converters.classical.scores import Long, Transform
from mindrt.frontends.onnx.ranges import PositiveInt
from mindrt.frontends.onnx.registry import ML, Floats, Ints, Strings, converter
from mindrt.ir import Value, constant, dtypes, require


def _affine(x: Value, coefficients: Long, intercepts: Floats, targets: int) -> Value:
    require(len(intercepts) in (0, targets), "it has {} intercepts for {} targets", len(intercepts), targets)
    weights = scores.as_matrix(coefficients, targets, dtypes.FLOAT32, "coefficients")
    product = op.matmul(scores.as_rows(x, dtypes.FLOAT32), constant(weights.T))
    return op.add(product, constant(intercepts, dtypes.FLOAT32)) if intercepts else product


@converter("LinearRegressor", domain=ML)
def regress(
    x: Value,
    *,
    coefficients: Long,
    intercepts: Floats = (),
    targets: PositiveInt = 1,
    post_transform: Transform = "NONE",
) -> Value:
    return scores.transformed(_affine(x, coefficients, intercepts, targets), post_transform)


@converter("LinearClassifier", domain=ML)
def classify(
    x: Value,
    *,
    coefficients: Long,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    multi_class: int = 0,
    post_transform: Transform = "NONE",
) -> Sequence[Value]:
    """`multi_class` only says how the model was trained."""
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(labels)
    raw = _affine(x, coefficients, intercepts, count)
    if (count, len(labels)) == (1, 2):
        both = scores.both_classes(raw, is_probability=post_transform in ("NONE", "PROBIT"))
        return scores.label_of_side(raw, 0, labels), scores.transformed(both, post_transform)
    require(count == len(labels), "it has {} intercepts for {} classes", count, len(labels))
    return scores.label_of_best(raw, labels), scores.transformed(raw, post_transform)
