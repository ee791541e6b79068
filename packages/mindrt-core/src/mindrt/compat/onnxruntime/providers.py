"""Execution providers, as names for mindrt's devices."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mindrt
from mindrt.errors import DeviceError, InputError, UnsupportedError
from mindrt.options import OptionKeywords

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
DEVICES = {CUDA: "cuda", CPU: "cpu"}

Providers = Sequence[str | tuple[str, Mapping[str, object]]]
ProviderOptions = Sequence[Mapping[str, object]]


def get_all_providers() -> list[str]:
    return list(DEVICES)


def get_available_providers() -> list[str]:
    usable = {device.name for device in mindrt.devices() if device.usable}
    return [provider for provider, device in DEVICES.items() if device in usable]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


@dataclass(frozen=True)
class Provider:
    name: str
    options: Mapping[str, str]

    def keywords(self) -> OptionKeywords:
        if self.name == CPU:
            return OptionKeywords(device=DEVICES[CPU])
        if self.options.get("user_compute_stream", "0") != "0":
            raise UnsupportedError("mindrt runs on streams of its own: leave out user_compute_stream.")
        limit = self.options.get("gpu_mem_limit")
        device = f"{DEVICES[self.name]}:{self.options['device_id']}"
        return OptionKeywords(device=device, memory_limit=int(limit) if limit else None)


def choose_provider(providers: Providers | None, options: ProviderOptions | None) -> Provider:
    """The first that is available. The CPU is chosen only if it is on the list, or there is no list."""
    wanted = _listed(providers, options) if providers else {CPU: {}}
    # Finding out whether CUDA is usable imports Torch, which a session on the CPU should not wait for.
    name = next((name for name in wanted if name == CPU or name in get_available_providers()), None)
    if name is None:
        raise DeviceError(
            f"none of the providers {list(wanted)} is available. mindrt has {get_available_providers()}, and "
            f"{CUDA} needs a GPU and the package mindrt-torch-cuda. To fall back on the CPU, add {CPU} to the list."
        )
    if skipped := list(wanted)[: list(wanted).index(name)]:
        warnings.warn(f"{', '.join(skipped)} is not available, so this session uses {name}.", stacklevel=4)
    defaults = {"device_id": "0"} if name == CUDA else {}
    return Provider(name, defaults | {str(key): str(value) for key, value in wanted[name].items()})


def _listed(providers: Providers, options: ProviderOptions | None) -> dict[str, Mapping[str, object]]:
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise InputError(f"providers must be a list such as [{CPU!r}], not {providers!r}.")
    if options is not None and len(options) != len(providers):
        raise InputError("providers and provider_options must be of the same length.")
    listed: dict[str, Mapping[str, object]] = {}
    for entry in providers if options is None else zip(providers, options, strict=True):
        match entry:
            case str(name):
                listed.setdefault(name, {})
            case (str(name), Mapping() as settings):
                listed.setdefault(name, settings)
            case _:
                raise InputError(f"a provider is a name, or a name with a dict of options, not {entry!r}.")
    return listed
