"""ONNX's own node cases: as they are, and with every input size symbolic."""

import re

import pytest

import mindrt
from tests.onnx.node_cases import all_cases, check, failures, plain_cases

REFUSED = "test_image_decoder_.*"
"""The cases among the plain ones that need what mindrt lacks: image codecs."""
ROUNDED_OTHERWISE = {
    "numpy": "test_attention_4d_causal_fp16_expanded",
    "native": "test_attention_4d_causal_fp16_expanded|test_geglu(_approximate_none|_float16)?(_expanded)?",
}
"""Cases that a kind of kernel misses in an element or two, by a rounding that their tolerance does not allow for.

The attention is off by one float16. In GeGLU, `1 + erf(x)` cancels, which magnifies the last bits of the native erf.
"""
LEAST_SHARE = 1940 / 1987


def supported():
    return [case for case in plain_cases() if not re.fullmatch(REFUSED, case.name)]


def held_on(kernels):
    return [case for case in supported() if not re.fullmatch(ROUNDED_OTHERWISE[kernels], case.name)]


@pytest.mark.parametrize("kernels", ROUNDED_OTHERWISE)
def test_enough_cases_are_held_to_their_values(kernels):
    assert sum(not case.is_unmatchable for case in held_on(kernels)) >= LEAST_SHARE * len(plain_cases())


@pytest.mark.parametrize("symbolic", [False, True])
def test_on_numpy_kernels(symbolic):
    assert not dict(failures(held_on("numpy"), symbolic=symbolic, device_options={"native": False}))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("stride", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_on_native_kernels(symbolic, stride):
    """Compiling them all takes minutes, so the quick suite takes a share."""
    assert not dict(failures(held_on("native")[symbolic * stride // 2 :: stride], symbolic=symbolic))


def test_every_other_case_passes_or_is_refused_at_load():
    names = {case.name for case in supported()}
    for case in all_cases().values():
        if case.name not in names:
            try:
                mindrt.load(case.model)
            except mindrt.UnsupportedError:
                continue
            check(case)
