"""The options of a Model, checked once and then frozen."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Literal, TypedDict, Unpack, get_args

from mindrt.errors import InputError

CACHE_VARIABLE = "MINDRT_MODEL_CACHE"

Precision = Literal["float16", "bfloat16", "int8"]
Strategy = Literal["merged", "per-kernel"]


class OptionKeywords(TypedDict, total=False):
    """The fields of `Options`, as keyword arguments."""

    device: str
    threads: int | None
    precision: Precision | None
    fuse: bool
    strategy: Strategy
    fallback: bool
    memory_limit: int | None
    max_pending: int
    trusted: bool
    device_options: Mapping[str, object]
    plugins: Sequence[object]
    cache: str | os.PathLike[str] | None
    skip_padding: str | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a graph is compiled and run."""

    device: str = "cpu"
    threads: int | None = None
    """The most threads of the process's pool that one run uses. None means all."""
    precision: Precision | None = None
    """The dtype in which float32 products are computed, where the device has such kernels. None keeps the model's."""
    fuse: bool = True
    strategy: Strategy = "merged"
    fallback: bool = True
    """Whether nodes that the device declines may run on the host."""
    memory_limit: int | None = None
    """Bytes that all runs together may hold. Weights do not count."""
    max_pending: int = 256
    """Submitted runs that may be unfinished at once."""
    trusted: bool = False
    """Whether to open files that can hold pickles."""
    device_options: Mapping[str, object] = field(default_factory=dict)
    plugins: Sequence[object] = ()
    cache: str | os.PathLike[str] | None = None
    """For `load`: a folder in which to keep the compiled program, and from which to start. It holds machine code."""
    skip_padding: str | None = None
    """For `load`: the name of a mask among the inputs. Where it is 0, results are not wanted, and are zeros."""

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise InputError(f"device must be a name such as 'cpu', not {self.device!r}.")
        choices = {
            "precision": (None, *get_args(Precision)),
            "strategy": get_args(Strategy),
            **dict.fromkeys(("fuse", "fallback", "trusted"), (True, False)),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise InputError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {getattr(self, name)!r}.")
        for name, optional in (("threads", True), ("memory_limit", True), ("max_pending", False)):
            count = getattr(self, name)
            if not (count is None and optional) and not (isinstance(count, Integral) and int(count) > 0):
                raise InputError(f"{name} must be a positive integer, not {count!r}.")
        if not isinstance(self.device_options or {}, Mapping):
            raise InputError(f"device_options must be a dict, not {self.device_options!r}.")
        if not isinstance(self.plugins or (), Iterable):
            raise InputError(f"plugins must be a list of objects with hooks, not {self.plugins!r}.")
        if self.cache is not None and not (isinstance(self.cache, str | os.PathLike) and _is_path(self.cache)):
            raise InputError(f"cache must be the path of a folder, not {self.cache!r}.")
        if not isinstance(self.skip_padding, str | None):
            raise InputError(f"skip_padding must be the name of an input, not {self.skip_padding!r}.")
        object.__setattr__(self, "device_options", dict(self.device_options or {}))
        object.__setattr__(self, "plugins", tuple(self.plugins or ()))

    @property
    def cache_folder(self) -> str | os.PathLike[str] | None:
        """`cache`, or else the folder that the environment names."""
        return self.cache or os.environ.get(CACHE_VARIABLE) or None

    @classmethod
    def from_keywords(cls, **keywords: Unpack[OptionKeywords]) -> "Options":
        known = [option.name for option in fields(cls)]
        for name in keywords:
            if name not in known:
                raise InputError(f"there is no option {name!r}. The options are {', '.join(known)}.")
        return cls(**keywords)


def _is_path(path: str | os.PathLike[str]) -> bool:
    return bool(name := os.fsdecode(path)) and "\0" not in name
