"""The `com.microsoft` operators that onnxruntime's optimiser and quantiser leave in models."""

from mindrt.frontends.onnx.converters.microsoft import attention, fused, grouped, quantised, tables  # noqa: F401
