"""Native non-maximum suppression against NumPy's."""

import numpy as np
import pytest

from mindrt import operators as op
from mindrt.ir import constant, dims
from tests.cpu.guarded import check


def with_ties_and_empty_boxes(boxes, scores):
    scores[:] = np.round(scores * 8) / 8
    scores.reshape(-1)[5::97], scores.reshape(-1)[7::61], scores.reshape(-1)[11::53] = np.nan, np.inf, -np.inf
    boxes[:, 3::10] = 1
    return [boxes, scores]


@pytest.mark.parametrize(("most_overlap", "least_score", "limit"), [(0.3, 0.5, 5), (0, -np.inf, 1000), (1, 0, 1000)])
def test_suppression(most_overlap, least_score, limit):
    def suppress(boxes, scores):
        thresholds = (constant(it, boxes.dtype) for it in (most_overlap, least_score))
        return op.suppress_overlaps(boxes, scores, *thresholds, limit=dims.minimum(limit, boxes.shape[1]))

    sizes = {"b": (0, 1, 3), "c": (0, 1, 7), "n": (0, 1, 8, 37, 300)}
    check(suppress, "float32[b, n, 4]", "float32[b, c, n]", sizes=sizes, adjust=with_ties_and_empty_boxes)
