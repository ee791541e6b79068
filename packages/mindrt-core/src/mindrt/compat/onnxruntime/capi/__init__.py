"""The inner modules of onnxruntime from which libraries import its errors and classes."""

from mindrt.compat.onnxruntime.capi import onnxruntime_pybind11_state

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]

_pybind_state = onnxruntime_inference_collection = onnxruntime_pybind11_state
