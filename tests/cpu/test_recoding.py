"""Native kernels that see only bits give exactly NumPy's bits."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.backend import dtypes
from tests.cpu.guarded import graph_of

SMALL = sorted(dtypes.SMALL, key=str)
SMALL_FLOATS = sorted(dtypes.SMALL_FLOATS, key=str)


def patterns(dtype):
    """Every one of up to 16 bits. Of wider ones, those with few digits and their neighbours, where ties lie."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    width = dtypes.bit_width(dtype)
    if width <= 16:
        return np.arange(2**width, dtype=unsigned).view(dtype)
    short = np.arange(2**18, dtype=unsigned) << width - 18
    return np.concatenate([short - 1, short, short + 1]).view(dtype)


def check_bits(operator, source, targets):
    graph = graph_of(lambda x: [operator(x, dtype=it) for it in targets], f"{source}[n]")
    native, plain = (mindrt.load(graph, device_options={"native": it}) for it in (True, False))
    assert "numpy" not in native.explain()
    for x in (patterns(source), patterns(source)[:0]):
        for actual, expected in zip(*(it.run({"input_0": x}).values() for it in (native, plain)), strict=True):
            assert actual.dtype == expected.dtype
            unsigned = f"u{actual.itemsize}"
            np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned), str(actual.dtype))


@pytest.mark.parametrize("source", sorted(dtypes.FLOATS, key=str), ids=str)
def test_rounding_to_small_floats(source):
    check_bits(op.convert_small, source, SMALL_FLOATS)


def test_bytes_wrap_around():
    check_bits(op.convert_small, dtypes.INT8, sorted(dtypes.SMALL_INTEGERS, key=str))


@pytest.mark.parametrize("source", SMALL, ids=str)
def test_widening(source):
    check_bits(op.convert_small, source, [dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT8])


@pytest.mark.parametrize(
    ("source", "target"),
    [("uint16", "float16"), ("bfloat16", "int16"), ("float64", "int64"), ("uint8", "float8_e5m2"), ("int4", "uint4")],
)
def test_reinterpreting_keeps_even_the_payload_of_a_nan(source, target):
    check_bits(op.reinterpret, np.dtype(source), [np.dtype(target)])


@pytest.mark.parametrize("native", [True, False])
def test_a_float64_is_rounded_once(native):
    graph = graph_of(lambda x: op.convert_small(x, dtype=np.dtype("float4_e2m1fn")), "float64[]")
    model = mindrt.load(graph, device_options={"native": native})
    results = (model.run({"input_0": np.array(x)}).values() for x in (0.75 - 1e-12, 0.75))
    assert [float(result) for (result,) in results] == [0.5, 1]
