"""Operators that rearrange elements. Torch's tensors have strides, so most views move nothing."""

from collections.abc import Callable

import torch
from torch import Tensor

from mindrt.backend import operators as op
from mindrt_torch_cuda.torch_kernels.table import Ints, kernel


@kernel(op.reshape)
def reshape(x: Tensor, *, shape: Ints) -> Tensor:
    return x.reshape(shape)


@kernel(op.transpose)
def transpose(x: Tensor, *, permutation: Ints) -> Tensor:
    return x.permute(permutation)


@kernel(op.broadcast_to)
def broadcast_to(x: Tensor, *, shape: Ints) -> Tensor:
    return x.expand(shape)


@kernel(op.strided_slice)
def strided_slice(x: Tensor, *, starts: Ints, shape: Ints, steps: Ints) -> Tensor:
    # Torch has no negative strides: take the same elements forwards, and then flip them.
    spans, backwards = [], []
    for axis, (start, size, step) in enumerate(zip(starts, shape, steps, strict=True)):
        first, last = sorted((start, start + step * (size - 1)))
        spans.append(slice(first, last + 1, abs(step) if size > 1 else 1))
        if step < 0:
            backwards.append(axis)
    return x[tuple(spans)].flip(backwards) if backwards else x[tuple(spans)]


@kernel(op.concat)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


def _reflected(positions: Tensor, size: int) -> Tensor:
    period = max(2 * size - 2, 1)
    return torch.minimum(positions % period, -positions % period)


_SOURCES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "edge": lambda positions, size: positions.clamp(0, size - 1),
    "wrap": lambda positions, size: positions % size,
    "reflect": _reflected,
}
"""For each mode of padding, the element that a position outside an axis repeats."""


@kernel(op.pad)
def pad(x: Tensor, fill: Tensor, *, before: Ints, after: Ints, mode: str) -> Tensor:
    axes = list(zip(before, x.shape, after, strict=True))
    if mode == "constant" or not any((*before, *after)):
        result = x.new_empty([sum(parts) for parts in axes]).copy_(fill)
        result[tuple(slice(low, low + size) for low, size, _ in axes)].copy_(x)
        return result
    for axis, (low, size, high) in enumerate(axes):
        if low or high:
            x = x.index_select(axis, _SOURCES[mode](torch.arange(-low, size + high, device=x.device), size))
    return x
