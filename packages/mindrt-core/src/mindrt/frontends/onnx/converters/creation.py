"""Converters for the operators that make a tensor from attributes, from sizes or from chance."""

from typing import Annotated, TypeAlias

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.converters.operands import as_scalar, dim_of, require_all
from mindrt.frontends.onnx.ranges import Naturals, NonNegativeFloat, PositiveInt, Range
from mindrt.frontends.onnx.registry import Floats, Ints, Strings, converter
from mindrt.ir import (
    Array,
    Dim,
    DType,
    Operator,
    Symbol,
    Value,
    constant,
    dims,
    dims_of,
    dtypes,
    elements_of,
    float_dims,
    require,
)

DropoutRatio: TypeAlias = Annotated[float, Range("0 or more, and below 1", lambda ratio: 0 <= ratio < 1)]


@converter("Constant")
def literal(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: Strings | None = None,
) -> Value:
    forms = {
        None: (value, sparse_value),
        dtypes.FLOAT32: (value_float, value_floats),
        dtypes.INT64: (value_int, value_ints),
        dtypes.STRING: (value_string, value_strings),
    }
    given = [constant(data, dtype) for dtype, pair in forms.items() for data in pair if data is not None]
    require(len(given) == 1, "it must have exactly one value, not {}", len(given))
    return given[0]


@converter("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value
    require(fill.size == 1, "the value must have one element, not {}", fill.size)
    return op.broadcast_to(constant(fill.reshape(())), shape=dims_of(shape))


@converter("EyeLike")
def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    require(x.rank == 2, "expected a matrix, not {}", x.type)
    diagonal = op.equal(op.expand_dims(op.arange(k, x.shape[0]), 1), op.arange(0, x.shape[1]))
    return op.cast(diagonal, x.dtype if dtype is None else dtype)


@converter("Range")
def number_range(start: Value, limit: Value, delta: Value, *, stash_type: DType = dtypes.FLOAT32) -> Value:
    dtype = op.common_dtype(start, limit, delta, among=dtypes.NUMBERS)
    first, last, step = map(_whole_number, (start, limit, delta))
    if first is not None and last is not None and step is not None:
        require(1 - dims.equal(step, 0), "the step of a range cannot be 0")
        return op.cast(op.arange(first, dims.maximum(-((first - last) // step), 0), step), dtype)
    working = stash_type if dtype in dtypes.HALVES else dtype
    start, limit, delta = (op.cast(as_scalar(bound), working) for bound in (start, limit, delta))
    steps = op.ceil(op.divide(op.cast(op.subtract(limit, start), dtypes.FLOAT64), op.cast(delta, dtypes.FLOAT64)))
    count = dim_of(op.cast(op.where(op.less(op.absolute(steps), 2.0**62), op.maximum(steps, 0), -1), dtypes.INT64))
    require(dims.less_equal(0, count), "the range has no end: its step is 0, or a bound is not finite")
    return op.cast(op.add(start, op.multiply(op.cast(op.iota(size=count), working), delta)), dtype)


def _whole_number(x: Value) -> Dim | None:
    """A bound as a dimension. Exporters cast sizes to floats, and seeing through that keeps the length symbolic."""
    if x.dtype in dtypes.INTEGERS:
        return dim_of(x)
    if x.scalar is not None:
        return int(x.scalar) if float(x.scalar).is_integer() and abs(x.scalar) <= 2**24 else None
    if x.producer and x.producer.operator is op.convert and x.dtype not in dtypes.HALVES:
        size = x.producer.inputs[0]
        return None if elements_of(size) is None else _as_float_holds(dim_of(size), x.dtype)
    return None


def _as_float_holds(size: Dim, dtype: DType) -> Dim:
    """`size` rounded to a float. Only a rounded symbol still broadcasts as itself, so other sizes must be exact."""
    rounded = float_dims.truncate(float_dims.from_integer(size, dtype))
    if isinstance(size, Symbol | int):
        return rounded
    require(dims.equal(rounded, size), "a bound is computed from {}, which {} cannot hold", size, dtype)
    return size


@converter("RandomUniform")
def random_uniform(
    *, shape: Naturals, dtype: DType = dtypes.FLOAT32, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return random_uniform_like(op.full(shape, 0, dtype), low=low, high=high, seed=seed)


@converter("RandomUniformLike")
def random_uniform_like(
    x: Value, *, dtype: DType | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    require(low <= high, "low, {}, is above high, {}", low, high)
    return _draw(op.random_uniform, x, dtype, low, high - low, seed)


@converter("RandomNormal")
def random_normal(
    *,
    shape: Naturals,
    dtype: DType = dtypes.FLOAT32,
    mean: float = 0.0,
    scale: NonNegativeFloat = 1.0,
    seed: float | None = None,
) -> Value:
    return random_normal_like(op.full(shape, 0, dtype), mean=mean, scale=scale, seed=seed)


@converter("RandomNormalLike")
def random_normal_like(
    x: Value, *, dtype: DType | None = None, mean: float = 0.0, scale: NonNegativeFloat = 1.0, seed: float | None = None
) -> Value:
    return _draw(op.random_normal, x, dtype, mean, scale, seed)


def _draw(source: Operator, like: Value, dtype: DType | None, offset: float, scale: float, seed: float | None) -> Value:
    dtype = like.dtype if dtype is None else dtype
    draws = source(shape=like.shape, dtype=dtypes.accumulator(dtype), seeds=op.Seeds(seed))
    return op.cast(op.add(op.multiply(draws, scale), offset), dtype)


@converter("Bernoulli")
def bernoulli(chance: Value, *, dtype: DType | None = None, seed: float | None = None) -> Value:
    wide = op.widened(chance)
    return op.cast(op.less(random_uniform_like(wide, seed=seed), wide), chance.dtype if dtype is None else dtype)


@converter("Multinomial")
def multinomial(
    logits: Value, *, dtype: DType = dtypes.INT32, sample_size: PositiveInt = 1, seed: float | None = None
) -> Value:
    require(dtype in (dtypes.INT32, dtypes.INT64), "dtype must be int32 or int64, not {}", dtype)
    require(logits.rank == 2, "expected logits of the shape [batch, classes], not {}", logits.type)
    bounds = op.expand_dims(op.cumulative_sum(op.softmax(op.widened(logits), axes=(1,)), axis=1), 1)
    draws = op.random_uniform(shape=(logits.shape[0], sample_size, 1), dtype=bounds.dtype, seeds=op.Seeds(seed))
    # Rounding leaves the last bound near 1 but not at it, so the draws are scaled to it.
    beyond = op.less(op.multiply(draws, op.reduce_max(bounds, axes=(2,))), bounds)
    return op.cast(op.squeeze(op.argmax(op.cast(beyond, dtypes.UINT8), axis=2), 2), dtype)


@converter("Dropout")
def dropout_at_inference(x: Value, *, ratio: DropoutRatio = 0.5, is_test: int = 1, opset: int) -> tuple[Value, Value]:
    return x, op.full(x.shape, 1, dtypes.BOOL if opset >= 10 else x.dtype)


@converter("Dropout", since=12)
def dropout(
    x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int | None = None
) -> tuple[Value, Value]:
    if training is None or training.scalar == 0:
        return x, op.full(x.shape, True, dtypes.BOOL)
    wide = op.widened(x)
    chance = op.where(as_scalar(training), op.cast(constant(0.5) if ratio is None else as_scalar(ratio), wide.dtype), 0)
    require_all(
        op.logical_and(op.less_equal(0, chance), op.less(chance, 1)), "the ratio must be 0 or more, and below 1"
    )
    kept = op.less_equal(chance, random_uniform_like(wide, seed=seed))
    return op.cast(op.where(kept, op.divide(wide, op.subtract(1, chance)), 0), x.dtype), kept
