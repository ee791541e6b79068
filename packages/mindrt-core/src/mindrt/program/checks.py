"""Evaluates a graph's checks at one shape, and words a failure in the user's terms."""

from collections.abc import Iterable

from mindrt.errors import InputError
from mindrt.ir import Check, Expression, Sizes, ValueType, dims
from mindrt.ir.graph import name_origins
from mindrt.ir.types import format_type


def enforce(checks: Iterable[Check], sizes: Sizes) -> None:
    for check in checks:
        if not sizes[check.condition]:
            raise InputError(_explain(check, sizes))


def _explain(check: Check, sizes: Sizes) -> str:
    facts = [_resolve(fact, sizes) for fact in check.facts]
    sentences = [f"{name_origins(check.origins)}: {check.message.format(*facts)}."]
    if symbols := sorted(check.symbols, key=lambda symbol: symbol.serial):
        told = (f"{it.name!r} is {sizes[it]}" + (f" from {it.source}" if it.source else "") for it in symbols)
        sentences.append(f"Here {', and '.join(told)}.")
    for size, cap in dims.caps(check.condition).items():
        if sizes[size] > cap:
            sentences.append(f"The model cuts {str(size)!r} out of a table of {cap}, so it can be at most {cap}.")
    return " ".join(sentences)


def _resolve(fact: object, sizes: Sizes) -> object:
    """A fact with numbers for its sizes, as far as they are bound yet."""
    if isinstance(fact, ValueType):
        return format_type(fact.dtype, (_resolve(size, sizes) for size in fact.shape))
    if isinstance(fact, tuple):
        return tuple(_resolve(part, sizes) for part in fact)
    return sizes[fact] if isinstance(fact, Expression) and fact.symbols <= sizes.keys() else fact
