"""Convolution and pooling, and their gradients."""

from collections.abc import Sequence

from mindrt import operators as op
from mindrt.frontends.torch.converters.movement import swap_axes
from mindrt.frontends.torch.converters.normalisation import by_channel
from mindrt.frontends.torch.registry import Unconvertible, converter, fixed, fixed_sizes, reshaped
from mindrt.ir import Dim, Shape, Value, ValueType, dims, dtypes

Sizes = Sequence[Dim]


def _per_axis(sizes: Sizes, rank: int) -> Shape:
    """Torch lets one number stand for all axes."""
    return tuple(sizes) * (rank if len(sizes) == 1 else 1)


def _geometry(rank: int, strides: Sizes, padding: Sizes, dilations: Sizes) -> op.Geometry:
    return op.Geometry(
        strides=fixed_sizes(_per_axis(strides, rank), "stride"),
        dilations=fixed_sizes(_per_axis(dilations, rank), "dilation"),
        before=_per_axis(padding, rank),
        after=_per_axis(padding, rank),
    )


def _spread(x: Value, weight: Value, space: Shape, geometry: op.Geometry, groups: int) -> Value:
    """The transposed convolution whose result has the spatial sizes `space`."""
    axes = zip(x.shape[2:], weight.shape[2:], geometry["strides"], geometry["dilations"], strict=True)
    whole = [(size - 1) * stride + (extent - 1) * dilation + 1 for size, extent, stride, dilation in axes]
    after = tuple(size - low - wanted for size, low, wanted in zip(whole, geometry["before"], space, strict=True))
    return op.transposed_convolution(x, weight, **{**geometry, "after": after}, groups=groups)


@converter("convolution")
def convolution(
    out: ValueType,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Sizes,
    padding: Sizes,
    dilations: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Dim,
) -> Value:
    geometry, count = _geometry(x.rank - 2, strides, padding, dilations), int(fixed(groups, "count of groups"))
    if transposed:
        result = _spread(x, weight, out.shape[2:], geometry, count)
    else:
        result = op.convolution(x, weight, **geometry, groups=count)
    return op.add(result, by_channel(bias, result)) if bias else result


def _weight_gradient(x: Value, gradient: Value, weight: Value, geometry: op.Geometry, groups: int) -> Value:
    """A convolution of `x` with the gradient, in which the batch takes the part of the channels."""
    batch, channels, *space = x.shape
    grouped = op.move_axis(reshaped(x, (batch, groups, channels // groups, *space)), 0, 2)
    images = reshaped(swap_axes(None, grouped, 0, 1), (channels // groups, groups * batch, *space))
    swapped = {**geometry, "strides": geometry["dilations"], "dilations": geometry["strides"]}
    result = swap_axes(None, op.convolution(images, swap_axes(None, gradient, 0, 1), **swapped, groups=groups), 0, 1)
    return op.strided_slice(result, starts=(0,) * x.rank, shape=weight.shape, steps=(1,) * x.rank)


@converter("convolution_backward")
def convolution_gradients(
    out: ValueType | None,
    gradient: Value,
    x: Value,
    weight: Value,
    bias_shape: object,
    strides: Sizes,
    padding: Sizes,
    dilations: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Dim,
    wanted: Sequence[bool],
) -> list[Value]:
    geometry, count = _geometry(x.rank - 2, strides, padding, dilations), int(fixed(groups, "count of groups"))
    if transposed:
        whole = op.convolution(gradient, weight, **geometry, groups=count)
        of_input = op.strided_slice(whole, starts=(0,) * x.rank, shape=x.shape, steps=(1,) * x.rank)
        of_weight = _weight_gradient(gradient, x, weight, geometry, count)
    else:
        of_input = _spread(gradient, weight, x.shape[2:], geometry, count)
        of_weight = _weight_gradient(x, gradient, weight, geometry, count)
    return [of_input, of_weight, op.reduce_sum(gradient, axes=(0, *range(2, x.rank)))]


def _batched(x: Value, rank: int) -> Value:
    """Torch also pools one image without a batch axis."""
    return x if x.rank == rank + 2 else op.expand_dims(x, 0)


class _Pooling:
    """The converters of the pools over `rank` spatial axes."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def _windows(
        self, x: Value, window: Sizes, strides: Sizes, padding: Sizes, dilations: Sizes, round_up: bool
    ) -> tuple[tuple[int, ...], op.Geometry, Shape]:
        extents = fixed_sizes(_per_axis(window, self.rank), "window")
        geometry = _geometry(self.rank, strides or window, padding, dilations)
        return extents, geometry, op.overhang(x, extents, **geometry) if round_up else (0,) * self.rank

    def maximum(
        self, out: ValueType, x: Value, window: Sizes, strides: Sizes, padding: Sizes, dilations: Sizes, round_up: bool
    ) -> list[Value]:
        x = _batched(x, self.rank)
        extents, geometry, beyond = self._windows(x, window, strides, padding, dilations, round_up)
        geometry = _overhanging(geometry, beyond)
        return [op.max_pool(x, window=extents, **geometry), op.max_pool_positions(x, extents, **geometry)]

    def maximum_gradient(self, out: ValueType, gradient: Value, x: Value, *settings: Value) -> Value:
        planes, positions = dims.product(x.shape[: -self.rank]), settings[-1]
        flat = (planes, dims.product(gradient.shape[-self.rank :]))
        zeros = op.full((planes, dims.product(x.shape[-self.rank :])), 0, gradient.dtype)
        return op.scatter_along_axis(zeros, reshaped(positions, flat), reshaped(gradient, flat), axis=1, combine="add")

    def average(
        self,
        out: ValueType,
        x: Value,
        window: Sizes,
        strides: Sizes,
        padding: Sizes,
        round_up: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Value:
        x = _batched(x, self.rank)
        if x.dtype not in dtypes.FLOATS:
            raise Unconvertible("it averages integers")
        extents, geometry, beyond = self._windows(x, window, strides, padding, [1], round_up)
        if divisor is None:
            return op.average_pool(x, extents, count_padding=count_padding, beyond=beyond, **geometry)
        return op.divide(op.sum_pool(op.widened(x), window=extents, **_overhanging(geometry, beyond)), divisor)

    def average_gradient(
        self,
        out: ValueType,
        gradient: Value,
        x: Value,
        window: Sizes,
        strides: Sizes,
        padding: Sizes,
        round_up: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Value:
        space, gradient = x.shape[-self.rank :], op.widened(gradient)
        ones = op.full((1, 1, *space), 1, gradient.dtype)
        extents, geometry, beyond = self._windows(ones, window, strides, padding, [1], round_up)
        # Over ones, a window's average is the weight of each of its elements times their count.
        counts = op.sum_pool(ones, window=extents, **_overhanging(geometry, beyond))
        weights = op.divide(self.average(out, ones, window, strides, padding, round_up, count_padding, divisor), counts)
        planes = reshaped(gradient, (dims.product(x.shape[: -self.rank]), 1, *gradient.shape[-self.rank :]))
        return _spread(op.multiply(planes, weights), op.full((1, 1, *extents), 1, ones.dtype), space, geometry, 1)

    def adaptive_average(self, out: ValueType, x: Value, counts: Sizes) -> Value:
        x = op.widened(x)
        for axis in reversed(range(x.rank - self.rank, x.rank)):
            x = _adaptive_mean(x, axis, out.shape[axis])
        return x

    def adaptive_average_gradient(self, out: ValueType, gradient: Value, x: Value) -> Value:
        gradient = op.widened(gradient)
        for axis in range(x.rank - self.rank, x.rank):
            inside, lengths = _adaptive_windows(x, axis, gradient.shape[axis])
            shares = op.divide(op.expand_dims(gradient, axis + 1), op.cast(lengths, gradient.dtype))
            gradient = op.squeeze(op.reduce_sum(op.where(inside, shares, 0), axes=(axis,)), axis)
        return gradient

    def adaptive_maximum(self, out: ValueType, x: Value, counts: Sizes) -> list[Value]:
        space = x.shape[-self.rank :]
        places = op.broadcast_to(reshaped(op.iota(size=dims.product(space)), space), shape=x.shape)
        for axis in reversed(range(x.rank - self.rank, x.rank)):
            starts, ends, longest = _adaptive_bounds(x.shape[axis], out.shape[axis])
            # A short window repeats its last element, which changes no maximum.
            members = op.minimum(op.add(starts, op.iota(size=longest)), op.subtract(ends, 1))
            windows = [op.take(source, members, axis=axis) for source in (x, places)]
            best = op.argmax(windows[0], axis=axis + 1)
            x, places = (op.squeeze(op.take_along_axis(part, best, axis=axis + 1), axis + 1) for part in windows)
        return [x, places]


def _overhanging(geometry: op.Geometry, beyond: Shape) -> op.Geometry:
    return {**geometry, "after": tuple(own + more for own, more in zip(geometry["after"], beyond, strict=True))}


def _adaptive_bounds(size: Dim, count: Dim) -> tuple[Value, Value, Dim]:
    """Where each of `count` windows over `size` elements starts and ends, as columns, and a bound on their lengths."""
    starts = op.divide(op.arange(0, count, size), op.scalar_of(count))
    ends = op.divide(op.arange(size + count - 1, count, size), op.scalar_of(count))
    return op.expand_dims(starts, 1), op.expand_dims(ends, 1), dims.minimum(dims.ceil_divide(size, count) + 1, size)


def _adaptive_windows(x: Value, axis: int, count: Dim) -> tuple[Value, Value]:
    """Which elements each window holds, and how many, to broadcast over `x` with an axis of windows before `axis`."""
    starts, ends, _ = _adaptive_bounds(x.shape[axis], count)
    places = op.iota(size=x.shape[axis])
    inside = op.logical_and(op.less_equal(starts, places), op.less(places, ends))
    trailing = range(2, x.rank - axis + 1)
    return op.expand_dims(inside, *trailing), op.expand_dims(op.subtract(ends, starts), *trailing)


def _adaptive_mean(x: Value, axis: int, count: Dim) -> Value:
    size = x.shape[axis]
    if count != 0 and size % count == 0:
        split = reshaped(x, (*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]))
        return op.squeeze(op.reduce_mean(split, axes=(axis + 1,)), axis + 1)
    inside, lengths = _adaptive_windows(x, axis, count)
    totals = op.reduce_sum(op.where(inside, op.expand_dims(x, axis), 0), axes=(axis + 1,))
    return op.squeeze(op.divide(totals, op.cast(lengths, x.dtype)), axis + 1)


for _pooling in map(_Pooling, (2, 3)):
    _name = f"pool{_pooling.rank}d"
    converter(f"max_{_name}_with_indices")(_pooling.maximum)
    converter(f"max_{_name}_with_indices_backward", f"adaptive_max_{_name}_backward")(_pooling.maximum_gradient)
    converter(f"avg_{_name}")(_pooling.average)
    converter(f"avg_{_name}_backward")(_pooling.average_gradient)
    converter(f"_adaptive_avg_{_name}")(_pooling.adaptive_average)
    converter(f"_adaptive_avg_{_name}_backward")(_pooling.adaptive_average_gradient)
    converter(f"adaptive_max_{_name}")(_pooling.adaptive_maximum)
