"""What a compiled program depends on, as digests: the model's content, the options, the plugins and mindrt itself."""

from __future__ import annotations

import os
import sys
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mindrt.errors import UnsupportedError
from mindrt.frontends import hub
from mindrt.hooks.registry import installed
from mindrt.hooks.setup import Setup
from mindrt.program.digests import Digesting, digest_bytes, digest_file, digest_source, digest_text
from mindrt.program.saving import archiver_of

_COMPILING_HOOKS = (
    "mindrt_devices", "mindrt_front_ends", "mindrt_operators", "mindrt_passes_before_selection",
    "mindrt_passes_after_selection", "mindrt_actors",
)  # fmt: skip
_stamp = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


class Content(NamedTuple):
    """A model as it was when `load` was called."""

    source: object
    """What a front end can be given for it later, whatever the caller has changed meanwhile."""
    digest: str
    path: Path | None = None

    @staticmethod
    def of(source: object, begun: Digesting | None = None) -> Content:
        """Raises `UnsupportedError` for a source that has no bytes to go by."""
        if isinstance(source, str | os.PathLike):
            name = os.fsdecode(source)
            on_hub = name.startswith(hub.SCHEME)
            path = hub.download(name) if on_hub else Path(name).absolute()
            if (digest := _digest_if_readable(path, begun)) is None:
                raise UnsupportedError(f"{name[:1000]!r} is no file that can be read.")
            return Content(name if on_hub else path, digest, path)
        # Whoever holds a ModelProto has imported onnx.
        if (onnx := sys.modules.get("onnx")) and isinstance(source, onnx.ModelProto):
            source = _serialised(source)
        if isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
            return Content(data, digest_bytes(data))
        raise UnsupportedError(f"a {type(source).__name__} has no bytes by which to know it again. Save it to a file.")

    def is_current(self) -> bool:
        return self.path is None or _digest_if_readable(self.path) == self.digest

    def digest_external(self, location: str) -> str | None:
        """Of a file that the model names, or None if it is not there."""
        return _digest_if_readable(self._beside(location)) if self.path else None

    def is_unchanged(self, location: str, before: os.stat_result) -> bool:
        """Whether nothing has written to a file of external data since it had the status `before`."""
        try:
            return _stamp(self._beside(location).stat()) == _stamp(before)
        except OSError:
            return False

    def _beside(self, location: str) -> Path:
        assert self.path
        return Path(os.path.normpath(self.path.parent.resolve() / location))


@cache
def digest_software() -> str:
    """By source and not by version number, so that an install from a clone never meets the output of an older one."""
    modules = [sys.modules["mindrt"], *map(_module_of, installed()[0])]
    return digest_text(*map(digest_source, filter(None, modules)))


def digest_settings(setup: Setup) -> str:
    """Of all in a Model's setup that changes its program, but for its own device's target."""
    options = setup.options
    others = [(name, archiver_of(it).target) for name, it in setup.devices.items() if it is not setup.device]
    own_plugins = [_identify(it) for it in options.plugins if any(hasattr(it, hook) for hook in _COMPILING_HOOKS)]
    settings = (options.device, options.precision, setup.fuses, options.strategy, options.fallback, options.trusted)
    return digest_text(settings, options.skip_padding, sorted(options.device_options.items()), others, own_plugins)


def _identify(plugin: object) -> object:
    """A module is known by its source. An object may hold anything, so it has to say what it is."""
    if isinstance(plugin, ModuleType) and getattr(plugin, "__file__", None):
        return digest_source(plugin), getattr(plugin, "cache_key", None)
    if not isinstance(key := getattr(plugin, "cache_key", None), str):
        raise UnsupportedError(f"the plugin {plugin!r} takes part in compiling, and has no `cache_key` string.")
    module = _module_of(plugin)
    return type(plugin).__qualname__, module and digest_source(module), key


def _module_of(plugin: object) -> ModuleType | None:
    """The top-level module or package that a plugin comes from."""
    name = plugin.__name__ if isinstance(plugin, ModuleType) else plugin.__module__
    return sys.modules.get(name.partition(".")[0])


def _digest_if_readable(path: Path, begun: Digesting | None = None) -> str | None:
    try:
        return (begun or digest_file(path)).result() if path.is_file() else None
    except (OSError, ValueError):
        return None


def _serialised(message: Any) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return bytes(message.SerializeToString(deterministic=True))
    except (EncodeError, ValueError) as error:
        raise UnsupportedError("the ModelProto is too large to serialise. Save it to a file.") from error
