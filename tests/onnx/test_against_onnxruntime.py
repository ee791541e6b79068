"""Old opsets and the corners of attributes, which ONNX's node cases leave out, against onnxruntime."""

from itertools import product

import numpy as np
import onnx
import pytest

from tests.onnx.making import INT64_MAX, INT64_MIN, assert_same, floats, peer, run, single_node

RANDOM = np.random.default_rng(0)
NUMPY_ONLY = {"device_options": {"native": False}}


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def integers(*shape, low=-4, high=5, dtype=np.int64):
    return RANDOM.integers(low, high, shape).astype(dtype)


def longs(*elements):
    return np.array(elements, np.int64)


def case(kind, opset, *inputs, **attributes):
    return kind, opset, inputs, attributes


def slices():
    x = normal(5, 4)
    bounds = (INT64_MIN, -7, -5, -1, 0, 2, 5, 9)
    for start, end, step in product((*bounds, INT64_MAX), bounds, (1, 2, -1, -3)):
        yield case("Slice", 13, x, longs(start), longs(end), longs(0), longs(step))
    yield case("Slice", 13, x, longs(1), longs(INT64_MAX), longs(-1), longs(INT64_MAX))
    yield case("Slice", 13, x, longs(-1), longs(INT64_MIN), longs(-1), longs(INT64_MIN + 1))
    yield case("Slice", 10, x, np.int32([1, 0]), np.int32([2**31 - 1, -1]))
    yield case("Slice", 13, x, longs(1, 3), longs(3, 0), None, longs(1, -1))
    yield case("Slice", 13, normal(0, 3), longs(-1), longs(INT64_MIN), longs(0), longs(-1))
    yield case("Slice", 9, x, starts=[1, -3], ends=[1000, -1])
    yield case("Slice", 7, x, starts=[3], ends=[1], axes=[1])


def reshapes():
    x = normal(2, 3, 4)
    for shape in ((0, -1), (-1, 0, 2), (0, 0, 0), (24,), (-1,), (1, 0, -1, 1), (4, 0, 2)):
        yield case("Reshape", 13, x, longs(*shape))
    yield case("Reshape", 14, normal(1, 1), longs())
    yield case("Reshape", 14, normal(0, 8, 2), longs(4, 2, -1))
    yield case("Reshape", 14, normal(3, 0), longs(0, 7), allowzero=1)
    for axis in range(-3, 4):
        yield case("Flatten", 11, x, axis=axis)
    yield case("Flatten", 9, normal(2, 0, 3), axis=2)
    ones = normal(1, 3, 1, 2)
    yield case("Squeeze", 7, ones)
    yield case("Squeeze", 11, ones, axes=[-2, 0])
    yield case("Squeeze", 13, ones)
    yield case("Squeeze", 13, ones, longs(2))
    yield case("Unsqueeze", 11, x, axes=[-1, 0, 2])
    yield case("Unsqueeze", 13, normal(), longs(0))
    yield case("Unsqueeze", 13, x, np.int64(1))
    yield case("Transpose", 7, x)
    yield case("Transpose", 13, normal())
    for start, end in product((-9, -1, 0, 2, 9), repeat=2):
        yield case("Shape", 15, x, start=start, end=end)
    yield case("Size", 13, normal(2, 0))
    for source, shape in (((3, 1), (2, 1, 4)), ((2, 3), (1,)), ((), (2,)), ((1, 3), (0, 1)), ((2,), ())):
        yield case("Expand", 8, normal(*source), longs(*shape))
    for repeats in ((1, 1, 1), (2, 1, 3), (0, 2, 1)):
        yield case("Tile", 7, x, longs(*repeats))
    yield case("Concat", 11, normal(2, 0), normal(2, 3), normal(2, 1), axis=-1)
    yield case("Concat", 7, x, axis=1)
    yield case("Split", 7, x, axis=2, outputs=2)
    yield case("Split", 11, x, axis=-2, split=[0, 2, 1], outputs=3)
    yield case("Split", 13, x, longs(3, 1), axis=2, outputs=2)
    yield case("Split", 18, normal(7), num_outputs=3, outputs=3)
    for mode, opset in (("DCR", 11), ("CRD", 13)):
        yield case("DepthToSpace", opset, normal(2, 18, 2, 3), blocksize=3, mode=mode)
    yield case("SpaceToDepth", 7, normal(2, 2, 4, 6), blocksize=2)
    for k, upper in product((-9, -1, 0, 2, 9), (0, 1)):
        yield case("Trilu", 14, x, np.int64(k), upper=upper)
    yield case("EyeLike", 9, normal(3, 4), k=-1, dtype=onnx.TensorProto.INT64)
    yield case("ConstantOfShape", 9, longs())
    yield case("ConstantOfShape", 9, longs(2, 0), value=onnx.numpy_helper.from_array(np.array([True])))


def pads():
    x = normal(4, 5)
    amounts = ((1, 2, 3, 0), (-1, 1, 2, -2), (0, 0, 0, 0), (-1, -1, -1, -1))
    for mode, amount in product(("constant", "reflect", "edge", "wrap"), amounts):
        yield case("Pad", 19, x, longs(*amount), mode=mode)
    yield case("Pad", 7, x, pads=[1, 0, 0, 2], value=1.5)
    yield case("Pad", 10, x, pads=[1, -1, 0, 2], mode="edge")
    yield case("Pad", 11, integers(2, 2, dtype=np.int32), longs(1, 0, 0, 1), np.int32([7]))
    yield case("Pad", 18, x, longs(2, 1), None, longs(-1))
    yield case("Pad", 13, normal(0, 2), longs(1, 0, 1, 0), np.float32(3))
    yield case("Pad", 19, x, longs(0, 11, 0, 7), mode="wrap")
    yield case("CenterCropPad", 18, x, longs(7, 2))


def reductions():
    x = np.abs(normal(2, 3, 4))
    kinds = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
    for kind, keepdims in product(kinds, (0, 1)):
        yield case(f"Reduce{kind}", 7, x, keepdims=keepdims)
        yield case(f"Reduce{kind}", 11, x, axes=[-1, 0], keepdims=keepdims)
        yield case(f"Reduce{kind}", 18, x, longs(1), keepdims=keepdims)
    for kind in kinds:
        yield case(f"Reduce{kind}", 18, x, longs(), noop_with_empty_axes=1)
        yield case(f"Reduce{kind}", 18, x, longs())
        yield case(f"Reduce{kind}", 18, np.float32(2.5))
        yield case(f"Reduce{kind}", 18, normal(2, 0, 3), longs(2))
    for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"):
        yield case(f"Reduce{kind}", 12, integers(4, 3, dtype=np.int32), axes=[1])
    yield case("ReduceLogSumExp", 13, floats([[1000, 1000], [-1000, -1001]]), axes=[1])
    yield case("ReduceMax", 20, integers(3, 2) > 2, longs(1))
    ties = integers(3, 6, low=0, high=2, dtype=np.float32)
    for kind, last, keepdims in product(("ArgMax", "ArgMin"), (0, 1), (0, 1)):
        yield case(kind, 12, ties, axis=-1, select_last_index=last, keepdims=keepdims)
    for exclusive, reverse in product((0, 1), repeat=2):
        yield case("CumSum", 11, integers(3, 4), np.int32(-1), exclusive=exclusive, reverse=reverse)
    yield case("CumSum", 14, normal(0, 2), np.int64(0), exclusive=1)
    for kind, opset, axis in product(("Softmax", "LogSoftmax", "Hardmax"), (11, 13), (0, 1, -1)):
        yield case(kind, opset, x, axis=axis)
    for kind, opset in product(("Softmax", "LogSoftmax", "Hardmax"), (7, 13)):
        yield case(kind, opset, x)
    yield case("Softmax", 13, normal(0, 3))
    yield case("TopK", 7, x, k=2, axis=1, outputs=2)
    for largest, k in product((0, 1), (0, 1, 6)):
        yield case("TopK", 11, ties, longs(k), largest=largest, outputs=2)
        yield case("TopK", 11, normal(2, 50, 3), longs(k), axis=1, largest=largest, outputs=2)
    yield case("TopK", 11, longs(INT64_MIN, 0, INT64_MAX, INT64_MIN), longs(4), outputs=2)


def indexing():
    x = normal(3, 4, 2)
    for axis, indices in product((0, -2), (np.int64(-1), np.int32([[0, -3], [2, 2]]), longs())):
        yield case("Gather", 11, x, indices, axis=axis)
    yield case("GatherElements", 11, x, integers(2, 5, 1, high=4), axis=1)
    yield case("GatherND", 11, x, integers(2, 3, 2, low=-3, high=3))
    yield case("GatherND", 12, x, integers(3, 5, 1, high=4), batch_dims=1)
    yield case("GatherND", 13, x, integers(3, 4, 1, low=-2, high=2), batch_dims=2)
    yield case("GatherND", 13, x, longs(1, -1, 0))
    yield case("GatherND", 13, x, integers(0, 2))
    yield case("Scatter", 9, normal(3, 3), np.int32([[1, 0, 2]]), normal(1, 3))
    for reduction in ("add", "mul", "max", "min"):
        yield case("ScatterElements", 18, x, integers(2, 6, 2, high=4), normal(2, 6, 2), axis=-2, reduction=reduction)
        yield case("ScatterND", 18, x, integers(7, 2, low=-3, high=3), normal(7, 2), reduction=reduction)
    yield case("ScatterND", 11, x, longs(2, -1, 0), normal())
    yield case("ScatterND", 13, x, integers(0, 1), normal(0, 4, 2))
    for axis in (0, 1, -1):
        yield case("OneHot", 11, integers(2, 3, low=-6, high=7), np.int64(4), floats([-1, 2]), axis=axis)
    yield case("OneHot", 9, floats([0, 1.7, 5]), floats([3]), floats([0, 1]))
    for source in (integers(3, 2, 2, low=0, high=2), integers(4) > 9, floats([0, np.nan, -0.0, 2]), normal(0, 2)):
        yield case("NonZero", 9, source)
    yield case("Compress", 9, x, np.array([False, True]), axis=1)
    yield case("Compress", 11, x, integers(30) > 0)
    for ordered, axis in product((0, 1), ({}, {"axis": 0}, {"axis": -1})):
        yield case("Unique", 11, integers(9, 2, 7, low=0, high=2)[:, :1, :3], sorted=ordered, outputs=4, **axis)
    yield case("Unique", 11, normal(0), outputs=4)
    yield case("ReverseSequence", 10, x, longs(3, 1, 2, 0))
    yield case("ReverseSequence", 10, x, longs(4, 1, 2), batch_axis=0, time_axis=1)


def arithmetic():
    signed = (longs(8, -8, 7, -7, 0, 2**53 + 1), longs(-3, 3, -2, 2, 5, 2))
    for kind, dtype in product(("Div", "Mod", "Min", "Max"), (np.int32, np.int64)):
        yield case(kind, 13, *(side.astype(dtype) for side in signed))
    yield case("Mod", 10, *(side[:5] for side in signed), fmod=1)
    yield case("Mod", 10, normal(5), normal(5), fmod=1)
    for base, exponent in product((np.float32, np.float64, np.int32, np.int64), repeat=2):
        yield case("Pow", 15, np.array([1, 2, 3, -2], base), np.array([3, 0, 2, 3], exponent))
    for exponent in (2, 3, 0.5, -1):
        yield case("Pow", 12, np.abs(normal(4)), np.float32(exponent))
    yield case("Pow", 12, normal(4), floats([[2]]))
    yield case("Pow", 12, longs(4, 10), np.float32(0.5))
    for kind in ("Sum", "Mean", "Max", "Min"):
        yield case(kind, 8, normal(2, 1), normal(3), normal())
        yield case(kind, 7, normal(2))
    yield case("Clip", 7, normal(9), min=-0.5)
    yield case("Clip", 10, normal(9), min=0.1, max=0.5)
    yield case("Clip", 11, normal(9), None, np.float32(0))
    yield case("Clip", 12, integers(9), np.int64(2), np.int64(-2))
    yield case("Round", 11, floats([0.5, 1.5, 2.5, -0.5, -1.5]))
    yield case("Softplus", 7, floats([-200, -20, 0, 20, 200]))
    yield case("Sigmoid", 7, floats([-200, -20, 0, 20, 200]))
    for negative, positive in product((0, 1), repeat=2):
        yield case("IsInf", 10, floats([np.inf, -np.inf, np.nan]), detect_negative=negative, detect_positive=positive)
    yield case("Xor", 7, integers(2, 1) > 0, integers(3) > 0)
    yield case("Where", 9, integers(2, 1) > 0, integers(3), np.int64(7))
    yield case("BitwiseNot", 18, integers(4, dtype=np.int8))
    for to in ("BOOL", "INT8", "UINT8", "INT32", "FLOAT16", "DOUBLE"):
        yield case("Cast", 9, floats([0, 0.9, 1.5, 100.99]), to=getattr(onnx.TensorProto, to))
        yield case("Cast", 13, longs(0, -1, 200, 2**32, 70000), to=getattr(onnx.TensorProto, to))
    for dtype, bounds in product((np.int32, np.float32), ((0, 5, 2), (5, 0, -2), (5, 0, 1), (-3, 3, 3), (2, 2, 1))):
        yield case("Range", 11, *map(dtype, bounds))
    yield case("Range", 11, *map(np.float32, (0, 1, 0.1)))
    yield case("Range", 11, *map(np.float64, (1, -0.3, -0.25)))
    yield case("Dropout", 7, normal(3), ratio=0.3)
    yield case("Dropout", 13, normal(3), np.float32(0.5), np.False_, outputs=2)


def products():
    pairs = (((3,), (3,)), ((3,), (2, 3, 4)), ((2, 4, 3), (3,)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 0), (0, 3)))
    for a, b in pairs:
        yield case("MatMul", 9, normal(*a), normal(*b))
    yield case("MatMul", 9, integers(2, 3), integers(3, 2))
    for transposed_a, transposed_b, c in product((0, 1), (0, 1), ((), (3,), (3, 1))):
        inputs = (normal(3, 3), normal(3, 3), normal(*c))
        yield case("Gemm", 7, *inputs, transA=transposed_a, transB=transposed_b, alpha=0.5, beta=-2.0)
    yield case("Gemm", 11, normal(2, 3), normal(3, 4), alpha=2.0)
    equations = {
        "ij,jk": ((2, 3), (3, 4)),
        "ji": ((2, 3),),
        "ii": ((3, 3),),
        "iji->ij": ((3, 2, 3),),
        "...ij,...jk->...ik": ((2, 1, 2, 3), (1, 4, 3, 2)),
        "b h q d, b h k d -> b q h k": ((2, 3, 4, 5), (2, 3, 6, 5)),
        "i,j->ji": ((2,), (3,)),
        "ab,bc,cd->da": ((2, 3), (3, 4), (4, 5)),
        "ab,ab,a->b": ((2, 3), (2, 3), (2,)),
        "i...,i->...": ((2, 3, 4), (2,)),
        "ij,kl->": ((2, 3), (4, 1)),
        ",i->i": ((), (3,)),
    }
    for equation, shapes in equations.items():
        yield case("Einsum", 12, *(normal(*shape) for shape in shapes), equation=equation)
    yield case("Det", 11, normal(2, 3, 5, 5))
    yield case("Det", 11, floats([[0, 1, 2], [0, 3, 4], [0, 5, 6]]))
    tokens = {"ngram_counts": [0, 2], "ngram_indexes": [3, 0, 2, 1], "pool_int64s": [0, 1, 0, 1, 1, 1]}
    for mode in ("TF", "IDF", "TFIDF"):
        lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1, "weights": [1.0, 2.0, 3.0, 4.0]}
        yield case("TfIdfVectorizer", 9, integers(3, 6, low=0, high=3), mode=mode, **tokens, **lengths)


FAMILIES = {
    family.__name__: list(family()) for family in (slices, reshapes, pads, reductions, indexing, arithmetic, products)
}


def compare(family, form, **options):
    failed = []
    for kind, opset, inputs, attributes in FAMILIES[family]:
        constants = {"fed": (), "weights": range(1, len(inputs)), "folded": range(len(inputs))}[form]
        source, feeds = single_node(kind, inputs, opset=opset, constants=constants, symbolic=True, **attributes)
        try:
            assert_same(run(source, feeds, **options), peer(source, feeds))
        except Exception as error:
            shown = [x if x is None or np.size(x) < 5 else np.shape(x) for x in inputs]
            failed.append(f"{kind}-{opset} {shown} {attributes}: {' '.join(str(error).split())[:300]}")
    assert not failed, "\n".join(failed)


@pytest.mark.parametrize("form", ["fed", "weights", "folded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_converters(family, form):
    """All inputs fed with symbolic sizes, all but the first constant, or all constant: each takes another path."""
    compare(family, form, **NUMPY_ONLY)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fed", "weights"])
@pytest.mark.parametrize("family", FAMILIES)
def test_native_kernels(family, form):
    compare(family, form)
