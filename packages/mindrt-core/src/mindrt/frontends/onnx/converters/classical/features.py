"""Converters for the operators that prepare numeric features."""

import math
from typing import Literal

from mindrt import operators as op
from mindrt.frontends.onnx.ranges import Naturals
from mindrt.frontends.onnx.registry import ML, Floats, Ints, converter
from mindrt.ir import DType, Value, constant, dims, dtypes, require


def _per_feature(x: Value, numbers: Floats | Ints, dtype: DType, what: str) -> Value:
    """One number for all the features, or one for each."""
    require(x.rank > 0, "expected features, not {}", x.type)
    fits = len(numbers) == 1 or dims.equal(x.shape[-1], len(numbers))
    require(fits, "it has {} {} for the features of {}", len(numbers), what, x.type)
    return constant(numbers, dtype)


@converter("Scaler", domain=ML)
def scale_features(x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    dtype = dtypes.FLOAT64 if x.dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    centred = op.subtract(op.cast(x, dtype), _per_feature(x, offset, dtype, "offsets"))
    return op.cast(op.multiply(centred, _per_feature(x, scale, dtype, "scales")), dtypes.FLOAT32)


@converter("Normalizer", domain=ML)
def normalise_rows(x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    require(x.rank in (1, 2), "expected one row of features or several, not {}", x.type)
    rows, axes = op.cast(x, dtypes.FLOAT32), (x.rank - 1,)
    if norm == "MAX":
        size = op.reduce_max(rows, axes=axes)
    elif norm == "L1":
        size = op.reduce_sum(op.absolute(rows), axes=axes)
    else:
        size = op.sqrt(op.reduce_sum(op.multiply(rows, rows), axes=axes))
    return op.divide(rows, op.where(op.equal(size, 0), 1, size))


@converter("Imputer", domain=ML)
def impute(
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    is_float = x.dtype in dtypes.FLOATS
    replaced = replaced_value_float if is_float else replaced_value_int64
    imputed = imputed_value_floats if is_float else imputed_value_int64s
    require(bool(imputed), "it has no imputed values of the kind that {} needs", x.type)
    is_missing = op.is_nan(x) if math.isnan(replaced) else op.equal(x, replaced)
    return op.where(is_missing, _per_feature(x, imputed, x.dtype, "imputed values"), x)


@converter("Binarizer", domain=ML)
def binarise(x: Value, *, threshold: float = 0.0) -> Value:
    return op.cast(op.greater(x if x.dtype in dtypes.FLOATS else op.cast(x, dtypes.FLOAT64), threshold), x.dtype)


@converter("ArrayFeatureExtractor", domain=ML)
def extract_features(x: Value, indices: Value) -> Value:
    require(x.rank > 0, "expected features, not {}", x.type)
    rows = x if x.rank > 1 else op.expand_dims(x, 0)
    return op.take(rows, op.reshape(indices, shape=(indices.type.size,)), axis=rows.rank - 1)


@converter("FeatureVectorizer", domain=ML)
def join_features(first: Value, *others: Value, inputdimensions: Naturals) -> Value:
    """Each input is cut, or filled with zeros, to its stated size."""
    inputs = (first, *others)
    require(len(inputs) == len(inputdimensions), "it has {} sizes for {} inputs", len(inputdimensions), len(inputs))
    parts = []
    for x, size in zip(inputs, inputdimensions, strict=True):
        shape = (x.shape[0], dims.product(x.shape[1:])) if x.rank > 1 else (1, x.type.size)
        parts.append(op.fit_axis(op.reshape(op.cast(x, dtypes.FLOAT32), shape=shape), 1, size))
    return op.concat(*parts, axis=1)
