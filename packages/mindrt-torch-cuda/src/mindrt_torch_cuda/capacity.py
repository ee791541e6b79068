"""Chooses the sizes for which a CUDA graph is captured, so that it also serves many smaller ones."""

from collections.abc import Callable, Container, Sequence
from functools import lru_cache, partial

from mindrt.backend import Sizes, Symbol, dims
from mindrt_torch_cuda.step import Step

_MOST_REMEMBERED = 256
_SHORTEST_CACHE = 256
"""A state's cache will soon have grown, so its first graph is for so many rows."""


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
        self._roundings = [_rounding(symbol, step, growing) for symbol in symbols]
        self._doubling = [index for index, it in enumerate(self._roundings) if it not in (int, round_up)]
        # Many shapes share a capacity, and with it the values of its expressions.
        self._sizes_at = lru_cache(_MOST_REMEMBERED)(partial(_bound, self.symbols))

    def of(self, sizes: Sizes) -> Sizes:
        numbers = sizes.of(self.symbols)
        rounded = tuple(
            int(min(rounding(number), symbol.bounds[1]))
            for symbol, number, rounding in zip(self.symbols, numbers, self._roundings, strict=True)
        )
        # The difference of two sizes, such as the new rows of a cache, survives if the greater is rounded further.
        for trial in (rounded, *(_with(rounded, index, 2 * rounded[index]) for index in self._doubling)):
            if self._serves(trial, sizes):
                return self._sizes_at(trial)
        # Not every size grows with every symbol: what is left of a table of fixed length shrinks.
        for index, number in enumerate(rounded):
            trial = _with(numbers, index, number)
            if trial != numbers and self._serves(trial, sizes):
                numbers = trial
        return self._sizes_at(numbers)

    def _serves(self, numbers: tuple[int, ...], sizes: Sizes) -> bool:
        if any(number > symbol.bounds[1] for symbol, number in zip(self.symbols, numbers, strict=True)):
            return False
        capacity, step = self._sizes_at(numbers), self._step
        return sizes.of(step.exact) == capacity.of(step.exact) and all(sizes[it] <= capacity[it] for it in step.limits)


def _rounding(symbol: Symbol, step: Step, growing: Container[Symbol]) -> Callable[[int], int]:
    if symbol in step.exact:
        return int
    if symbol in dims.symbols_of(step.wasteful):
        return round_up
    return (lambda size: round_to_power(max(size, _SHORTEST_CACHE))) if symbol in growing else round_to_power


def _with(numbers: tuple[int, ...], index: int, number: int) -> tuple[int, ...]:
    return (*numbers[:index], number, *numbers[index + 1 :])


def _bound(symbols: Sequence[Symbol], numbers: Sequence[int]) -> Sizes:
    return Sizes(zip(symbols, numbers, strict=True))
