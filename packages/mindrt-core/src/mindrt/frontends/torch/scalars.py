"""Torch's symbolic numbers, which are SymPy expressions, as the IR's dimensions and scalar values."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import TypeAlias, TypeVar

import sympy
import torch

from mindrt import operators as op
from mindrt.errors import UnsupportedError
from mindrt.frontends.torch.registry import Number, operand
from mindrt.frontends.torch.tensors import IR_DTYPES, carrier_dtype
from mindrt.ir import Dim, DType, Shape, Value, ValueType, dims, dims_of, dtypes
from mindrt.ir.expressions import SizeFunction, call

T = TypeVar("T")
Size: TypeAlias = int | torch.SymInt
SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)

_ANY_INTEGER = (-(2**63), 2**63 - 1)


def _of_many(combine: Callable[[T, T], T]) -> Callable[..., T]:
    return lambda *parts: reduce(combine, parts)


# Both tables go by the names of SymPy's classes and of Torch's subclasses of them.
_ON_DIMS: dict[str, Callable[..., Dim]] = {
    "Add": _of_many(operator.add),
    "Mul": _of_many(operator.mul),
    "Max": _of_many(dims.maximum),
    "Min": _of_many(dims.minimum),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Identity": lambda a: a,
    "Equality": dims.equal,
    "Unequality": lambda a, b: 1 - dims.equal(a, b),
    "StrictLessThan": dims.less,
    "LessThan": dims.less_equal,
    "StrictGreaterThan": lambda a, b: dims.less(b, a),
    "GreaterThan": lambda a, b: dims.less_equal(b, a),
    "And": _of_many(dims.both),
    "Or": _of_many(dims.either),
    "Not": lambda a: 1 - a,
    "BooleanTrue": lambda: 1,
    "BooleanFalse": lambda: 0,
}

_ON_FLOATS: dict[str, Callable[..., Value]] = {
    "Add": _of_many(op.add),
    "Mul": _of_many(op.multiply),
    "Max": _of_many(op.maximum),
    "Min": _of_many(op.minimum),
    "ToFloat": lambda a: a,
    "IntTrueDiv": op.divide,
    "FloatTrueDiv": op.divide,
    "Pow": op.power,
    "FloatPow": op.power,
    "Abs": op.absolute,
    "Equality": op.equal,
    "Unequality": op.not_equal,
    "StrictLessThan": op.less,
    "LessThan": op.less_equal,
    "StrictGreaterThan": op.greater,
    "GreaterThan": op.greater_equal,
    "FloorToInt": op.floor,
    "CeilToInt": op.ceil,
    "RoundToInt": op.rint,
    "TruncToInt": lambda a: op.cast(op.cast(a, dtypes.INT64), dtypes.FLOAT64),
    **{
        f"OpaqueUnaryFn_{function.name}": function
        for function in (op.sqrt, op.exp, op.log, op.sin, op.cos, op.tan, op.sinh, op.cosh, op.tanh, op.atan)
    },
    "OpaqueUnaryFn_log2": lambda a: op.divide(op.log(a), math.log(2)),
}


def expression_of(number: object) -> sympy.Basic:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number, strict=True)


def scalar_dtype(number: object) -> DType:
    """The dtype of the tensor that stands for a Python number, or for a symbolic one."""
    if isinstance(number, bool | torch.SymBool):
        return dtypes.BOOL
    return dtypes.INT64 if isinstance(number, int | torch.SymInt) else dtypes.FLOAT64


def hint(size: Size) -> int:
    """What a size was when the graph was traced. One that depends on data is taken to be 64."""
    if isinstance(size, int):
        return size
    traced = size.node.hint
    return int(size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, 64)) if traced is None else traced)


class Scalars:
    """What each of a graph's symbolic numbers stands for."""

    def __init__(self) -> None:
        self.known: dict[sympy.Basic, Dim | Value] = {}
        self.on_demand: dict[sympy.Basic, Callable[[], Dim | Value]] = {}
        """The numbers that become inputs of the graph, but only if something needs them."""

    def knows(self, number: object) -> bool:
        """A backward graph may be given a size such as `length // 4`, and never the length."""
        expression = expression_of(number)
        return self._has(expression) or (not expression.is_Symbol and all(map(self.knows, expression.args)))

    def bind(self, number: object, meaning: Dim | Value) -> None:
        """Give a meaning to a number that has none yet."""
        if not self.knows(number):
            self.known[expression_of(number)] = meaning

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards what a body binds. The next import of that body must bind it again."""
        outer = dict(self.known)
        try:
            yield
        finally:
            self.known = outer

    def read(self, number: object, scalar: Value) -> Dim | Value:
        """The meaning of a number that a tensor of one element holds."""
        if isinstance(number, torch.SymFloat | float):
            return op.reshape(op.cast(scalar, dtypes.FLOAT64), shape=())
        return dims_of(scalar)[0]

    def number(self, number: object) -> Number:
        if isinstance(number, torch.SymFloat | float):
            expression = expression_of(number)
            return float(expression) if expression.is_number else self._real(expression)
        return self._integer(expression_of(number))

    def shape(self, sizes: Iterable[Size | torch.SymBool]) -> Shape:
        return tuple(size if isinstance(size, int) else self._integer(size.node.expr) for size in sizes)

    def type_of(self, tensor: torch.Tensor) -> ValueType:
        """The type of a traced tensor's carrier, with -1 for each size that depends on data not yet computed."""
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnsupportedError("mindrt has no sparse or nested tensors.")
        shape = self.shape(size if isinstance(size, int) or self.knows(size) else -1 for size in tensor.shape)
        dtype = IR_DTYPES.get(tensor.dtype) or carrier_dtype(tensor.dtype)
        return ValueType(dtype, (*shape, 2) if tensor.is_complex() else shape)

    def _has(self, expression: sympy.Basic) -> bool:
        return expression in self.known or expression in self.on_demand

    def _lookup(self, expression: sympy.Basic) -> Dim | Value | None:
        derivable = not expression.is_Symbol and all(map(self._has, expression.free_symbols))
        if expression not in self.known and expression in self.on_demand and not derivable:
            self.known[expression] = self.on_demand[expression]()
        if expression.is_Symbol and expression not in self.known:
            raise UnsupportedError(f"the graph uses the number {expression}, but does not say where it comes from.")
        return self.known.get(expression)

    def _integer(self, expression: sympy.Basic) -> Dim:
        if expression.is_Integer:
            return int(expression)
        found = self._lookup(expression)
        if found is None:
            found = self.known[expression] = self._derive(expression)
        return dims_of(op.cast(found, dtypes.INT64))[0] if isinstance(found, Value) else found

    def _derive(self, expression: sympy.Basic) -> Dim:
        rule = _ON_DIMS.get(type(expression).__name__)
        if rule and all(part.is_integer or part.is_Boolean or part.is_Relational for part in expression.args):
            return rule(*map(self._integer, expression.args))
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return dims.product([self._integer(expression.base)] * int(expression.exp))
        symbols = sorted(expression.free_symbols, key=str)
        if not all(symbol.is_integer for symbol in symbols):
            return dims_of(op.cast(self._real(expression), dtypes.INT64))[0]

        # Sizes such as `int(length * 1.5)` must round as Torch's do, so SymPy evaluates them, once for each new shape.
        def evaluate(*sizes: int) -> int:
            result = expression.xreplace(dict(zip(symbols, map(sympy.Integer, sizes), strict=True)))
            return int(bool(result) if result.is_Boolean else result)

        bounds = (0, _ANY_INTEGER[1]) if expression.is_nonnegative else _ANY_INTEGER
        return call(SizeFunction(type(expression).__name__, evaluate, lambda *_: bounds), *map(self._integer, symbols))

    def _real(self, expression: sympy.Basic) -> Value:
        if expression.is_number:
            return operand(float(expression), dtypes.FLOAT64)
        if expression.is_integer and all(symbol.is_integer for symbol in expression.free_symbols):
            return operand(self._integer(expression), dtypes.FLOAT64)
        if (found := self._lookup(expression)) is not None:
            return operand(found, dtypes.FLOAT64)
        rule = _ON_FLOATS.get(type(expression).__name__)
        if rule is None:
            raise UnsupportedError(f"mindrt cannot compute the number {expression}.")
        return op.cast(rule(*map(self._real, expression.args)), dtypes.FLOAT64)
