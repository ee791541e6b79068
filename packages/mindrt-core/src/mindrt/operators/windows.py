"""Convolution and pooling, on tensors of shape [batch, channels, *space].

`before` and `after` are the padding of each spatial axis, and may be symbolic. Front ends turn automatic padding and
rounding up into explicit amounts.
"""

from mindrt.ir import Fusion, Shape, Value, ValueType, dims, dtypes, operator, require
from mindrt.operators.rules import common_dtype, require_shape, same_size

Steps = tuple[int, ...]


def _require_geometry(x: Value, window: Shape, strides: Steps, dilations: Steps, before: Shape, after: Shape) -> None:
    ranks = {len(part) for part in (window, strides, dilations, before, after)}
    require(x.rank > 2 and ranks == {x.rank - 2}, "the window {} and its settings do not fit {}", window, x.type)
    for step in (*window, *strides, *dilations):
        require(
            dims.less(0, step),
            "the window {}, strides {} and dilations {} must be positive",
            window,
            strides,
            dilations,
        )


def window_counts(x: Value, window: Shape, strides: Steps, dilations: Steps, before: Shape, after: Shape) -> Shape:
    """How many whole windows fit along each padded spatial axis."""
    _require_geometry(x, window, strides, dilations, before, after)
    require_shape((*before, *after))
    counts = []
    for size, extent, stride, dilation, low, high in zip(
        x.shape[2:], window, strides, dilations, before, after, strict=True
    ):
        counts.append((size + low + high - (extent - 1) * dilation - 1) // stride + 1)
        require(dims.less_equal(0, counts[-1]), "the window {} is larger than {} with its padding", window, x.type)
    return tuple(counts)


@operator(Fusion.ANCHOR)
def convolution(
    x: Value, weight: Value, *, strides: Steps, dilations: Steps, before: Shape, after: Shape, groups: int = 1
) -> ValueType:
    """Cross-correlation with zero padding. `weight` is [filters, channels / groups, *window]; a bias is an `add`."""
    facts = ("the weight {} does not fit {} in {} groups", weight.type, x.type, groups)
    require(weight.rank == x.rank > 2 and groups > 0, *facts)
    same_size(x.shape[1], weight.shape[1] * groups, *facts)
    require(dims.equal(weight.shape[0] % groups, 0), *facts)
    counts = window_counts(x, weight.shape[2:], strides, dilations, before, after)
    return ValueType(common_dtype(x, weight, among=dtypes.NUMBERS), (x.shape[0], weight.shape[0], *counts))


@operator(Fusion.ANCHOR)
def transposed_convolution(
    x: Value, weight: Value, *, strides: Steps, dilations: Steps, before: Shape, after: Shape, groups: int = 1
) -> ValueType:
    """Each input element spreads a window over the output. `weight` is [channels, filters / groups, *window].

    `before` and `after` are cut off the full result, and a negative amount adds zeros.
    """
    facts = ("the weight {} does not fit {} in {} groups", weight.type, x.type, groups)
    require(weight.rank == x.rank > 2 and groups > 0, *facts)
    same_size(x.shape[1], weight.shape[0], *facts)
    require(dims.equal(weight.shape[0] % groups, 0), *facts)
    _require_geometry(x, weight.shape[2:], strides, dilations, before, after)
    axes = zip(x.shape[2:], weight.shape[2:], strides, dilations, before, after, strict=True)
    space = tuple(
        (size - 1) * stride + (extent - 1) * dilation + 1 - low - high
        for size, extent, stride, dilation, low, high in axes
    )
    require_shape(space)
    return ValueType(common_dtype(x, weight, among=dtypes.FLOATS), (x.shape[0], weight.shape[1] * groups, *space))


@operator()
def max_pool(x: Value, *, window: Steps, strides: Steps, dilations: Steps, before: Shape, after: Shape) -> ValueType:
    """The greatest element of each window, or NaN. Padding holds the dtype's lowest value."""
    counts = window_counts(x, window, strides, dilations, before, after)
    return ValueType(common_dtype(x, among=dtypes.NUMBERS), (*x.shape[:2], *counts))


@operator()
def sum_pool(x: Value, *, window: Steps, strides: Steps, dilations: Steps, before: Shape, after: Shape) -> ValueType:
    """The sum of each window, with zero padding. An average divides it by the count of elements that it wants."""
    counts = window_counts(x, window, strides, dilations, before, after)
    return ValueType(common_dtype(x, among=dtypes.FLOATS), (*x.shape[:2], *counts))
