"""Operators that detectors use: pooling over regions, and non-maximum suppression."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Literal

from mindrt import operators as op
from mindrt.frontends.onnx.converters.operands import as_scalar, dim_of, require_all
from mindrt.frontends.onnx.ranges import Natural, PositiveFloat, PositiveInt, PositiveInts
from mindrt.frontends.onnx.registry import converter
from mindrt.ir import Dim, Value, constant, dims, dims_of, dtypes, require

# Regions are sampled on a grid of shape [regions, bins down, samples down, bins across, samples across, channels].


def _grid_axis(count: Dim, axis: int, dtype: dtypes.DType) -> Value:
    return op.expand_dims(op.cast(op.iota(size=count), dtype), *range(1, 6 - axis))


def _region_reader(x: Value, images: Value) -> Callable[[Value], Value]:
    """A function from row-major positions on the grid to their pixels, each region reading its own image."""
    batch, channels, height, width = x.shape
    pixels = op.reshape(op.move_axis(x, 1, 3), shape=(batch * height * width, channels))
    firsts = op.expand_dims(op.take(op.arange(0, batch, height * width), images, axis=0), *range(1, 6))
    return lambda positions: op.take(pixels, op.squeeze(op.add(firsts, positions), 5), axis=0)


def _most(counts: Value, limit: Dim) -> Dim:
    """The greatest of some counts, as a size. More than `limit` is refused, since the grid would have to hold it."""
    greatest = op.reduce_max(op.where(op.less(1, counts), counts, 1), axes=tuple(range(counts.rank)))
    (size,) = dims_of(op.cast(op.clip(greatest, 1, 2**40), dtypes.INT64))
    require(dims.less_equal(size, limit), "a region is far larger than its image")
    return size


def _from_grid(pooled: Value, dtype: dtypes.DType) -> Value:
    return op.cast(op.move_axis(op.squeeze(pooled, 2, 4), 3, 1), dtype)


@dataclass(frozen=True)
class _Samples:
    """Where regions are sampled along one axis of the grid."""

    places: Value
    inside: Value
    """Whether a sample is near enough to the image to read it. Otherwise it reads zero."""
    wanted: Value
    """Whether its region has this sample at all: the grid has room for as many as the largest region needs."""
    count: Value


def _samples_along(axis: int, corners: Value, bins: int, size: Dim, ratio: int, least_extent: float) -> _Samples:
    start, dtype = op.pick(corners, 1, 1 - axis), corners.dtype
    step = op.divide(op.maximum(op.subtract(op.pick(corners, 1, 3 - axis), start), least_extent), bins)
    count = constant(ratio, dtype) if ratio > 0 else op.ceil(step)
    samples = _grid_axis(ratio if ratio > 0 else _most(count, 16 * size + 64), 2 + 2 * axis, dtype)
    wanted, count = op.less(samples, count), op.maximum(count, 1)
    places = op.add(start, op.multiply(_grid_axis(bins, 1 + 2 * axis, dtype), step))
    places = op.add(places, op.divide(op.multiply(op.add(samples, 0.5), step), count))
    inside = op.logical_and(op.less_equal(-1, places), op.less_equal(places, op.scalar_of(size, dtype)))
    return _Samples(op.clip(places, 0, op.scalar_of(size - 1, dtype)), inside, wanted, count)


def _mean_weights(samples: _Samples, axis: int, size: Dim) -> Value:
    """What each pixel along an axis gives to each bin, [regions, bins, size]. The pixels take the channels' axis."""
    shares = op.linear_weight(op.absolute(op.subtract(_grid_axis(size, 5, samples.places.dtype), samples.places)))
    total = op.reduce_sum(op.where(op.logical_and(samples.inside, samples.wanted), shares, 0), axes=(2 + 2 * axis,))
    return op.reshape(op.divide(total, samples.count), shape=(total.shape[0], total.shape[1 + 2 * axis], size))


@converter("RoiAlign", since=10)
def region_align(
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: PositiveInt = 1,
    output_width: PositiveInt = 1,
    sampling_ratio: Natural = 0,
    spatial_scale: PositiveFloat = 1.0,
    opset: int,
) -> Value:
    require(x.rank == 4 and images.rank == 1, "cannot read the images {} of {}", images.type, x.type)
    op.require_exact_shape(regions, (images.shape[0], 4), "the regions")
    op.common_dtype(x, regions, among=dtypes.FLOATS)
    centred = opset >= 16 and coordinate_transformation_mode != "output_half_pixel"
    corners = op.expand_dims(op.subtract(op.multiply(op.widened(regions), spatial_scale), 0.5 * centred), *range(2, 7))
    down, across = (
        _samples_along(axis, corners, bins, x.shape[2 + axis], sampling_ratio, -math.inf if centred else 1)
        for axis, bins in enumerate((output_height, output_width))
    )
    if mode == "avg":
        weights = _mean_weights(down, 0, x.shape[2]), _mean_weights(across, 1, x.shape[3])
        return op.cast(op.resample_regions(op.widened(x), images, *weights), x.dtype)
    # ONNX's maximum is over the weighted corners of each sample, not over the interpolated samples.
    terms = op.weighted_neighbours(
        _region_reader(x, images), x.shape[2:], (down.places, across.places), "linear", "border"
    )
    sampled = op.where(op.logical_and(down.inside, across.inside), reduce(op.maximum, terms), 0)
    greatest = op.reduce_max(op.where(op.logical_and(down.wanted, across.wanted), sampled, -math.inf), axes=(2, 4))
    return _from_grid(op.where(op.equal(greatest, -math.inf), 0, greatest), x.dtype)


@converter("MaxRoiPool")
def region_max_pool(
    x: Value, regions: Value, *, pooled_shape: PositiveInts, spatial_scale: PositiveFloat = 1.0
) -> Value:
    require(x.rank == 4 and len(pooled_shape) == 2, "cannot pool {} to the pooled_shape {}", x.type, pooled_shape)
    op.require_exact_shape(regions, (*regions.shape[:1], 5), "the regions")
    op.common_dtype(x, regions, among=dtypes.FLOATS)
    scaled = op.multiply(op.widened(regions), spatial_scale)
    corners = op.expand_dims(op.multiply(op.sign(scaled), op.floor(op.add(op.absolute(scaled), 0.5))), *range(2, 7))
    positions, filled = [], []
    for axis, (bins, size) in enumerate(zip(pooled_shape, x.shape[2:], strict=True)):
        start = op.pick(corners, 1, 2 - axis)
        step = op.divide(op.maximum(op.add(op.subtract(op.pick(corners, 1, 4 - axis), start), 1), 1), bins)
        index, limit = _grid_axis(bins, 1 + 2 * axis, step.dtype), op.scalar_of(size, step.dtype)
        first = op.clip(op.add(op.floor(op.multiply(index, step)), start), 0, limit)
        end = op.clip(op.add(op.ceil(op.multiply(op.add(index, 1), step)), start), 0, limit)
        # A bin that is smaller than the largest reads its last pixel again.
        samples = _grid_axis(_most(op.subtract(end, first), size), 2 + 2 * axis, step.dtype)
        positions.append(op.clamp_positions(op.minimum(op.add(first, samples), op.subtract(end, 1)), size))
        filled.append(op.less(first, end))
    read = _region_reader(x, op.cast(op.pick(regions, 1, 0), dtypes.INT64))
    pixels = read(op.add(op.multiply(positions[0], op.scalar_of(x.shape[3])), positions[1]))
    return _from_grid(op.where(op.logical_and(*filled), op.reduce_max(pixels, axes=(2, 4)), 0), x.dtype)


@converter("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    most_overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: bool = False,
) -> Value:
    require(boxes.rank == 3, "the boxes must be [images, count, 4], not {}", boxes.type)
    if center_point_box:
        centres, sides = op.split(boxes, 2, (2, 2))
        half = op.multiply(sides, 0.5)
        boxes = op.concat(op.subtract(centres, half), op.add(centres, half), axis=2)
    count = dims.maximum(dims.minimum(dim_of(limit), boxes.shape[1]), 0) if limit else 0
    overlap, score = (
        as_scalar(given) if given else constant(default, boxes.dtype)
        for given, default in ((most_overlap, 0.0), (least_score, -math.inf))
    )
    require_all(
        op.logical_and(op.less_equal(0, overlap), op.less_equal(overlap, 1)), "iou_threshold must be from 0 to 1"
    )
    ranked = op.suppress_overlaps(boxes, scores, overlap, score, limit=count)
    flat = op.reshape(ranked, shape=(ranked.type.size,))
    kept = op.nonzero(op.less_equal(0, flat))
    group, classes = op.divide(kept, op.scalar_of(count)), op.scalar_of(ranked.shape[1])
    return op.stack([op.divide(group, classes), op.remainder(group, classes), op.take(flat, kept, axis=0)], 1)
