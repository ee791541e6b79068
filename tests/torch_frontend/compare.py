"""Compiles a function and holds it against eager mode."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from mindrt.compat import dynamo

PLAIN_KERNELS = {"device_options": {"native": False}}
"""For tests of the front end alone, which need not wait for LLVM."""


def compiled(function, *, dynamic=None, fullgraph=False, **options):
    return torch.compile(function, backend="mindrt", dynamic=dynamic, fullgraph=fullgraph, options=options)


def assert_close(actual, expected, tolerance=1e-4, *, strides=True):
    """Relative to each result's scale."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs and type(ours) is type(theirs)
            continue
        finite = theirs[theirs.isfinite()] if theirs.is_floating_point() or theirs.is_complex() else torch.zeros(0)
        allowed = tolerance * max(finite.abs().max().item(), 1e-2) if finite.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=allowed, equal_nan=True)
        if strides and theirs.numel():
            assert _strides(ours) == _strides(theirs)


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def agrees(function, *calls, tolerance=1e-4, strides=True, least_compiles=1, **options):
    """Check each call's results, and what it leaves in its arguments and in a module's state. Returns the record."""
    twin = copy.deepcopy(function)
    ours = compiled(function, **{"fallback": False, **PLAIN_KERNELS, **options})
    with dynamo.record() as record:
        for call in calls:
            arguments = call if isinstance(call, tuple) else (call,)
            theirs = copy.deepcopy(arguments)
            torch.manual_seed(1)
            actual = ours(*arguments)
            torch.manual_seed(1)
            assert_close(actual, twin(*theirs), tolerance, strides=strides)
            assert_close(arguments, theirs, tolerance, strides=False)
    if isinstance(function, torch.nn.Module):
        assert_close(function.state_dict(), twin.state_dict(), tolerance)
    assert record.stats().compiles >= least_compiles
    return record


def gradients_agree(module, *calls, tolerance=1e-4, **options):
    twin = copy.deepcopy(module)
    ours = compiled(module, **{"fallback": False, **PLAIN_KERNELS, **options})
    with dynamo.record() as record:
        for x in calls:
            found = []
            for run, owner in ((ours, module), (twin, twin)):
                torch.manual_seed(1)
                own = x.detach().requires_grad_(x.is_floating_point())
                result = run(own)
                wanted = [*owner.parameters(), *[own] * own.requires_grad]
                gradients = torch.autograd.grad(result, wanted, torch.randn(result.shape).to(result.dtype))
                found.append([result, torch.cat([gradient.flatten() for gradient in gradients]), owner.state_dict()])
            assert_close(*found, tolerance)
    assert "(forward)" in record.explain() and "(backward)" in record.explain()
    return record
