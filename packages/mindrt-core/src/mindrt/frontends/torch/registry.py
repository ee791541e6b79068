"""The table of converters, and the few things that all of them use.

A converter is called as `convert(out, *arguments)`, with the arguments of the operator's schema and its defaults filled
in. A tensor arrives as a `Value`, a SymInt or SymBool as a `Dim`, and a SymFloat as a float64 `Value` of rank 0.

`out` is the type that Torch inferred for the first result (or a list of types, where the operator returns a list), so
no converter repeats Torch's rules of promotion or shape. The importer casts and reshapes whatever is returned to
Torch's types. So a converter may leave its result in float32 for a 16-bit tensor, and may ignore `keepdim`.
It may leave off results at the end: a graph that reads one of those has the node run in Torch.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from mindrt import operators as op
from mindrt.errors import UnsupportedError
from mindrt.ir import Dim, DType, Expression, Shape, Value, constant, dtypes
from mindrt.ir.builder import require_fit

Number: TypeAlias = Value | Dim | float
"""What may stand where a schema says Tensor or Scalar."""
Converter: TypeAlias = Callable[..., Value | Sequence[Value | None]]
ConverterT = TypeVar("ConverterT", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
"""By operator, as in "aten.add", or by one overload of it, as in "aten.max.dim", which goes first."""


class Unconvertible(UnsupportedError):
    """A converter cannot express this one use of its operator, which is then left to Torch."""


def converter(*names: str) -> Callable[[ConverterT], ConverterT]:
    """Register a converter. A name is in the `aten` namespace unless it starts with "prims."."""

    def register(convert: ConverterT) -> ConverterT:
        CONVERTERS.update({name if name.startswith("prims.") else f"aten.{name}": convert for name in names})
        return convert

    return register


def converter_for(overload: str) -> Converter | None:
    return CONVERTERS.get(overload) or CONVERTERS.get(overload.rpartition(".")[0])


def operand(x: Number, dtype: DType) -> Value:
    """A tensor or a scalar as a value of `dtype`. An integer that does not fit wraps around, as in Torch."""
    if isinstance(x, Value):
        return op.cast(x, dtype)
    if isinstance(x, Expression):
        require_fit(x, dtypes.INT64)
        return op.scalar_of(x, dtype)
    with np.errstate(all="ignore"):
        return constant(np.asarray(x).astype(dtype))


def fixed(x: Number, what: str) -> float:
    """A scalar that the IR holds as an attribute."""
    if isinstance(x, Value | Expression):
        raise Unconvertible(f"its {what} changes from call to call")
    return x


def fixed_sizes(sizes: Iterable[Dim], what: str) -> tuple[int, ...]:
    return tuple(int(fixed(size, what)) for size in sizes)


def at_least_vector(x: Value) -> Value:
    """Torch lets a scalar have the axes 0 and -1."""
    return x if x.rank else op.reshape(x, shape=(1,))


def axis_of(x: Value, dim: int) -> int:
    return op.positive_axis(dim, max(x.rank, 1))


def before_reshapes(x: Value) -> Value:
    while x.producer and x.producer.operator is op.reshape:
        x = x.producer.inputs[0]
    return x


def reshaped(x: Value, shape: Shape) -> Value:
    """One reshape for a chain of them, and none where the chain ends at the shape it started from."""
    return x if x.shape == shape else op.reshape(before_reshapes(x), shape=shape)
