"""The numeric operators of `ai.onnx.ml`. Where their specification is silent, they do what onnxruntime does."""

from mindrt.frontends.onnx.converters.classical import features, linear, support_vectors, trees  # noqa: F401
