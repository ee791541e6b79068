"""Operators that read images at computed places, and those that detectors use."""

from collections.abc import Callable
from functools import reduce
from typing import Literal

from mindrt import operators as op
from mindrt.frontends.onnx.converters.operands import as_scalar, dim_of
from mindrt.frontends.onnx.converters.windows import geometry_of, window_of, with_bias
from mindrt.frontends.onnx.registry import MICROSOFT, Ints, converter
from mindrt.ir import Dim, Value, constant, dims, dims_of, dtypes, require

_SAMPLINGS: dict[str, op.Sampling] = {"bilinear": "linear", "linear": "linear", "bicubic": "cubic", "cubic": "cubic"}


@converter("GridSample", since=16)
@converter("GridSample", domain=MICROSOFT)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    op.common_dtype(grid, among=dtypes.FLOATS)
    image = x if x.dtype in dtypes.FLOATS else op.cast(x, dtypes.FLOAT64)
    return op.cast(op.grid_sample(image, grid, _SAMPLINGS.get(mode, "nearest"), padding_mode, align_corners), x.dtype)


@converter("AffineGrid", since=20)
def affine_grid(theta: Value, size: Value, *, align_corners: bool = False) -> Value:
    require(theta.rank == 3, "expected a batch of matrices, not {}", theta.type)
    if isinstance(axes := theta.shape[1], int):
        size = op.reshape(size, shape=(axes + 2,))
    return op.affine_grid(theta, dims_of(size)[2:], align_corners)


@converter("DeformConv", since=19)
def deformable_convolution(
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Samples each tap of each window at its shifted place, and multiplies the filters by those columns."""
    space, window = x.shape[2:], window_of(weight, kernel_shape)
    geometry = geometry_of(space, window, strides, dilations, pads)
    counts, rank, taps = op.window_counts(x, window, **geometry), len(space), dims.product(window)
    require(min(group, offset_group) > 0, "the counts of groups must be positive")
    (batch, channels), filters = x.shape[:2], weight.shape[0]
    op.require_exact_shape(offsets, (batch, offset_group * taps * rank, *counts), "the offsets")
    shifts = op.reshape(op.widened(offsets), shape=(batch * offset_group, *window, rank, *counts))
    coordinates = []
    for axis in range(rank):
        tap = op.arange(-geometry["before"][axis], window[axis], geometry["dilations"][axis])
        start = op.arange(0, counts[axis], geometry["strides"][axis])
        regular = op.add(op.expand_dims(tap, *range(1, 2 * rank - axis)), op.expand_dims(start, *range(1, rank - axis)))
        coordinates.append(op.add(op.pick(shifts, 1 + rank, axis), op.cast(regular, shifts.dtype)))
    images = op.reshape(x, shape=(batch * offset_group, channels // offset_group, *space))
    columns = op.sample(images, coordinates, "linear", "zeros")
    if mask:
        columns = op.multiply(columns, op.reshape(mask, shape=(batch * offset_group, 1, *window, *counts)))
    depth = weight.shape[1] * taps
    columns = op.reshape(columns, shape=(batch, group, depth, dims.product(counts)))
    product = op.matmul(op.reshape(weight, shape=(group, filters // group, depth)), columns)
    return with_bias(op.reshape(product, shape=(batch, filters, *counts)), bias)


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


@converter("RoiAlign", since=10)
def region_align(
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    require(x.rank == 4 and images.rank == 1, "cannot read the images {} of {}", images.type, x.type)
    op.require_exact_shape(regions, (images.shape[0], 4), "the regions")
    op.common_dtype(x, regions, among=dtypes.FLOATS)
    centred = opset >= 16 and coordinate_transformation_mode != "output_half_pixel"
    corners = op.expand_dims(op.subtract(op.multiply(op.widened(regions), spatial_scale), 0.5 * centred), *range(2, 7))
    coordinates, counts, wanted, inside = [], [], [], []
    for axis, (bins, size) in enumerate(zip((output_height, output_width), x.shape[2:], strict=True)):
        start = op.pick(corners, 1, 1 - axis)
        extent = op.subtract(op.pick(corners, 1, 3 - axis), start)
        step = op.divide(extent if centred else op.maximum(extent, 1), bins)
        count = constant(sampling_ratio, step.dtype) if sampling_ratio > 0 else op.ceil(step)
        samples = _grid_axis(
            sampling_ratio if sampling_ratio > 0 else _most(count, 16 * size + 64), 2 + 2 * axis, step.dtype
        )
        counts.append(op.maximum(count, 1))
        place = op.add(start, op.multiply(_grid_axis(bins, 1 + 2 * axis, step.dtype), step))
        place = op.add(place, op.divide(op.multiply(op.add(samples, 0.5), step), counts[-1]))
        wanted.append(op.less(samples, count))
        inside.append(op.logical_and(op.less_equal(-1, place), op.less_equal(place, op.scalar_of(size, step.dtype))))
        coordinates.append(op.clip(place, 0, op.scalar_of(size - 1, step.dtype)))
    terms = op.weighted_neighbours(_region_reader(x, images), x.shape[2:], coordinates, "linear", "border")
    # ONNX's maximum is over the weighted corners of each sample, not over the interpolated samples.
    sampled = op.where(op.logical_and(*inside), reduce(op.add if mode == "avg" else op.maximum, terms), 0)
    used = op.logical_and(*wanted)
    if mode == "avg":
        pooled = op.divide(op.reduce_sum(op.where(used, sampled, 0), axes=(2, 4)), op.multiply(*counts))
    else:
        pooled = op.reduce_max(op.where(used, sampled, float("-inf")), axes=(2, 4))
        pooled = op.where(op.reduce_max(used, axes=(used.rank - 4, used.rank - 2)), pooled, 0)
    return _from_grid(pooled, x.dtype)


@converter("MaxRoiPool")
def region_max_pool(x: Value, regions: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    require(x.rank == 4 and len(pooled_shape) == 2, "cannot pool {} to {}", x.type, pooled_shape)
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
    count = dim_of(limit) if limit else 0
    thresholds = (
        as_scalar(given) if given else constant(default, boxes.dtype)
        for given, default in ((most_overlap, 0.0), (least_score, float("-inf")))
    )
    return op.suppress_overlaps(boxes, scores, *thresholds, limit=count)
