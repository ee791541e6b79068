"""The functions that make tensors, and those that rearrange them. A size may depend on a traced function's shapes."""

import math
from collections.abc import Sequence

from mindrt import operators as op
from mindrt.frontends.python.definition import ArrayFunction, array_function
from mindrt.frontends.python.promotion import (
    Operand,
    axes_of,
    axis_of,
    converted,
    dtype_of,
    integers_of,
    lifted,
    promoted,
    shape_of,
    size_of,
)
from mindrt.ir import Value, dims, dtypes, require
from mindrt.ir.deferral import static
from mindrt.serving.methods import Axes

__all__ = [
    "arange", "asarray", "broadcast_arrays", "broadcast_to", "concat", "expand_dims", "eye", "flip", "full",
    "full_like", "linspace", "matrix_transpose", "moveaxis", "ones", "ones_like", "permute_dims", "repeat", "reshape",
    "roll", "squeeze", "stack", "tile", "tril", "triu", "unstack", "zeros", "zeros_like",
]  # fmt: skip


@array_function
def asarray(obj: Operand, /, dtype: object = None, *, copy: bool | None = None) -> Value:
    return lifted(obj) if dtype is None else converted(obj, dtype_of(dtype))


@array_function
def full(shape: object, fill_value: Operand, dtype: object = None) -> Value:
    fill = lifted(fill_value) if dtype is None else converted(fill_value, dtype_of(dtype))
    return op.broadcast_to(fill, shape=shape_of(shape))


@array_function
def full_like(x: Operand, /, fill_value: Operand, dtype: object = None) -> Value:
    model = lifted(x)
    return op.broadcast_to(converted(fill_value, model.dtype if dtype is None else dtype_of(dtype)), shape=model.shape)


def _filled(name: str, fill: int) -> tuple[ArrayFunction, ArrayFunction]:
    def of_shape(shape: object, dtype: object = None) -> Value:
        return op.full(shape_of(shape), fill, dtype_of(dtype))

    def alike(x: Operand, /, dtype: object = None) -> Value:
        return op.full(lifted(x).shape, fill, lifted(x).dtype if dtype is None else dtype_of(dtype))

    return array_function(of_shape, name), array_function(alike, f"{name}_like")


zeros, zeros_like = _filled("zeros", 0)
ones, ones_like = _filled("ones", 1)


@array_function
def arange(start: Operand, /, stop: Operand = None, step: Operand = 1, dtype: object = None) -> Value:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, last, stride = promoted(*bounds)
    if first.dtype in dtypes.FLOATS:
        require(stride.scalar != 0, "the step cannot be 0")
        known = (first.scalar, last.scalar, stride.scalar)
        if known[0] is None or known[1] is None or known[2] is None:
            count = size_of(op.cast(op.ceil(op.divide(op.subtract(last, first), stride)), dtypes.INT64))
        else:
            steps = (known[1] - known[0]) / known[2]
            require(math.isfinite(steps), "cannot count from {} to {} in steps of {}", *known)
            count = math.ceil(steps)
        numbers = op.add(op.multiply(op.cast(op.iota(size=dims.maximum(count, 0)), first.dtype), stride), first)
    else:
        begin, end, by = map(size_of, bounds)
        require(1 - dims.equal(by, 0), "the step cannot be 0")
        numbers = op.arange(begin, dims.maximum(-((begin - end) // by), 0), by)
    return numbers if dtype is None else op.cast(numbers, dtype_of(dtype))


@array_function
def linspace(start: Operand, stop: Operand, /, num: object, *, dtype: object = None, endpoint: bool = True) -> Value:
    first, last, count = converted(start, dtypes.FLOAT64), converted(stop, dtypes.FLOAT64), size_of(num)
    gaps = op.scalar_of(dims.maximum(count - int(endpoint), 1), dtypes.FLOAT64)
    positions = op.cast(op.iota(size=count), dtypes.FLOAT64)
    numbers = op.add(op.multiply(positions, op.divide(op.subtract(last, first), gaps)), first)
    return op.cast(op.where(op.equal(positions, gaps), last, numbers), dtype_of(dtype))


def _diagonals(rows: object, columns: object, k: object) -> Value:
    """For each element, how far it lies above the diagonal number `k`."""
    return op.subtract(op.arange(-size_of(k), size_of(columns)), op.expand_dims(op.iota(size=size_of(rows)), 1))


@array_function
def eye(n_rows: object, n_cols: object = None, /, k: object = 0, dtype: object = None) -> Value:
    return op.cast(op.equal(_diagonals(n_rows, n_rows if n_cols is None else n_cols, k), 0), dtype_of(dtype))


def _triangle(name: str, side: int) -> ArrayFunction:
    def definition(x: Operand, /, k: object = 0) -> Value:
        value = lifted(x)
        require(value.rank >= 2, "expected a matrix, not {}", value.type)
        return op.where(op.less(op.multiply(_diagonals(value.shape[-2], value.shape[-1], k), side), 0), 0, value)

    return array_function(definition, name)


tril, triu = _triangle("tril", -1), _triangle("triu", 1)


@array_function
def reshape(x: Operand, /, shape: object, *, copy: bool | None = None) -> Value:
    return op.reshape_inferring(lifted(x), shape_of(shape))


@array_function
def broadcast_to(x: Operand, /, shape: object) -> Value:
    return op.broadcast_to(lifted(x), shape=shape_of(shape))


@array_function
def broadcast_arrays(*arrays: Operand) -> list[Value]:
    values = list(map(lifted, arrays))
    shape = op.broadcast_shapes((), *(value.shape for value in values))
    return [op.broadcast_to(value, shape=shape) for value in values]


@array_function
def expand_dims(x: Operand, /, axis: Axes = 0) -> Value:
    return op.expand_dims(lifted(x), *integers_of(axis))


@array_function
def squeeze(x: Operand, /, axis: Axes) -> Value:
    return op.squeeze(lifted(x), *integers_of(axis))


@array_function
def permute_dims(x: Operand, /, axes: Axes = None) -> Value:
    value = lifted(x)
    order = reversed(range(value.rank)) if axes is None else (axis_of(value, axis) for axis in integers_of(axes))
    return op.transpose(value, permutation=tuple(order))


@array_function
def matrix_transpose(x: Operand, /) -> Value:
    return op.matrix_transpose(lifted(x))


@array_function
def moveaxis(x: Operand, source: Axes, destination: Axes, /) -> Value:
    value = lifted(x)
    moved, places = ([axis_of(value, axis) for axis in integers_of(side)] for side in (source, destination))
    require(len(moved) == len(places), "cannot move the axes {} to {}", source, destination)
    order = [axis for axis in range(value.rank) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return op.transpose(value, permutation=tuple(order))


@array_function
def flip(x: Operand, /, axis: Axes = None) -> Value:
    value = lifted(x)
    for index in axes_of(value, axis):
        value = op.flip(value, index)
    return value


def _along(value: Value, axis: object) -> tuple[Value, int]:
    """An axis of None means the flattened tensor's."""
    return (op.reshape(value, shape=(value.type.size,)), 0) if axis is None else (value, axis_of(value, axis))


def _members(arrays: Sequence[Operand] | Value) -> list[Value]:
    """The arrays of a list in their common dtype or, as in NumPy, the rows of one array."""
    if isinstance(arrays, Value) and arrays.rank and isinstance(count := arrays.shape[0], int):
        arrays = [op.pick(arrays, 0, index) for index in range(count)]
    members = arrays if isinstance(arrays, tuple | list) else ()
    require(len(members) > 0, "expected a list of one or more arrays")
    return promoted(*members)


@array_function
def concat(arrays: Sequence[Operand] | Value, /, axis: int | None = 0) -> Value:
    parts = [_along(part, axis) for part in _members(arrays)]
    return op.concat(*(part for part, _ in parts), axis=parts[0][1])


@array_function
def stack(arrays: Sequence[Operand] | Value, /, axis: int = 0) -> Value:
    return op.stack(_members(arrays), *integers_of(axis))


@array_function
def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Value, ...]:
    value, along = _along(lifted(x), axis)
    return tuple(op.pick(value, along, index) for index in range(static(value.shape[along])))


@array_function
def tile(x: Operand, repetitions: object, /) -> Value:
    value, counts = lifted(x), shape_of(repetitions)
    value = op.expand_dims(value, *range(len(counts) - value.rank))
    return op.tile(value, (1,) * (value.rank - len(counts)) + counts)


@array_function
def repeat(x: Operand, repeats: object, /, axis: int | None = None) -> Value:
    """`repeats` is one count for all elements."""
    (value, along), count = _along(lifted(x), axis), size_of(repeats)
    spaced = op.expand_dims(value, along + 1)
    repeated = op.broadcast_to(spaced, shape=op.with_size(spaced.shape, along + 1, count))
    return op.reshape(repeated, shape=op.with_size(value.shape, along, value.shape[along] * count))


@array_function
def roll(x: Operand, /, shift: object, axis: Axes = None) -> Value:
    value, shifts = lifted(x), shape_of(shift)
    axes = (None,) if axis is None else integers_of(axis)
    require(len(shifts) in (1, len(axes)), "the shifts {} do not fit the axes {}", shifts, axis)
    for amount, each in zip(shifts * len(axes), axes, strict=False):
        rolled, along = _along(value, each)
        size = rolled.shape[along]
        tail = amount % dims.maximum(size, 1)
        parts = op.narrow(rolled, along, size - tail, tail), op.narrow(rolled, along, 0, size - tail)
        value = op.reshape(op.concat(*parts, axis=along), shape=value.shape)
    return value
