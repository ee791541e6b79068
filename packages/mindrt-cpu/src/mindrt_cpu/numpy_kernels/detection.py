"""Non-maximum suppression, and reading regions of images."""

import numpy as np

from mindrt.backend import Array
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.indexing import checked
from mindrt_cpu.numpy_kernels.table import kernel

_BLOCK = 128
"""Boxes that are compared with each other at once."""


def _overlaps(a: Array, b: Array) -> Array:
    """The intersection over union of each of `a` with each of `b`. Each box is a column: two lows, two highs, area."""
    height, width = (
        np.maximum(np.minimum.outer(a[axis + 2], b[axis + 2]) - np.maximum.outer(a[axis], b[axis]), 0)
        for axis in (0, 1)
    )
    shared = height * width
    return np.asarray(shared / (np.add.outer(a[4], b[4]) - shared))


def _survivors(boxes: Array, ranking: Array, most_overlap: Array, limit: int) -> Array:
    kept = ranking[:0]
    for start in range(0, len(ranking), _BLOCK):
        block = ranking[start : start + _BLOCK]
        block = block[~(_overlaps(boxes[:, kept], boxes[:, block]) > most_overlap).any(axis=0)]
        beats = np.triu(_overlaps(boxes[:, block], boxes[:, block]) > most_overlap, 1)
        # Only a box that is kept suppresses others. Each round settles at least one more, and a few usually settle all.
        alive = np.ones(len(block), bool)
        while ((unbeaten := beats[alive].sum(axis=0) == 0) != alive).any():
            alive = unbeaten
        kept = np.concatenate([kept, block[alive]])
        if len(kept) >= limit:
            break
    return kept[:limit]


@kernel(op.suppress_overlaps, widen=True)
def suppress_overlaps(boxes: Array, scores: Array, most_overlap: Array, least_score: Array, *, limit: int) -> Array:
    first, second = boxes.mT[:, :2], boxes.mT[:, 2:]
    areas = np.abs(second - first).prod(axis=1, keepdims=True)
    columns = np.concatenate([np.minimum(first, second), np.maximum(first, second), areas], axis=1)
    eligible, result = scores > least_score, np.full((*scores.shape[:2], limit), -1, np.int64)
    for image, category in np.argwhere(eligible.any(axis=-1)):
        candidates = np.flatnonzero(eligible[image, category])
        ranking = candidates[np.argsort(-scores[image, category, candidates], stable=True)]
        kept = _survivors(columns[image], ranking, most_overlap, limit)
        result[image, category, : len(kept)] = kept
    return result


def _spans(weights: Array) -> list[slice]:
    """For each region, the stretch of the image outside which its weights are zero."""
    used, places = (weights != 0).any(axis=1), np.arange(weights.shape[2])
    starts = np.where(used, places, len(places)).min(axis=1, initial=len(places))
    return list(map(slice, starts, np.where(used, places + 1, 0).max(axis=1, initial=0)))


@kernel(op.resample_regions, widen=True)
def resample_regions(x: Array, images: Array, down: Array, across: Array) -> Array:
    pixels = np.ascontiguousarray(np.moveaxis(x, 1, 3))
    result = np.empty((len(images), down.shape[1], across.shape[1], x.shape[1]), x.dtype)
    places = zip(checked(images, len(x)), _spans(down), _spans(across), strict=True)
    for region, (image, rows, columns) in enumerate(places):
        crop = pixels[image, rows, columns]
        strips = down[region, :, rows] @ crop.reshape(len(crop), crop.shape[1] * crop.shape[2])
        result[region] = across[region, :, columns] @ strips.reshape(len(strips), *crop.shape[1:])
    return np.moveaxis(result, 3, 1)
