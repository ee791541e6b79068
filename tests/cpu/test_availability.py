"""Where native kernels cannot be had, a new process runs on NumPy and says why once."""

import os
import subprocess
import sys

import pytest

import mindrt
from mindrt import operators as op
from mindrt_cpu import availability
from mindrt_cpu.runtime import processor
from mindrt_cpu.runtime.target import ARM, X86
from tests.cpu.guarded import graph_of

TWO_MODELS = """
import numpy as np
import mindrt
from mindrt.backend import Builder, Symbol, ValueType, dtypes, operators

x = np.arange(-50000, 50000, dtype=np.float32)
for function in (operators.absolute, operators.negative):
    with Builder() as builder:
        graph = builder.finish([function(builder.input(ValueType(dtypes.FLOAT32, (Symbol("n"),)), "x"))])
    model = mindrt.load(graph)
    (result,) = model.run({"x": x}).values()
    assert (result == getattr(np, function.name)(x)).all()
print("native" if "native" in model.explain() else "numpy")
"""

# Kernels before 6.3 lack PR_SET_MDWE. There, as in systemd, a filter refuses an mprotect that asks for PROT_EXEC.
DENY = """
import ctypes, struct
prctl = lambda *words: ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (*words, 0, 0, 0)))
if prctl(65, 1):
    load, equals, has_bits, give = 0x20, 0x15, 0x45, 0x06
    steps = [(load, 0, 0, 0), (equals, 0, 3, MPROTECT), (load, 0, 0, 32), (has_bits, 0, 1, 4)]
    steps += [(give, 0, 0, 0x50001), (give, 0, 0, 0x7FFF0000)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    header = (ctypes.c_uint64 * 2)(len(steps), ctypes.addressof(program))
    assert prctl(38, 1) == prctl(22, 2, ctypes.addressof(header)) == 0
"""


def denying_executable_memory():
    """The start of a script, after which its process cannot make memory executable."""
    if sys.platform != "linux":
        pytest.skip("needs prctl")
    return DENY.replace("MPROTECT", {X86: "10", ARM: "226"}[processor.architecture()])


def outcome(preamble="", epilogue="", **variables):
    command = [sys.executable, "-W", "error", "-c", preamble + TWO_MODELS + epilogue]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr.splitlines()


def test_without_executable_memory():
    kernels, (warning,) = outcome(denying_executable_memory())
    assert kernels == "numpy" and "does not let this process make memory executable" in warning


@pytest.mark.parametrize(
    ("module", "cause"), [("llvmlite", "llvmlite is not installed"), ("llvmlite.binding", "llvmlite does not work")]
)
def test_without_llvmlite(tmp_path, module, cause):
    kernels, (warning,) = outcome(f"import sys; sys.modules[{module!r}] = None", MINDRT_CACHE_DIR=str(tmp_path))
    assert kernels == "numpy" and cause in warning


def test_on_a_processor_without_a_target(monkeypatch, caplog):
    monkeypatch.setattr(processor, "architecture", lambda: "riscv64")
    monkeypatch.setenv("MINDRT_CPU_TARGET", "")
    assert not availability.can_generate_code.__wrapped__()
    assert "generates no code for riscv64" in caplog.text


def test_a_warm_cache_needs_no_llvm(tmp_path):
    assert outcome(MINDRT_CACHE_DIR=str(tmp_path)) == ("native", [])
    unloaded = "import sys; assert 'llvmlite.binding' not in sys.modules"
    assert outcome(epilogue=unloaded, MINDRT_CACHE_DIR=str(tmp_path)) == ("native", [])


def test_the_environment_chooses_numpy_unless_the_call_says_otherwise(monkeypatch, caplog):
    graph = graph_of(op.negative, "float32[n]")
    monkeypatch.setenv("MINDRT_CPU_NATIVE", "0")
    assert "native" not in mindrt.load(graph).explain()
    assert "native" in mindrt.load(graph, device_options={"native": True}).explain()
    assert not caplog.messages
    monkeypatch.setenv("MINDRT_CPU_NATIVE", "never")
    with pytest.raises(mindrt.InputError, match="MINDRT_CPU_NATIVE must be 0 or 1"):
        mindrt.load(graph)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a stack that cannot be mapped")
def test_native_kernels_run_where_no_thread_can_start():
    assert outcome("import threading; threading.stack_size(1 << 60)") == ("native", [])
