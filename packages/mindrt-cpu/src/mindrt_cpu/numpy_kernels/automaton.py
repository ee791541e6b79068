"""Matches regular expressions as RE2 does: the longest match, in a time that no pattern can make exponential.

The pattern becomes Thompson's automaton. Sets of its states are the states of a second one, which is built as far as
the texts lead it. A pattern in which `re` has nothing to try again is left to that, since it is many times faster.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from mindrt.backend import RunControl
from mindrt.backend import operators as op

_MOST_REMEMBERED = 200_000
"""States, in all the moves that an automaton remembers."""
_SIZE_OF_A_MOVE = 20
"""Without its states, in states."""
_MOST_SIMPLE_PARTS = 32
_SHORT_TEXT = 2048
"""Nothing can stop `re`, and a search that fails late at every start takes the square of the text's length."""
_CHARACTERS_BETWEEN_CHECKS = 4096
_END = ""
_ACCEPTED = 0

States: TypeAlias = frozenset[int]


class _State(NamedTuple):
    """One state of Thompson's automaton."""

    targets: list[int]
    test: re.Pattern[str] | None = None
    consumes: bool = False


class Automaton:
    def __init__(self, text: str) -> None:
        pattern = op.patterns.parse_pattern(text)
        self._simple = _as_simple(pattern)
        self._fails_early = not any(isinstance(part, op.patterns.Repetition) for part in _parts(pattern)[:-1])
        self._steps = [_State([])]
        self._start = frozenset({self._add(pattern, _ACCEPTED)})
        self._moves: dict[tuple[States, str, str], tuple[bool, States]] = {}
        self._remembered = 0

    def matches(self, text: str, control: RunControl) -> bool:
        """Whether all of the text does."""
        return bool(self._simple.fullmatch(text)) if self._simple else self._longest(text, 0, control) == len(text)

    def find_all(self, text: str, least: int, control: RunControl) -> list[str]:
        """The matches of at least `least` characters, which is 1 or more. They do not overlap."""
        control.check()
        if self._simple and least == 1 and (self._fails_early or len(text) <= _SHORT_TEXT):
            return list(filter(None, self._simple.findall(text)))
        return [text[start:end] for start, end in self._spans(text, least, control)]

    def split(self, text: str, control: RunControl) -> list[str]:
        """What lies between the matches. A match of nothing takes the character after it."""
        parts, position = [], 0
        while span := self._search(text, position, control):
            parts.append(text[position : span[0]])
            position = max(span[1], span[0] + 1)
        return [*parts, text[position:]]

    def _spans(self, text: str, least: int, control: RunControl) -> Iterator[tuple[int, int]]:
        position = 0
        while span := self._search(text, position, control):
            start, end = span
            if end - start >= least:
                yield span
            position = end if end - start >= least else start + 1

    def _search(self, text: str, position: int, control: RunControl) -> tuple[int, int] | None:
        control.check()
        if self._simple and (self._fails_early or len(text) - position <= _SHORT_TEXT):
            found = self._simple.search(text, position) if position <= len(text) else None
            return found.span() if found else None
        for start in range(position, len(text) + 1):
            control.check()
            if (end := self._longest(text, start, control)) is not None:
                return start, end
        return None

    def _longest(self, text: str, start: int, control: RunControl) -> int | None:
        """The end of the longest match that begins at `start`."""
        if self._simple:
            found = self._simple.match(text, start)
            return found.end() if found else None
        states, moves, end = self._start, self._moves, None
        before = text[start - 1] if start else _END
        for position in range(start, len(text) + 1):
            if not position % _CHARACTERS_BETWEEN_CHECKS:
                control.check()
            after = text[position : position + 1]
            accepts, states = moves.get((states, before, after)) or self._move(states, before, after, control)
            if accepts:
                end = position
            if not states:
                break
            before = after
        return end

    def _move(self, states: States, before: str, after: str, control: RunControl) -> tuple[bool, States]:
        """Whether a match may end between two characters, and the states beyond the second."""
        control.check()
        reached, waiting, beyond = set(states), list(states), set()
        while waiting:
            targets, test, consumes = self._steps[waiting.pop()]
            if test and not test.match(before + after, len(before)):
                continue
            if consumes:
                beyond.update(targets)
            else:
                waiting += set(targets) - reached
                reached.update(targets)
        self._remembered += _SIZE_OF_A_MOVE + len(beyond)
        if self._remembered > _MOST_REMEMBERED:
            self._moves.clear()
            self._remembered = 0
        move = self._moves[states, before, after] = _ACCEPTED in reached, frozenset(beyond)
        return move

    def _add(self, pattern: op.patterns.Pattern, then: int) -> int:
        """Add the states for `pattern`, which lead on to `then`, and return the first."""
        match pattern:
            case op.patterns.Character(source):
                return self._append(_State([then], re.compile(source), consumes=True))
            case op.patterns.Assertion(source):
                return self._append(_State([then], re.compile(source)))
            case op.patterns.Choice(parts):
                return self._append(_State([self._add(part, then) for part in parts]))
            case op.patterns.Series(parts):
                for part in reversed(parts):
                    then = self._add(part, then)
                return then
        part, least, most = pattern
        first = then
        if most is None:
            first = self._append(_State([then]))
            self._steps[first].targets.append(self._add(part, first))
        for _ in range(least, most or 0):
            first = self._append(_State([self._add(part, first), then]))
        for _ in range(least):
            first = self._add(part, first)
        return first

    def _append(self, step: _State) -> int:
        self._steps.append(step)
        return len(self._steps) - 1


def _parts(pattern: op.patterns.Pattern) -> tuple[op.patterns.Pattern, ...]:
    return pattern.parts if isinstance(pattern, op.patterns.Series) else (pattern,)


def _as_simple(pattern: op.patterns.Pattern) -> re.Pattern[str] | None:
    """For a few single characters in a series, with at most one repeated. Its first match is then its longest."""
    parts = _parts(pattern)
    sources = []
    for part in parts:
        match part:
            case op.patterns.Character(source) | op.patterns.Assertion(source):
                sources.append(source)
            case op.patterns.Repetition(op.patterns.Character(source), least, most):
                sources.append(f"{source}{{{least},{'' if most is None else most}}}")
            case _:
                return None
    repeated = sum(isinstance(part, op.patterns.Repetition) for part in parts)
    return re.compile("".join(sources)) if repeated <= 1 and len(parts) <= _MOST_SIMPLE_PARTS else None


automaton_for = lru_cache(64)(Automaton)
