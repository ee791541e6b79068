"""onnxruntime's Python API, on mindrt. Import this in its place, or call `install()`."""

from mindrt.compat.onnxruntime import capi as capi
from mindrt.compat.onnxruntime.binding import IOBinding
from mindrt.compat.onnxruntime.descriptions import ModelMetadata, NodeArg
from mindrt.compat.onnxruntime.functions import (
    VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_ep_devices,
    get_version_string,
    preload_dlls,
    register_execution_provider_library,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from mindrt.compat.onnxruntime.installing import install
from mindrt.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from mindrt.compat.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from mindrt.compat.onnxruntime.session import InferenceSession
from mindrt.compat.onnxruntime.values import OrtValue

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
    "get_ep_devices",
    "get_version_string",
    "install",
    "preload_dlls",
    "register_execution_provider_library",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

__version__ = VERSION
