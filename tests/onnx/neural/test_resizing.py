"""Resizing, sampling and detection, against onnxruntime."""

import numpy as np
import pytest

import mindrt
from tests.onnx.neural.peer import agree, fixed, normal, run

IMAGE = normal(2, 3, 7, 10)
TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
TARGETS = {
    "doubled": [None, fixed([1, 1, 2, 3], np.float32)],
    "scaled": [None, fixed([1, 1, 1.8, 0.7], np.float32)],
    "sized": [None, None, fixed([2, 3, 4, 23])],
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize(
    "settings",
    [
        {"nearest_mode": "floor"},
        {"nearest_mode": "round_prefer_ceil"},
        {"mode": "linear"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ],
    ids=str,
)
def test_resize(settings, transformation, target):
    if (transformation, target) == ("half_pixel_symmetric", "scaled") and "nearest_mode" in settings:
        pytest.skip("the middle element lies exactly on a tie, which onnxruntime's float32 misses")
    agree("Resize", [IMAGE, *TARGETS[target]], coordinate_transformation_mode=transformation, **settings)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing(mode):
    agree("Resize", [normal(1, 2, 20, 31), None, None, fixed([1, 2, 3, 12])], mode=mode, antialias=1, exclude_outside=1)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio(policy):
    agree("Resize", [IMAGE, None, None, fixed([9, 9])], mode="linear", axes=[2, 3], keep_aspect_ratio_policy=policy)


def test_cropping():
    inputs = [IMAGE, fixed([0, 0, 0.2, -0.1, 1, 1, 0.9, 1.3], np.float32), None, fixed([2, 3, 5, 6])]
    agree("Resize", inputs, mode="linear", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    agree("Upsample", [IMAGE], opset=7, scales=[1, 1, 2, 1.5], mode=mode)
    agree("Upsample", [IMAGE, fixed([1, 1, 2, 3], np.float32)], opset=9, mode=mode)
    agree("Resize", [IMAGE, fixed([1, 1, 0.75, 1.5], np.float32)], opset=10, mode=mode)
    empty = fixed([], np.float32)
    agree("Resize", [IMAGE, empty, empty, fixed([2, 3, 9, 4])], opset=11, mode=mode)
    agree("Resize", [IMAGE, empty, fixed([1, 1, 2, 2], np.float32)], opset=11, mode=mode)


def test_a_scale_must_be_positive():
    with pytest.raises(mindrt.ModelError, match="positive"):
        run("Resize", [IMAGE, None, fixed([1, 1, 0, 2], np.float32)])


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding_mode, align_corners):
    agree("GridSample", [IMAGE, normal(2, 4, 5, 2)], mode=mode, padding_mode=padding_mode, align_corners=align_corners)


def test_a_wild_grid_reads_nothing_outside():
    (found,) = run("GridSample", [IMAGE, np.full((2, 1, 1, 2), 1e30, np.float32)])
    assert not found.any()


@pytest.mark.parametrize("align_corners", [0, 1])
def test_volumes(align_corners):
    agree("GridSample", [normal(2, 2, 3, 4, 5), normal(2, 2, 3, 2, 3)], align_corners=align_corners)
    agree("AffineGrid", [normal(2, 3, 4), fixed([2, 1, 3, 4, 5])], align_corners=align_corners)


REGIONS = np.float32([[1, 0.5, 17, 11], [-4, -3, 5, 4.2], [6, 6, 6.2, 6.1], [12, 2, 30, 20]])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("opset", "sampling_ratio"), [(10, 0), (16, 0), (16, 1)])
def test_region_align(opset, sampling_ratio, mode):
    settings = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": sampling_ratio}
    agree("RoiAlign", [IMAGE, REGIONS, np.int64([1, 0, 1, 0])], opset=opset, mode=mode, **settings)


def test_region_max_pool():
    agree(
        "MaxRoiPool",
        [IMAGE, np.c_[np.float32([1, 0, 1, 0]), REGIONS]],
        opset=17,
        pooled_shape=[2, 3],
        spatial_scale=0.5,
    )


def test_deformable_convolution():
    inputs = [normal(2, 4, 7, 8), fixed(normal(6, 2, 2, 3)), normal(2, 24, 4, 6), fixed(normal(6)), normal(2, 12, 4, 6)]
    agree("DeformConv", inputs, group=2, offset_group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 1, 0, 1])


@pytest.mark.parametrize("center_point_box", [0, 1])
def test_non_max_suppression(center_point_box):
    inputs = [
        np.abs(normal(2, 60, 4)),
        normal(2, 3, 60),
        fixed([7]),
        fixed([0.2], np.float32),
        fixed([0.4], np.float32),
    ]
    agree("NonMaxSuppression", inputs, center_point_box=center_point_box)


@pytest.mark.parametrize("limit", [0, 150, 2**62])
def test_suppression_among_many_boxes(limit):
    corners = normal(1, 700, 2) * 4
    agree(
        "NonMaxSuppression", [np.c_[corners, corners + 1], normal(1, 2, 700), fixed([limit]), fixed([0.2], np.float32)]
    )
