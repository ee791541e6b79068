"""Convolution, through cuDNN, and pooling."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mindrt.backend import Node, dtypes
from mindrt.backend import operators as op
from mindrt_torch_cuda.tensors import NUMPY_DTYPES, padding_list
from mindrt_torch_cuda.torch_kernels.numerics import in_limbs, working_dtype
from mindrt_torch_cuda.torch_kernels.table import Ints, kernel


def _convolve(
    x: Tensor, weight: Tensor, *, strides: Ints, padding: Ints, dilations: Ints, groups: int, transposed: bool
) -> Tensor:
    # The public functions read from the whole process's settings whether cuDNN may use TF32, or time its algorithms.
    dtype = x.dtype if x.is_cuda else working_dtype(x, "conv")
    return torch._convolution(
        *(x.to(dtype), weight.to(dtype), None, strides, padding, dilations, transposed, [0] * len(strides), groups),
        benchmark=False,
        deterministic=False,
        cudnn_enabled=torch.backends.cudnn.enabled,
        allow_tf32=False,
    ).to(x.dtype)


def _too_many_axes(node: Node) -> str | None:
    return "Torch convolves along three axes at most" if node.output.rank > 5 else None


@kernel(op.convolution, unless=_too_many_axes)
def convolution(
    x: Tensor, weight: Tensor, *, strides: Ints, dilations: Ints, before: Ints, after: Ints, groups: int
) -> Tensor:
    if x.shape[1] == 0:
        # Torch refuses a sum over no channels. One channel of zeros for each group gives the same result.
        x, weight = x.new_zeros((len(x), groups, *x.shape[2:])), x.new_zeros((len(weight), 1, *weight.shape[2:]))
    if before != after or x.numel() == 0:
        x, before = functional.pad(x, padding_list(before, after)), (0,) * len(before)
    product = partial(_convolve, strides=strides, padding=before, dilations=dilations, groups=groups, transposed=False)
    return product(x, weight) if x.is_floating_point() else in_limbs(product, x, weight)


@kernel(op.transposed_convolution, unless=_too_many_axes)
def transposed_convolution(
    x: Tensor, weight: Tensor, *, strides: Ints, dilations: Ints, before: Ints, after: Ints, groups: int
) -> Tensor:
    axes = list(zip(x.shape[2:], weight.shape[2:], strides, dilations, before, after, strict=True))
    space = [(size - 1) * step + (taps - 1) * gap + 1 - low - high for size, taps, step, gap, low, high in axes]
    if x.numel() == 0:
        return x.new_zeros((len(x), weight.shape[1] * groups, *space))
    none = (0,) * len(space)
    full = _convolve(x, weight, strides=strides, padding=none, dilations=dilations, groups=groups, transposed=True)
    added = padding_list([max(-low, 0) for low in before], [max(-high, 0) for high in after])
    kept = (slice(max(low, 0), max(low, 0) + size) for low, size in zip(before, space, strict=True))
    return (functional.pad(full, added) if any(added) else full)[:, :, *kept]


def _windows(x: Tensor, fill: float, window: Ints, strides: Ints, dilations: Ints, before: Ints, after: Ints) -> Tensor:
    """A view of `x`, padded with `fill`, that has the elements of each window along further axes at the end."""
    window, after = op.within_reach(tuple(x.shape[2:]), window, dilations, before, after)
    if any((*before, *after)):
        axes = list(zip(before, x.shape[2:], after, strict=True))
        padded = x.new_full((*x.shape[:2], *map(sum, axes)), fill)
        padded[:, :, *(slice(low, low + size) for low, size, _ in axes)].copy_(x)
        x = padded
    for axis, (extent, stride, dilation) in enumerate(zip(window, strides, dilations, strict=True), start=2):
        x = x.unfold(axis, (extent - 1) * dilation + 1, stride)[..., ::dilation]
    return x


@kernel(op.max_pool)
def max_pool(x: Tensor, *, window: Ints, strides: Ints, dilations: Ints, before: Ints, after: Ints) -> Tensor:
    plain_padding = before == after and all(2 * low <= extent for low, extent in zip(before, window, strict=True))
    if len(window) == 2 and plain_padding and x.is_floating_point() and x.numel():
        return torch.max_pool2d(x, window, strides, before, dilations)
    lowest = dtypes.lowest(NUMPY_DTYPES[x.dtype])
    return _windows(x, lowest, window, strides, dilations, before, after).amax(tuple(range(-len(window), 0)))


@kernel(op.sum_pool)
def sum_pool(x: Tensor, *, window: Ints, strides: Ints, dilations: Ints, before: Ints, after: Ints) -> Tensor:
    return _windows(x, 0, window, strides, dilations, before, after).sum(tuple(range(-len(window), 0)))
