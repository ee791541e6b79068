"""Native resampling of regions against NumPy's."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from tests.cpu.guarded import check, load_both

TYPES = ("float32[b, c, h, w]", "int64[r]", "float32[r, 3, h]", "float32[r, 5, w]")


def test_regions_with_few_weights_or_none():
    def sparse(x, images, down, across):
        return x, images % (2 * len(x)) - len(x), down * (down > 1), across * (across > 1)

    sizes = {"b": (1, 2), "c": (0, 1, 33, 300), "h": (0, 1, 19), "w": (1, 7, 40), "r": (0, 1, 6)}
    check(op.resample_regions, *TYPES, sizes=sizes, adjust=sparse, kernel="native resample_regions", examples=40)


@pytest.mark.parametrize("image", [2, -3])
def test_a_region_of_no_image_is_refused(image):
    _, native, _ = load_both(op.resample_regions, *TYPES)
    x, down, across = (np.ones(shape, np.float32) for shape in ((2, 1, 4, 4), (1, 3, 4), (1, 5, 4)))
    with pytest.raises(mindrt.InputError, match=f"index {image} is out of range for an axis of size 2"):
        native.run(dict(zip(native.inputs, (x, np.array([image]), down, across), strict=True)))
