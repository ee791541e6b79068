"""`install`: the stand-in under onnxruntime's name, in this process and in those that it starts."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Unpack

from mindrt.compat.onnxruntime import capi
from mindrt.compat.onnxruntime.loading import set_options
from mindrt.compat.onnxruntime.tool_support import real_folder, remember_native_module
from mindrt.errors import InputError
from mindrt.options import OptionKeywords, Options

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

OPTIONS_VARIABLE = "MINDRT_ONNXRUNTIME"
"""`startup/sitecustomize.py` reads it."""


def install(*, inherit: bool = False, **options: Unpack[OptionKeywords]) -> None:
    """Make `import onnxruntime` give the stand-in. Call it before the libraries that import it.

    The options are those of `mindrt.load`. Every later session takes them, over what its own options say.
    With `inherit`, all of this also holds in the Python processes that this one starts.
    """
    variables = inherited_variables(options) if inherit else {}
    set_options(options)
    os.environ.update(variables)
    stand_in = sys.modules[__name__.rpartition(".")[0]]
    if sys.modules.get("onnxruntime") not in (None, stand_in):
        warnings.warn(
            "onnxruntime was imported before install(), and modules that hold it already will go on using it.",
            stacklevel=2,
        )
        remember_native_module()
    sys.modules.update(
        {
            "onnxruntime": stand_in,
            "onnxruntime.capi": capi,
            "onnxruntime.capi._pybind_state": capi._pybind_state,
            "onnxruntime.capi.onnxruntime_inference_collection": capi.onnxruntime_inference_collection,
            "onnxruntime.capi.onnxruntime_pybind11_state": capi.onnxruntime_pybind11_state,
        }
    )
    # Whatever is not in `sys.modules` by now, the tools above all, comes from the real package if there is one.
    if (folder := real_folder()) and folder not in stand_in.__path__:
        stand_in.__path__.insert(0, folder)
        capi.__path__.insert(0, os.path.join(folder, "capi"))
    if METADATA not in sys.meta_path:
        sys.meta_path.append(METADATA)


def inherited_variables(options: OptionKeywords) -> dict[str, str]:
    """The changes to its environment with which a Python process starts as if it had called `install`."""
    if Options.from_keywords(**options).plugins:
        raise InputError("another process cannot inherit plugins. Install them as packages, or call install() in it.")
    if cache := options.get("cache"):
        options = options | {"cache": os.path.abspath(os.path.expanduser(os.fsdecode(cache)))}
    try:
        text = json.dumps(options)
    except TypeError as error:
        raise InputError(f"another process cannot inherit these options: {error}.") from None
    startup = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", startup)]
    return {OPTIONS_VARIABLE: text, "PYTHONPATH": os.pathsep.join([startup, *others])}


class _MetadataFinder:
    """For `sys.meta_path`, where `importlib.metadata` looks too. It finds no modules."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        return None

    def find_distributions(self, context: DistributionFinder.Context) -> Iterator[Distribution]:
        from mindrt.compat.onnxruntime.distribution import find_distributions

        return find_distributions(context)


METADATA = _MetadataFinder()
