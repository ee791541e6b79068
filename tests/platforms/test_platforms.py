"""The native kernels, the pool and MiniLM really run on other processors and on Windows."""

from functools import partial

import numpy as np
import pytest

from benchmarks import zoo
from mindrt_cpu.runtime.host import host_target
from tests.platforms import guests

pytestmark = pytest.mark.slow

PLATFORMS = {
    "arm-with-bfloat16": (partial(guests.arm_linux, "max,sve=off,pauth=off"), "neon-bf16"),
    "arm-with-dot-products": (partial(guests.arm_linux, "neoverse-n1"), "neon-dot"),
    "arm-without-dot-products": (partial(guests.arm_linux, "cortex-a72"), "neon"),
    "x86-without-avx": (partial(guests.x86_linux, "Nehalem"), "baseline"),
    "windows": (guests.windows, None),
}
"""Each one's guest, and the target that it must select. wine runs on this machine's own processor."""
TESTS = (
    "tests/platforms/in_guest.py",
    "tests/cpu/test_pool.py",
    "tests/cpu/test_images.py::test_an_image_runs_from_a_file",
    "tests/cpu/test_images.py::test_a_large_frame_grows_the_stack_of_a_new_thread",
    "tests/cpu/test_cache.py::test_each_damaged_file_is_rebuilt",
    "tests/cpu/test_draws.py::test_distributions[float32-neon]",
    "tests/cpu/test_draws.py::test_distributions[float64-neon]",
    "tests/cpu/test_nonzero.py::test_positions[0.02-bool]",
    "tests/cpu/test_recoding.py::test_a_float64_is_rounded_once[True]",
    "tests/cpu/test_windows.py::test_a_window_far_larger_than_the_image_costs_only_the_image[True]",
)
# A process that qemu's guest starts would not be emulated.
LEFT_OUT = "not forked"


@pytest.fixture(scope="module")
def minilm_result(tmp_path_factory):
    onnxruntime = pytest.importorskip("onnxruntime")
    feeds = zoo.feeds("minilm", 2, 5)
    (result,) = onnxruntime.InferenceSession(zoo.path("minilm")).run(None, feeds)
    path = tmp_path_factory.mktemp("minilm") / "known.npz"
    np.savez(path, result=result, **feeds)
    return path


@pytest.mark.parametrize("platform", PLATFORMS)
def test_native_code_runs_on(platform, minilm_result, tmp_path, monkeypatch):
    # These name instructions of this machine's, which the guest may lack.
    for variable in ("MINDRT_CPU_TARGET", "OPENBLAS_CORETYPE"):
        monkeypatch.delenv(variable, raising=False)
    start, target = PLATFORMS[platform]
    printed = start().run(
        tmp_path,
        *("-m", "pytest", "-q", "-p", "no:cacheprovider", "--durations=4", "-k", LEFT_OUT, *TESTS),
        EXPECTED_TARGET=target or host_target().name,
        MINILM=str(zoo.path("minilm").resolve()),
        MINILM_RESULT=str(minilm_result),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    print(printed)
    assert " passed" in printed and " skipped" not in printed
