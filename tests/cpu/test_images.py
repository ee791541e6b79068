"""Linked images: they run from bytes and from files without LLVM, and only where they can."""

import ctypes
import gc
import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pytest

from mindrt.backend import DeviceError, InputError
from mindrt_cpu.native.codegen import FLOAT64, INT64
from mindrt_cpu.native.jit import Compiler, assembly, link, write_routine
from mindrt_cpu.runtime import processor
from mindrt_cpu.runtime.host import TARGET_VARIABLE, can_run, host_target, runnable_targets
from mindrt_cpu.runtime.image import PAGE_BYTES, map_file, map_image
from mindrt_cpu.runtime.target import TARGETS, X86
from tests.cpu.test_availability import denying_executable_memory

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@dataclass(frozen=True)
class Tangent:
    """It has constants of its own, and calls the C library."""

    def emit(self, k):
        (number,) = k.parameters(1)
        k.give((k.call_symbol("tan", FLOAT64, number.to(FLOAT64) * 0.123) * 1000.5).to(INT64))


@dataclass(frozen=True)
class Plus:
    amount: int

    def emit(self, k):
        k.give(k.call(Tangent(), *k.parameters(1)) + self.amount)


TANGENT_OF_7 = int(math.tan(7 * 0.123) * 1000.5)


def call(function, number=7):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(function.address)(number)


def linked(target=None):
    functions = [Compiler(target or host_target()).routine(Plus(amount)) for amount in (1, 2)]
    return link(functions), [function.symbol for function in functions]


def test_an_image_has_each_callee_once_and_runs_at_any_address():
    image, symbols = linked()
    assert (len(image.manifest.symbols), image.manifest.imports) == (3, ["tan"])
    for functions in [map_image(image), map_image(image)]:
        assert [call(functions[symbol]) for symbol in symbols] == [TANGENT_OF_7 + 1, TANGENT_OF_7 + 2]


@pytest.mark.parametrize("offset", [0, PAGE_BYTES, 100])
def test_an_image_runs_from_a_file(tmp_path, offset):
    image, symbols = linked()
    path = tmp_path / "code"
    path.write_bytes(bytes(offset) + image.code + b"\xff" * 2 * PAGE_BYTES)
    with path.open("rb") as file:
        function = map_file(file, offset, image.manifest)[symbols[0]]
    gc.collect()
    assert call(function) == TANGENT_OF_7 + 1
    if sys.platform == "linux":
        assert (str(path) in Path("/proc/self/maps").read_text()) == (offset % PAGE_BYTES == 0)
        del function
        assert str(path) not in Path("/proc/self/maps").read_text()


@dataclass(frozen=True)
class DeepStack:
    """The first thing that it touches is many pages below the top of the stack."""

    def emit(self, k):
        (number,) = k.parameters(1)
        words = k.stack(INT64, 20_000)
        with k.loop(0, 20_000) as place:
            words[place] = place * 2
        k.give(words[number])


def test_a_large_frame_grows_the_stack_of_a_new_thread():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(call, Compiler(host_target()).routine(DeepStack())).result() == 14


def test_a_cut_file_is_refused(tmp_path):
    image, _ = linked()
    (tmp_path / "code").write_bytes(image.code[:-1])
    with (tmp_path / "code").open("rb") as file, pytest.raises(DeviceError, match="ends before"):
        map_file(file, 0, image.manifest)


@pytest.mark.parametrize("system", ["linux", "darwin", "win32"])
@pytest.mark.parametrize("name", TARGETS)
def test_any_target_links_and_only_a_runnable_one_maps(name, system):
    target = replace(TARGETS[name], system=system)
    image, symbols = linked(target)
    assert image.manifest.imports == ["tan"]
    if can_run(target):
        assert call(map_image(image)[symbols[0]]) == TANGENT_OF_7 + 1
    else:
        with pytest.raises(DeviceError, match=r"cannot run on|this processor lacks"):
            map_image(image)


RUN_ALONE = """
import ctypes, json, sys
from mindrt_cpu.runtime import host, pool
from mindrt_cpu.runtime.image import Manifest, map_file

path, manifest, symbol = sys.argv[1:]
function = map_file(open(path, "rb"), 0, Manifest(**json.loads(manifest)))[symbol]
print(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(function.address)(7), host.host_target().name)
assert not {"llvmlite", "mindrt_cpu.native"} & sys.modules.keys()
"""


def run_alone(folder, preamble=""):
    image, symbols = linked()
    (folder / "code").write_bytes(image.code)
    arguments = [folder / "code", json.dumps(asdict(image.manifest)), symbols[0]]
    done = subprocess.run([sys.executable, "-c", preamble + RUN_ALONE, *arguments], capture_output=True, text=True)
    assert done.stdout.split() == [str(TANGENT_OF_7 + 1), host_target().name], done.stderr
    assert done.returncode == 0, done.stderr


def test_running_needs_no_llvm_and_no_generator(tmp_path):
    run_alone(tmp_path)


def test_a_file_runs_where_memory_may_not_be_made_executable(tmp_path):
    if os.name != "posix" or os.statvfs(tmp_path).f_flag & getattr(os, "ST_NOEXEC", 0):
        pytest.skip("the temporary folder cannot hold code")
    run_alone(tmp_path, denying_executable_memory())


@on_linux
@pytest.mark.skipif(processor.architecture() != X86, reason="asks CPUID")
def test_cpuid_linux_and_llvm_agree_on_the_features():
    import llvmlite.binding as llvm

    known = set(processor._X86_FLAGS)
    assert all(known.issuperset(target.features) for target in TARGETS.values() if not target.is_arm)
    expected = known.intersection(llvm.get_host_cpu_features().flatten().split(","))
    assert processor._reported_by_cpuid() == processor._reported_by_linux() == expected


@dataclass(frozen=True)
class WideSum:
    def emit(self, k):
        numbers = k.pointer(*k.parameters(1), FLOAT64)
        numbers.store(numbers.load(8) + numbers.load(8))


def test_the_environment_holds_code_to_an_instruction_set(monkeypatch):
    monkeypatch.delenv(TARGET_VARIABLE, raising=False)
    for target in runnable_targets():
        monkeypatch.setenv(TARGET_VARIABLE, target.name)
        assert host_target() == runnable_targets()[0] == TARGETS[target.name]
        assert host_target("avx512-vnni").features == target.features
        text = assembly(write_routine(WideSum(), host_target(), str))
        assert ("zmm" in text, "ymm" in text) == (target.lanes == 16, target.lanes == 8)
    monkeypatch.setenv(TARGET_VARIABLE, "avx3")
    with pytest.raises(InputError, match=f"{TARGET_VARIABLE} is 'avx3', but this machine runs"):
        host_target()
