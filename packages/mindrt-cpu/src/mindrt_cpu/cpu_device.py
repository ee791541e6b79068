"""The device "cpu". It runs machine code by itself, and imports the generators only when asked for a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from mindrt.backend import Declined, DType, InputError, Kernel, Layout, Narrowing, Node, Options, Recording
from mindrt_cpu.availability import can_generate_code, wants_native
from mindrt_cpu.device import NumpyDevice
from mindrt_cpu.runtime.host import can_run, runnable_targets, with_tiles
from mindrt_cpu.runtime.kernels import record
from mindrt_cpu.runtime.target import TARGETS, Target

if TYPE_CHECKING:
    from mindrt.backend import FusionSupport, KernelArchiver


class CpuDevice(NumpyDevice):
    def __init__(self, options: Options, target: Target | None = None) -> None:
        """It compiles for this machine, or for the `target` of another."""
        super().__init__(options)
        tiles = options.device_options.get("tiles")
        if tiles not in (None, *TARGETS):
            raise InputError(
                f"the device option 'tiles' must be one of {', '.join(map(repr, TARGETS))}, not {tiles!r}."
            )
        self._tiles = tiles
        self.native_targets = ([target] if target else runnable_targets()) if wants_native(options) else None
        """What it would compile for, best first. None where NumPy's kernels were chosen."""

    @cached_property
    def generator(self) -> NumpyDevice:
        """The compile half: the device that answers all questions about nodes."""
        if self.native_targets is None or not can_generate_code():
            return NumpyDevice(self.options)
        from mindrt_cpu.native.device import NativeDevice

        return NativeDevice(self.options, with_tiles(self.native_targets[0], self._tiles))

    @property
    def compiles(self) -> int:  # type: ignore[override]  # core only reads it
        return self.generator.compiles if "generator" in vars(self) else 0

    @property
    def fusion(self) -> FusionSupport | None:
        return self.generator.fusion

    @cached_property
    def archiver(self) -> KernelArchiver:
        from mindrt_cpu.archive import CpuArchiver

        return CpuArchiver(self)

    def target(self, detailed: bool = False) -> str:
        return self.generator.target(detailed)

    def declines(self, node: Node) -> Declined | None:
        return self.generator.declines(node)

    def narrowing(self, node: Node, dtype: DType) -> Narrowing | Declined | None:
        return self.generator.narrowing(node, dtype)

    def layouts(self, node: Node, offered: Sequence[Layout]) -> tuple[Sequence[Layout], Sequence[Layout]] | None:
        return self.generator.layouts(node, offered)

    def kernel(self, node: Node) -> Kernel | Declined:
        return self.generator.kernel(node)

    def record(self, recording: Recording) -> Kernel | Declined:
        recorded = record(recording)
        if self.native_targets and can_run(self.native_targets[0]) and not isinstance(recorded, Declined):
            _ = recorded.tape  # Mapping the code is work for the load, and not for the first run.
        return recorded
