"""The operator table, ONNX's node cases and MiniLM. The edge cases in `tests/onnx` run on these devices too."""

import pytest

import mindrt
from benchmarks import zoo
from mindrt.testing import Verdict, check_backend
from tests.onnx.node_cases import failures, plain_cases


def assert_all_pass(report):
    assert not [finding for finding in report.findings if finding.verdict is not Verdict.PASSED]


def test_the_operator_table():
    assert_all_pass(check_backend("torch-cpu"))


@pytest.mark.slow
def test_the_operator_table_keeps_the_rules_of_cuda(double):
    assert_all_pass(check_backend("cuda", dtypes=["float32", "int32"], device_options={"triton": False}))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"device_options": {"triton": False}}, {"dtypes": ["float32", "int64"]}], ids=str)
def test_the_operator_table_on_a_gpu(options):
    assert_all_pass(check_backend("cuda", **options))


@pytest.mark.parametrize("device", ["torch-cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_node_cases_without_fallback(device):
    cases = plain_cases()
    assert len(cases) >= 1900
    assert not dict(failures(cases, device=device, fallback=False, device_options={"triton": False}))


def test_minilm():
    import onnxruntime

    model = mindrt.load(zoo.path("minilm"), device="torch-cpu", fallback=False)
    peer = onnxruntime.InferenceSession(zoo.path("minilm"))
    for feeds in zoo.samples("minilm"):
        assert zoo.error(model.run(feeds)["last_hidden_state"], peer.run(None, feeds)[0]) < 1e-4
