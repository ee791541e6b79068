"""ONNX's own node cases, from the onnx package, on any device.

`python -m tests.onnx.node_cases --device torch-cpu [--symbolic] [pattern]` prints those that fail.
"""

import argparse
import re
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import mindrt
from mindrt.frontends.onnx.element_types import DTYPES
from mindrt.ir import dtypes
from tests.onnx.conditioning import bound_for, check_against_float64

REFUSED = {r"test_(adagrad|adam|momentum|nesterov_momentum)(_multiple)?": "a training operator"}
"""Cases whose models raise `UnsupportedError` at load."""
UNMATCHABLE = {
    r"test_bernoulli.*": "a random draw: the expected values are from NumPy's generator",
    r"test_training_dropout(_default)?(_mask)?": "a random draw: the expected mask is from NumPy's generator",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the specification contradicts it: it has no pads, yet counts what ceil_mode reaches past the end as padding. "
        "onnxruntime and PyTorch do not"
    ),
}
"""Cases that run, and whose values are not held to. Their types and shapes are still checked."""


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    data: list
    rtol: float
    atol: float

    @property
    def is_plain(self):
        """Whether any device can run it without the host: it has the default domain's operators on numbers only."""
        graph = self.model.graph
        return all(node.domain in ("", "ai.onnx") and node.op_type != "ImageDecoder" for node in graph.node) and all(
            DTYPES.get(value.type.tensor_type.elem_type) in dtypes.ALL for value in (*graph.input, *graph.output)
        )

    @property
    def is_refused(self):
        return any(re.fullmatch(pattern, self.name) for pattern in REFUSED)

    @property
    def is_unmatchable(self):
        return any(re.fullmatch(pattern, self.name) for pattern in UNMATCHABLE)


@cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    return {case.name: Case(case.name, case.model, case.data_sets, case.rtol, case.atol) for case in found}


def plain_cases():
    return [case for case in all_cases().values() if case.is_plain]


def supported_cases():
    return [case for case in all_cases().values() if not case.is_refused]


def with_symbolic_inputs(model):
    """A copy of `model` in which each size of each input is a symbol of its own."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for value in copy.graph.input:
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            size.dim_param = f"{value.name}_{axis}"
    return copy


def _value(data):
    if data is None or isinstance(data, list):
        return data and list(map(_value, data))
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def check(case, *, symbolic=False, **options):
    """Raise unless mindrt gives the case's expected outputs. `options` go to `mindrt.load`."""
    model = mindrt.load(with_symbolic_inputs(case.model) if symbolic else case.model, **options)
    unexpanded = case.name.removesuffix("_expanded")
    bound = bound_for(unexpanded)
    for inputs, outputs in case.data:
        feeds = [_value(each) for each in inputs]
        results = model.run(dict(zip(model.inputs, feeds, strict=True)))
        for (name, result), expected in zip(results.items(), map(_value, outputs), strict=True):
            _check_value(name, result, expected, case, compare=not (case.is_unmatchable or bound))
        if bound:
            check_against_float64(all_cases()[unexpanded].model, feeds, results, bound)


def _check_value(name, result, expected, case, *, compare):
    assert type(result) is type(expected), f"{name} is a {type(result).__name__}, not a {type(expected).__name__}"
    if isinstance(expected, list):
        for index, pair in enumerate(zip(result, expected, strict=True)):
            _check_value(f"{name}[{index}]", *pair, case, compare=compare)
    elif expected is not None:
        dtype = dtypes.STRING if expected.dtype.kind == "U" else expected.dtype
        assert (result.dtype, result.shape) == (dtype, expected.shape), (
            f"{name} is {result.dtype}{list(result.shape)}, not {dtype}{list(expected.shape)}"
        )
        if compare:
            _compare(name, result, expected, case)


def _compare(name, result, expected, case):
    if result.dtype.kind in "biuO":
        np.testing.assert_array_equal(result, expected, name)
        return
    # bfloat16 has 8 bits, so ONNX's own runner allows it two units in the last place.
    rtol = max(case.rtol, 2**-6) if result.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(result.astype(np.float64), expected.astype(np.float64), rtol, case.atol, err_msg=name)


def failures(cases, **options):
    """The name of each case that fails, and why."""
    for case in cases:
        try:
            check(case, **options)
        except Exception as error:
            yield case.name, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--symbolic", action="store_true")
    parser.add_argument("--unfused", action="store_true")
    arguments = parser.parse_args()
    cases = [case for case in supported_cases() if re.search(arguments.pattern, case.name)]
    failed = 0
    for name, reason in failures(
        cases, symbolic=arguments.symbolic, device=arguments.device, fuse=not arguments.unfused
    ):
        print(name, reason, flush=True)
        failed += 1
    unheld = sum(case.is_unmatchable for case in cases)
    print(f"{len(cases) - failed} of {len(cases)} cases pass; {unheld} are checked for their types and shapes only")


if __name__ == "__main__":
    main()
