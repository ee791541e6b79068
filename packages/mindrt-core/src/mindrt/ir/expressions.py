"""Integer expressions over symbols, kept as polynomials so that equal sizes look equal.

Expressions are interned: `a == b` is identity, and means that the two are equal for every binding of their symbols.
An expression without symbols is always a plain `int`.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias
from weakref import WeakValueDictionary

Bounds: TypeAlias = tuple[int, int]
Monomial: TypeAlias = tuple["Expression", ...]
Terms: TypeAlias = dict[Monomial, int]

LARGEST_SIZE = 2**48
_MOST_TERMS = 256
_PRINTED_DEPTH = 6
_REMEMBERED_RESULTS = 2048
"""Of each operation. A compilation works out the same few sizes and strides again and again."""
_serials = itertools.count()


class Expression:
    """A size that is known only at run time."""

    __slots__ = ("__weakref__", "bounds", "depth", "serial", "symbols")

    def __init__(self, parts: Iterable[Dim], bounds: Bounds) -> None:
        symbolic = [part for part in parts if isinstance(part, Expression)]
        self.symbols: frozenset[Symbol] = frozenset().union(*(part.symbols for part in symbolic))
        self.depth: int = 1 + max((part.depth for part in symbolic), default=0)
        self.bounds = bounds
        self.serial = next(_serials)

    def evaluate(self, lookup: Callable[[Dim], int]) -> int:
        raise NotImplementedError

    def format(self, depth: int) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.format(_PRINTED_DEPTH)

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is not known until the graph runs")

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return modulo(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return modulo(other, self)


Dim: TypeAlias = int | Expression


class Symbol(Expression):
    """A number that a run supplies: an input's size, a data-dependent size, or an element of a small tensor."""

    __slots__ = ("name", "source")

    def __init__(self, name: str, source: str = "", bounds: Bounds = (0, LARGEST_SIZE)) -> None:
        super().__init__((), bounds)
        self.symbols = frozenset({self})
        self.name = name
        self.source = source
        """Where its value comes from, for errors: "input 'input_ids'"."""

    def evaluate(self, lookup: Callable[[Dim], int]) -> int:
        raise LookupError(f"the size {self.name!r} is not bound yet")

    def format(self, depth: int) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Function:
    """An integer function that polynomials cannot express."""

    name: str
    apply: Callable[..., int]
    bounds: Callable[..., Bounds]


class Call(Expression):
    """A function of other expressions."""

    __slots__ = ("arguments", "function")

    def __init__(self, function: Function, arguments: tuple[Dim, ...]) -> None:
        super().__init__(arguments, function.bounds(*map(bounds_of, arguments)))
        self.function = function
        self.arguments = arguments

    def evaluate(self, lookup: Callable[[Dim], int]) -> int:
        return self.function.apply(*map(lookup, self.arguments))

    def format(self, depth: int) -> str:
        parts = (str(part) if isinstance(part, int) else part.format(depth - 1) for part in self.arguments)
        return f"{self.function.name}({', '.join(parts) if depth > 0 else '...'})"


class Polynomial(Expression):
    """A sum of products of symbols and calls."""

    __slots__ = ("terms",)

    def __init__(self, terms: Terms) -> None:
        low = high = 0
        for monomial, coefficient in terms.items():
            term = (coefficient, coefficient)
            for factor in monomial:
                term = _product_bounds(term, factor.bounds)
            low, high = low + term[0], high + term[1]
        super().__init__(itertools.chain.from_iterable(terms), (low, high))
        self.terms = terms

    def evaluate(self, lookup: Callable[[Dim], int]) -> int:
        return sum([math.prod(map(lookup, monomial), start=times) for monomial, times in self.terms.items()])

    def format(self, depth: int) -> str:
        printed = []
        for monomial in sorted(self.terms, key=_rank, reverse=True):
            times, factors = self.terms[monomial], [factor.format(depth) for factor in monomial]
            words = factors if abs(times) == 1 and factors else [str(abs(times)), *factors]
            printed.append(("- " if times < 0 else "+ ") + "*".join(words))
        return " ".join(printed).removeprefix("+ ")


def bounds_of(dim: Dim) -> Bounds:
    """The least and the greatest value that `dim` can take, or wider."""
    return dim.bounds if isinstance(dim, Expression) else (dim, dim)


def terms_of(dim: Dim) -> Terms:
    if isinstance(dim, Polynomial):
        return dim.terms
    if isinstance(dim, Expression):
        return {(dim,): 1}
    return {(): int(dim)} if dim else {}


def from_terms(terms: Terms) -> Dim:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not any(terms):
        return terms.get((), 0)
    (monomial, coefficient), *others = terms.items()
    if not others and coefficient == 1 and len(monomial) == 1:
        return monomial[0]
    return _intern(frozenset(terms.items()), lambda: Polynomial(terms))


def call(function: Function, *arguments: Dim) -> Dim:
    if not any(isinstance(argument, Expression) for argument in arguments):
        return int(function.apply(*arguments))
    result = _intern((function, arguments), lambda: Call(function, arguments))
    low, high = result.bounds
    return low if low == high else result


@lru_cache(_REMEMBERED_RESULTS)
def _sum(first: Expression, second: Dim) -> Dim:
    total = Counter(terms_of(first))
    total.update(terms_of(second))
    return from_terms(total)


@lru_cache(_REMEMBERED_RESULTS)
def _product(first: Expression, second: Dim) -> Dim:
    left, right = terms_of(first), terms_of(second)
    if isinstance(second, Expression) and len(left) * len(right) > _MOST_TERMS:
        return call(_PRODUCT, first, second)
    return from_terms(_multiply(left, right))


@lru_cache(_REMEMBERED_RESULTS)
def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    """Python's `//`, except that a zero divisor gives no error: the check that forbids it has the better message.

    Common factors cancel, so `batch * 384 // batch` is 384 even for an empty batch.
    """
    if isinstance(divisor, Expression):
        exact = _divide_exactly(terms_of(dividend), terms_of(divisor))
        return call(QUOTIENT, dividend, divisor) if exact is None else from_terms(exact)
    if isinstance(dividend, int) or divisor <= 0:
        return call(QUOTIENT, dividend, divisor)
    whole = {key: times // divisor for key, times in terms_of(dividend).items() if not key or times % divisor == 0}
    rest = dividend - from_terms(whole) * divisor
    common = math.gcd(divisor, *terms_of(rest).values())
    rest, divisor = from_terms({key: times // common for key, times in terms_of(rest).items()}), divisor // common
    return from_terms(whole) + call(QUOTIENT, rest, divisor)


def modulo(dividend: Dim, divisor: Dim) -> Dim:
    """Python's `%`, except that a zero divisor gives no error."""
    exact = dividend - floor_divide(dividend, divisor) * divisor
    return exact if isinstance(exact, int) else call(_REMAINDER, dividend, divisor)


def _rank(monomial: Monomial) -> tuple[int, ...]:
    return (len(monomial), *(factor.serial for factor in reversed(monomial)))


def _monomial(factors: Iterable[Expression]) -> Monomial:
    return tuple(sorted(factors, key=lambda factor: factor.serial))


def _multiply(left: Terms, right: Terms) -> Terms:
    product: Counter[Monomial] = Counter()
    for (first, times), (second, more) in itertools.product(left.items(), right.items()):
        product[_monomial(first + second)] += times * more
    return product


def _divide_exactly(dividend: Terms, divisor: Terms) -> Terms | None:
    """Long division of polynomials, or None where it leaves a remainder."""
    lead = max(divisor, key=_rank)
    quotient: Terms = {}
    rest = Counter(dividend)
    while rest:
        top = max(rest, key=_rank)
        if rest[top] % divisor[lead] or Counter(lead) - Counter(top) or len(quotient) > _MOST_TERMS:
            return None
        factor = _monomial((Counter(top) - Counter(lead)).elements())
        quotient[factor] = rest[top] // divisor[lead]
        rest.subtract(_multiply({factor: quotient[factor]}, divisor))
        rest = Counter({monomial: times for monomial, times in rest.items() if times})
    return quotient


def _product_bounds(left: Bounds, right: Bounds) -> Bounds:
    corners = [a * b for a in left for b in right]
    return min(corners), max(corners)


def _quotient_bounds(dividend: Bounds, divisor: Bounds) -> Bounds:
    if divisor[0] > 0:
        corners = [a // b for a in dividend for b in divisor]
        return min(corners), max(corners)
    reach = max(map(abs, dividend))
    return (0 if min(dividend[0], divisor[0]) >= 0 else -reach), reach


QUOTIENT = Function("div", lambda a, b: a // b if b else 0, _quotient_bounds)
_REMAINDER = Function("mod", lambda a, b: a % b if b else 0, lambda a, b: (min(0, b[0] + 1), max(0, b[1] - 1)))
_PRODUCT = Function("product", lambda a, b: a * b, _product_bounds)

_interned: WeakValueDictionary[Hashable, Expression] = WeakValueDictionary()
_interning = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release
    )


def _intern(key: Hashable, make: Callable[[], Expression]) -> Expression:
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = make()
        return found
