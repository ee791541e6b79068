"""Non-maximum suppression."""

import numpy as np

from mindrt.backend import Array
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.table import kernel


@kernel(op.suppress_overlaps, widen=True)
def suppress_overlaps(boxes: Array, scores: Array, most_overlap: Array, least_score: Array, *, limit: int) -> Array:
    """Each turn of the loop keeps one box, and tests all that remain against it at once."""
    lows, highs = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
    areas, eligible = (highs - lows).prod(axis=-1), scores > least_score
    kept = []
    for image, category in np.argwhere(eligible.any(axis=-1)):
        low, high, area = lows[image], highs[image], areas[image]
        rest = np.flatnonzero(eligible[image, category])
        rest = rest[np.argsort(-scores[image, category, rest], stable=True)]
        for _ in range(limit):
            best, rest = rest[0], rest[1:]
            kept.append((image, category, best))
            sides = np.minimum(high[rest], high[best]) - np.maximum(low[rest], low[best])
            shared = np.maximum(sides, 0).prod(axis=-1)
            rest = rest[~(shared / (area[rest] + area[best] - shared) > most_overlap)]
            if not rest.size:
                break
    return np.array(kept, np.int64).reshape(-1, 3)
