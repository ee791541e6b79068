"""Sizes as a flat table that JSON can hold. A row refers to earlier rows by their places.

    [7]                                              a number
    ["symbol", low, high, name, source]
    ["polynomial", low, high, [3, 0, 1], [-1]]       3 * row 0 * row 1 - 1
    ["min", low, high, 2, 0]                         a function of rows 2 and 0

Rows keep the order in which their expressions were made. That order also sorts a product's factors, so what is read
back is in normal form as it stands, and is the very object that arithmetic on the new symbols gives.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from mindrt.errors import UnsupportedError
from mindrt.ir import dims, float_dims, overflow  # noqa: F401  # they define the functions that rows name
from mindrt.ir.expressions import (
    FUNCTIONS,
    Call,
    Dim,
    Expression,
    Polynomial,
    Symbol,
    in_order,
    interned_call,
    interned_polynomial,
)

Row: TypeAlias = list[int | str | list[int]]


def write_sizes(sizes: Iterable[Dim]) -> tuple[list[Row], dict[Dim, int]]:
    """The rows for `sizes` and all their parts, and the place of each.

    A size that calls a function which was not made by `define`, or is of a backend's own class, is unsupported.
    """
    wanted = list(sizes)
    rows: list[Row] = []
    places: dict[Dim, int] = {}

    def place(dim: Dim) -> int:
        if dim not in places:
            rows.append(row_of(dim) if isinstance(dim, Expression) else [int(dim)])
            places[dim] = len(rows) - 1
        return places[dim]

    def row_of(size: Expression) -> Row:
        low, high = map(int, size.bounds)
        if isinstance(size, Symbol):
            return ["symbol", low, high, size.name, size.source]
        if isinstance(size, Polynomial):
            terms = ([int(times), *map(place, monomial)] for monomial, times in size.terms.items())
            return ["polynomial", low, high, *terms]
        if isinstance(size, Call) and FUNCTIONS.get(size.function.name) is size.function:
            return [size.function.name, low, high, *map(place, size.arguments)]
        raise UnsupportedError(f"the size {size} cannot be saved.")

    for dim in (*in_order(wanted), *wanted):
        place(dim)
    return rows, places


def read_sizes(rows: Iterable[Sequence[Any]]) -> list[Dim]:
    """The size of each row that `write_sizes` gave, over new symbols."""
    sizes: list[Any] = []
    at = sizes.__getitem__
    for row in rows:
        match row:
            case [number]:
                sizes.append(number)
            case ["symbol", low, high, name, source]:
                sizes.append(Symbol(name, source, (low, high)))
            case ["polynomial", low, high, *terms]:
                sizes.append(interned_polynomial({tuple(map(at, term[1:])): term[0] for term in terms}, (low, high)))
            case [name, low, high, *arguments] if name in FUNCTIONS:
                sizes.append(interned_call(FUNCTIONS[name], tuple(map(at, arguments)), (low, high)))
            case _:
                raise ValueError(f"{row!r} is no row of a table of sizes")
    return sizes
