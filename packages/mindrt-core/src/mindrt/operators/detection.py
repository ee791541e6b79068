"""Choosing among the boxes that a detector proposes."""

from mindrt.ir import Dim, Value, ValueType, dtypes, new_size, operator, require
from mindrt.operators.rules import common_dtype, require_exact_shape


@operator()
def suppress_overlaps(boxes: Value, scores: Value, most_overlap: Value, least_score: Value, *, limit: Dim) -> ValueType:
    """Non-maximum suppression: the int64 (image, class, box) of each box that is kept, in that order and best first.

    `boxes` is [images, count, 4] and holds two opposite corners, and `scores` is [images, classes, count]. A box is
    kept if it scores above `least_score`, and its intersection over union with each better box that is kept is at most
    `most_overlap`. Each class of each image keeps up to `limit` boxes.
    """
    require(scores.rank == 3, "the scores must be [images, classes, boxes], not {}", scores.type)
    require_exact_shape(boxes, (scores.shape[0], scores.shape[2], 4), "the boxes")
    for threshold in (most_overlap, least_score):
        require_exact_shape(threshold, (), "a threshold")
    common_dtype(boxes, scores, most_overlap, least_score, among=dtypes.FLOATS)
    return ValueType(dtypes.INT64, (new_size("kept"), 3))
