"""The kit on mindrt's own CPU device, and on the least backend."""

import inspect

import pytest

import mindrt
from benchmarks import zoo
from mindrt.backend import Fusion, Operator
from mindrt.backend import operators as op
from mindrt.operators import boxes, images, small_numbers, text
from mindrt.testing import BackendTests, Verdict, check_backend
from mindrt.testing.table import CASES
from tests import least_backend


def _defined_in(module):
    return [
        it for it in vars(module).values() if isinstance(it, Operator) and it.type_rule.__module__ == module.__name__
    ]


def test_every_operator_has_a_case():
    operators = {each for _, each in inspect.getmembers(op) if isinstance(each, Operator)}
    made_by_the_compiler = {op.fused, op.leave_room, op.relayout, op.sizes, op.write_rows}
    # The kit's samples are numbers. The tests of the ONNX front end cover the operators on what only the host holds.
    for_the_host = {each for module in (boxes, images, small_numbers, text) for each in _defined_in(module)}
    wanted = {each for each in operators if each.fusion is not Fusion.STRUCTURAL} - made_by_the_compiler - for_the_host
    assert {case.operator for case in CASES} == wanted


def test_numpy_kernels_are_complete_and_right():
    report = check_backend("cpu", device_options={"native": False})
    assert [str(it) for it in report.findings if it.verdict is not Verdict.PASSED or it.detail] == []


class TestNativeFloat32(BackendTests):
    device = "cpu"
    dtypes = ("float32",)


@pytest.mark.slow
class TestNative(BackendTests):
    device = "cpu"


def test_the_least_backend_passes_or_declines():
    operators = ["matmul", "softmax", "attention", "layer_norm", "take", "concat", "convolution"]
    report = check_backend("least", plugins=[least_backend], operators=operators, dtypes=["float32", "int64"])
    verdicts = {(finding.name, finding.dtype): finding.verdict for finding in report.findings}
    assert report.ok, report
    assert verdicts["matmul", "float32"] is verdicts["softmax", "float32"] is verdicts["leaks", None] is Verdict.PASSED
    assert verdicts["matmul", "int64"] is verdicts["convolution", "float32"] is Verdict.DECLINED


@pytest.mark.parametrize("strategy", ["merged", "per-kernel"])
def test_minilm_on_the_least_backend(strategy, minilm_answers):
    model = mindrt.load(zoo.path("minilm"), device="least", plugins=[least_backend], fallback=False, strategy=strategy)
    for feeds, expected in minilm_answers:
        assert zoo.error(model.run(feeds)["last_hidden_state"], expected) < 1e-4
