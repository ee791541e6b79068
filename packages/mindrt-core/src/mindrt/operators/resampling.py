"""Resizing, one axis at a time: where each new element lies among the old ones, and how its neighbours are weighed.

Coordinates and weights are small float64 tensors, built from ordinary operators. So they fold where sizes are fixed,
and follow the sizes where they are not.
"""

from functools import reduce
from typing import Literal, TypeAlias

from mindrt.ir import Dim, Value, ValueType, dims, dtypes, operator, require
from mindrt.operators.elementwise import (
    absolute,
    add,
    cast,
    ceil,
    divide,
    equal,
    floor,
    less,
    minimum,
    multiply,
    relu,
    subtract,
    where,
    widened,
)
from mindrt.operators.indexing import pick, take
from mindrt.operators.movement import arange, broadcast_to, expand_dims, iota, reshape, scalar_of
from mindrt.operators.reductions import reduce_sum
from mindrt.operators.rules import common_dtype, require_axes, require_exact_shape, with_size

Alignment: TypeAlias = Literal["half_pixel", "asymmetric", "align_corners"]
Rounding: TypeAlias = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]

_TIE = 1e-9
"""A coordinate this near to a rounding boundary is on it: float64 has lost less, and no true coordinate is so near."""


@operator()
def resample(x: Value, positions: Value, weights: Value, *, axis: int) -> ValueType:
    """Along `axis`, `result[i]` is the sum over `tap` of `x[positions[i, tap]] * weights[i, tap]`.

    The int64 positions are checked like those of `take`. The weights are float32 if `x` has 16 bits.

    `x` holds floats. `positions` and `weights` are [count, taps], and `count` takes the place of `axis`.
    """
    require_axes(x, axis)
    require(positions.rank == 2, "the positions must be [count, taps], not {}", positions.type)
    require_exact_shape(weights, positions.shape, "the weights")
    common_dtype(positions, among={dtypes.INT64})
    common_dtype(weights, among={dtypes.accumulator(x.dtype)})
    return ValueType(common_dtype(x, among=dtypes.FLOATS), with_size(x.shape, axis, positions.shape[0]))


@resample.decomposes
def _(x: Value, positions: Value, weights: Value, *, axis: int) -> Value:
    def weighted(positions: Value, weights: Value) -> Value:
        spread = reshape(weights, shape=(*weights.shape, *[1] * (x.rank - axis - 1)))
        return multiply(widened(take(x, positions, axis=axis)), spread)

    count, taps = positions.shape
    if isinstance(taps, int) and 0 < taps <= 4:
        # Written out, the few taps fuse into one loop with no reduction.
        total = reduce(add, (weighted(pick(positions, 1, tap), pick(weights, 1, tap)) for tap in range(taps)))
    else:
        total = reduce_sum(weighted(positions, weights), axes=(axis + 1,))
    return cast(reshape(total, shape=with_size(x.shape, axis, count)), x.dtype)


def size_ratio(numerator: Dim, denominator: Dim) -> Value:
    """The float64 quotient of two sizes, where dividing by zero is dividing by one."""
    return divide(scalar_of(numerator, dtypes.FLOAT64), scalar_of(dims.maximum(denominator, 1), dtypes.FLOAT64))


def source_coordinates(size: Dim, count: Dim, alignment: Alignment, scale: Value | None = None) -> Value:
    """Where each of `count` new elements lies among `size` old ones. The float64 `scale` defaults to their ratio."""
    new = cast(iota(size=count), dtypes.FLOAT64)
    if alignment == "align_corners":
        return multiply(new, size_ratio(size - 1, count - 1))
    scale = scale or size_ratio(count, size)
    return divide(new, scale) if alignment == "asymmetric" else subtract(divide(add(new, 0.5), scale), 0.5)


def clamp_positions(positions: Value, size: Dim) -> Value:
    """Whole floats as the nearest valid positions on an axis. NaN, which no integer can hold, becomes 0."""
    return cast(where(less(0, positions), minimum(positions, scalar_of(size - 1, positions.dtype)), 0), dtypes.INT64)


def take_nearest(x: Value, axis: int, coordinates: Value, rounding: Rounding) -> Value:
    direction, shift = {
        "floor": (floor, _TIE),
        "ceil": (ceil, -_TIE),
        "round_prefer_ceil": (floor, 0.5 + _TIE),
        "round_prefer_floor": (ceil, -0.5 - _TIE),
    }[rounding]
    return take(x, clamp_positions(direction(add(coordinates, shift)), x.shape[axis]), axis=axis)


def repeat_elements(x: Value, repeats: tuple[Dim, ...]) -> Value:
    """Each element repeated in place along each axis: a nearest resize by whole factors, with no gather."""
    pairs = list(zip(x.shape, repeats, strict=True))
    spaced = reshape(x, shape=tuple(part for size, count in pairs for part in (size, 1)[: 1 + (count != 1)]))
    shape = tuple(part for size, count in pairs for part in (size, count)[: 1 + (count != 1)])
    return reshape(broadcast_to(spaced, shape=shape), shape=tuple(size * count for size, count in pairs))


def linear_weight(distance: Value) -> Value:
    return relu(subtract(1, distance))


def cubic_weight(distance: Value, coefficient: float = -0.75) -> Value:
    """Keys' cubic convolution kernel, whose slope at a distance of 1 is `coefficient`."""
    squared, beyond = multiply(distance, distance), subtract(distance, 2)
    near = add(multiply(subtract(multiply(distance, coefficient + 2), coefficient + 3), squared), 1)
    far = multiply(multiply(subtract(distance, 1), coefficient), multiply(beyond, beyond))
    return where(less(distance, 1), near, where(less(distance, 2), far, 0))


def interpolate(
    x: Value,
    axis: int,
    coordinates: Value,
    cubic: float | None = None,
    *,
    antialias: Value | None = None,
    exclude_outside: bool = False,
) -> Value:
    """`x` at `coordinates` along one axis: linearly, or given a `cubic` coefficient by cubic convolution.

    `antialias` is the float64 scale of the resize; below 1, it widens the filter. Neighbours past an edge repeat the
    edge, or under `exclude_outside` leave their weight to the others.
    """
    size, (count,) = x.shape[axis], coordinates.shape
    reach: Dim = 1 if cubic is None else 2
    if antialias:
        # A bound on reach / scale, whichever way `count` was rounded.
        reach = dims.maximum(dims.ceil_divide(2 * reach * size, dims.maximum(2 * count - 1, 1)), reach)
    centres = expand_dims(coordinates, 1)
    neighbours = add(floor(centres), cast(arange(1 - reach, 2 * reach), dtypes.FLOAT64))
    distances, positions = absolute(subtract(neighbours, centres)), clamp_positions(neighbours, size)
    if antialias:
        distances = multiply(distances, minimum(antialias, 1))
    weights = linear_weight(distances) if cubic is None else cubic_weight(distances, cubic)
    if exclude_outside:
        weights = where(equal(cast(positions, dtypes.FLOAT64), neighbours), weights, 0)
    if antialias or exclude_outside:
        total = reduce_sum(weights, axes=(1,))
        weights = divide(weights, where(equal(total, 0), 1, total))
    return resample(x, positions, cast(weights, dtypes.accumulator(x.dtype)), axis=axis)
