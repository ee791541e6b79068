"""Opens devices by name, and says why one cannot be opened."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mindrt.device.context import DeviceContext, DeviceFactory
from mindrt.errors import DeviceError, InputError, MindrtError
from mindrt.hooks.registry import Registry
from mindrt.options import Options

_PACKAGES = {"cpu": "mindrt-cpu", "cuda": "mindrt-torch-cuda", "torch-cpu": "mindrt-torch-cuda"}
"""Only for the advice in errors."""


@dataclass(frozen=True)
class DeviceStatus:
    """One line of `mindrt.devices()`."""

    name: str
    description: str = ""
    reason: str | None = None
    """Why it cannot be used."""

    @property
    def usable(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.description or 'usable'}" if self.usable else f"{self.name}: unusable, {self.reason}"
        )


def open_device(registry: Registry, options: Options) -> DeviceContext:
    name, colon, index = options.device.partition(":")
    factory = registry.devices.get(name)
    if factory is None:
        raise DeviceError(_explain_absence(registry, name))
    if colon and not (factory.indexed and index.isascii() and index.isdigit()):
        form = f"'{name}' or '{name}:0', '{name}:1' and so on" if factory.indexed else repr(name)
        raise DeviceError(f"there is no device {options.device!r}. Write {form}.")
    for key in options.device_options:
        if key not in factory.option_names:
            known = f"Its options are {', '.join(factory.option_names)}" if factory.option_names else "It takes none"
            raise InputError(f"the device {name!r} has no option {key!r}. {known}.")
    try:
        return factory.create(options)
    except MindrtError:
        raise
    except Exception as error:
        raise DeviceError(
            f"opening the device {options.device!r} failed with {type(error).__name__}: {error}"
        ) from error


def open_host(registry: Registry, device: DeviceContext) -> DeviceContext | None:
    """The device that folds constants and runs declined nodes: the best usable one that declares itself a host."""
    hosts = [factory for factory in registry.devices.values() if factory.host_priority is not None]
    for factory in sorted(hosts, key=lambda factory: -(factory.host_priority or 0)):
        if factory.name == device.name:
            return device
        try:
            device.host_device = open_device(
                registry, replace(device.options, device=factory.name, device_options={}, precision=None)
            )
        except DeviceError:
            continue
        return device.host_device
    return None


def list_devices(registry: Registry) -> list[DeviceStatus]:
    statuses = [_status(registry, factory) for factory in registry.devices.values()]
    return statuses + [DeviceStatus(name, "a plugin that did not load", why) for name, why in registry.broken.items()]


def _status(registry: Registry, factory: DeviceFactory) -> DeviceStatus:
    try:
        open_device(registry, Options(device=factory.name))
    except MindrtError as error:
        return DeviceStatus(factory.name, factory.description, str(error))
    return DeviceStatus(factory.name, factory.description)


def _explain_absence(registry: Registry, name: str) -> str:
    known = ", ".join(map(repr, registry.devices))
    sentences = [
        f"the device {name!r} is not installed: install the package {_PACKAGES[name]}."
        if name in _PACKAGES
        else f"there is no device {name!r}: install the package that provides it.",
        f"The installed devices are {known}." if known else "No backend is installed at all; mindrt-cpu runs anywhere.",
        *(f"The plugin {plugin!r} did not load: {why}." for plugin, why in registry.broken.items()),
    ]
    return " ".join(sentences)
