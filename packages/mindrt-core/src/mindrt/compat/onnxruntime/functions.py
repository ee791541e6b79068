"""onnxruntime's free functions, but for those about providers."""

from typing import NoReturn

from mindrt.errors import UnsupportedError

VERSION = "1.32.0"
"""The release of onnxruntime whose API this follows. Libraries read it to decide what they may call."""


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"mindrt, standing in for onnxruntime {VERSION}"


def get_ep_devices() -> list[NoReturn]:
    """Libraries look among these for a provider that they have registered, and there can be none."""
    return []


def register_execution_provider_library(registration_name: str, library_path: str) -> None:
    raise UnsupportedError("mindrt cannot load onnxruntime's providers. Its own devices come as plugins.")


def set_seed(seed: int) -> None:
    raise UnsupportedError("set_seed is not supported: give the model's random operators a 'seed' attribute.")


def _nothing_to_do(*arguments: object, **keywords: object) -> None:
    """mindrt has no telemetry and no log, all sessions share one pool already, and Torch loads the CUDA libraries."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_do
set_default_logger_severity = set_default_logger_verbosity = set_global_thread_pool_sizes = _nothing_to_do
