"""Operators that read images at computed places."""

from typing import Literal, Unpack

from mindrt import operators as op
from mindrt.frontends.onnx.converters.windows import Convolving, convolution_geometry, with_bias
from mindrt.frontends.onnx.ranges import PositiveInt
from mindrt.frontends.onnx.registry import MICROSOFT, converter
from mindrt.ir import Value, dims, dims_of, dtypes, require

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
    offset_group: PositiveInt = 1,
    **sliding: Unpack[Convolving],
) -> Value:
    """Samples each tap of each window at its shifted place, and multiplies the filters by those columns."""
    space, window, group = x.shape[2:], weight.shape[2:], sliding.get("group", 1)
    geometry = convolution_geometry(x, weight, sliding)
    counts, rank, taps = op.window_counts(x, window, **geometry), len(space), dims.product(window)
    require(
        dims.equal(x.shape[1] % offset_group, 0),
        "offset_group, {}, does not divide the channels of {}",
        offset_group,
        x.type,
    )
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
