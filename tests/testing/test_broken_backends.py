"""Backends that are broken on purpose, one for each rule, show that the kit catches each fault."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import mindrt
from mindrt.backend import (
    DeviceContext,
    DeviceFactory,
    Kernel,
    KernelTable,
    dims,
    dtypes,
    hookimpl,
    loops,
)
from mindrt.backend import operators as op
from mindrt.testing import Verdict, check_backend
from mindrt.testing.contract import RULES
from mindrt_cpu.numpy_kernels import NUMPY_KERNELS
from tests import least_backend
from tests.graphkernel import interpreter
from tests.graphkernel.harness import SUPPORT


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

    return report_on(Device, [each.name for each in kernels])


def report_on(device, operators, dtypes=("float32",)):
    class Plugin:
        @hookimpl
        def mindrt_devices(self):
            return [DeviceFactory("broken", device)]

    return check_backend("broken", plugins=[Plugin()], operators=operators, dtypes=dtypes)


def remembers_its_first_shape():
    first = {}
    return lambda x: np.resize(-x, first.setdefault("shape", x.shape)) if x.size else -x


def needs_an_element():
    return lambda x: np.where(x.flat[0] == 1, -x, -x)


def counts_in_16_bits():
    return lambda x: -x.ravel()[np.arange(x.size) % 2**16].reshape(x.shape)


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
    "large tensors": ({op.negative: counts_in_16_bits},),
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


@pytest.mark.parametrize("rule", BROKEN)
def test_a_fault_breaks_its_own_rule_and_no_other(rule):
    assert broken_rules(check(*BROKEN[rule])) == [rule]


def test_every_rule_has_a_fault():
    assert {rule.__name__.replace("_", " ") for rule in RULES} == {*BROKEN, "fused kernels"}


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


class Arrays(DeviceContext):
    """A sound device of NumPy arrays, for the faults below to be planted in."""

    def upload(self, array):
        return np.array(array)

    def download(self, array):
        return np.array(array)

    def kernel(self, node):
        return NUMPY_KERNELS.kernel(node)


def fusing(plant, prepare=lambda: None):
    """A device that interprets the loops of its groups, after `plant` has changed each nest."""

    class Loops(Kernel):
        def __init__(self, node):
            self.node = node

        def prepare(self):
            prepare()

        def resize(self, sizes):
            nests = [plant(nest) for nest in self.node.attributes["loops"]]
            return lambda inputs, *others: interpreter.run_loops(nests, self.node, inputs, sizes)

    class Device(Arrays):
        fusion = SUPPORT

        def kernel(self, node):
            return Loops(node) if node.operator is op.fused else super().kernel(node)

    return Device


def with_steps(change):
    return lambda nest: replace(nest, steps=tuple(map(change, nest.steps)))


def confuses_maximum(step):
    return replace(step, operator=op.minimum) if getattr(step, "operator", None) is op.maximum else step


def forgets_offsets(step):
    if isinstance(step, loops.Load) and min(map(dims.typical, step.access.strides)) >= 0:
        return replace(step, access=replace(step.access, offset=0))
    return step


def test_a_sound_fusing_backend_passes():
    report = report_on(fusing(lambda nest: nest), ["maximum", "fused"])
    assert {finding.verdict for finding in report.findings} == {Verdict.PASSED}, report


def test_an_operator_that_is_wrong_only_in_a_group_is_caught():
    finding, *_ = report_on(fusing(with_steps(confuses_maximum)), ["maximum"]).wrong
    assert finding.name == "fused kernels" and "But maximum(" in finding.detail


def test_a_wrong_access_in_a_group_is_caught():
    assert [it.name for it in report_on(fusing(with_steps(forgets_offsets)), ["fused"]).wrong] == ["fused views"]


def test_a_group_that_does_not_compile_is_caught():
    (finding,) = report_on(fusing(lambda nest: nest, lambda: 1 // 0), ["maximum"]).wrong
    assert finding.name == "fused kernels" and "ZeroDivisionError" in finding.detail


@pytest.mark.parametrize("least_size", [0, 100_000], ids=["always", "only when large"])
@pytest.mark.parametrize("waits", [False, True])
def test_a_missed_synchronisation_is_reported_as_that(waits, least_size):
    stream = ThreadPoolExecutor(1)

    def negative(x):
        if x.size < least_size:
            return -x
        result = np.zeros_like(x)
        stream.submit(lambda: (time.sleep(0.002 if waits else 0.05), np.negative(x, out=result)))
        return result

    class Device(Arrays):
        def kernel(self, node):
            return KernelTable("late", {op.negative: negative}).kernel(node)

        def synchronize(self, control):
            if waits:
                stream.submit(int).result()

    with stream:
        report = report_on(Device, ["negative"])
    assert report.ok == waits
    assert all(finding.detail.startswith("A synchronisation is missing") for finding in report.wrong), report


class TwoDtypes(Arrays):
    def upload(self, array):
        if array.dtype not in (dtypes.FLOAT32, dtypes.INT32):
            raise TypeError("no such dtype")
        return np.array(array)


ON_OTHER_DTYPES = ["take", "less", "where", "argmax", "convert", "scatter_along_axis"]


def test_a_device_that_stores_two_dtypes_has_no_wrong_kernel():
    class Device(TwoDtypes):
        def stores(self, dtype):
            return dtype in (dtypes.FLOAT32, dtypes.INT32)

    report = report_on(Device, ON_OTHER_DTYPES, ["float32", "int64"])
    found = {(finding.name, finding.dtype): finding for finding in report.findings}
    assert report.ok, report
    assert found["take", "float32"].verdict is Verdict.PASSED
    assert found["less", "float32"].detail == "it stores no bool"


def test_a_device_that_does_not_say_what_it_stores_is_told_so_once():
    (finding,) = report_on(TwoDtypes, ON_OTHER_DTYPES, ["float32", "int64"]).wrong
    assert finding.name == "stored dtypes" and "`stores` return False for int64" in finding.detail
