"""Chooses how a loop nest is shared out among programs."""

from dataclasses import dataclass

from mindrt.backend import Dim, LoopNest, dims
from mindrt_torch_cuda.triton_kernels.source import Target, next_power_of_two

_TILE = 1024
"""Elements: with four warps, each thread moves eight, which is one widest load of 16-bit floats."""
_LONGEST_HELD_ROW = 8192
"""A row of a fixed length up to this stays in registers. Any other is read again for each reduction."""
_SQUARE = 32
_FEWEST_PARTS = 4
"""A row with fewer is swept in about the time of the further launches."""
_PROGRAMS_FOR_A_PROCESSOR = 2
"""With fewer, a processor mostly waits for memory."""


@dataclass(frozen=True)
class Tile:
    """It depends on nothing but the nest, so there is nothing to tune."""

    rows: int
    columns: int

    @property
    def warps(self) -> int:
        return min(max(self.rows * self.columns // 512, 4), 16)


@dataclass(frozen=True)
class Split:
    """Each reduced row is dealt out to several programs, whose results a later launch combines."""

    tile: Tile
    parts: Dim
    lanes: int
    """The power of two that holds any count of parts."""
    when: Dim


def first_column_axis(nest: LoopNest) -> int:
    return len(nest.extents) - max(nest.reduced, 1)


def sides_of(nest: LoopNest) -> tuple[Dim, Dim]:
    """How many rows and columns it has."""
    axis = first_column_axis(nest)
    return dims.product(nest.extents[:axis]), dims.product(nest.extents[axis:])


def choose_tile(nest: LoopNest) -> Tile:
    height, width = sides_of(nest)
    most_rows = next_power_of_two(height) if isinstance(height, int) else _TILE
    across = _reads_across(nest)
    if not isinstance(width, int):
        columns = _SQUARE if across else 128 if most_rows > 1 else _TILE
    elif nest.reduced:
        held = width <= (2 * _SQUARE if across else _LONGEST_HELD_ROW)
        columns = next_power_of_two(width) if held else _SQUARE if across else 4 * _TILE
    else:
        divisor = min(width & -width, _TILE)
        fitting = divisor if divisor >= _SQUARE and most_rows > 1 else min(next_power_of_two(width), _TILE)
        columns = min(fitting, _SQUARE) if across else fitting
    return Tile(min(max(_TILE // columns, 1), most_rows), columns)


def choose_split(nest: LoopNest, target: Target) -> Split | None:
    """How to fill the GPU with a few long rows. None if the nest never has those."""
    (height, width), whole = sides_of(nest), choose_tile(nest)
    if not nest.reduced or dims.at_most(width, whole.columns):
        return None
    tile, shortest = (whole, 4 * _SQUARE) if _reads_across(nest) else (Tile(1, _TILE), _TILE)
    most = min(4 * _TILE // tile.rows, _TILE)
    # The parts follow the width alone, so that the count of programs never grows as a size shrinks.
    parts = dims.clamp(dims.ceil_divide(width, shortest), 1, most)
    has_few_rows = dims.less(dims.ceil_divide(height, whole.rows), _PROGRAMS_FOR_A_PROCESSOR * target.processors)
    when = dims.both(has_few_rows, dims.less_equal(_FEWEST_PARTS, parts))
    return None if when == 0 else Split(tile, parts, next_power_of_two(parts) if isinstance(parts, int) else most, when)


def _reads_across(nest: LoopNest) -> bool:
    """Where neighbouring columns lie far apart, as in a transposition, neighbouring rows are likely to lie together."""
    height = sides_of(nest)[0]
    is_tall = not isinstance(height, int) or height > 1
    return is_tall and any(abs(dims.typical(access.strides[-1])) > 8 for access in nest.accesses())
