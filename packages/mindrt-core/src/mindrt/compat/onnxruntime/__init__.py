"""onnxruntime's Python API, on mindrt. Import this in its place, or call `install()`."""

import sys
import warnings
from typing import Unpack

from mindrt.compat.onnxruntime import capi
from mindrt.compat.onnxruntime.binding import IOBinding
from mindrt.compat.onnxruntime.loading import set_options
from mindrt.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from mindrt.compat.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from mindrt.compat.onnxruntime.session import InferenceSession, ModelMetadata, NodeArg
from mindrt.compat.onnxruntime.values import OrtValue
from mindrt.errors import UnsupportedError
from mindrt.options import OptionKeywords

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

__version__ = "1.32.0"
"""The release of onnxruntime whose API this follows. Libraries read it to decide what they may call."""


def install(**options: Unpack[OptionKeywords]) -> None:
    """Make `import onnxruntime` give this module, in this process. Call it before the libraries that import it.

    The options are those of `mindrt.load`. Every later session takes them, over what its own options say.
    """
    set_options(options)
    this = sys.modules[__name__]
    if sys.modules.get("onnxruntime") not in (None, this):
        warnings.warn(
            "onnxruntime was imported before install(), and modules that hold it already will go on using it.",
            stacklevel=2,
        )
    sys.modules.update(
        {
            "onnxruntime": this,
            "onnxruntime.capi": capi,
            "onnxruntime.capi._pybind_state": capi._pybind_state,
            "onnxruntime.capi.onnxruntime_inference_collection": capi.onnxruntime_inference_collection,
            "onnxruntime.capi.onnxruntime_pybind11_state": capi.onnxruntime_pybind11_state,
        }
    )


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"mindrt, standing in for onnxruntime {__version__}"


def set_seed(seed: int) -> None:
    raise UnsupportedError("set_seed is not supported: give the model's random operators a 'seed' attribute.")


def _nothing_to_do(*arguments: object, **keywords: object) -> None:
    """mindrt has no telemetry and no log, and Torch loads the CUDA libraries."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_do
set_default_logger_severity = set_default_logger_verbosity = _nothing_to_do
