"""The CPU's kernels as plain data and back: tapes with one image of all their code, and NumPy's kernels by name."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

from mindrt.backend import FunctionKernel, InputError, Kernel, KernelArchiver, Node, Segment, UnsupportedError
from mindrt_cpu.availability import can_generate_code
from mindrt_cpu.cpu_device import CpuDevice
from mindrt_cpu.runtime.image import EntryPoint, Manifest, map_file
from mindrt_cpu.runtime.kernels import ReshapeKernel, TapeKernel
from mindrt_cpu.runtime.tape import Call, Machinery, Place
from mindrt_cpu.runtime.target import TARGETS, Target

_WITHOUT_CODE = "numpy"
_TAPE_FIELDS = ("name", "note", "fills", "recordable", "absorbed", "workspaces", "input_layouts", "rooms", "joins")


class CpuArchiver(KernelArchiver):
    def __init__(self, device: CpuDevice) -> None:
        self._device = device

    @property
    def target(self) -> str:
        targets = self._device.native_targets
        return _name_of(targets[0]) if targets and can_generate_code() else _WITHOUT_CODE

    @property
    def runnable(self) -> Iterator[str]:
        # Saved code also runs where none can be generated, so it is tried before that is found out.
        yield from map(_name_of, self._device.native_targets or ())
        if self.target == _WITHOUT_CODE:
            yield _WITHOUT_CODE

    def retargeted(self, name: str) -> CpuDevice:
        if name not in TARGETS:
            raise InputError(f"there is no target {name!r}. The targets are {', '.join(TARGETS)}.")
        if self.target == _WITHOUT_CODE:
            raise UnsupportedError(f"compiling for {name!r} needs native kernels, and this process has only NumPy's.")
        return CpuDevice(self._device.options, TARGETS[name])

    def save(self, kernels: Sequence[Kernel]) -> object:
        tapes = [kernel for kernel in kernels if isinstance(kernel, TapeKernel)]
        return _save_code(tapes) if tapes else None, [_save_kernel(kernel) for kernel in kernels]

    def open(self, saved: Any) -> Sequence[Kernel]:
        code, kernels = saved
        functions = _open_code(*code) if code else {}
        return [self._open_kernel(functions, *kernel) for kernel in kernels]

    def _open_kernel(self, functions: Mapping[str, EntryPoint], kind: str, *fields: Any) -> Kernel:
        if kind == "tape":
            return _open_tape(functions, *fields)
        return ReshapeKernel(*fields) if kind == "reshape" else self._open_function(*fields)

    def _open_function(self, name: str, attributes: Mapping[str, object], note: str) -> Kernel:
        from mindrt.backend import operators

        kernel = cast("Kernel", self._device.plain_kernel(Node(getattr(operators, name), (), attributes)))
        kernel.note = note
        return kernel


def _name_of(target: Target) -> str:
    return f"{target.name}-{sys.platform}"


def _save_code(tapes: Sequence[TapeKernel]) -> tuple[Segment, dict[str, object]]:
    from mindrt_cpu.native.jit import CompiledFunction, link

    functions = (it for tape in tapes for it in (*tape.machinery, *(call.function for call in tape.calls)))
    image = link(cast("Iterator[CompiledFunction]", functions))
    return Segment(image.code), asdict(image.manifest)


def _open_code(code: Segment, manifest: Mapping[str, Any]) -> dict[str, EntryPoint]:
    assert code.file
    return map_file(code.file, code.offset, Manifest(**manifest))


def _save_kernel(kernel: Kernel) -> tuple[object, ...]:
    if isinstance(kernel, TapeKernel):
        calls = tuple((call.function.symbol, call.arguments, tuple(call.checks.items())) for call in kernel.calls)
        machinery = tuple(function.symbol for function in kernel.machinery)
        return "tape", calls, machinery, *(getattr(kernel, field) for field in _TAPE_FIELDS)
    if isinstance(kernel, ReshapeKernel):
        return "reshape", kernel.shape
    assert isinstance(kernel, FunctionKernel)
    return "function", kernel.operator.name, dict(kernel.attributes), kernel.note


def _open_tape(functions: Mapping[str, EntryPoint], calls: Any, machinery: Sequence[str], *fields: object) -> Kernel:
    kernel = TapeKernel()
    vars(kernel).update(zip(_TAPE_FIELDS, fields, strict=True))
    kernel.machinery = Machinery(*map(functions.__getitem__, machinery))
    kernel.calls = [
        Call(functions[symbol], tuple([Place(*it) if type(it) is tuple else it for it in arguments]), dict(checks))
        for symbol, arguments, checks in calls
    ]
    return kernel
