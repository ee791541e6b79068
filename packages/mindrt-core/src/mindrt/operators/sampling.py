"""Reading an image between its pixels, at coordinates that a tensor holds."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Literal, TypeAlias

from mindrt.ir import Dim, Shape, Value, dims, require
from mindrt.operators.elementwise import (
    absolute,
    add,
    cast,
    equal,
    floor,
    minimum,
    multiply,
    remainder,
    rint,
    subtract,
    where,
    widened,
)
from mindrt.operators.indexing import pick, take_along_axis
from mindrt.operators.linear import matmul
from mindrt.operators.movement import (
    broadcast_to,
    expand_dims,
    full,
    iota,
    matrix_transpose,
    reshape,
    scalar_of,
    stack,
)
from mindrt.operators.resampling import clamp_positions, cubic_weight, linear_weight, size_ratio
from mindrt.operators.rules import require_exact_shape

Sampling: TypeAlias = Literal["nearest", "linear", "cubic"]
Outside: TypeAlias = Literal["zeros", "border", "reflect_at_centres", "reflect_at_edges"]
"""What lies outside the image. A mirror stands at the centre of the outermost pixels, or at their outer edge."""

_MOST_NEIGHBOURS = 256


def _neighbours(coordinate: Value, size: Dim, mode: Sampling, outside: Outside) -> Iterator[tuple[Value, Value]]:
    """The position and the weight of each neighbour along one axis."""
    for offset in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
        if mode == "nearest":
            place, weight = rint(coordinate), full((), 1, coordinate.dtype)
        else:
            place = add(floor(coordinate), offset)
            weight = (linear_weight if mode == "linear" else cubic_weight)(absolute(subtract(place, coordinate)))
        if outside.startswith("reflect"):
            at_edges = outside == "reflect_at_edges"
            period = scalar_of(dims.maximum(2 * (size - 1 + at_edges), 1), place.dtype)
            place = remainder(place, period)
            place = minimum(place, subtract(subtract(period, at_edges), place))
        position = clamp_positions(place, size)
        yield position, where(equal(cast(position, place.dtype), place), weight, 0) if outside == "zeros" else weight


def weighted_neighbours(
    read: Callable[[Value], Value], space: Shape, coordinates: Sequence[Value], mode: Sampling, outside: Outside
) -> Iterator[Value]:
    """Each neighbour of some points, times its weight. `read` gives the pixels at row-major positions in `space`."""
    axes = [list(_neighbours(each, size, mode, outside)) for each, size in zip(coordinates, space, strict=True)]
    require(math.prod(map(len, axes)) <= _MOST_NEIGHBOURS, "cannot interpolate along {} axes", len(space))
    for corner in product(*axes):
        flat, weight = corner[0]
        for (position, factor), size in zip(corner[1:], space[1:], strict=True):
            flat, weight = add(multiply(flat, scalar_of(size)), position), multiply(weight, factor)
        yield multiply(widened(read(flat)), weight)


def sample(x: Value, coordinates: Sequence[Value], mode: Sampling, outside: Outside) -> Value:
    """`x` of [batch, channels, *space] at points, as [batch, channels, *points].

    There is a tensor of [batch, *points] for each spatial axis, and pixel centres lie at whole coordinates.
    """
    (batch, channels, *space), points = x.shape, coordinates[0].shape[1:]
    pixels, count = reshape(x, shape=(batch, channels, dims.product(space))), dims.product(points)

    def read(positions: Value) -> Value:
        return take_along_axis(pixels, broadcast_to(positions, shape=(batch, channels, count)), axis=2)

    rows = [cast(reshape(each, shape=(batch, 1, count)), widened(x).dtype) for each in coordinates]
    total = reduce(add, weighted_neighbours(read, tuple(space), rows, mode, outside))
    return cast(reshape(total, shape=(batch, channels, *points)), x.dtype)


def grid_sample(
    x: Value, grid: Value, mode: Sampling, padding: Literal["zeros", "border", "reflection"], align_corners: bool
) -> Value:
    """`x` at the points of `grid`, [batch, *points, axes], whose coordinates run from -1 to 1, last axis first."""
    axes = x.rank - 2
    require(axes > 0 and grid.rank == x.rank, "the grid {} does not fit {}", grid.type, x.type)
    require_exact_shape(grid, (x.shape[0], *grid.shape[1:-1], axes), "the grid")
    coordinates = []
    for axis, size in enumerate(x.shape[2:]):
        doubled = add(widened(pick(grid, grid.rank - 1, axes - 1 - axis)), 1)
        doubled = multiply(doubled, scalar_of(size - align_corners, doubled.dtype))
        coordinates.append(multiply(doubled if align_corners else subtract(doubled, 1), 0.5))
    mirror: Outside = "reflect_at_centres" if align_corners else "reflect_at_edges"
    return sample(x, coordinates, mode, mirror if padding == "reflection" else padding)


def affine_grid(theta: Value, space: Shape, align_corners: bool) -> Value:
    """The grid for `grid_sample` that applies the matrices `theta`, [batch, axes, axes + 1], to an image of `space`."""
    axes, wide = len(space), widened(theta)
    require_exact_shape(theta, (*theta.shape[:1], axes, axes + 1), "the matrices")
    columns = [full(space, 1, wide.dtype)]
    for axis, size in enumerate(space):
        step = size_ratio(2, size - align_corners)
        centres = subtract(multiply(add(cast(iota(size=size), step.dtype), 0 if align_corners else 0.5), step), 1)
        columns.insert(0, broadcast_to(expand_dims(cast(centres, wide.dtype), *range(1, axes - axis)), shape=space))
    points = reshape(stack(columns, axes), shape=(dims.product(space), axes + 1))
    return cast(reshape(matmul(points, matrix_transpose(wide)), shape=(theta.shape[0], *space, axes)), theta.dtype)
