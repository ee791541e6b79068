"""Backends that are broken on purpose, one for each rule, show that the kit catches each fault."""

import re
import threading
from contextlib import suppress

import numpy as np
import pytest

import mindrt
from mindrt.backend import DeviceContext, DeviceFactory, KernelTable, hookimpl
from mindrt.backend import operators as op
from mindrt.testing import Verdict, check_backend
from mindrt.testing.contract import RULES
from tests import least_backend


def check(kernels, upload=np.array, compiles_on_launch=False):
    """The report on a device of NumPy arrays that has only `kernels`."""

    class Device(DeviceContext):
        def upload(self, array):
            self.compiles += compiles_on_launch
            return upload(array)

        def download(self, array):
            return np.asarray(array)

        def kernel(self, node):
            return KernelTable("broken", {each: make() for each, make in kernels.items()}).kernel(node)

    class Plugin:
        @hookimpl
        def mindrt_devices(self):
            return [DeviceFactory("broken", Device)]

    return check_backend("broken", plugins=[Plugin()], operators=[each.name for each in kernels], dtypes=["float32"])


def remembers_its_first_shape():
    first = {}
    return lambda x: np.resize(-x, first.setdefault("shape", x.shape)) if x.size else -x


def needs_an_element():
    return lambda x: np.where(x.flat[0] == 1, -x, -x)


def ignores_strides():
    return lambda x: -x.ravel("K").reshape(x.shape)


def works_in_place():
    return lambda x: np.negative(x, out=x).copy()


def reuses_its_result():
    buffers = {}
    return lambda x: np.negative(
        x, out=buffers.setdefault((x.shape, threading.get_ident()), np.empty(x.shape, x.dtype))
    )


def shares_scratch_memory():
    scratch, meeting, owner = {}, threading.Barrier(2), threading.get_ident()

    def negative(x):
        scratch["x"] = x
        if threading.get_ident() != owner:
            # Make the race certain: two threads both write before either reads.
            with suppress(threading.BrokenBarrierError):
                meeting.wait(timeout=5)
            meeting.abort()
        return -scratch["x"]

    return negative


def clamps_indices():
    return lambda x, indices, *, axis: x.take(indices % max(x.shape[axis], 1), axis)


def keeps_its_results():
    kept = []

    def negative(x):
        kept.append(-x)
        return kept[-1].copy()

    return negative


def densely(array):
    return np.array(array, order="C")


BROKEN = {
    "changing shapes": ({op.negative: remembers_its_first_shape},),
    "empty tensors": ({op.negative: needs_an_element},),
    "strided inputs": ({op.negative: ignores_strides}, np.asarray),
    "views as inputs": (
        {op.negative: ignores_strides, op.transpose: lambda: lambda x, *, permutation: x.transpose(permutation)},
        densely,
    ),
    "inputs left unchanged": ({op.negative: works_in_place},),
    "results left unchanged": ({op.negative: reuses_its_result},),
    "concurrent runs": ({op.negative: shares_scratch_memory},),
    "errors": ({op.take: clamps_indices},),
    "leaks": ({op.negative: keeps_its_results},),
}


def broken_rules(report):
    return [finding.name for finding in report.wrong if finding.dtype is None]


@pytest.mark.parametrize("rule", [rule.__name__.replace("_", " ") for rule in RULES])
def test_a_fault_breaks_its_own_rule_and_no_other(rule):
    assert broken_rules(check(*BROKEN[rule])) == [rule]


def test_compiling_for_each_shape_is_caught():
    (finding,) = check({op.negative: lambda: np.negative}, compiles_on_launch=True).wrong
    assert "compiled again" in finding.detail


def test_a_sound_backend_breaks_no_rule():
    report = check({op.negative: lambda: np.negative, op.take: lambda: least_backend.take})
    assert {finding.verdict for finding in report.findings} == {Verdict.PASSED}


@pytest.mark.parametrize(
    ("operator", "kernel", "detail"),
    [
        (
            op.maximum,
            np.fmax,
            r"maximum\(float32\(\[\[.+\]\]\), float32\(\[\[.+\]\]\)\) gave float32\(.+\), not float32\(\[\[nan\]\]\)",
        ),
        (
            op.rint,
            lambda x: np.floor(x + 0.5),
            r"rint\(float32\(\[\[0.5\]\]\)\) gave float32\(\[\[1.0\]\]\), not float32\(\[\[0.0\]\]\)",
        ),
        (op.exp, lambda x: np.exp(x, dtype=np.float64), "float64"),
        (op.exp, lambda x: 1 // 0, "ZeroDivisionError"),
    ],
    ids=["nan", "rounding", "dtype", "exception"],
)
def test_a_wrong_kernel_is_shown_by_its_smallest_case(operator, kernel, detail):
    finding = check({operator: lambda: kernel}).findings[0]
    assert finding.verdict is Verdict.WRONG
    assert re.search(detail, finding.detail), finding.detail


def test_a_backend_that_declines_everything_does_not_fail():
    report = check_backend("least", plugins=[least_backend], operators=["sort"])
    assert report.ok
    assert {finding.verdict for finding in report.findings} == {Verdict.DECLINED}
    assert report.findings[0].detail == "there is no least kernel for sort"


def test_unknown_names_are_refused():
    with pytest.raises(mindrt.DeviceError, match="no device 'absent'"):
        check_backend("absent")
    with pytest.raises(mindrt.InputError, match="no operator 'mutmal'"):
        check_backend("cpu", operators=["mutmal"])
