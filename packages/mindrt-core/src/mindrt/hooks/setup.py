"""What both halves of one Model start from."""

from __future__ import annotations

from mindrt.device.context import DeviceContext
from mindrt.errors import UnsupportedError
from mindrt.hooks.devices import open_device, open_host
from mindrt.hooks.observer import Observer
from mindrt.hooks.registry import Registry
from mindrt.options import Options
from mindrt.program.route import Counters


class Setup:
    """A Model's options, its plugins, its open devices and its running totals."""

    def __init__(self, options: Options, target: str | None = None) -> None:
        """With a `target`, the device compiles for another processor, and nothing may run."""
        self.options = options
        self.registry = Registry(options.plugins)
        self.device = open_device(self.registry, options)
        if target is not None:
            self.device = _retargeted(self.device, target)
        self.host = open_host(self.registry, self.device)
        self.devices = {device.name: device for device in (self.device, self.host) if device}
        self.counters = Counters()
        self.fuses = options.fuse and not any(isinstance(it, Observer) and it.unfused for it in options.plugins)
        """Whether the ordinary build is fused. It is not if an observer of every run must see every node."""

    @property
    def compiles(self) -> int:
        return self.counters.graph_builds + sum(device.compiles for device in self.devices.values())


def _retargeted(device: DeviceContext, target: str) -> DeviceContext:
    if device.archiver is None:
        raise UnsupportedError(f"the device {device.name!r} cannot save its kernels, so it takes no target.")
    return device.archiver.retargeted(target)
