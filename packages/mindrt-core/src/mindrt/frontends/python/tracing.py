"""The front end for Python functions: tensors that record what is done to them."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from mindrt import operators as op
from mindrt.errors import InputError
from mindrt.ir import Array, Builder, Dim, DType, Expression, Origin, Value, dtypes
from mindrt.ir.scope import ACTIVE, current
from mindrt.serving.tensor import Tensor

_PACKAGE = str(Path(__file__).parents[2])


class TracingError(InputError, TypeError):
    """Python asked for a value that exists only when the traced function runs."""


class NeedsArguments(BaseException):
    """Python asked for the value of numbers among the arguments. `jit` traces again with those fixed.

    It is no Exception, so that it passes through the traced function's own handlers.
    """

    def __init__(self, positions: frozenset[int]) -> None:
        self.positions = positions


@dataclass(frozen=True)
class Weak:
    """A value that stands for a Python number, and so takes the dtype of the tensor that it meets."""

    value: Value
    numbers: frozenset[int | None]
    """The positions of the arguments that it is computed from, and None for a size or a result of control flow."""

    @property
    def is_from_arguments(self) -> bool:
        return bool(self.numbers) and None not in self.numbers

    def demand(self) -> None:
        """Have `jit` trace again with the number fixed, if it comes from the arguments alone."""
        if self.is_from_arguments:
            raise NeedsArguments(frozenset(position for position in self.numbers if position is not None))


COMPUTED: frozenset[int | None] = frozenset({None})
"""`Weak.numbers` for a number that only a run can tell."""


class Traced(Tensor):
    """A value of the graph that is being built."""

    __slots__ = ("_builder", "_numbers", "_value")

    def __init__(self, value: Value, numbers: frozenset[int | None] = frozenset()) -> None:
        self._value = value
        self._builder = current()
        self._numbers = numbers
        """As in `Weak`, and empty for any other value."""

    def _operand(self) -> Value | Weak | Dim:
        """What a definition in `mindrt.ops` is given for it."""
        self._require_in_scope()
        return Weak(self._value, self._numbers) if self._numbers else self._value

    def _require_in_scope(self) -> None:
        builder: Builder | None = ACTIVE.get()
        while builder is not None and builder is not self._builder:
            builder = builder.parent
        if builder is None:
            raise TracingError("a traced value is used outside the function or the branch that made it. Return it.")

    def _typed(self) -> Value:
        if self._value.known_type is None:
            raise TracingError(
                "this value's dtype and shape are known only at run time, since it follows `ops.python_call` or "
                "branches of different types. The functions of `mindrt.ops` work on it all the same."
            )
        return self._value

    @property
    def dtype(self) -> DType:
        return self._typed().dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Sizes that are not fixed are `TracedSize`s."""
        return tuple(map(size_for, self._typed().shape))

    @property
    def device(self) -> str:
        raise TracingError("a traced value has no device of its own: it is on that of the whole function.")

    def _on_host(self) -> Array:
        self._require_in_scope()
        if self._value.constant is not None:
            return self._value.constant
        Weak(self._value, self._numbers).demand()
        raise TracingError(
            f"{user_location()}: Python needs the value of {self!r}, which is not known while the function is traced. "
            "For `if` use `ops.cond` or `ops.where`, for `while` use `ops.while_loop`, and for other Python code "
            "`ops.python_call`."
        )

    def _exportable(self) -> Array:
        return self._on_host()

    def __hash__(self) -> int:  # type: ignore[override]  # a number among the arguments may be a dict's key
        Weak(self._value, self._numbers).demand()
        raise TracingError(f"{user_location()}: {self!r} has no value yet, so it cannot be a key.")

    def __repr__(self) -> str:
        return f"Traced({self._value.known_type or 'any type'})"


_Method: TypeAlias = Callable[["TracedSize", object], object]


def _on_sizes(name: str) -> tuple[_Method, _Method]:
    """An operator and its reflection. Among sizes they give a size, which can stand in a shape, and else a tensor."""
    apply = getattr(operator, name)

    def forward(self: TracedSize, other: object) -> object:
        size = _as_size(other)
        return getattr(Traced, f"__{name}__")(self, other) if size is None else size_for(apply(self._size, size))

    def reflected(self: TracedSize, other: object) -> object:
        size = _as_size(other)
        return getattr(Traced, f"__r{name}__")(self, other) if size is None else size_for(apply(size, self._size))

    return forward, reflected


def _as_size(operand: object) -> Dim | None:
    return operand._size if isinstance(operand, TracedSize) else operand if type(operand) is int else None


class TracedSize(Traced):
    """An integer that depends on the shapes of the arguments."""

    __slots__ = ("_size",)

    def __init__(self, size: Expression) -> None:
        super().__init__(op.scalar_of(size, dtypes.INT64), COMPUTED)
        self._size = size

    def _operand(self) -> Dim:
        self._require_in_scope()
        return self._size

    def __neg__(self) -> TracedSize:
        return self * -1

    def __repr__(self) -> str:
        return f"the size {self._size}"


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    for _prefix, _method in zip(("", "r"), _on_sizes(_name), strict=True):
        setattr(TracedSize, f"__{_prefix}{_name}__", _method)


def size_for(size: Dim) -> int:
    """A dimension as traced code sees it. A `TracedSize` does what an int does, as far as it can."""
    return TracedSize(size) if isinstance(size, Expression) else size  # type: ignore[return-value]


def is_tracing() -> bool:
    return ACTIVE.get() is not None


def user_location() -> str:
    """The line of the user's code that is being traced."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_origin(name: str) -> Origin:
    return Origin(name, location=user_location())
