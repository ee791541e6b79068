"""Torch's tensors in mindrt's terms: dtypes, layouts, and the way to and from NumPy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from mindrt.backend import Array, DType, Layout, Sizes, ValueType, dtypes

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

ALIGNMENT = 16
"""In bytes: what a GPU's widest loads need."""
_FEWEST_JOINT_COPIES = 4
"""Torch's kernel for a list of tensors spreads each over few blocks, so a short list is quicker one by one."""


def from_numpy(array: Array) -> Tensor:
    """A host tensor, which shares the array's memory where Torch can."""
    if not (array.flags.aligned and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)):
        array = array.copy()
    if array.dtype == dtypes.BFLOAT16:
        return from_numpy(array.view(dtypes.INT16)).view(torch.bfloat16)
    if not array.flags.writeable:
        # Torch has no read-only tensors, and warns of a read-only array such as a weight. No kernel writes to one.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def to_numpy(tensor: Tensor) -> Array:
    """The memory of a host tensor as an array."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtypes.BFLOAT16)
    return tensor.numpy()


@dataclass(frozen=True, slots=True)
class Buffer:
    """The form of a dense tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(type: ValueType, layout: Layout, sizes: Sizes) -> Buffer:
        shape = sizes.of(type.shape)
        return Buffer(TORCH_DTYPES[type.dtype], shape, sizes.of(layout.strides(shape)))

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def within(self, tensor: Tensor) -> Tensor:
        """`tensor` if it has this shape, and otherwise its first bytes in this form."""
        return tensor if tensor.shape == self.shape else tensor.as_strided(self.shape, self.strides)


def dense(tensor: Tensor, layout: Layout) -> Tensor:
    """`tensor` without gaps in `layout`, at an aligned address. It is copied only if it is not so already."""
    physical = tensor.permute(layout.order) if layout.order else tensor
    if physical.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    copy = physical.clone(memory_format=torch.contiguous_format)
    return copy.permute(np.argsort(layout.order).tolist()) if layout.order else copy


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy to the first of each pair from the second. Many floats, such as a decoder's caches, take one call."""
    by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for pair in pairs:
        by_dtype[pair[0].dtype].append(pair)
    for dtype, alike in by_dtype.items():
        if dtype.is_floating_point and len(alike) >= _FEWEST_JOINT_COPIES:
            torch._foreach_copy_([target for target, _ in alike], [source for _, source in alike])
        else:
            for target, source in alike:
                target.copy_(source)


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Whether integers are equal, and floats within `tolerance` of each tensor's largest. It waits for the device."""
    verdicts = [_close(a, b, tolerance).all() for a, b in zip(found, expected, strict=True) if a is not b and b.numel()]
    return not verdicts or bool(torch.stack(verdicts).all())


def _close(found: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    if not expected.is_floating_point():
        return found.long() == expected.long()
    bound = expected.nan_to_num(0, 0, 0).abs().max() * tolerance
    return ((found - expected).abs() <= bound) | (found == expected) | (found.isnan() & expected.isnan())


def widened(tensor: Tensor) -> Tensor:
    """16-bit floats as float32, for Torch functions that would accumulate in 16 bits."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def padding_list(before: Sequence[int], after: Sequence[int]) -> list[int]:
    """The amounts as `torch.nn.functional.pad` takes them: in pairs, from the last axis backwards."""
    return [amount for pair in zip(reversed(before), reversed(after), strict=True) for amount in pair]
