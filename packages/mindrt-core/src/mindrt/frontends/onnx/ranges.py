"""Annotations for attributes that may take only some numbers. The registry refuses any other, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeAlias


@dataclass(frozen=True)
class Range:
    words: str
    """Completes "it must be ..."."""
    holds: Callable[[float], bool]


_POSITIVE = Range("positive", lambda number: number > 0)
_NOT_NEGATIVE = Range("0 or more", lambda number: number >= 0)

PositiveInt: TypeAlias = Annotated[int, _POSITIVE]
PositiveInts: TypeAlias = tuple[PositiveInt, ...]
PositiveFloat: TypeAlias = Annotated[float, _POSITIVE]
Natural: TypeAlias = Annotated[int, _NOT_NEGATIVE]
Naturals: TypeAlias = tuple[Natural, ...]
NonNegativeFloat: TypeAlias = Annotated[float, _NOT_NEGATIVE]
NonZeroFloat: TypeAlias = Annotated[float, Range("other than 0", lambda number: number != 0)]
