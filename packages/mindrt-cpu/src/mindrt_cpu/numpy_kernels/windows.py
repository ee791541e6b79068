"""Convolution and pooling. Python loops over the taps of a window or over large blocks, never over elements."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mindrt.backend import Array, dtypes
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.linear import matmul
from mindrt_cpu.numpy_kernels.movement import Index, Integers, pad_constant
from mindrt_cpu.numpy_kernels.table import kernel

_BLOCK_ELEMENTS = 2**22
"""About how many elements a convolution copies out of its windows at a time."""


def _windows(x: Array, window: Integers, strides: Integers, dilations: Integers) -> Array:
    """A view of shape [batch, channels, *window, *counts]."""
    axes = list(zip(x.shape[2:], x.strides[2:], window, strides, dilations, strict=True))
    counts = [(size - (extent - 1) * dilation - 1) // stride + 1 for size, _, extent, stride, dilation in axes]
    within = [step * dilation if extent > 1 else 0 for _, step, extent, _, dilation in axes]
    between = [step * min(stride, size) for size, step, _, stride, _ in axes]
    return as_strided(x, (*x.shape[:2], *window, *counts), (*x.strides[:2], *within, *between))


def _padded(x: Array, fill: float, before: Integers, after: Integers) -> Array:
    return pad_constant(x, fill, (0, 0, *before), (0, 0, *after)) if any((*before, *after)) else x


@kernel(op.convolution, widen=True)
def convolution(
    x: Array, weight: Array, *, strides: Integers, dilations: Integers, before: Integers, after: Integers, groups: int
) -> Array:
    """Copies windows into the columns of a matrix, and multiplies the filters by that."""
    windows = _windows(_padded(x, 0, before, after), weight.shape[2:], strides, dilations)
    batch, counts, depth = len(x), windows.shape[x.ndim :], math.prod(weight.shape[1:])
    filters = weight.reshape(groups, len(weight) // groups, depth)
    result = np.empty((batch, len(weight), *counts), x.dtype)
    rows = max(1, _BLOCK_ELEMENTS // max(1, groups * depth * math.prod(counts[1:])))
    images = max(1, rows // max(1, counts[0]))
    for image in range(0, batch, images):
        for row in range(0, counts[0], rows):
            block: Index = (slice(image, image + images), ..., slice(row, row + rows), *[slice(None)] * (x.ndim - 3))
            target = result[block]
            columns = windows[block].reshape(len(target), groups, depth, math.prod(target.shape[2:]))
            target[...] = matmul(filters, columns).reshape(target.shape)
    return result


def _onwards(x: Array, starts: Iterable[int], steps: Iterable[int]) -> Array:
    index: Index = (..., *(slice(start, None, step) for start, step in zip(starts, steps, strict=True)))
    return x[index]


@kernel(op.transposed_convolution, widen=True)
def transposed_convolution(
    x: Array, weight: Array, *, strides: Integers, dilations: Integers, before: Integers, after: Integers, groups: int
) -> Array:
    """Adds what each tap contributes to a strided view of the result."""
    batch, channels, *space = x.shape
    window, filters = weight.shape[2:], weight.shape[1]
    axes = zip(space, window, strides, dilations, strict=True)
    whole = [(size - 1) * stride + (extent - 1) * dilation + 1 for size, extent, stride, dilation in axes]
    result = np.zeros((batch, groups * filters, *np.subtract(whole, before) - after), x.dtype)
    columns = x.reshape(batch, groups, channels // groups, math.prod(space))
    for tap in np.ndindex(*window):
        matrices = weight[:, :, *tap].reshape(groups, channels // groups, filters).swapaxes(1, 2).copy()
        spread = (matrices @ columns).reshape(batch, groups * filters, *space)
        origins = [index * dilation - low for index, dilation, low in zip(tap, dilations, before, strict=True)]
        # The first input element that lands inside the result, and then as many as both sides have.
        firsts = [max(0, -(origin // stride)) for origin, stride in zip(origins, strides, strict=True)]
        target = _onwards(result, np.multiply(firsts, strides) + origins, strides)
        source = _onwards(spread, firsts, [1] * len(space))
        shared = tuple(map(slice, map(min, target.shape, source.shape)))
        target[shared] += source[shared]
    return result


def _pool(combine: np.ufunc, identity: float, x: Array, geometry: dict[str, Integers]) -> Array:
    settings = (geometry[name] for name in ("window", "dilations", "before", "after"))
    window, after = op.within_reach(x.shape[2:], *settings)
    padded = _padded(x, identity, geometry["before"], after)
    windows = _windows(padded, window, geometry["strides"], geometry["dilations"])
    counts = windows.shape[x.ndim :]
    if math.prod(window) > math.prod(counts):
        return np.asarray(combine.reduce(windows, tuple(range(2, x.ndim))))
    result = np.full((*x.shape[:2], *counts), identity, x.dtype)
    for tap in np.ndindex(*window):
        combine(result, windows[:, :, *tap], out=result)
    return result


@kernel(op.max_pool, widen=True)
def max_pool(x: Array, **geometry: Integers) -> Array:
    return _pool(np.maximum, dtypes.lowest(x.dtype), x, geometry)


@kernel(op.sum_pool, widen=True)
def sum_pool(x: Array, **geometry: Integers) -> Array:
    return _pool(np.add, 0, x, geometry)
