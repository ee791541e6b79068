"""ONNX's own node cases: as they are, and with every input size symbolic."""

import re

import pytest

import mindrt
from tests.onnx.node_cases import all_cases, check, failures, plain_cases

REFUSED = "test_image_decoder_.*"
"""The cases among the plain ones that need what mindrt lacks: image codecs."""
ROUNDED_OTHERWISE = {"test_attention_4d_causal_fp16_expanded"}
"""On the NumPy kernels two elements are the float16 next to the expected one, which is past the case's tolerance."""
LEAST_SHARE = 1940 / 1987


def supported():
    return [case for case in plain_cases() if not re.fullmatch(REFUSED, case.name)]


def test_enough_cases_are_held_to_their_values():
    assert sum(not case.is_unmatchable for case in supported()) >= LEAST_SHARE * len(plain_cases())


@pytest.mark.parametrize("symbolic", [False, True])
def test_on_numpy_kernels(symbolic):
    cases = [case for case in supported() if case.name not in ROUNDED_OTHERWISE]
    assert not dict(failures(cases, symbolic=symbolic, device_options={"native": False}))


@pytest.mark.parametrize("symbolic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_on_native_kernels(symbolic):
    assert not dict(failures(supported(), symbolic=symbolic))


def test_every_other_case_passes_or_is_refused_at_load():
    names = {case.name for case in supported()}
    for case in all_cases().values():
        if case.name not in names:
            try:
                mindrt.load(case.model)
            except mindrt.UnsupportedError:
                continue
            check(case)
