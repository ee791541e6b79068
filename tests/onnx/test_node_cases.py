"""ONNX's own node cases: as they are, and with every input size symbolic."""

import re

import pytest

import mindrt
from tests.onnx.node_cases import all_cases, check, failures, plain_cases

REFUSED = "test_image_decoder_.*"
"""The cases among the plain ones that need what mindrt lacks: image codecs."""
LEAST_SHARE = 1940 / 1987


def supported():
    return [case for case in plain_cases() if not re.fullmatch(REFUSED, case.name)]


def test_enough_cases_are_held_to_their_values():
    assert sum(not case.is_unmatchable for case in supported()) >= LEAST_SHARE * len(plain_cases())


@pytest.mark.parametrize("symbolic", [False, True])
def test_on_numpy_kernels(symbolic):
    assert not dict(failures(supported(), symbolic=symbolic, device_options={"native": False}))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("stride", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_on_native_kernels(symbolic, stride):
    """Compiling them all takes minutes, so the quick suite takes a share."""
    assert not dict(failures(supported()[symbolic * stride // 2 :: stride], symbolic=symbolic))


def test_every_other_case_passes_or_is_refused_at_load():
    names = {case.name for case in supported()}
    for case in all_cases().values():
        if case.name not in names:
            try:
                mindrt.load(case.model)
            except (mindrt.UnsupportedError, mindrt.ModelError):
                continue
            check(case)
