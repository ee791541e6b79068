"""Kernels on strings. Each loop over elements is one of Python's built-in ones where it can be."""

import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import TypeVar

import numpy as np

from mindrt.backend import Array, DType, KernelError, RunControl, dtypes
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.automaton import automaton_for
from mindrt_cpu.numpy_kernels.hashing import murmur3
from mindrt_cpu.numpy_kernels.table import kernel

Element = TypeVar("Element")

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"
_ELEMENTS_BETWEEN_CHECKS = 1024

kernel(op.equal_strings)(np.equal)
kernel(op.join_strings)(np.add)


def _like(x: Array, elements: Iterable[object], dtype: DType = dtypes.STRING) -> Array:
    return np.fromiter(elements, dtype, x.size).reshape(x.shape)


def _checked(elements: Sequence[Element], control: RunControl) -> Iterator[Element]:
    """The same, for as long as the run should go on."""

    def part(start: int) -> Sequence[Element]:
        control.check()
        return elements[start : start + _ELEMENTS_BETWEEN_CHECKS]

    return chain.from_iterable(map(part, range(0, len(elements), _ELEMENTS_BETWEEN_CHECKS)))


def _strings(x: Array, control: RunControl) -> Iterator[str]:
    return _checked(x.ravel().tolist(), control)


@kernel(op.look_up)
def look_up(x: Array, *, vocabulary: op.Vocabulary) -> Array:
    if x.dtype == dtypes.STRING:
        return _like(x, map(vocabulary.positions.get, x.ravel().tolist(), repeat(-1)), dtypes.INT64)
    keys, positions = vocabulary.in_order
    if not keys.size:
        return np.full(x.shape, -1, np.int64)
    places = keys.searchsorted(x)
    nearest = keys.take(places, mode="clip")
    return np.where((nearest == x) | ((nearest != nearest) & (x != x)), positions.take(places, mode="clip"), -1)


@kernel(op.rank_strings)
def rank_strings(x: Array) -> Array:
    return np.unique(x, return_inverse=True)[1].astype(np.int64).reshape(x.shape)


@kernel(op.change_case, stoppable=True)
def change_case(x: Array, *, upper: bool, control: RunControl) -> Array:
    return _like(x, map(_upper if upper else _lower, _strings(x, control)))


def _upper(text: str) -> str:
    changed = text.upper()
    return changed if len(changed) == len(text) else "".join(it.upper() if len(it.upper()) == 1 else it for it in text)


def _lower(text: str) -> str:
    # The one capital that would become two characters.
    return text.replace("\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "i").lower()


@kernel(op.format_numbers, stoppable=True)
def format_numbers(x: Array, *, control: RunControl) -> Array:
    if x.dtype in dtypes.BITS:
        return _like(x, map("{:d}".format, _checked(x.ravel().tolist(), control)))
    numbers = _checked(x.astype(np.float64).ravel().tolist(), control)
    return _like(x, map(partial(_format_float, x.dtype == dtypes.FLOAT64), numbers))


def _format_float(exactly: bool, number: float) -> str:
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else str(number).upper()
    short = f"{number:.8g}"
    return repr(number) if exactly and float(short) != number else short


@kernel(op.parse_numbers, stoppable=True)
def parse_numbers(x: Array, *, dtype: DType, control: RunControl) -> Array:
    parse: Callable[[str], float] = float if dtype == dtypes.FLOAT64 else _parse_integer
    numbers = np.empty(x.size, dtype)
    for index, text in enumerate(_strings(x, control)):
        try:
            numbers[index] = parse(text)
        except (OverflowError, ValueError):
            raise KernelError(f"{reprlib.repr(text)} is not a number that {dtype} can hold", bad_input=True) from None
    return numbers.reshape(x.shape)


def _parse_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        return int(float(text))


@kernel(op.murmur_hash, stoppable=True)
def murmur_hash(x: Array, *, seed: int, control: RunControl) -> Array:
    if x.dtype == dtypes.STRING:
        keys = (text.encode(errors="surrogatepass") for text in _strings(x, control))
    else:
        data, size = x.astype(x.dtype.newbyteorder("<")).tobytes(), x.dtype.itemsize
        keys = (data[start : start + size] for start in _checked(range(0, len(data), size), control))
    return _like(x, map(murmur3, keys, repeat(seed), repeat(control)), dtypes.UINT32)


@kernel(op.match_pattern, stoppable=True)
def match_pattern(x: Array, *, pattern: str, control: RunControl) -> Array:
    return _like(x, map(automaton_for(pattern).matches, _strings(x, control), repeat(control)), dtypes.BOOL)


def _filled_up(x: Array, rows: Sequence[Sequence[str]], fill: str) -> tuple[Array, Array]:
    """A row for each element of `x`, along a new last axis, and the rows' own lengths."""
    lengths = _like(x, map(len, rows), dtypes.INT64)
    width = int(lengths.max(initial=0))
    table = np.empty((*x.shape, width), dtypes.STRING)
    table.fill(fill)
    table[np.arange(width) < lengths[..., None]] = np.fromiter(chain.from_iterable(rows), dtypes.STRING)
    return table, lengths


@kernel(op.split_strings, stoppable=True)
def split_strings(x: Array, *, delimiter: str, most: int, control: RunControl) -> tuple[Array, Array]:
    if delimiter:
        return _filled_up(x, [text.split(delimiter, most) if text else [] for text in _strings(x, control)], "")
    return _filled_up(x, [text.strip().split(None, most) for text in _strings(x, control)], "")


@kernel(op.tokenize, stoppable=True)
def tokenize(
    x: Array, *, pattern: str, separators: tuple[str, ...], least: int, fill: str, marked: bool, control: RunControl
) -> Array:
    if pattern:
        rows = list(map(automaton_for(pattern).find_all, x.flat, repeat(least), repeat(control)))
    else:
        rows = [[text] for text in _strings(x, control)]
    for separator in map(automaton_for, separators):
        rows = [[part for text in row for part in separator.split(text, control) if len(part) >= least] for row in rows]
    if marked and any(rows):
        rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
    return _filled_up(x, rows, fill)[0]
