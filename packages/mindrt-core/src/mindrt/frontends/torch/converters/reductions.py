"""Sums, extremes, variances and orderings along axes."""

from collections.abc import Sequence

from mindrt import operators as op
from mindrt.frontends.torch.converters.elementwise import working_dtype
from mindrt.frontends.torch.registry import Number, at_least_vector, axis_of, converter, operand, reshaped
from mindrt.ir import Dim, Operator, Value, ValueType, dims, dtypes

Axes = Sequence[int] | int | None


def axes_of(x: Value, axes: Axes) -> tuple[int, ...]:
    """None, and for most operators an empty list too, means all axes."""
    listed = [axes] if isinstance(axes, int) else axes
    return op.positive_axes(listed, x.rank) if listed and x.rank else tuple(range(x.rank))


def _reduction(reduce: Operator, *names: str) -> None:
    @converter(*names)
    def convert(out: ValueType, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
        return reduce(op.cast(x, out.dtype), axes=axes_of(x, axes))


def _arithmetic(reduce: Operator, *names: str) -> None:
    @converter(*names)
    def convert(out: ValueType, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
        return reduce(_as_numbers(x, out), axes=axes_of(x, axes))


def _as_numbers(x: Value, out: ValueType) -> Value:
    x = op.cast(x, out.dtype)
    return op.cast(x, working_dtype(x.dtype)) if x.dtype == dtypes.BOOL else x


def _truth(reduce: Operator, name: str) -> None:
    @converter(name)
    def convert(out: ValueType, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
        truths = op.cast(x, dtypes.BOOL)
        return truths if axes == [] else reduce(truths, axes=axes_of(x, axes))


def _running(accumulate: Operator, name: str) -> None:
    converter(name)(lambda out, x, dim: accumulate(at_least_vector(_as_numbers(x, out)), axis=axis_of(x, dim)))


def _extreme(reduce: Operator, locate: Operator, name: str) -> None:
    @converter(f"arg{name}")
    def position(out: ValueType, x: Value, dim: int | None, keepdim: bool) -> Value:
        along = reshaped(x, (x.type.size,)) if dim is None else at_least_vector(x)
        return locate(along, axis=axis_of(x, dim or 0))

    @converter(f"{name}.dim")
    def both(out: ValueType, x: Value, dim: int, keepdim: bool) -> list[Value]:
        return [reduce(x, axes=axes_of(x, dim)), position(out, x, dim, keepdim)]

    _reduction(reduce, f"a{name}", f"{name}.default")


_arithmetic(op.reduce_sum, "sum", "prims.sum")
_arithmetic(op.reduce_product, "prod")
_arithmetic(op.reduce_mean, "mean")
_truth(op.reduce_max, "any")
_truth(op.reduce_min, "all")
_running(op.cumulative_sum, "cumsum")
_running(op.cumulative_product, "cumprod")
_extreme(op.reduce_max, op.argmax, "max")
_extreme(op.reduce_min, op.argmin, "min")


def moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean, and the variance without correction, in float32 at least."""
    mean = op.reduce_mean(op.widened(x), axes=axes)
    centred = op.subtract(op.widened(x), mean)
    return mean, op.reduce_mean(op.multiply(centred, centred), axes=axes)


@converter("var_mean")
def variance_and_mean(
    out: ValueType, x: Value, axes: Axes, correction: Number | None, keepdim: bool = False
) -> list[Value]:
    reduced = axes_of(x, axes)
    mean, variance = moments(x, reduced)
    if correction != 0:
        count = op.scalar_of(dims.product(x.shape[axis] for axis in reduced), variance.dtype)
        freedom = op.relu(op.subtract(count, operand(1 if correction is None else correction, count.dtype)))
        variance = op.multiply(variance, op.divide(count, freedom))
    return [variance, mean]


converter("var", "prims.var")(lambda *arguments, **keywords: variance_and_mean(*arguments, **keywords)[0])


@converter("sort")
def sort(out: ValueType, x: Value, dim: int, descending: bool, *, stable: bool | None = None) -> Sequence[Value]:
    return op.sort.many(at_least_vector(x), axis=axis_of(x, dim), descending=descending)


@converter("topk")
def top(out: ValueType, x: Value, count: Dim, dim: int, largest: bool, ordered: bool) -> list[Value]:
    return list(op.top_k.many(at_least_vector(x), axis=axis_of(x, dim), count=count, descending=largest))
