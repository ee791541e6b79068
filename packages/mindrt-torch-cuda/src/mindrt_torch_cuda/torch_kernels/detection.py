"""Non-maximum suppression."""

import math

import torch
from torch import Tensor

from mindrt.backend import operators as op
from mindrt_torch_cuda.tensors import widened
from mindrt_torch_cuda.torch_kernels.table import kernel


@kernel(op.suppress_overlaps)
def suppress_overlaps(
    boxes: Tensor, scores: Tensor, most_overlap: Tensor, least_score: Tensor, *, limit: int
) -> Tensor:
    """Each round keeps the best remaining box of every image and class at once, and drops those that overlap it."""
    corners = widened(boxes).reshape(len(boxes), 1, boxes.shape[1], 2, 2)
    low, high = corners.amin(3), corners.amax(3)
    area, remaining, rounds = (high - low).prod(3), scores > least_score, list[Tensor]()
    while len(rounds) < limit and remaining.any():
        best = scores.masked_fill(~remaining, -math.inf).argmax(2, keepdim=True)
        rounds.append(best.masked_fill(~remaining.gather(2, best), -1))
        best_low, best_high = (corner.take_along_dim(best.unsqueeze(3), 2) for corner in (low, high))
        shared = (torch.minimum(high, best_high) - torch.maximum(low, best_low)).clamp(min=0).prod(3)
        overlapping = shared / (area + area.take_along_dim(best, 2) - shared) > widened(most_overlap)
        remaining = (remaining & ~overlapping).scatter(2, best, False)
    unused = torch.full((*scores.shape[:2], limit - len(rounds)), -1, device=boxes.device)
    return torch.cat([*rounds, unused], 2)
