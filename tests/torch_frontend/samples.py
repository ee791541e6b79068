"""Runs Torch's own operator samples through AOTAutograd and the front end, and compares with eager mode.

`python -m tests.torch_frontend.samples [--dtype D] [--dynamic] [--gradients] [--native] [pattern]` lists what differs.
"""

import argparse
import itertools
import logging
import re
import warnings
from dataclasses import dataclass, field
from functools import cache

import torch
from torch._functorch.aot_autograd import aot_function
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from mindrt.compat import dynamo
from mindrt.frontends.torch import decompositions
from mindrt.frontends.torch.freezing import Weights
from mindrt.options import Options

UNDEFINED = re.compile(r"(new_)?empty.*|resize_.*")
"""Operators whose results hold whatever was in memory."""

TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 6e-2, torch.float32: 2e-4, torch.float64: 1e-7}
"""Relative to each element, and absolute too. Eager mode rounds 16-bit floats at other steps than we do."""


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db if not UNDEFINED.fullmatch(info.name)}


@dataclass
class Outcome:
    compared: int = 0
    targets: set = field(default_factory=set)
    """The ATen operators in the graphs that mindrt was given."""
    opaque: set = field(default_factory=set)
    failures: list = field(default_factory=list)


def check(name, dtype=torch.float32, *, most=8, dynamic=False, gradients=False, **options):
    """Try up to `most` of an operator's samples, spread evenly over them."""
    info, outcome = operators()[name], Outcome()
    if dtype not in info.supported_dtypes("cpu"):
        return outcome
    gradients = gradients and info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = list(itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=gradients), 400))
        for index in sorted({step * len(samples) // most for step in range(most if samples else 0)}):
            if failure := _check_sample(info.op, samples[index], dynamic, Options(**options), outcome):
                outcome.failures.append(f"{name} sample {index} ({samples[index].summary()}): {failure}")
    return outcome


def on_mindrt(function, options, dynamic=False, targets=None):
    """The backend without Dynamo, which takes most of the time. `targets` collects the operators that it meets."""

    def compile_part(graph, inputs):
        if targets is not None:
            targets.update(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return dynamo._Graph("sample", graph, options, Weights())

    return aot_function(function, compile_part, decompositions=decompositions.for_compiling(), dynamic=dynamic)


def _check_sample(operator, sample, dynamic, options, outcome):
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    # AOTAutograd wants at least one tensor, which a factory does not have.
    tensors.append(torch.zeros(()))

    def function(*given):
        supply = iter(given)
        filled = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        arguments, keywords = tree_unflatten(filled, structure)
        return [leaf for leaf in tree_leaves(operator(*arguments, **keywords)) if isinstance(leaf, torch.Tensor)]

    targets = set()
    try:
        expected = _evaluate(function, tensors)
    except Exception:
        return None
    try:
        with dynamo.record() as record:
            actual = _evaluate(on_mindrt(function, options, dynamic, targets), tensors)
        outcome.opaque.update(line.partition(":")[0].split(" node")[0] for line in record.opaque)
        _compare(actual, expected)
    except Exception as error:
        # What Torch cannot trace, or traces wrongly, tells nothing about a backend.
        try:
            _compare(_evaluate(aot_function(function, lambda graph, inputs: graph, dynamic=dynamic), tensors), expected)
        except Exception:
            return None
        return f"{type(error).__name__}: {error}"
    outcome.compared += 1
    outcome.targets |= targets
    return None


def _evaluate(function, tensors):
    torch.manual_seed(1)
    results = function(*tensors)
    differentiable = [result for result in results if result.requires_grad and not result.is_complex()]
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    if not (differentiable and wanted):
        return results
    weights = [torch.rand(result.shape, dtype=result.dtype) for result in differentiable]
    return [*results, *torch.autograd.grad(differentiable, wanted, weights, materialize_grads=True)]


def _compare(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = TOLERANCES.get(theirs.dtype.to_real(), 0)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default=".*")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--most", type=int, default=8)
    for flag in ("--dynamic", "--gradients", "--native"):
        parser.add_argument(flag, action="store_true")
    given = parser.parse_args()
    logging.disable(logging.ERROR)
    settings = {"most": given.most, "dynamic": given.dynamic, "gradients": given.gradients}
    for name, dtype in itertools.product(filter(re.compile(given.pattern).fullmatch, operators()), given.dtype):
        outcome = check(name, getattr(torch, dtype), **settings, device_options={"native": given.native})
        print(name, dtype, outcome.compared, "agree", *(f"[opaque: {line}]" for line in outcome.opaque), flush=True)
        for failure in outcome.failures:
            print("    FAILED", " ".join(failure.split())[:500], flush=True)


if __name__ == "__main__":
    main()
