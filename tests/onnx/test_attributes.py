"""An attribute out of range, or an input that stands for one, is refused by its name."""

import numpy as np
import pytest
from onnx import helper

import mindrt
from tests.onnx.making import floats, run, single_node


def ones(*shape):
    return np.ones(shape, np.float32)


IMAGE = ones(1, 4, 4, 4)
FILTERED = [IMAGE, ones(4, 4, 2, 2)]
REGIONS = [IMAGE, ones(1, 4), np.int64([0])]
HEADS = [ones(1, 1, 2, 4)] * 3
BOXES = [ones(1, 2, 4), ones(1, 1, 2), np.int64([2])]
GRAMS = {
    "mode": "TF",
    "min_gram_length": 1,
    "max_gram_length": 1,
    "max_skip_count": 0,
    "ngram_counts": [0],
    "ngram_indexes": [0, 1],
    "pool_int64s": [3, 4],
}


def recurrent(gates):
    return [ones(2, 1, 3), ones(1, gates, 3), ones(1, gates, 1)]


@pytest.mark.parametrize(
    ("kind", "inputs", "others", "name", "value"),
    [
        ("LSTM", recurrent(4), {}, "clip", 0.0),
        ("GRU", recurrent(3), {}, "clip", -1.0),
        ("RNN", recurrent(1), {}, "clip", float("nan")),
        ("RNN", recurrent(1), {}, "hidden_size", 0),
        ("RNN", recurrent(1), {}, "layout", 2),
        ("Celu", [IMAGE], {}, "alpha", 0.0),
        ("RandomUniformLike", [IMAGE], {}, "low", 2.0),
        ("RandomNormalLike", [IMAGE], {}, "scale", -1.0),
        ("Multinomial", [ones(1, 2)], {}, "sample_size", 0),
        ("Mod", [IMAGE, IMAGE], {}, "fmod", 2),
        ("Conv", FILTERED, {}, "group", 0),
        ("Conv", FILTERED, {}, "strides", [1, 0]),
        ("Conv", FILTERED, {}, "pads", [0, 0, -1, 0]),
        ("ConvTranspose", FILTERED, {}, "output_padding", [-1, 0]),
        ("ConvTranspose", FILTERED, {"strides": [2, 2]}, "output_padding", [2, 0]),
        ("MaxPool", [IMAGE], {}, "kernel_shape", [0, 1]),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2]}, "dilations", [9, 1]),
        ("RoiAlign", REGIONS, {}, "sampling_ratio", -1),
        ("RoiAlign", REGIONS, {}, "output_width", 0),
        ("MaxRoiPool", [IMAGE, ones(1, 5)], {"pooled_shape": [1, 1]}, "spatial_scale", 0.0),
        ("MaxRoiPool", [IMAGE, ones(1, 5)], {}, "pooled_shape", [1, 0]),
        ("NonMaxSuppression", BOXES, {}, "center_point_box", 2),
        ("GatherND", [IMAGE, np.int64([[0]])], {}, "batch_dims", -1),
        ("TfIdfVectorizer", [np.int64([3])], GRAMS, "ngram_indexes", [0, -1]),
        ("TfIdfVectorizer", [np.int64([3])], GRAMS, "min_gram_length", 2),
        ("TfIdfVectorizer", [np.int64([3])], GRAMS, "max_skip_count", -1),
        ("Attention", HEADS, {}, "left_window_size", -2),
        ("RotaryEmbedding", [HEADS[0], ones(1, 2, 1), ones(1, 2, 1)], {}, "rotary_embedding_dim", 3),
        ("QuantizeLinear", [IMAGE, ones()], {}, "block_size", -1),
        ("QuantizeLinear", [IMAGE, ones()], {}, "output_dtype", 99),
        ("Transpose", [IMAGE], {}, "perm", [0, 0, 1, 2]),
        ("DepthToSpace", [IMAGE], {}, "blocksize", 0),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_an_attribute_is_named(kind, inputs, others, name, value):
    source, _ = single_node(kind, inputs, opset=25, **{**others, name: value})
    with pytest.raises(mindrt.ModelError, match=name):
        mindrt.load(source)


@pytest.mark.parametrize("is_constant", [False, True], ids=["fed", "constant"])
@pytest.mark.parametrize(
    ("kind", "inputs", "name"),
    [
        ("NonMaxSuppression", [*BOXES, floats([-0.5])], "iou_threshold"),
        ("NonMaxSuppression", [*BOXES, floats([1.5])], "iou_threshold"),
        ("NonMaxSuppression", [*BOXES, floats([np.nan])], "iou_threshold"),
        ("GRU", [*recurrent(3), None, np.int32([-1])], "sequence_lens"),
        ("ReverseSequence", [ones(3, 2), np.int64([1, -1])], "sequence_lens"),
        ("Resize", [ones(2), None, floats([0])], "scales"),
        ("Resize", [ones(2), None, None, np.int64([-1])], "sizes"),
        ("Range", [np.int64(0), np.int64(4), np.int64(0)], "step"),
        ("TopK", [ones(2), np.int64([-1])], "k = -1"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_an_input_is_named(kind, inputs, name, is_constant):
    source, feeds = single_node(kind, inputs, opset=22, constants=[len(inputs) - 1] * is_constant)
    with pytest.raises(mindrt.ModelError if is_constant else mindrt.InputError, match=name):
        run(source, feeds)


def test_attributes_of_tools_are_ignored():
    source, feeds = single_node("Neg", [floats([1])], opset=18, __note="by a tool")
    source.graph.node[0].attribute.append(helper.make_attribute("__graphs", [source.graph]))
    assert run(source, feeds)[0].tolist() == [-1]
