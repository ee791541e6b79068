"""Convolution, pooling and their inverses."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, TypedDict, Unpack

from mindrt import operators as op
from mindrt.frontends.onnx.ranges import Naturals, PositiveInt, PositiveInts
from mindrt.frontends.onnx.registry import Ints, converter
from mindrt.ir import Dim, Shape, Value, dims, dims_of, dtypes, require

AutoPad: TypeAlias = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Sliding(TypedDict, total=False):
    """The attributes that say how a window moves."""

    auto_pad: AutoPad
    dilations: PositiveInts
    kernel_shape: PositiveInts
    pads: Naturals
    strides: PositiveInts


class Convolving(Sliding, total=False):
    group: PositiveInt


class Pooling(Sliding, total=False):
    ceil_mode: bool


def spatial_axes(x: Value) -> Ints:
    require(x.rank > 2, "expected [batch, channels, *space], not {}", x.type)
    return tuple(range(2, x.rank))


def along_channels(values: Value, x: Value) -> Value:
    """One number for each channel of `x`, shaped so that it broadcasts."""
    require(x.rank >= 2, "expected [batch, channels, ...], not {}", x.type)
    op.require_exact_shape(values, (x.shape[1],), "a tensor with one number for each channel")
    return op.expand_dims(values, *range(1, x.rank - 1))


def with_bias(x: Value, bias: Value | None) -> Value:
    return op.add(x, along_channels(bias, x)) if bias else x


def _halves(totals: Sequence[Dim], auto_pad: AutoPad) -> tuple[Shape, Shape]:
    smaller, larger = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def geometry_of(space: Shape, window: Shape, sliding: Sliding) -> op.Geometry:
    """ONNX's attributes with their defaults filled in, and automatic padding made explicit."""
    rank, auto_pad = len(space), sliding.get("auto_pad", "NOTSET")
    strides, dilations = sliding.get("strides") or (1,) * rank, sliding.get("dilations") or (1,) * rank
    pads = (auto_pad != "VALID" and sliding.get("pads")) or (0,) * (2 * rank)
    facts = ("the kernel_shape {}, strides {}, dilations {} and pads {} do not fit {} spatial axes",)
    fits = len(window) == len(strides) == len(dilations) == rank > 0 and len(pads) == 2 * rank
    require(fits, *facts, window, strides, dilations, pads, rank)
    padding: tuple[Shape, Shape] = pads[:rank], pads[rank:]
    if auto_pad.startswith("SAME"):
        totals = [
            dims.maximum((extent - 1) * dilation - (size - 1) % stride, 0)
            for size, extent, stride, dilation in zip(space, window, strides, dilations, strict=True)
        ]
        padding = _halves(totals, auto_pad)
    return op.Geometry(strides=strides, dilations=dilations, before=padding[0], after=padding[1])


def convolution_geometry(x: Value, weight: Value, sliding: Sliding) -> op.Geometry:
    if declared := sliding.get("kernel_shape"):
        op.require_exact_shape(weight, (*weight.shape[:2], *declared), "the weight, by kernel_shape,")
    return geometry_of(x.shape[2:], weight.shape[2:], sliding)


@converter("Conv")
def convolution(x: Value, weight: Value, bias: Value | None = None, **sliding: Unpack[Convolving]) -> Value:
    geometry = convolution_geometry(x, weight, sliding)
    return with_bias(op.convolution(x, weight, groups=sliding.get("group", 1), **geometry), bias)


@converter("ConvTranspose")
def transposed_convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    output_padding: Naturals = (),
    output_shape: PositiveInts = (),
    **sliding: Unpack[Convolving],
) -> Value:
    space, window, auto_pad = x.shape[2:], weight.shape[2:], sliding.get("auto_pad", "NOTSET")
    geometry = convolution_geometry(x, weight, sliding)
    extra = output_padding or (0,) * len(space)
    require(len(extra) == len(space), "output_padding {} does not fit {}", extra, x.type)
    steps = zip(extra, geometry["strides"], geometry["dilations"], strict=True)
    fits = all(more < max(stride, dilation) for more, stride, dilation in steps)
    require(fits, "output_padding {} must be less than the strides or the dilations", extra)
    before, after = geometry["before"], geometry["after"]
    if output_shape or auto_pad.startswith("SAME"):
        require(len(output_shape) in (0, len(space), x.rank), "output_shape {} does not fit {}", output_shape, x.type)
        totals = []
        for axis, (size, stride) in enumerate(zip(space, geometry["strides"], strict=True)):
            whole = (size - 1) * stride + (window[axis] - 1) * geometry["dilations"][axis] + 1 + extra[axis]
            totals.append(whole - (output_shape[axis - len(space)] if output_shape else size * stride))
        # A result that is larger than the whole one grows at its end.
        before = tuple(dims.maximum(amount, 0) for amount in _halves(totals, auto_pad)[0])
        after = tuple(total - amount for total, amount in zip(totals, before, strict=True))
    geometry["before"], geometry["after"] = before, tuple(cut - more for cut, more in zip(after, extra, strict=True))
    return with_bias(op.transposed_convolution(x, weight, groups=sliding.get("group", 1), **geometry), bias)


def _pool_geometry(x: Value, sliding: Pooling) -> tuple[Ints, op.Geometry]:
    """The window, and a geometry with the padding that a last, partial window needs."""
    window = sliding.get("kernel_shape", ())
    geometry = geometry_of(x.shape[2:], window, sliding)
    if sliding.get("ceil_mode"):
        beyond = op.overhang(x, window, **geometry)
        geometry["after"] = tuple(a + b for a, b in zip(geometry["after"], beyond, strict=True))
    return window, geometry


@converter("MaxPool")
def max_pool(
    x: Value, *, storage_order: Literal[0, 1] = 0, outputs: int, **sliding: Unpack[Pooling]
) -> Sequence[Value]:
    space, (window, geometry) = x.shape[2:], _pool_geometry(x, sliding)
    greatest = op.max_pool(x, window=window, **geometry)
    if outputs < 2:
        return [greatest]
    positions, area = op.max_pool_positions(x, window, **geometry), dims.product(space)
    if storage_order:
        by_columns = op.reshape(op.iota(size=area), shape=space[::-1])
        by_columns = op.transpose(by_columns, permutation=tuple(reversed(range(len(space)))))
        positions = op.take(op.reshape(by_columns, shape=(area,)), positions, axis=0)
    planes = op.reshape(op.arange(0, x.shape[0] * x.shape[1], area), shape=(*x.shape[:2], *[1] * len(space)))
    return greatest, op.add(planes, positions)


@converter("AveragePool")
def average_pool(x: Value, *, count_include_pad: bool = False, **sliding: Unpack[Pooling]) -> Value:
    window = sliding.get("kernel_shape", ())
    geometry = geometry_of(x.shape[2:], window, sliding)
    beyond = op.overhang(x, window, **geometry) if sliding.get("ceil_mode") else None
    return op.average_pool(x, window, count_padding=count_include_pad, beyond=beyond, **geometry)


def _powers(x: Value, p: int) -> Value:
    op.common_dtype(x, among=dtypes.FLOATS)
    return op.power(op.absolute(op.widened(x)), p)


@converter("LpPool", since=2)
def norm_pool(x: Value, *, p: PositiveInt = 2, **sliding: Unpack[Pooling]) -> Value:
    window, geometry = _pool_geometry(x, sliding)
    total = op.sum_pool(_powers(x, p), window=window, **geometry)
    return op.cast(op.power(total, 1 / p), x.dtype)


@converter("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return op.reduce_mean(x, axes=spatial_axes(x))


@converter("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return op.reduce_max(x, axes=spatial_axes(x))


@converter("GlobalLpPool", since=2)
def global_norm_pool(x: Value, *, p: PositiveInt = 2) -> Value:
    return op.cast(op.power(op.reduce_sum(_powers(x, p), axes=spatial_axes(x)), 1 / p), x.dtype)


@converter("MaxUnpool")
def max_unpool(x: Value, indices: Value, output_shape: Value | None = None, **sliding: Unpack[Sliding]) -> Value:
    window = sliding.get("kernel_shape", ())
    geometry = geometry_of(x.shape[2:], window, sliding)
    axes = zip(x.shape[2:], window, geometry["strides"], geometry["before"], geometry["after"], strict=True)
    space = ((size - 1) * stride + extent - low - high for size, extent, stride, low, high in axes)
    shape = dims_of(output_shape) if output_shape else (*x.shape[:2], *space)
    op.require_shape(shape)
    op.require_exact_shape(indices, x.shape, "the indices")
    flat_indices, updates = (op.reshape(each, shape=(x.type.size,)) for each in (indices, x))
    scattered = op.scatter_along_axis(op.full((dims.product(shape),), 0, x.dtype), flat_indices, updates, axis=0)
    return op.reshape(scattered, shape=shape)


@converter("Col2Im")
def columns_to_image(columns: Value, image_shape: Value, block_shape: Value, **sliding: Unpack[Sliding]) -> Value:
    """Adds each column's elements to the pixels from which `unfold` would have read them."""
    space, window = dims_of(image_shape), dims_of(block_shape)
    require(columns.rank == 3, "expected [batch, channels * taps, windows], not {}", columns.type)
    geometry, area, taps = (
        geometry_of(space, window, sliding),
        dims.product(space),
        dims.product(window),
    )
    # The padding's elements go to one spare pixel at the end, position -1.
    places = op.tap_positions(space, window, **geometry)
    batch, channels = columns.shape[0], columns.shape[1] // taps
    op.require_exact_shape(columns, (batch, channels * taps, dims.product(places.shape[1:])), "the columns")
    updates = op.reshape(columns, shape=(batch, channels, places.type.size))
    targets = op.broadcast_to(op.reshape(places, shape=(places.type.size,)), shape=updates.shape)
    blank = op.full((batch, channels, area + 1), 0, columns.dtype)
    summed = op.scatter_along_axis(blank, targets, updates, axis=2, combine="add")
    return op.reshape(op.narrow(summed, 2, 0, area), shape=(batch, channels, *space))
