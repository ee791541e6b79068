"""A tensor-graph runtime for ONNX and PyTorch models whose shapes and types change from call to call."""

from importlib import import_module as _import_module

from mindrt import observers, ops
from mindrt.errors import (
    DeadlineExceeded,
    DeviceError,
    InputError,
    MindrtError,
    ModelError,
    OutOfMemoryError,
    OverloadedError,
    RunError,
    UnsupportedError,
)
from mindrt.frontends.python.functions import jit, tensor
from mindrt.ir.signature import TensorType
from mindrt.model import Model, devices, load
from mindrt.serving.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "DeadlineExceeded",
    "DeviceError",
    "InputError",
    "MindrtError",
    "Model",
    "ModelError",
    "OutOfMemoryError",
    "OverloadedError",
    "RunError",
    "Tensor",
    "TensorType",
    "UnsupportedError",
    "devices",
    "jit",
    "load",
    "observers",
    "ops",
    "tensor",
]


def __getattr__(name: str) -> object:
    """The public modules that few programs need are imported on first use."""
    if name in ("backend", "compat", "testing"):
        return _import_module(f"mindrt.{name}")
    raise AttributeError(f"module 'mindrt' has no attribute {name!r}")
