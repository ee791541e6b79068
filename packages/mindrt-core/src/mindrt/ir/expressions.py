"""Integer expressions over symbols, kept as polynomials so that equal sizes look equal.

Expressions are interned: `a == b` is identity, and means that the two are equal for every binding of their symbols.
An expression without symbols is always a plain `int`. Expressions may be of any depth and share their parts, so
whatever walks them keeps a stack of its own and visits each part once.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from typing import TypeAlias
from weakref import ref

from mindrt.forking import hold_across_fork

Bounds: TypeAlias = tuple[int, int]
Monomial: TypeAlias = tuple["Expression", ...]
Terms: TypeAlias = dict[Monomial, int]

LARGEST_SIZE = 2**48
_FARTHEST = 2**4096
"""Past any product of a small tensor's elements. Bounds and products stop here, or squaring could fill the memory."""
_MOST_TERMS = 64
_MOST_FACTORS = 64
"""A larger sum or product keeps its operands whole, so that a step in a long chain costs no more than the first."""
_LONGEST_REPEAT = 24
"""Characters. A longer part that is used twice is printed once, under a name."""
_PRINTED_DEPTH = 10
_REMEMBERED_RESULTS = 2048
"""Of each operation. A compilation works out the same few sizes and strides again and again."""
_serials = itertools.count()
_serial = attrgetter("serial")


class Expression:
    """A size that is known only at run time."""

    __slots__ = ("__weakref__", "bounds", "depth", "guesses", "parts", "serial", "symbols")

    def __init__(self, parts: Iterable[Dim], bounds: Bounds) -> None:
        self.parts = tuple({part: None for part in parts if isinstance(part, Expression)})
        self.symbols: frozenset[Symbol] = frozenset()
        self.depth: int = 1
        for part in self.parts:
            if part.symbols is not self.symbols:
                self.symbols = _union(self.symbols, part.symbols) if self.symbols else part.symbols
            self.depth = max(self.depth, part.depth + 1)
        self.bounds = _saturated(bounds[0]), _saturated(bounds[1])
        self.serial = next(_serials)
        """Greater than those of its parts."""
        self.guesses: dict[int, int] = {}
        """What `dims.typical` has worked out: the value when every symbol is the key."""

    def evaluate(self, lookup: Callable[[Dim], int]) -> int:
        """The value, given those of the parts."""
        raise NotImplementedError

    def format(self, depth: int) -> str:
        """Text that goes `depth` parts deep."""
        return _format(self, depth)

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
class SizeFunction:
    """An integer function that polynomials cannot express."""

    name: str
    apply: Callable[..., int]
    bounds: Callable[..., Bounds]


FUNCTIONS: dict[str, SizeFunction] = {}
"""The functions that a saved size can call."""


def define(name: str, apply: Callable[..., int], bounds: Callable[..., Bounds]) -> SizeFunction:
    FUNCTIONS[name] = SizeFunction(name, apply, bounds)
    return FUNCTIONS[name]


class Call(Expression):
    """A function of other expressions."""

    __slots__ = ("arguments", "function")

    def __init__(self, function: SizeFunction, arguments: tuple[Dim, ...], bounds: Bounds | None = None) -> None:
        super().__init__(arguments, bounds or function.bounds(*map(bounds_of, arguments)))
        self.function = function
        self.arguments = arguments

    def evaluate(self, lookup: Callable[[Dim], int]) -> int:
        return self.function.apply(*map(lookup, self.arguments))


class Polynomial(Expression):
    """A sum of products of symbols and calls."""

    __slots__ = ("terms",)

    def __init__(self, terms: Terms, bounds: Bounds | None = None) -> None:
        super().__init__(itertools.chain.from_iterable(terms), bounds or _polynomial_bounds(terms))
        self.terms = terms

    def evaluate(self, lookup: Callable[[Dim], int]) -> int:
        total = 0
        for monomial, term in self.terms.items():
            for factor in monomial:
                term *= lookup(factor)
            total += term
        return total


def in_order(roots: Iterable[Dim]) -> list[Expression]:
    """Each expression within `roots` once, after its parts."""
    waiting = [root for root in roots if isinstance(root, Expression)]
    found = set(waiting)
    while waiting:
        for part in waiting.pop().parts:
            if part not in found:
                found.add(part)
                waiting.append(part)
    return sorted(found, key=_serial)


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
    return interned_polynomial(terms)


def call(function: SizeFunction, *arguments: Dim) -> Dim:
    if not any(isinstance(argument, Expression) for argument in arguments):
        return int(function.apply(*arguments))
    result = interned_call(function, arguments)
    low, high = result.bounds
    return low if low == high else result


def interned_polynomial(terms: Terms, bounds: Bounds | None = None) -> Expression:
    """The one polynomial of these terms, which are simplified already."""
    return _intern(frozenset(terms.items()), lambda: Polynomial(terms, bounds))


def interned_call(function: SizeFunction, arguments: tuple[Dim, ...], bounds: Bounds | None = None) -> Expression:
    return _intern((function, arguments), lambda: Call(function, arguments, bounds))


@lru_cache(_REMEMBERED_RESULTS)
def _sum(first: Expression, second: Dim) -> Dim:
    total = dict(terms_of(first))
    for monomial, times in terms_of(second).items():
        total[monomial] = total.get(monomial, 0) + times
    if isinstance(second, Expression) and sum(map(bool, total.values())) > _MOST_TERMS:
        return call(_SUM, first, second)
    return from_terms(total)


@lru_cache(_REMEMBERED_RESULTS)
def _product(first: Expression, second: Dim) -> Dim:
    left, right = terms_of(first), terms_of(second)
    if isinstance(second, Expression) and (
        len(left) * len(right) > _MOST_TERMS or max(map(len, left)) + max(map(len, right)) > _MOST_FACTORS
    ):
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
    if isinstance(divisor, int) and divisor > 0:
        terms = terms_of(dividend)
        is_known = all(times % divisor == 0 for monomial, times in terms.items() if monomial)
        return terms.get((), 0) % divisor if is_known else call(REMAINDER, dividend, divisor)
    exact = dividend - floor_divide(dividend, divisor) * divisor
    return exact if isinstance(exact, int) else call(REMAINDER, dividend, divisor)


@lru_cache(_REMEMBERED_RESULTS)
def _union(first: frozenset[Symbol], second: frozenset[Symbol]) -> frozenset[Symbol]:
    """An existing set where possible. Copies would make a graph of many symbols quadratic in time and memory."""
    smaller, larger = (first, second) if len(first) < len(second) else (second, first)
    return larger if smaller <= larger else larger | smaller


def _saturated(number: int) -> int:
    return number if abs(number) < _FARTHEST else _FARTHEST if number > 0 else -_FARTHEST


def _rank(monomial: Monomial) -> tuple[int, ...]:
    return (len(monomial), *(factor.serial for factor in reversed(monomial)))


def _monomial(factors: Iterable[Expression]) -> Monomial:
    return tuple(sorted(factors, key=_serial))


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


def _polynomial_bounds(terms: Terms) -> Bounds:
    low = high = 0
    for monomial, coefficient in terms.items():
        term = (coefficient, coefficient)
        for factor in monomial:
            term = _product_bounds(term, factor.bounds)
        low += term[0]
        high += term[1]
    return low, high


def _product_bounds(left: Bounds, right: Bounds) -> Bounds:
    corners = (left[0] * right[0], left[0] * right[1], left[1] * right[0], left[1] * right[1])
    return min(corners), max(corners)


def _quotient_bounds(dividend: Bounds, divisor: Bounds) -> Bounds:
    if divisor[0] > 0:
        corners = [a // b for a in dividend for b in divisor]
        return min(corners), max(corners)
    reach = max(map(abs, dividend))
    return (0 if min(dividend[0], divisor[0]) >= 0 else -reach), reach


QUOTIENT = define("div", lambda a, b: a // b if b else 0, _quotient_bounds)
REMAINDER = define("mod", lambda a, b: a % b if b else 0, lambda a, b: (min(0, b[0] + 1), max(0, b[1] - 1)))
_SUM = define("sum", lambda a, b: a + b, lambda a, b: (a[0] + b[0], a[1] + b[1]))
_PRODUCT = define("product", lambda a, b: _saturated(a * b), _product_bounds)


def _format(root: Expression, depth: int) -> str:
    uses = Counter([root])
    level = [root]
    opened = set()
    for _ in range(depth):
        opened.update(level)
        parts = [part for expression in level for part in expression.parts]
        level = [part for part in dict.fromkeys(parts) if part not in uses]
        uses.update(parts)

    texts: dict[Dim, str] = {}
    named: list[str] = []
    for part in sorted(uses, key=_serial):
        text = _spell(part, lambda dim: texts.get(dim) or str(dim)) if part in opened or not part.parts else "..."
        if uses[part] > 1 and part.parts and len(text) > _LONGEST_REPEAT:
            named.append(f"#{len(named) + 1} = {text}")
            text = f"#{len(named)}"
        texts[part] = text
    return f"({texts[root]} where {'; '.join(named)})" if named else texts[root]


def _spell(expression: Expression, text_of: Callable[[Dim], str]) -> str:
    if isinstance(expression, Call):
        return f"{expression.function.name}({', '.join(map(text_of, expression.arguments))})"
    if not isinstance(expression, Polynomial):
        return repr(expression)
    printed = []
    for monomial in sorted(expression.terms, key=_rank, reverse=True):
        times, factors = expression.terms[monomial], list(map(text_of, monomial))
        words = factors if abs(times) == 1 and factors else [str(abs(times)), *factors]
        printed.append(("- " if times < 0 else "+ ") + "*".join(words))
    return " ".join(printed).removeprefix("+ ")


_interned: dict[Hashable, ref[Expression]] = {}
_interning = threading.RLock()
hold_across_fork(_interning)


def _intern(key: Hashable, make: Callable[[], Expression]) -> Expression:
    with _interning:
        known = _interned.get(key)
        found = known() if known else None
        if found is None:
            found = make()
            _interned[key] = ref(found, partial(_interned.pop, key))
        return found
