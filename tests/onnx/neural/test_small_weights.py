"""Weights of 4 and 2 bits: they give what their definition does, and stay packed on their way to the kernels."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import mindrt
from tests.onnx.making import model
from tests.onnx.neural.peer import MICROSOFT, agree, fixed, normal, run


def numbers(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape).astype(dtype)


def quantised(reader, dtype, shape, axis, block, with_zeros):
    """A model in which `reader` takes dequantised weights `w`, and those weights in float64."""
    along = (-(-shape[axis] // block) if index == axis else size for index, size in enumerate(shape))
    blocks = tuple(along) if block else () if axis is None else (shape[axis],)
    parts = {"q": numbers(dtype, *shape), "scale": np.asarray(normal(*blocks))}
    parts |= {"zero": numbers(dtype, *blocks, seed=1)} if with_zeros else {}
    dequantise = f"w = DequantizeLinear <axis = {axis or 0}, block_size = {block}> ({', '.join(parts)})"
    source = model(f"g ({reader[0]}) => (y) {{ {dequantise}  {reader[1]} }}", 25)
    source.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in parts.items())

    def spread(parameter):
        wide = np.asarray(parameter, np.float64)
        if block:
            return wide.repeat(block, axis).take(range(shape[axis]), axis)
        return wide[:, None] if axis == 0 else wide

    return source, (parts["q"].astype(np.float64) - spread(parts.get("zero", 0 * parts["scale"]))) * spread(
        parts["scale"]
    )


PRODUCT = ("float[n, k] x", "y = MatMul (x, w)")
TURNED = ("float[n, k] x", "y = Gemm <transB = 1> (x, w)")


@pytest.mark.parametrize(
    ("reader", "dtype", "shape", "axis", "block", "with_zeros"),
    [
        (PRODUCT, "int4", (96, 19), 0, 32, False),
        (PRODUCT, "uint4", (75, 19), 0, 32, True),
        (PRODUCT, "uint4", (64, 5), 0, 32, False),
        (TURNED, "int4", (19, 75), 1, 32, True),
        (PRODUCT, "int4", (75, 19), 1, 0, True),
        (PRODUCT, "int4", (75, 19), None, 0, True),
        pytest.param(PRODUCT, "int2", (75, 19), 0, 16, True, marks=pytest.mark.slow),
        pytest.param(PRODUCT, "int8", (75, 19), 0, 16, True, marks=pytest.mark.slow),
    ],
)
def test_products_read_the_blocks(reader, dtype, shape, axis, block, with_zeros):
    source, weights = quantised(reader, np.dtype(dtype), shape, axis, block, with_zeros)
    weights = weights.T if reader is TURNED else weights
    loaded, x = mindrt.load(source), normal(5, len(weights))
    (kernel,) = loaded.report().kernels
    assert "block_matmul" in kernel.name and not kernel.note
    for rows in (x, x[:1]):
        bound = 1e-6 * (np.abs(rows) @ np.abs(weights))
        assert (np.abs(loaded.run({"x": rows})["y"] - rows @ weights) <= 10 * bound).all()


@pytest.mark.parametrize(("axis", "block"), [(0, 32), (1, 32), (1, 3), (0, 0), (1, 0)])
@pytest.mark.parametrize("reader", ["y = Gather (w, x)", "t = Neg (w)  u = Gather (t, x)  y = Neg (u)"])
def test_other_readers(reader, axis, block):
    source, weights = quantised(("int64[n] x", reader), np.dtype("int4"), (35, 41), axis, block, True)
    found = mindrt.load(source, device_options={"native": False}).run({"x": [3, -1]})["y"]
    np.testing.assert_allclose(found, weights[[3, -1]], rtol=1e-6)


@pytest.mark.parametrize("reader", [PRODUCT, ("int64[n] x", "y = Gather (w, x)")])
def test_large_weights_stay_small_in_files_pickles_and_folders(reader, tmp_path):
    axis = 0 if reader is PRODUCT else 1
    source, weights = quantised(reader, np.dtype("uint4"), (1024, 513), axis, 128, True)
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    loaded = mindrt.load(tmp_path / "m.onnx", cache=tmp_path / "compiled")
    (entry,) = (tmp_path / "compiled").iterdir()
    assert max(entry.stat().st_size, len(pickle.dumps(loaded))) < weights.size
    feeds = {"x": np.eye(2, 1024, dtype=np.float32) if reader is PRODUCT else [0, 1]}
    for each in (pickle.loads(pickle.dumps(loaded)), mindrt.load(tmp_path / "m.onnx", cache=tmp_path / "compiled")):
        np.testing.assert_allclose(each.run(feeds)["y"], weights[:2], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 2), (0, 0), (1, 0), (2, 1), (-1, -1)])
@pytest.mark.parametrize("with_zeros", [False, True])
def test_gathering_blocks(dtype, gather_axis, quantize_axis, with_zeros):
    shape = [18, 17, 35]
    blocks = [-(-size // 16) if axis == quantize_axis % 3 else size for axis, size in enumerate(shape)]
    inputs = [fixed(numbers(dtype, *shape)), np.int64([[16, -1], [0, 99]]), fixed(normal(*blocks))]
    inputs += [fixed(numbers(dtype, *blocks, seed=1))] * with_zeros
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    agree("GatherBlockQuantized", inputs, domain=MICROSOFT, block_size=16, **axes)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float4_e2m1fn"])
def test_gathering_small_floats(dtype):
    table = normal(6, 35).astype(dtype)
    inputs = [fixed(table), np.int32([5, 0]), fixed([[0.5]], np.float32)]
    (found,) = run("GatherBlockQuantized", inputs, domain=MICROSOFT, block_size=0)
    np.testing.assert_array_equal(found, table[[5, 0]].astype(np.float32) / 2, strict=True)


@pytest.mark.parametrize(("code", "expected"), [(22, [-8, -2, 0, 7]), (21, [0, 0, 0, 15])])
def test_rounding_to_four_bits_and_back_is_one_native_kernel(code, expected):
    loaded = mindrt.load(
        model(
            f"""g (float[n] x) => (y) <float scale = {{1}}> {{
              q = QuantizeLinear <output_dtype = {code}> (x, scale)  y = DequantizeLinear (q, scale) }}""",
            21,
        )
    )
    assert loaded.run({"x": [-99, -2.5, 0.5, 99]})["y"].tolist() == expected
    assert len(loaded.report().kernels) == 1 and "numpy" not in loaded.explain()


def test_a_product_of_8_bit_floats():
    a, b = (normal(*shape).astype("float8_e4m3fn") for shape in ((3, 8), (8, 5)))
    zero, half = fixed(0, a.dtype), fixed(0.5, np.float32)
    (found,) = run("QLinearMatMul", [a, half, zero, b, half, zero, half, zero])
    expected = (a.astype(np.float64) @ b.astype(np.float64) / 2).astype(a.dtype)
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"round_mode": "up"}, [2**-127, 2, 2, 2, 2**127, np.nan]),
        ({"round_mode": "down"}, [2**-127, 1, 1, 2, 2**127, np.nan]),
        ({"round_mode": "nearest", "saturate": 0}, [np.nan, 1, 2, 2, np.nan, np.nan]),
    ],
)
def test_rounding_to_powers_of_two(settings, expected):
    x = np.float32([0, 1.25, 1.5, 2, np.inf, np.nan])
    (found,) = run("Cast", [x], opset=24, to=onnx.TensorProto.FLOAT8E8M0, **settings)
    np.testing.assert_array_equal(found.astype(np.float64), np.float64(expected))
