"""ONNX's own node cases: as they are, and with every input size symbolic."""

import pytest

import mindrt
from tests.onnx.node_cases import all_cases, failures, supported_cases


def test_few_cases_are_excepted():
    assert sum(case.is_refused or case.is_unmatchable for case in all_cases().values()) <= 30


@pytest.mark.parametrize("symbolic", [False, True])
def test_on_numpy_kernels(symbolic):
    assert not dict(failures(supported_cases(), symbolic=symbolic, device_options={"native": False}))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_on_native_kernels(symbolic, stride):
    """Compiling them all takes minutes, so the quick suite takes a share."""
    assert not dict(failures(supported_cases()[symbolic * stride // 2 :: stride], symbolic=symbolic))


def test_the_other_cases_are_refused_at_load():
    for case in all_cases().values():
        if case.is_refused:
            with pytest.raises(mindrt.UnsupportedError, match="training"):
                mindrt.load(case.model)
