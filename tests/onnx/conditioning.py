"""The node cases whose verdict would hang on last bits, which differ between processors.

Either the formula cancels, or the case's tolerance is a single rounding of a value that NumPy computes as it is
collected. These are compared with a float64 answer, within a bound that follows from the formula.
"""

import re

import numpy as np
from onnx.reference import ReferenceEvaluator

SINGLE = 2.0**-24
HALF = 2.0**-11
"""The most that one rounding to float32, or to float16, changes a value, as a share of it."""


def gated_gelu(inputs, exact):
    """`a * (1 + erf(a / sqrt(2))) / 2 * b`. Near -1, erf or tanh may be 8 roundings off, and the sum keeps them."""
    a, b = inputs
    return 8 * SINGLE * abs(a * b) / 2 + 4 * SINGLE * abs(exact)


def fourier_transform(inputs, exact):
    """A sum of terms that cancel: its error goes by the largest result, however small this one is."""
    return 4 * SINGLE * abs(exact).max()


def half_attention(inputs, exact):
    """Positive values, averaged: a rounding to float16 for the scores, the exponentials and the weights."""
    return 3 * HALF * abs(exact)


BOUNDS = {
    r"test_geglu(_approximate_none|_tanh|_b?float16)?": gated_gelu,
    r"test_dft_inverse(_opset19)?": fourier_transform,
    r"test_attention_.*(_fp16|_softmax_precision)": half_attention,
}


def bound_for(name):
    return next((bound for pattern, bound in BOUNDS.items() if re.fullmatch(pattern, name)), None)


def check_against_float64(model, inputs, results, bound):
    """Raise unless `results` lie within `bound` of what `model` gives in float64, and one last rounding."""
    wide = [each if each.dtype.kind in "biu" else each.astype(np.float64) for each in inputs]
    answers = ReferenceEvaluator(model).run(
        None, dict(zip((each.name for each in model.graph.input), wide, strict=True))
    )
    for (name, result), exact in zip(results.items(), answers, strict=True):
        assert exact.dtype == np.float64
        allowed = bound(wide, exact) + np.spacing(abs(result)).astype(np.float64) / 2
        error = abs(result.astype(np.float64) - exact)
        assert (error <= allowed).all(), f"{name} is up to {np.max(error / allowed):.2f} times its bound from float64"
