"""Resize and Upsample."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.converters.operands import require_all
from mindrt.frontends.onnx.registry import Floats, Ints, converter
from mindrt.ir import Dim, Shape, Value, constant, dims, dims_of, dtypes, from_elements, require

Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_FLOAT64 = dtypes.FLOAT64


@dataclass(frozen=True)
class _Target:
    """The new size of one axis, and the float64 scale that gave it."""

    count: Dim
    scale: Value
    whole: int | None = None
    """The scale, if it is known to be a whole number."""


def _as_meant(scale: float) -> Fraction:
    """The short fraction that a float32 stands for: 0.7 of 10 elements are 7, though the float32 is a little less."""
    require(0 < scale < math.inf, "the scales must be positive, not {}", scale)
    short = Fraction(scale).limit_denominator(4096)
    return short if np.float32(short) == np.float32(scale) else Fraction(scale)


def _by_scales(space: Shape, scales: Value) -> list[_Target]:
    op.common_dtype(scales, among=dtypes.FLOATS)
    op.require_exact_shape(scales, (len(space),), "the scales")
    if scales.constant is not None:
        exact = [_as_meant(float(scale)) for scale in scales.constant]
        return [
            _Target(
                size * s.numerator // s.denominator, constant(float(s)), s.numerator if s.denominator == 1 else None
            )
            for size, s in zip(space, exact, strict=True)
        ]
    scales = op.reshape(op.cast(scales, dtypes.FLOAT32), shape=(len(space),))
    require_all(op.logical_and(op.less(0, scales), op.less(scales, math.inf)), "the scales must be positive")
    counts = op.cast(op.multiply(op.cast(from_elements(space), scales.dtype), scales), dtypes.INT64)
    return [_Target(count, op.cast(op.pick(scales, 0, axis), _FLOAT64)) for axis, count in enumerate(dims_of(counts))]


def _by_sizes(space: Shape, sizes: Value, policy: str) -> list[_Target]:
    op.require_exact_shape(sizes, (len(space),), "the sizes")
    pairs = list(zip(dims_of(op.reshape(sizes, shape=(len(space),))), space, strict=True))
    for count, _ in pairs:
        require(dims.less_equal(0, count), "the sizes cannot be negative, but one is {}", count)
    if policy == "stretch":
        factors = [count // size if size != 0 else 0 for count, size in pairs]
        return [
            _Target(
                count,
                op.size_ratio(count, size),
                factor if isinstance(factor, int) and factor * size == count else None,
            )
            for (count, size), factor in zip(pairs, factors, strict=True)
        ]

    def stricter(a: tuple[Dim, Dim], b: tuple[Dim, Dim]) -> tuple[Dim, Dim]:
        smaller = dims.less(a[0] * b[1], b[0] * a[1])
        first = smaller if policy == "not_larger" else 1 - smaller
        return dims.select(first, a[0], b[0]), dims.select(first, a[1], b[1])

    new, old = reduce(stricter, pairs)
    return [_Target((2 * size * new + old) // dims.maximum(2 * old, 1), op.size_ratio(new, old)) for size in space]


def _coordinates(size: Dim, target: _Target, transformation: Transformation) -> Value:
    if transformation in ("align_corners", "asymmetric"):
        return op.source_coordinates(size, target.count, transformation, target.scale)
    centres = op.source_coordinates(size, target.count, "half_pixel", target.scale)
    if transformation == "pytorch_half_pixel":
        return op.multiply(centres, op.scalar_of(dims.less(1, target.count), _FLOAT64))
    if transformation == "half_pixel_symmetric":
        covered = op.divide(op.scalar_of(target.count, _FLOAT64), target.scale)
        return op.add(centres, op.multiply(op.subtract(op.scalar_of(size, _FLOAT64), covered), 0.5))
    return op.add(centres, 0.5) if transformation == "tf_half_pixel_for_nn" else centres


def _cropped_coordinates(size: Dim, count: Dim, start: Value, end: Value) -> Value:
    # A lone element lies in the middle of the region.
    shares = op.add(op.source_coordinates(2, count, "align_corners"), op.size_ratio(dims.equal(count, 1), 2))
    return op.multiply(op.add(start, op.multiply(shares, op.subtract(end, start))), op.scalar_of(size - 1, _FLOAT64))


def _given(value: Value | None) -> Value | None:
    """Before opset 13, an empty tensor stood for an omitted input."""
    return value if value and value.type.size != 0 else None


@converter("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: bool = False,
    axes: Ints = (),
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: op.Rounding = "round_prefer_floor",
) -> Value:
    op.positive_axes(axes, x.rank)
    axes = tuple(axis % x.rank for axis in axes or range(x.rank))
    space, transformation = tuple(x.shape[axis] for axis in axes), coordinate_transformation_mode
    sizes, scales, roi = _given(sizes), _given(scales), _given(roi) if transformation == "tf_crop_and_resize" else None
    require(bool(sizes or scales), "either the scales or the sizes must be given")
    targets = _by_sizes(space, sizes, keep_aspect_ratio_policy) if sizes else _by_scales(space, scales or x)
    if roi:
        op.require_exact_shape(roi, (2 * len(axes),), "the region")
    elif transformation == "tf_crop_and_resize":
        transformation = "align_corners"
    repeats = {axis: target.whole for axis, target in zip(axes, targets, strict=True) if target.whole}
    if mode == "nearest" and len(repeats) == len(axes) and _only_repeats(transformation, nearest_mode):
        return op.repeat_elements(x, tuple(repeats.get(axis, 1) for axis in range(x.rank)))

    blends = mode != "nearest"
    result = (op.widened(x) if x.dtype in dtypes.FLOATS else op.cast(x, _FLOAT64)) if blends else x
    outside = []
    for index in _cheapest_order(axes, space, targets):
        axis = axes[index]
        size = space[index]
        target = targets[index]
        if roi:
            start, end = (op.cast(op.pick(roi, 0, index + half), _FLOAT64) for half in (0, len(axes)))
            coordinates = _cropped_coordinates(size, target.count, start, end)
            beyond = op.logical_or(op.less(coordinates, 0), op.less(op.scalar_of(size - 1, _FLOAT64), coordinates))
            outside.append(op.expand_dims(beyond, *range(1, x.rank - axis)))
        elif target.whole == 1:
            continue
        else:
            coordinates = _coordinates(size, target, transformation)
        if blends:
            cubic, widening = cubic_coeff_a if mode == "cubic" else None, target.scale if antialias else None
            result = op.interpolate(
                result, axis, coordinates, cubic, antialias=widening, exclude_outside=exclude_outside
            )
        else:
            result = op.take_nearest(result, axis, coordinates, nearest_mode)
    if outside:
        result = op.where(reduce(op.logical_or, outside), op.cast(constant(extrapolation_value), result.dtype), result)
    if blends and x.dtype in dtypes.INTEGERS:
        return op.saturate(op.rint(result), x.dtype)
    return op.cast(result, x.dtype)


def _cheapest_order(axes: Ints, space: Shape, targets: list[_Target]) -> list[int]:
    """Axes shrink before others grow. The last one takes a gather for each element, so it comes when they are few."""

    def turn(index: int) -> tuple[bool, int]:
        grows = dims.typical(targets[index].count) > dims.typical(space[index])
        return grows, -axes[index] if grows else axes[index]

    return sorted(range(len(axes)), key=turn)


def _only_repeats(transformation: Transformation, rounding: op.Rounding) -> bool:
    """Whether a nearest resize by a whole factor repeats every element equally often."""
    if transformation in ("asymmetric", "tf_half_pixel_for_nn"):
        return rounding == "floor"
    return "half_pixel" in transformation and rounding.startswith("round")


@converter("Resize", since=10)
@converter("Upsample", since=9)
def upsample(x: Value, scales: Value, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest") -> Value:
    if mode != "nearest":
        return resize(x, None, scales, mode="linear", coordinate_transformation_mode="asymmetric")
    op.require_exact_shape(scales, (x.rank,), "the scales")
    if scales.constant is not None and (scales.constant >= 1).all():
        return resize(x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    # These opsets round down where they enlarge, and up where they shrink.
    for axis, target in enumerate(_by_scales(x.shape, scales)):
        coordinates = op.source_coordinates(x.shape[axis], target.count, "asymmetric", target.scale)
        x = op.take_nearest(
            x, axis, op.where(op.less(target.scale, 1), op.add(coordinates, 1 - 1e-6), coordinates), "floor"
        )
    return x


@converter("Upsample", since=7)
def upsample_by_attribute(
    x: Value, *, scales: Floats, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Value:
    require(all(scale >= 1 for scale in scales), "the scales must be at least 1, not {}", scales)
    return upsample(x, constant(scales, dtypes.FLOAT32), mode=mode)
