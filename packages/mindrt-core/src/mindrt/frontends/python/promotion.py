"""Brings operands to one dtype, by NumPy's rules: a Python number takes the dtype of the array that it meets."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import TypeAlias

import numpy as np

from mindrt import operators as op
from mindrt.device.foreign import as_array
from mindrt.errors import InputError, OperandError
from mindrt.frontends.python.tracing import Weak
from mindrt.ir import Array, Dim, DType, Expression, Shape, Value, constant, dims_of, dtypes, require
from mindrt.ir.builder import require_fit
from mindrt.ir.scope import current

Operand: TypeAlias = object
"""A value, a weak value, a size, a Python number, or nested lists of those."""


def dtype_of(name: object) -> DType:
    try:
        dtype: DType = np.dtype(name)  # type: ignore[call-overload]  # NumPy is the judge
    except TypeError as error:
        raise InputError(f"{name!r} is not a dtype.") from error
    if dtype not in dtypes.ALL:
        raise InputError(f"{dtype} is not a dtype that mindrt has.")
    return dtype


def lifted(operand: Operand) -> Value:
    """An operand as a value, in the dtype that it has on its own."""
    if isinstance(operand, Value | Weak):
        return operand if isinstance(operand, Value) else operand.value
    if isinstance(operand, Expression):
        require_fit(operand, dtypes.INT64)
        return op.scalar_of(operand)
    if isinstance(operand, list | tuple) and not _is_literal(operand):
        return op.stack(promoted(*operand), 0)
    return constant(as_array(operand))


def _is_literal(operand: object) -> bool:
    return (
        all(map(_is_literal, operand))
        if isinstance(operand, list | tuple)
        else not isinstance(operand, Value | Weak | Expression)
    )


def is_weak(operand: Operand) -> bool:
    return isinstance(operand, Weak | Expression | int | float) and not isinstance(operand, np.generic)


def _join(a: DType, b: DType) -> DType:
    if dtypes.BFLOAT16 in (a, b) and a != b:
        # NumPy knows bfloat16 only as a stranger. It mixes as float16 does, and the two together give float32.
        other = b if a == dtypes.BFLOAT16 else a
        joined = dtypes.FLOAT32 if other == dtypes.FLOAT16 else np.promote_types(dtypes.FLOAT16, other)
        return dtypes.BFLOAT16 if joined == dtypes.FLOAT16 else joined
    return np.promote_types(a, b)


def _kind(dtype: DType) -> int:
    return 0 if dtype == dtypes.BOOL else 2 if dtype in dtypes.FLOATS else 1


def _weak_dtype(operand: Operand) -> DType:
    if isinstance(operand, Weak):
        return operand.value.dtype
    return dtypes.BOOL if isinstance(operand, bool) else dtypes.FLOAT64 if isinstance(operand, float) else dtypes.INT64


def _common(strong: Iterable[DType], weak: Iterable[DType]) -> DType:
    dtype = reduce(_join, strong, dtypes.BOOL)
    return max((dtype, *weak), key=_kind)


def joined(*operands: Operand) -> DType:
    """The dtype in which values, weak values, sizes and Python numbers are combined."""
    strong = [operand.dtype for operand in operands if isinstance(operand, Value)]
    return _common(strong, map(_weak_dtype, filter(is_weak, operands)))


def number_as(number: object, peer: DType) -> Array:
    """A Python number in the dtype that it takes beside an array. Raises OverflowError for an integer too large."""
    with np.errstate(over="ignore"):
        return np.asarray(number, _common([peer], [_weak_dtype(number)]))


def promoted(*operands: Operand, floating: bool = False) -> list[Value]:
    """The operands in their common dtype. Under `floating`, integers and bools become float64."""
    parts = [operand if is_weak(operand) else lifted(operand) for operand in operands]
    dtype = joined(*parts)
    dtype = dtypes.FLOAT64 if floating and dtype not in dtypes.FLOATS else dtype
    return [converted(part, dtype) for part in parts]


def converted(operand: Operand, dtype: DType) -> Value:
    """A Python number must fit an integer dtype, also where it is a size or an argument that `jit` made an input."""
    if dtype in dtypes.INTEGERS:
        low, high = dtypes.lowest(dtype), dtypes.highest(dtype)
        if isinstance(operand, int | float):
            require(low <= operand <= high, "{} does not fit {}", operand, dtype)
        elif isinstance(operand, Expression):
            require_fit(operand, dtype)
        elif isinstance(operand, Weak) and operand.is_from_arguments and operand.value.dtype == dtypes.INT64 != dtype:
            require_fit(size_of(operand), dtype)
    return constant(operand, dtype) if isinstance(operand, int | float) else op.cast(lifted(operand), dtype)


def size_of(size: object) -> Dim:
    """A size, which may be an integer tensor of one element that is computed at run time."""
    if isinstance(size, Value | Weak):
        elements = dims_of(lifted(size))
        require(len(elements) == 1, "a size is one integer, not {}", lifted(size).type)
        return elements[0]
    return size if isinstance(size, Expression) else fixed(size)


def shape_of(shape: object) -> Shape:
    return tuple(map(size_of, shape)) if isinstance(shape, tuple | list) else (size_of(shape),)


def fixed(number: object) -> int:
    """An integer that decides the form of the graph, such as an axis."""
    if isinstance(number, Weak):
        number.demand()
    if isinstance(number, Value) and number.scalar is not None:
        number = number.scalar
    if not isinstance(number, int | np.integer):
        raise OperandError(f"{current().place}: expected a Python integer, not {number!r}.")
    return int(number)


def axis_of(x: Value, axis: object) -> int:
    return op.positive_axis(fixed(axis), x.rank)


def axes_of(x: Value, axis: object) -> tuple[int, ...]:
    """None means all."""
    return tuple(range(x.rank)) if axis is None else op.positive_axes(integers_of(axis), x.rank)


def integers_of(numbers: object) -> tuple[int, ...]:
    return tuple(map(fixed, numbers)) if isinstance(numbers, tuple | list) else (fixed(numbers),)
