"""mindrt's CPU backend. This is its entry point, which imports the kernels only when the device is opened."""

from __future__ import annotations

from mindrt import backend
from mindrt.backend import DeviceContext, DeviceFactory, InputError, Options, hookimpl

INTERFACE_VERSION = 1
_SWITCHES = ("native", "winograd")


def _open(options: Options) -> DeviceContext:
    from mindrt_cpu.cpu_device import CpuDevice

    for name in _SWITCHES:
        if (setting := options.device_options.get(name, True)) not in (True, False):
            raise InputError(f"the device option {name!r} must be True or False, not {setting!r}.")
    return CpuDevice(options)


@hookimpl
def mindrt_devices() -> list[DeviceFactory]:
    description = "this machine's processor, through generated native code and NumPy"
    return [DeviceFactory("cpu", _open, description, host_priority=100, option_names=(*_SWITCHES, "tiles"))]


@hookimpl
def mindrt_passes_before_selection() -> list[backend.Pass]:
    """After normalisations have been recognised, and before the last simplification."""
    from mindrt_cpu.group_norm import normalise_groups_by_channel

    return [backend.Pass("normalise groups by channel", normalise_groups_by_channel, priority=25)]
