"""Arithmetic on dimensions beyond `+ - * // %`. A condition is a dimension that is 0 or 1."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias, TypeGuard

from mindrt.ir.expressions import (
    Bounds,
    Call,
    Dim,
    Expression,
    SizeFunction,
    Symbol,
    bounds_of,
    call,
    define,
    in_order,
    terms_of,
)

Shape: TypeAlias = tuple[Dim, ...]

_MOST_BROADCAST = 8
"""Sizes in one flat call. More are nested, so that one more operand costs the same however many came before."""


def _hull(*bounds: Bounds) -> Bounds:
    return min(low for low, _ in bounds), max(high for _, high in bounds)


_MINIMUM = define("min", min, lambda a, b: (min(a[0], b[0]), min(a[1], b[1])))
_MAXIMUM = define("max", max, lambda a, b: (max(a[0], b[0]), max(a[1], b[1])))
_IS_ZERO = define("is_zero", lambda a: int(a == 0), lambda a: (0, int(a[0] <= 0 <= a[1])))
_IS_NEGATIVE = define("is_negative", lambda a: int(a < 0), lambda a: (int(a[1] < 0), int(a[0] < 0)))
_SELECT = define("select", lambda condition, a, b: a if condition else b, lambda _, a, b: _hull(a, b))
_BROADCAST = define("broadcast", lambda *sizes: next((size for size in sizes if size != 1), 1), _hull)


def _arguments(function: SizeFunction, dim: Dim) -> tuple[Dim, ...]:
    return dim.arguments if isinstance(dim, Call) and dim.function is function else ()


def _ordered(parts: Iterable[Dim]) -> list[Dim]:
    return sorted(parts, key=lambda dim: dim.serial if isinstance(dim, Expression) else math.inf)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is certain."""
    if bounds_of(b - a)[0] >= 0:
        return True
    return any(bounds_of(b - part)[0] >= 0 for part in _arguments(_MINIMUM, a)) or any(
        bounds_of(part - a)[0] >= 0 for part in _arguments(_MAXIMUM, b)
    )


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else call(_MINIMUM, *_ordered((a, b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return b
    return a if at_most(b, a) else call(_MAXIMUM, *_ordered((a, b)))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def ceil_divide(dividend: Dim, divisor: Dim) -> Dim:
    """The quotient rounded up, for a positive divisor."""
    return (dividend + divisor - 1) // divisor


def product(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total *= size
    return total


def equal(a: Dim, b: Dim) -> Dim:
    first, second = _ordered((a, b))
    return call(_IS_ZERO, first - second)


def less(a: Dim, b: Dim) -> Dim:
    if at_most(b, a):
        return 0
    return call(_IS_NEGATIVE, a - b)


def less_equal(a: Dim, b: Dim) -> Dim:
    return 1 - less(b, a)


def either(a: Dim, b: Dim) -> Dim:
    return maximum(a, b)


def both(a: Dim, b: Dim) -> Dim:
    return minimum(a, b)


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    if isinstance(condition, int):
        return if_true if condition else if_false
    # "Where a equals b take a, else b" is b: exporters' Reshape and Expand sizes often have this form.
    if if_true == if_false or condition == equal(if_true, if_false):
        return if_false
    return call(_SELECT, condition, if_true, if_false)


def can_broadcast(a: Dim, b: Dim) -> Dim:
    return either(equal(a, b), either(equal(a, 1), equal(b, 1)))


def broadcast(a: Dim, b: Dim) -> Dim:
    """`b if a == 1 else a`, given that `can_broadcast(a, b)` holds."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for one, other in ((a, b), (b, a)):
        if isinstance(one, int) or _is_one_only_with(one, other):
            return one
    flat = {*(_arguments(_BROADCAST, a) or (a,)), *(_arguments(_BROADCAST, b) or (b,))}
    return call(_BROADCAST, *_ordered(flat if len(flat) <= _MOST_BROADCAST else (a, b)))


def _is_one_only_with(dim: Expression, other: Dim) -> bool:
    """Whether `dim == 1` implies `other == 1`, as for `length` and `min(length, 512)`, or for any `2 * length`."""
    if not dim.bounds[0] <= 1 <= dim.bounds[1] or math.gcd(*terms_of(dim).values()) > 1:
        return True
    if not isinstance(dim, Symbol) or not isinstance(other, Expression) or other.symbols != {dim}:
        return False
    return typical(other, 1) == 1


def symbols_of(parts: Iterable[object]) -> frozenset[Symbol]:
    """The symbols in the dimensions among `parts`, looking into tuples and into whatever has `symbols`."""
    # Most sizes share their set with others, and each set is then read only once.
    sets: set[frozenset[Symbol]] = set()
    waiting = list(parts)
    while waiting:
        part = waiting.pop()
        if isinstance(part, tuple):
            waiting.extend(part)
        elif symbols := getattr(part, "symbols", None):
            sets.add(frozenset(symbols))
    return sets.pop() if len(sets) == 1 else frozenset().union(*sets)


def is_static(shape: Shape) -> TypeGuard[tuple[int, ...]]:
    return not any(isinstance(size, Expression) for size in shape)


def caps(dim: Dim) -> dict[Expression, int]:
    """Each `min(size, constant)` within `dim`: the mark that slicing a table of fixed length leaves."""
    found = {}
    for part in in_order([dim]):
        match _arguments(_MINIMUM, part):
            case (Expression() as size, int() as cap):
                found[size] = cap
    return found


class Sizes(dict[Dim, int]):
    """The value of any dimension under one binding of the symbols. Each expression is evaluated once."""

    def __init__(self, bindings: Mapping[Symbol, int] | Iterable[tuple[Symbol, int]] = ()) -> None:
        self.update(bindings)  # type: ignore[arg-type]  # a Symbol is a Dim, but mappings are invariant

    def __missing__(self, dim: Dim) -> int:
        if not isinstance(dim, Expression):
            self[dim] = dim
            return dim
        lookup = self.__getitem__
        waiting = [dim]
        while waiting:
            top = waiting[-1]
            for part in top.parts:
                if part not in self:
                    waiting.append(part)
                    break
            else:
                value = self[waiting.pop()] = top.evaluate(lookup)
        return value

    def of(self, shape: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self.__getitem__, shape))

    def resolve(self, attribute: object) -> object:
        """An attribute with each expression in it replaced by its value."""
        if isinstance(attribute, tuple):
            return tuple(map(self.resolve, attribute))
        return self[attribute] if isinstance(attribute, Expression) else attribute


def typical(dim: Dim, symbol: int = 64) -> int:
    """`dim` with every symbol taken as `symbol`: a guess, for choices that affect speed or memory only."""

    def lookup(part: Dim) -> int:
        return part.guesses[symbol] if isinstance(part, Expression) else part

    waiting = [dim] if isinstance(dim, Expression) else []
    while waiting:
        top = waiting.pop()
        if symbol in top.guesses:
            continue
        if unknown := [part for part in top.parts if symbol not in part.guesses]:
            waiting += [top, *unknown]
        else:
            top.guesses[symbol] = symbol if isinstance(top, Symbol) else top.evaluate(lookup)
    return lookup(dim)
