"""Writes new rows into a cache's room."""

import torch
from torch import Tensor

from mindrt.backend import operators as op
from mindrt_torch_cuda.torch_kernels.table import kernel


@kernel(op.write_rows)
def write_rows(room: Tensor, rows: Tensor, starts: Tensor, *, axis: int) -> Tensor:
    count = rows.shape[axis]
    firsts = starts.clamp(0, room.shape[axis] - count).reshape(-1, *[1] * (room.ndim - 1))
    steps = torch.arange(count, device=room.device).reshape(count, *[1] * (room.ndim - 1 - axis))
    return room.scatter_(axis, (firsts + steps).expand_as(rows), rows)
