"""Reads a regular expression in RE2's syntax, which is ONNX's, into a tree.

Python's `re` reads the same text differently: its classes are Unicode's, its `$` matches before a last newline, and it
has neither `[[:alpha:]]` nor `\\pL`. So only what matches a single character is handed on to it.
"""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple, TypeAlias

_MOST_REPEATS = 1000
_MOST_DEPTH = 100
_MOST_LEAVES = 100_000
"""Once every counted repetition is written out."""


class Character(NamedTuple):
    source: str
    """For `re`."""


class Assertion(NamedTuple):
    source: str
    """For `re`. It matches nothing, and looks at most one character each way."""


class Series(NamedTuple):
    parts: tuple[Pattern, ...]


class Choice(NamedTuple):
    parts: tuple[Pattern, ...]


class Repetition(NamedTuple):
    part: Pattern
    least: int
    most: int | None


Pattern: TypeAlias = Character | Assertion | Series | Choice | Repetition
Ranges: TypeAlias = list[tuple[int, int]]

_NAMED = {
    "alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f", "digit": "09",
    "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  ", "upper": "AZ",
    "word": "09AZ__az", "xdigit": "09AFaf", "d": "09", "s": "\t\n\f\r  ", "w": "09AZ__az",
}  # fmt: skip
"""Each pair of characters is a range."""
_CONTROLS = {"a": "\a", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_ASSERTIONS = {"A": r"\A", "z": r"\Z", "b": r"(?a:\b)", "B": r"(?!(?a:\b))"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@lru_cache(64)
def parse_pattern(text: str) -> Pattern:
    """Raises `ValueError` for what RE2 would refuse."""
    reader = _Reader(text)
    pattern = reader.choice(frozenset(), 0)
    if reader.position < len(text):
        raise ValueError("it has a ')' too many")
    if _leaves(pattern) > _MOST_LEAVES:
        raise ValueError("its repetitions make it too large")
    return pattern


def _leaves(pattern: Pattern) -> int:
    if isinstance(pattern, Repetition):
        return _leaves(pattern.part) * (pattern.most or pattern.least + 1)
    return 1 + sum(map(_leaves, pattern.parts)) if isinstance(pattern, Series | Choice) else 1


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def take(self, expression: str) -> re.Match[str] | None:
        found = re.compile(expression, re.DOTALL | re.ASCII).match(self.text, self.position)
        self.position = found.end() if found else self.position
        return found

    def choice(self, flags: frozenset[str], depth: int) -> Pattern:
        """Up to the end of the group."""
        if depth > _MOST_DEPTH:
            raise ValueError(f"its groups are nested over {_MOST_DEPTH} deep")
        branches: list[list[Pattern]] = [[]]
        while not self.take(r"(?=\))|\Z"):
            if self.take(r"\|"):
                branches.append([])
            elif setting := self.take(r"\(\?([imsU]*)(?:-([imsU]+))?\)"):
                flags = _changed(flags, setting)
            elif quoted := self.take(r"\\Q(.*?)(?:\\E|\Z)"):
                branches[-1] += [_character([(ord(each), ord(each))], flags) for each in quoted[1]]
            elif count := self.take(r"(?:([*+?])|\{(\d+)(,(\d*))?\})\??"):
                if not branches[-1] or self.take(r"[*+?]|\{\d+(,\d*)?\}"):
                    raise ValueError(f"{count[0]!r} has nothing to repeat, or is repeated itself")
                branches[-1][-1] = Repetition(branches[-1][-1], *_counts(count))
            else:
                branches[-1].append(self._atom(flags, depth))
        parts = tuple(branch[0] if len(branch) == 1 else Series(tuple(branch)) for branch in branches)
        return parts[0] if len(parts) == 1 else Choice(parts)

    def _atom(self, flags: frozenset[str], depth: int) -> Pattern:
        if group := self.take(r"\((?:\?([imsU]*)(?:-([imsU]+))?:|\?P?<\w+>|(?!\?))"):
            inner = self.choice(_changed(flags, group), depth + 1)
            if not self.take(r"\)"):
                raise ValueError("it lacks a ')'")
            return inner
        if unknown := self.take(r"\(\?.?.?"):
            raise ValueError(f"RE2 has no {unknown[0]!r}")
        if anchor := self.take(r"[$^]"):
            return Assertion(f"(?m:{anchor[0]})" if "m" in flags else r"\A" if anchor[0] == "^" else r"\Z")
        if escape := self.take(r"\\([AzbB])"):
            return Assertion(_ASSERTIONS[escape[1]])
        if self.take(r"\."):
            return Character("(?s:.)" if "s" in flags else ".")
        if opening := self.take(r"\[(\^?)"):
            return _character(self._members(flags), flags, negated=bool(opening[1]))
        if (ranges := self._class(flags)) is None:
            code = self._literal()
            ranges = [(code, code)]
        return _character(ranges, flags)

    def _members(self, flags: frozenset[str]) -> Ranges:
        ranges: Ranges = []
        start = self.position
        while self.position == start or not self.take(r"\]"):
            if named := self.take(r"\[:(\^?)(\w\w+):\]"):
                ranges += _complement(_named(named[2]), flags) if named[1] else _named(named[2])
            elif (escaped := self._class(flags)) is not None:
                ranges += escaped
            else:
                low = self._literal()
                ranges.append((low, self._literal() if self.take(r"-(?!\])") else low))
                if ranges[-1][1] < low:
                    raise ValueError("a range of characters runs backwards")
        return ranges

    def _class(self, flags: frozenset[str]) -> Ranges | None:
        if perl := self.take(r"\\([dswDSW])"):
            return _complement(_named(perl[1].lower()), flags) if perl[1].isupper() else _named(perl[1])
        if found := self.take(r"\\([pP])(?:\{(\^?)(\w+)\}|(\w))"):
            ranges = _category(found[3] or found[4])
            return _complement(ranges, flags) if (found[1] == "P") != bool(found[2]) else ranges
        return None

    def _literal(self) -> int:
        if digits := self.take(r"\\x(?:([0-9a-fA-F]{2})|\{(10[0-9a-fA-F]{4}|0*[0-9a-fA-F]{1,5})\})"):
            return int(digits[1] or digits[2], 16)
        if digits := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return int(digits[1], 8)
        if escape := self.take(r"\\([afnrtv]|[^0-9A-Za-z])"):
            return ord(_CONTROLS.get(escape[1], escape[1]))
        if plain := self.take(r"[^\\]"):
            return ord(plain[0])
        rest = self.text[self.position : self.position + 2]
        raise ValueError(f"mindrt knows no escape {rest}" if rest else "it lacks a ']'")


def _changed(flags: frozenset[str], setting: re.Match[str]) -> frozenset[str]:
    return flags.union(setting[1] or "").difference(setting[2] or "")


def _counts(count: re.Match[str]) -> tuple[int, int | None]:
    if count[1]:
        return _COUNTS[count[1]]
    least = int(count[2])
    most = int(count[4]) if count[4] else None if count[3] else least
    if not least <= (least if most is None else most) <= _MOST_REPEATS:
        raise ValueError(f"the counts in {count[0]!r} must rise, and stay within {_MOST_REPEATS}")
    return least, most


def _character(ranges: Ranges, flags: frozenset[str], *, negated: bool = False) -> Character:
    if not ranges:
        return _character([(0, sys.maxunicode)], flags, negated=not negated)
    members = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)
    return Character(f"(?{'i' * ('i' in flags)}:[{'^' * negated}{members}])")


def _named(name: str) -> Ranges:
    if name not in _NAMED:
        raise ValueError(f"there is no class [:{name}:]")
    codes = list(map(ord, _NAMED[name]))
    return list(zip(codes[::2], codes[1::2], strict=True))


def _complement(ranges: Ranges, flags: frozenset[str]) -> Ranges:
    """Of ranges that rise. Where case is ignored, the Kelvin sign must go with "k", or it would bring that back."""
    if "i" in flags:
        others = set(re.findall(_character(ranges, flags).source, _cased()))
        others -= set(re.findall(_character(ranges, frozenset()).source, _cased()))
        ranges = sorted(ranges + [(code, code) for code in map(ord, others)])
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), sys.maxunicode]
    return [(low, high) for low, high in zip(lows, highs, strict=True) if low <= high]


def _category(name: str) -> Ranges:
    ranges = [(low, high) for category, low, high in _categories() if category.startswith(name) and category != "Cn"]
    if not ranges and name != "Any":
        raise ValueError(f"mindrt knows Unicode's general categories, but not {name!r}")
    return ranges or [(0, sys.maxunicode)]


@lru_cache(1)
def _cased() -> str:
    """The characters that have another case, all of which are in Unicode's first two planes."""
    return "".join(each for each in map(chr, range(0x20000)) if each.lower() != each.upper())


@lru_cache(1)
def _categories() -> Iterable[tuple[str, int, int]]:
    runs, low = [], 0
    for category, members in groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        count = len(list(members))
        runs.append((category, low, low + count - 1))
        low += count
    return runs
