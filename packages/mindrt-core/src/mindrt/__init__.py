"""A tensor-graph runtime for ONNX and PyTorch models whose shapes and types change from call to call."""

from typing import TYPE_CHECKING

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
from mindrt.ir.signature import ContainerType, TensorType
from mindrt.lazy import on_first_use as _on_first_use
from mindrt.model import Model, devices, load
from mindrt.serving.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "ContainerType",
    "DeadlineExceeded",
    "DeviceError",
    "InputError",
    "MindrtError",
    "Model",
    "ModelError",
    "OutOfMemoryError",
    "OverloadedError",
    "RunError",
    "State",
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

if TYPE_CHECKING:
    from mindrt import observers, ops
    from mindrt.frontends.python.functions import jit, tensor
    from mindrt.serving.state import State
else:
    __getattr__ = _on_first_use(
        __name__,
        {
            **{name: f"mindrt.{name}" for name in ("backend", "compat", "observers", "operators", "ops", "testing")},
            **dict.fromkeys(("jit", "tensor"), "mindrt.frontends.python.functions:"),
            "State": "mindrt.serving.state:",
        },
    )


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
