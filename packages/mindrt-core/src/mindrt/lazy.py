"""Lets a door name what it imports only on first use, so that a saved program starts without the compile half."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module


def on_first_use(door: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """The `__getattr__` of the module `door`. A name's home is a module, or `module:` for a member of that name."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {door!r} has no attribute {name!r}")
        module = import_module(homes[name].removesuffix(":"))
        found = getattr(module, name) if homes[name].endswith(":") else module
        setattr(sys.modules[door], name, found)
        return found

    return find
