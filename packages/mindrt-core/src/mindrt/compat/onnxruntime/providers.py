"""Execution providers, as names for mindrt's devices."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import mindrt
from mindrt.compat.onnxruntime.loading import installed_device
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
    """The first that is available. Whoever asks for CUDA gets the CPU only if that is on the list too."""
    wanted = _listed(providers, options) if providers else {CPU: {}}
    if (device := installed_device()) is not None:
        kind, _, index = device.partition(":")
        return Provider(CUDA, {"device_id": index or "0"}) if kind == DEVICES[CUDA] else Provider(CPU, {})
    if CUDA not in wanted:
        wanted.setdefault(CPU, {})
    # Finding out whether CUDA is usable imports Torch, which a session on the CPU should not wait for.
    name = next((name for name in wanted if name == CPU or (name == CUDA and CUDA in get_available_providers())), None)
    if name is None:
        raise DeviceError(
            f"none of the providers {list(wanted)} is available. mindrt has {get_available_providers()}, and "
            f"{CUDA} needs a GPU and the package mindrt-torch-cuda. To fall back on the CPU, add {CPU} to the list."
        )
    if skipped := list(wanted)[: list(wanted).index(name)]:
        warnings.warn(f"{', '.join(skipped)} is not available, so this session uses {name}.", stacklevel=4)
    defaults = {"device_id": "0"} if name == CUDA else {}
    return Provider(name, defaults | {str(key): str(value) for key, value in wanted[name].items()})


def _listed(providers: object, options: object) -> dict[str, Mapping[str, object]]:
    """onnxruntime lets a lone name, a set, or one dict of options pass, and so programs have them."""
    if not isinstance(providers, Iterable):
        raise InputError(f"providers must be a list such as [{CPU!r}], not {providers!r}.")
    entries = [providers] if isinstance(providers, str) else list(providers)
    if isinstance(options, Mapping) and options:
        is_by_provider = all(isinstance(settings, Mapping) for settings in options.values())
        options = [options.get(str(name)) for name in entries] if is_by_provider else [options]
    if options:
        if not isinstance(options, Sequence) or len(options) > len(entries):
            raise InputError(f"provider_options must be a list with a dict for each provider, not {options!r}.")
        entries = list(zip_longest(entries, options))
    listed: dict[str, Mapping[str, object]] = {}
    for entry in entries:
        match entry:
            case str(name) | (str(name), None):
                listed.setdefault(name, {})
            case (str(name), Mapping() as settings):
                listed.setdefault(name, settings)
            case _:
                raise InputError(f"a provider is a name, or a name with a dict of options, not {entry!r}.")
    return listed


def forgiving(providers: Providers | None, options: ProviderOptions | None) -> Providers:
    """Given providers that it cannot make out, a new session of onnxruntime says so and runs on the CPU."""
    try:
        return list(_listed(providers, options).items()) if providers else []
    except InputError as error:
        warnings.warn(f"this session uses {CPU}, since {error}", stacklevel=3)
        return [CPU]
