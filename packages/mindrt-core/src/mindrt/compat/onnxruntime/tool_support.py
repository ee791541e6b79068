"""What the tools of an installed onnxruntime, such as its quantiser, need from that installation."""

import os
import sys
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from types import ModuleType

_HELPERS = ("quantize_", "pack_", "get_shape_inference_function")
"""How the names of the native functions that only tools call begin. None of those runs a model."""
_NATIVE = "onnxruntime_pybind11_state"


def real_folder() -> str | None:
    found = PathFinder.find_spec("onnxruntime")
    return os.path.dirname(found.origin) if found and found.origin else None


def native_helper(name: str) -> object:
    if name.startswith(_HELPERS) and (native := _native_module()):
        return getattr(native, name)
    raise AttributeError(f"mindrt's stand-in for onnxruntime has no {name!r}.")


def remember_native_module() -> None:
    """It can be loaded only once in a process, so one that was imported before `install()` is kept."""
    module = sys.modules.get(f"onnxruntime.capi.{_NATIVE}")
    if module and module.__name__.startswith("onnxruntime."):
        sys.modules[f"onnxruntime.{_NATIVE}"] = module


@cache
def _native_module() -> ModuleType | None:
    name = f"onnxruntime.{_NATIVE}"
    if name in sys.modules:
        return sys.modules[name]
    folder = real_folder()
    if not (folder and (found := PathFinder.find_spec(name, [os.path.join(folder, "capi")])) and found.loader):
        return None
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the program's own call to turn it off came to the stand-in
    module = module_from_spec(found)
    found.loader.exec_module(module)
    return module
