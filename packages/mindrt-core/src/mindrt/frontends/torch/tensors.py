"""Torch's tensors as NumPy arrays and back, without copies."""

import numpy as np
import torch

from mindrt.errors import UnsupportedError
from mindrt.ir import Array, DType, dtypes

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
IR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def torch_device(name: str) -> torch.device | None:
    """Torch's name for a mindrt device whose own arrays are Torch's tensors."""
    return torch.device(name.removeprefix("torch-")) if name.partition(":")[0] in ("cuda", "torch-cpu") else None


def carrier_dtype(dtype: torch.dtype) -> DType:
    """The dtype in which a graph holds a tensor.

    The IR has no complex numbers and no 8-bit floats, but can carry them between opaque nodes: the first as pairs of
    floats along one more axis, and the second as bytes.
    """
    carrier = IR_DTYPES.get(dtype.to_real()) or (dtypes.UINT8 if dtype.is_floating_point else None)
    if carrier is None:
        raise UnsupportedError(f"mindrt has no dtype for {dtype}.")
    return carrier


def to_carrier(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg()
    if plain.dtype in IR_DTYPES:
        return plain
    return torch.view_as_real(plain) if plain.is_complex() else plain.view(torch.uint8)


def from_carrier(carrier: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if carrier.dtype == dtype:
        return carrier
    if dtype.is_complex and not carrier.numel():
        return torch.empty(carrier.shape[:-1], dtype=dtype, device=carrier.device)
    return (torch.view_as_complex(carrier.contiguous()) if dtype.is_complex else carrier.view(dtype)).detach()


def to_array(tensor: torch.Tensor) -> Array:
    """The tensor's carrier on the host."""
    if tensor.dtype == torch.bfloat16:
        return to_carrier(tensor).view(torch.int16).numpy(force=True).view(dtypes.BFLOAT16)
    return (tensor if tensor.dtype in IR_DTYPES else to_carrier(tensor)).numpy(force=True)


def from_array(array: Array) -> torch.Tensor:
    """A tensor that shares the array's memory, unless that is read-only or runs backwards: Torch has neither."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = np.array(array, order="C")
    if array.dtype == dtypes.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)
