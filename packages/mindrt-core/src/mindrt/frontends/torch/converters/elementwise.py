"""Arithmetic, comparisons and logic, with Torch's promotion of dtypes."""

import math
from collections.abc import Callable

import torch

from mindrt import operators as op
from mindrt.frontends.torch.registry import Number, converter, operand
from mindrt.frontends.torch.tensors import IR_DTYPES, TORCH_DTYPES
from mindrt.ir import DType, Expression, Value, ValueType, dtypes

Formula = Callable[..., Value]


def working_dtype(result: DType) -> DType:
    """Torch takes 16-bit floats through the steps of one operator in float32. The IR has no arithmetic on bools."""
    return dtypes.INT32 if result == dtypes.BOOL else dtypes.accumulator(result)


def operands(out: ValueType, *given: Number) -> list[Value]:
    """The operands of a single step. Widening changes its result only where that saves a scalar from being rounded."""
    narrow = out.dtype in dtypes.HALVES and all(isinstance(x, Value) and x.dtype == out.dtype for x in given)
    return [operand(x, out.dtype if narrow else working_dtype(out.dtype)) for x in given]


def single_step(name: str, formula: Formula) -> None:
    converter(name)(lambda out, *given: formula(*operands(out, *given)))


def several_steps(*names: str) -> Callable[[Formula], Formula]:
    """Register a formula whose positional arguments are all operands."""

    def register(formula: Formula) -> Formula:
        converter(*names)(lambda out, *given: formula(*(operand(x, working_dtype(out.dtype)) for x in given)))
        return formula

    return register


def _on_floats(rounding: Formula) -> Formula:
    return lambda x: rounding(x) if x.dtype in dtypes.FLOATS else x


def _truncate(x: Value) -> Value:
    return op.where(op.less(x, 0), op.ceil(x), op.floor(x))


def _sign(x: Value) -> Value:
    # Torch's sign of NaN is 0.
    return op.subtract(op.cast(op.greater(x, 0), x.dtype), op.cast(op.less(x, 0), x.dtype))


def _is_negative(x: Value) -> Value:
    """The sign bit of anything but NaN. Only its reciprocal shows that of a zero."""
    return op.logical_or(op.less(x, 0), op.less(op.divide(1, x), 0)) if x.dtype in dtypes.FLOATS else op.less(x, 0)


_SINGLE_STEPS: dict[str, Formula] = {
    **{
        function.name: function
        for function in (
            op.sqrt, op.exp, op.expm1, op.log, op.log1p, op.erf, op.sigmoid, op.sin, op.cos, op.tan, op.asin, op.acos,
            op.atan, op.atan2, op.sinh, op.cosh, op.tanh, op.asinh, op.acosh, op.atanh, op.remainder, op.fmod,
            op.maximum, op.minimum,
        )
    },
    "neg": op.negative,
    "abs": op.absolute,
    "sign": _sign,
    "sgn": _sign,
    "floor": _on_floats(op.floor),
    "ceil": _on_floats(op.ceil),
    "trunc": _on_floats(_truncate),
    "round.default": _on_floats(op.rint),
    "reciprocal": lambda x: op.divide(1, x),
    "mul": op.multiply,
    "square": lambda x: op.multiply(x, x),
    "clamp_min": op.maximum,
    "clamp_max": op.minimum,
    "fmax": lambda x, y: op.where(op.logical_or(op.is_nan(y), op.less(y, x)), x, y),
    "fmin": lambda x, y: op.where(op.logical_or(op.is_nan(y), op.less(x, y)), x, y),
    "copysign": lambda x, y: op.where(_is_negative(y), op.negative(op.absolute(x)), op.absolute(x)),
    "bitwise_left_shift": op.shift_left,
    "bitwise_right_shift": op.shift_right,
    "__lshift__": op.shift_left,
    "__rshift__": op.shift_right,
}  # fmt: skip
for _name, _formula in _SINGLE_STEPS.items():
    single_step(_name, _formula)

several_steps("rsqrt")(op.rsqrt)
several_steps("exp2")(lambda x: op.power(2, x))
several_steps("log2")(lambda x: op.divide(op.log(x), math.log(2)))
several_steps("log10")(lambda x: op.divide(op.log(x), math.log(10)))


@converter("round.decimals")
def round_to_decimals(out: ValueType, x: Value, *, decimals: int) -> Value:
    shift, restore = (op.multiply, op.divide) if decimals >= 0 else (op.divide, op.multiply)
    return restore(op.rint(shift(op.widened(x), 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


def _scaled_sum(combine: Formula, out: ValueType, x: Number, y: Number, alpha: Number) -> Value:
    if alpha == 1:
        return combine(*operands(out, x, y))
    left, right, factor = operands(out, x, y, alpha)
    return combine(left, op.multiply(right, factor))


@converter("add")
def add(out: ValueType, x: Number, y: Number, alpha: Number) -> Value:
    return _scaled_sum(op.add, out, x, y, alpha)


@converter("sub")
def subtract(out: ValueType, x: Number, y: Number, alpha: Number) -> Value:
    return _scaled_sum(op.subtract, out, x, y, alpha)


@converter("rsub")
def subtract_from(out: ValueType, x: Number, y: Number, alpha: Number) -> Value:
    return _scaled_sum(op.subtract, out, y, x, alpha)


@several_steps("floor_divide")
def floor_divide(x: Value, y: Value) -> Value:
    rest = op.fmod(x, y)
    went_up = op.cast(op.logical_and(op.not_equal(rest, 0), op.not_equal(op.less(rest, 0), op.less(y, 0))), x.dtype)
    if x.dtype in dtypes.INTEGERS:
        return op.subtract(op.divide(x, y), went_up)
    # `floor(x / y)` is one too large where the division rounds up to a whole number, as 1 / 0.1 does.
    quotient = op.subtract(op.rint(op.divide(op.subtract(x, rest), y)), went_up)
    return op.where(op.equal(y, 0), op.divide(x, y), quotient)


@converter("div", "true_divide")
def divide(out: ValueType, x: Number, y: Number, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(operand(x, working_dtype(out.dtype)), operand(y, working_dtype(out.dtype)))
    quotient = op.divide(*operands(out, x, y))
    return _on_floats(_truncate)(quotient) if rounding_mode else quotient


_POWERS: dict[object, Formula] = {
    1: lambda x: x,
    2: lambda x: op.multiply(x, x),
    3: lambda x: op.multiply(op.multiply(x, x), x),
    0.5: op.sqrt,
    -0.5: op.rsqrt,
    -1: lambda x: op.divide(1, x),
    -2: lambda x: op.divide(1, op.multiply(x, x)),
}
"""The exponents that Torch, too, takes without `pow`."""


@converter("pow")
def power(out: ValueType, x: Number, exponent: Number) -> Value:
    base, times = operands(out, x, exponent)
    return _POWERS[exponent](base) if exponent in _POWERS else op.power(base, times)


@converter("clamp", "hardtanh")
def clamp(out: ValueType, x: Value, low: Number | None, high: Number | None) -> Value:
    raised = op.cast(x, out.dtype) if low is None else op.maximum(op.cast(x, out.dtype), operand(low, out.dtype))
    return raised if high is None else op.minimum(raised, operand(high, out.dtype))


def promoted(x: Number, y: Number) -> list[Value]:
    """Two operands in the dtype in which Torch compares them."""

    def stand_in(x: Number) -> torch.Tensor | float:
        if isinstance(x, Value):
            return torch.empty((0,) * min(x.rank, 1), dtype=TORCH_DTYPES[x.dtype], device="meta")
        return 0 if isinstance(x, Expression) else x

    dtype = IR_DTYPES[torch.result_type(stand_in(x), stand_in(y))]
    return [operand(x, dtype), operand(y, dtype)]


def _comparison(name: str, compare: Formula) -> None:
    converter(name)(lambda out, x, y: compare(*promoted(x, y)))


def _in_own_dtype(name: str, formula: Formula) -> None:
    converter(name)(lambda out, *given: formula(*(operand(x, out.dtype) for x in given)))


def _as_truths(name: str, formula: Formula) -> None:
    converter(name)(lambda out, *given: formula(*(operand(x, dtypes.BOOL) for x in given)))


def _bitwise(on_bools: Formula, on_integers: Formula) -> Formula:
    return lambda x, *others: (on_bools if x.dtype == dtypes.BOOL else on_integers)(x, *others)


_comparison("eq", op.equal)
_comparison("ne", op.not_equal)
_comparison("lt", op.less)
_comparison("le", op.less_equal)
_comparison("gt", op.greater)
_comparison("ge", op.greater_equal)
_as_truths("logical_not", op.logical_not)
_as_truths("logical_and", op.logical_and)
_as_truths("logical_or", op.logical_or)
_as_truths("logical_xor", op.not_equal)
_in_own_dtype("bitwise_not", _bitwise(op.logical_not, lambda x: op.bitwise_xor(x, operand(-1, x.dtype))))
_in_own_dtype("bitwise_and", _bitwise(op.logical_and, op.bitwise_and))
_in_own_dtype("bitwise_or", _bitwise(op.logical_or, op.bitwise_or))
_in_own_dtype("bitwise_xor", _bitwise(op.not_equal, op.bitwise_xor))
converter("isnan")(lambda out, x: op.is_nan(x))
converter("signbit")(lambda out, x: _is_negative(x))


@converter("isinf")
def is_infinite(out: ValueType, x: Value) -> Value:
    return op.equal(op.absolute(x), math.inf) if x.dtype in dtypes.FLOATS else op.full(x.shape, False, dtypes.BOOL)


@converter("where.self")
def where(out: ValueType, condition: Value, x: Number, y: Number) -> Value:
    return op.where(op.cast(condition, dtypes.BOOL), operand(x, out.dtype), operand(y, out.dtype))


@converter("masked_fill")
def masked_fill(out: ValueType, x: Value, mask: Value, fill: Number) -> Value:
    return where(out, mask, fill, x)
