"""Asks this machine's processor which instructions it has."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mindrt_cpu.runtime.system import CodePages, NoExecutableMemory
from mindrt_cpu.runtime.target import ARM, WINDOWS, X86

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED_LEAVES = 0x8000_0000


class _Flag(NamedTuple):
    """Where CPUID reports a feature, and what Linux calls it."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    in_linux: str


_X86_FLAGS = {
    "+fma": _Flag(1, 0, _ECX, 12, "fma"),
    "+movbe": _Flag(1, 0, _ECX, 22, "movbe"),
    "+f16c": _Flag(1, 0, _ECX, 29, "f16c"),
    "+bmi": _Flag(7, 0, _EBX, 3, "bmi1"),
    "+avx2": _Flag(7, 0, _EBX, 5, "avx2"),
    "+bmi2": _Flag(7, 0, _EBX, 8, "bmi2"),
    "+avx512f": _Flag(7, 0, _EBX, 16, "avx512f"),
    "+avx512dq": _Flag(7, 0, _EBX, 17, "avx512dq"),
    "+avx512cd": _Flag(7, 0, _EBX, 28, "avx512cd"),
    "+avx512bw": _Flag(7, 0, _EBX, 30, "avx512bw"),
    "+avx512vl": _Flag(7, 0, _EBX, 31, "avx512vl"),
    "+avx512vnni": _Flag(7, 0, _ECX, 11, "avx512_vnni"),
    "+avxvnni": _Flag(7, 1, _EAX, 4, "avx_vnni"),
    "+avx512bf16": _Flag(7, 1, _EAX, 5, "avx512_bf16"),
    "+lzcnt": _Flag(_EXTENDED_LEAVES + 1, 0, _ECX, 5, "abm"),
}
_IN_NUMPY = {"+avx2": "AVX2", "+avx512f": "AVX512F", "+neon": "ASIMD", "+dotprod": "ASIMDDP"}
"""Features that also need the system's support, about which NumPy has already asked it."""

_AT_HWCAP2 = 26
_HWCAP2_BF16 = 1 << 14
"""Linux's word of further features on Arm, and the bit in it for bfloat16, which NumPy does not report."""

_CPUID = bytes.fromhex(
    ("4989c8" if sys.platform == WINDOWS else "4989f8")  # mov r8, the one argument
    + "53"  # push rbx
    + "418b00 418b4808"  # mov eax, [r8]; mov ecx, [r8 + 8]
    + "0fa2"  # cpuid
    + "418900 41895804 41894808 4189500c"  # mov [r8], eax; and so on for ebx, ecx and edx
    + "5b c3"  # pop rbx; ret
)
"""A function that runs CPUID on an array of the four registers."""


@functools.cache
def architecture() -> str:
    """That of the interpreter, which may be emulated on another. It is `X86` or `ARM` if there is a target for it."""
    # Windows names the machine even to an emulated process, and a universal build on macOS names both architectures.
    if sys.platform == "win32":
        name = sysconfig.get_platform().removeprefix("win-")
    else:
        name = os.uname().machine
    if sys.maxsize < 2**32:
        return f"32-bit {name}"
    return {"amd64": X86, "arm64": ARM}.get(name, name)


@functools.cache
def features() -> frozenset[str]:
    """Those that some target asks for and this machine has, by LLVM's names."""
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    allowed = {feature for feature, name in _IN_NUMPY.items() if __cpu_features__.get(name)}
    if architecture() != X86:
        return frozenset(allowed | _reported_on_arm())
    try:
        reported = _reported_by_cpuid()
    except NoExecutableMemory:
        # Saved code can still be mapped from its file. Linux is only the second choice, as emulators do not alter it.
        reported = _reported_by_linux()
    return frozenset(reported - _IN_NUMPY.keys() | allowed)


def _reported_on_arm() -> set[str]:
    if architecture() != ARM or sys.platform != "linux":
        return set()
    return {"+bf16"} if ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP2)) & _HWCAP2_BF16 else set()


def _reported_by_cpuid() -> set[str]:
    pages = CodePages.holding(_CPUID)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(pages.address)

    # In a virtual machine, each question is a trip to the hypervisor.
    @functools.cache
    def cpuid(leaf: int, subleaf: int) -> list[int]:
        registers = (ctypes.c_uint32 * 4)(leaf, 0, subleaf, 0)
        function(registers)
        return list(registers)

    def is_set(flag: _Flag) -> bool:
        last_leaf = cpuid(flag.leaf & _EXTENDED_LEAVES, 0)[_EAX]
        return flag.leaf <= last_leaf and bool(cpuid(flag.leaf, flag.subleaf)[flag.register] >> flag.bit & 1)

    return {feature for feature, flag in _X86_FLAGS.items() if is_set(flag)}


def _reported_by_linux() -> set[str]:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        listed = next((line.split() for line in lines if re.match(r"flags\s*:", line)), [])
        return {feature for feature, flag in _X86_FLAGS.items() if flag.in_linux in listed}
    return set()
