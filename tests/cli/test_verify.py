"""`mindrt verify` inside control flow, and on what a precision costs."""

from contextlib import chdir
from dataclasses import astuple

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

from mindrt import operators as op
from mindrt.cli.comparing.differences import OutputError, difference
from tests.cli.test_commands import Miscompiler, call, data, install

HEADER = '<ir_version: 9, opset_import: ["": 18]>'


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with chdir(tmp_path):
        yield


NESTED = """
g (float{shape} x, int64 trips) => (float{shape} y) <int64 late = {{2}}> {{
    [before] start = Neg(x)
    [outer] y = Loop(trips, "", start) <body = step (int64 i, bool go, float{shape} a) => (bool on, float{shape} b) {{
        on = Identity(go)
        [double] twice = Add(a, a)
        is_late = GreaterOrEqual(i, late)
        [choice] chosen = If(is_late) <
            then_branch = yes () => (float{shape} t) {{
                [size] s = Abs(twice) [squash] q = Tanh(s) [undo] t = Sub(q, a)
            }},
            else_branch = no () => (float{shape} e) {{ [plain] e = Sub(twice, a) }}>
        [rectify] b = Relu(chosen)
    }}>
}}"""


@pytest.mark.parametrize(
    "shape", ["[2]", pytest.param("[]", marks=pytest.mark.slow)], ids=["typed", "built in the run"]
)
def test_verify_looks_inside_loops_and_branches(shape, monkeypatch):
    onnx.save(onnx.parser.parse_model(HEADER + NESTED.format(shape=shape)), "m.onnx")
    np.savez("feeds.npz", x=np.float32([-0.1, -0.2]), trips=np.array(4))
    install(monkeypatch, Miscompiler(op.tanh, op.exp))
    found = data("verify m.onnx -i feeds.npz", status=1)
    assert found["first_node"] == "Tanh node 'squash'"
    assert found["within"] == ["the first branch of If node 'choice'", "run 3 of the body of Loop node 'outer'"]


def save_two_paths():
    """The products lose about as much as each other, but the output hardly depends on the first."""
    graph = """g (float[n, 256] x) => (float[n, 256] y) <float little = {0.01}> {
        [faint] a = MatMul(x, v)
        [loud] b = MatMul(x, w)
        damped = Mul(a, little)
        y = Add(damped, b)
    }"""
    model, random = onnx.parser.parse_model(HEADER + graph), np.random.default_rng(0)
    weights = {name: random.standard_normal((256, 256), np.float32) for name in "vw"}
    model.graph.initializer.extend(numpy_helper.from_array(weight, name) for name, weight in weights.items())
    onnx.save(model, "m.onnx")
    np.save("x.npy", random.standard_normal((64, 256), np.float32))


def test_verify_ranks_layers_by_what_they_do_to_the_outputs():
    save_two_paths()
    trade = data("verify m.onnx -i x.npy --precision int8 --seconds 0")["precision"]
    if not trade["narrowed_kernels"]:
        pytest.skip("this processor has no products in bytes")
    loud, faint = trade["layers"]
    assert (loud["layer"], faint["layer"]) == ("MatMul node 'loud'", "MatMul node 'faint'")
    assert faint["own_error"] == pytest.approx(loud["own_error"], rel=0.2)
    assert faint["output_error"] == pytest.approx(0.01 * faint["own_error"], rel=0.2)
    assert trade["outputs"]["y"]["relative_error"] == pytest.approx(loud["output_error"], rel=0.2)
    assert trade["milliseconds"] > 0 < trade["own_milliseconds"]
    printed = call("verify m.onnx -i x.npy --precision int8 --seconds 0 --layers 1").stdout
    assert "'loud'" in printed and "'faint'" not in printed and "times the speed" in printed


def test_differences_see_nan_shapes_and_integers():
    nan, big = np.array([np.nan, 1]), np.array([2**53])
    assert difference(nan, nan) == 0
    assert difference(np.array([100.0, 1]), np.array([100.0, 2])) == 0.01
    assert difference(nan, np.ones(2)) == difference(nan, nan[:1]) == difference(big, big + 1) == np.inf
    assert difference([{"a": 0.5}, None], [{"a": 0.25}, None]) == 0.25
    assert difference([{"a": 0.5}], [{"b": 0.5}]) == difference([nan], []) == np.inf


def test_an_outputs_error_is_measured_by_rows():
    expected = np.array([[3.0, 4], [0, 0]])
    assert astuple(OutputError.of(expected[:, ::-1], expected)) == pytest.approx((2**0.5 / 5, 24 / 25, 0.5))
    assert OutputError.of(np.array([1, 2, 3, 4]), np.array([1, 2, 3, 5])) == OutputError(0.25)
