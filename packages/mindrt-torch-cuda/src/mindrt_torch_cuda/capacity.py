"""Chooses the sizes for which a CUDA graph is captured, so that it also serves many smaller ones."""

from collections.abc import Container, Iterator, Sequence
from functools import lru_cache, partial
from typing import TypeAlias

from mindrt.backend import Sizes, Symbol, dims
from mindrt_torch_cuda.step import Step

Numbers: TypeAlias = tuple[int, ...]
"""One for each symbol."""

_MOST_REMEMBERED = 256
_SHORTEST_CACHE = 256
"""A state's cache will soon have grown, so its first graph is for so many rows."""
_FREE_ROWS = 128
"""A product of up to so many rows is about one of cuBLAS's tiles high, so its surplus costs less than more captures."""


def round_up(size: int) -> int:
    """The next of four steps to each doubling, so that at most a fifth of a product's rows are wasted."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step if size > 0 else size


def round_to_power(size: int) -> int:
    """For a size whose surplus costs memory but no work, such as the length of a decoder's cache."""
    return 1 << (size - 1).bit_length() if size > 0 else size


class Capacities:
    """Rounds up as many of a step's symbols as its `exact` sizes and its `limits` allow."""

    def __init__(self, step: Step, symbols: Sequence[Symbol], growing: Container[Symbol]) -> None:
        self.symbols = tuple(symbols)
        self._step = step
        self._growing = growing
        self._exact = frozenset(step.exact)
        self._wasteful = dims.symbols_of(step.wasteful)
        # Many shapes share a capacity, and with it the values of its expressions.
        self._sizes_at = lru_cache(_MOST_REMEMBERED)(partial(_bound, self.symbols))

    def of(self, sizes: Sizes) -> Sizes:
        numbers = sizes.of(self.symbols)
        rounded = tuple(self._rounded(symbol, sizes[symbol], finely=False) for symbol in self.symbols)
        if max(self._sizes_at(rounded).of(self._step.wasteful), default=0) > _FREE_ROWS:
            rounded = tuple(self._rounded(symbol, sizes[symbol], finely=True) for symbol in self.symbols)
        for trial in (rounded, *self._doubled(rounded)):
            if self._serves(trial, sizes):
                return self._sizes_at(trial)
        # Not every size grows with every symbol: what is left of a table of fixed length shrinks.
        for index, number in enumerate(rounded):
            trial = _with(numbers, index, number)
            if trial != numbers and self._serves(trial, sizes):
                numbers = trial
        return self._sizes_at(numbers)

    def _rounded(self, symbol: Symbol, size: int, *, finely: bool) -> int:
        if symbol in self._exact:
            return size
        if symbol in self._wasteful:
            size = round_up(size) if finely else round_to_power(size)
        else:
            size = round_to_power(max(size, _SHORTEST_CACHE) if symbol in self._growing else size)
        return int(min(size, symbol.bounds[1]))

    def _doubled(self, numbers: Numbers) -> Iterator[Numbers]:
        """The difference of two sizes, such as the new rows of a cache, survives if the greater is rounded further."""
        for index, symbol in enumerate(self.symbols):
            if symbol not in self._exact and symbol not in self._wasteful and 2 * numbers[index] <= symbol.bounds[1]:
                yield _with(numbers, index, 2 * numbers[index])

    def _serves(self, numbers: Numbers, sizes: Sizes) -> bool:
        capacity, step = self._sizes_at(numbers), self._step
        return sizes.of(step.exact) == capacity.of(step.exact) and all(sizes[it] <= capacity[it] for it in step.limits)


def _with(numbers: Numbers, index: int, number: int) -> Numbers:
    return (*numbers[:index], number, *numbers[index + 1 :])


def _bound(symbols: Sequence[Symbol], numbers: Numbers) -> Sizes:
    return Sizes(zip(symbols, numbers, strict=True))
