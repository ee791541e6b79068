"""Describe this machine, and measure the two limits that set a workload's floor."""

import ctypes
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np

STEPS = 20_000_000

# One vector that spans many registers, so that their multiply-adds overlap.
MULTIPLY_ADD = """
define void @spin(ptr %data) {
entry:
  %first = load VECTOR, ptr %data, align 4
  br label %loop
loop:
  %step = phi i64 [0, %entry], [%next, %loop]
  %value = phi VECTOR [%first, %entry], [%sum, %loop]
  %square = fmul contract VECTOR %value, %value
  %sum = fadd contract VECTOR %square, %value
  %next = add i64 %step, 1
  %done = icmp eq i64 %next, STEPS
  br i1 %done, label %end, label %loop
end:
  store VECTOR %sum, ptr %data, align 4
  ret void
}
"""


def describe(threads: int) -> str:
    from mindrt_cpu.runtime.host import host_target

    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    parts = [f"{processor[0]} ({host_target().name}), {threads} threads", f"Python {platform.python_version()}"]
    for package in ("onnxruntime", "openvino", "torch"):
        with suppress(PackageNotFoundError):
            parts.append(f"{package} {version(package)}")
    return "; ".join(parts)


def limits(threads: int) -> tuple[float, float]:
    """Float32 operations and bytes read, a second. The widths fill the registers of AVX2 or NEON, and of AVX-512."""
    return max(peak(threads, lanes) for lanes in (64, 128)), bandwidth(threads)


def peak(threads: int, lanes: int) -> float:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )
    source = MULTIPLY_ADD.replace("VECTOR", f"<{lanes} x float>").replace("STEPS", str(STEPS))
    with llvm.create_mcjit_compiler(llvm.parse_assembly(source), target) as engine:
        spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))
        zeros = np.zeros((threads, lanes), np.float32)
        return 2 * STEPS * zeros.size / least_seconds(lambda row: spin(row.ctypes.data), zeros)


def bandwidth(threads: int) -> float:
    data = np.ones((threads, 2**27 // threads), np.int32)
    return data.nbytes / least_seconds(np.max, data)


def least_seconds(work: Callable[[np.ndarray], object], rows: np.ndarray) -> float:
    """The best of several tries, with one thread on each row."""
    times = []
    with ThreadPoolExecutor(len(rows)) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(work, rows))
            times.append(time.perf_counter() - start)
    return min(times)
