"""`TypeHelper`, with which libraries turn a `NodeArg`'s type into NumPy's or Torch's."""

from importlib import import_module

import numpy as np
import numpy.typing as npt

from mindrt.compat.onnxruntime.descriptions import NodeArg
from mindrt.compat.onnxruntime.element_types import code_of, dtype_named
from mindrt.compat.onnxruntime.session import InferenceSession
from mindrt.errors import InputError


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return code_of(dtype_named(ort_type))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _scalar_type(dtype_named(ort_type))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> object:
        return TypeHelper.numpy_type_to_torch_type(dtype_named(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: npt.DTypeLike) -> object:
        torch, name = import_module("torch"), np.dtype(numpy_type).name
        if not isinstance(found := getattr(torch, name, None), torch.dtype):
            raise InputError(f"Torch has no tensors of {name}.")
        return found

    @staticmethod
    def torch_type_to_numpy_type(torch_type: object) -> type:
        return _scalar_type(np.dtype(str(torch_type).removeprefix("torch.")))

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {name: TypeHelper.ort_type_to_onnx_type(type) for name, type in _types(ort_session).items()}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return {name: TypeHelper.ort_type_to_numpy_type(type) for name, type in _types(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, object]:
        return {name: TypeHelper.ort_type_to_torch_type(type) for name, type in _types(ort_session).items()}


def _scalar_type(dtype: np.dtype[np.generic]) -> type:
    return bool if dtype.kind == "b" else dtype.type


def _types(session: InferenceSession) -> dict[str, str]:
    return {argument.name: argument.type for argument in (*session.get_inputs(), *session.get_outputs())}


def _type_among(arguments: list[NodeArg], name: str) -> str:
    types = {argument.name: argument.type for argument in arguments}
    if name not in types:
        raise InputError(f"{name!r} is none of {list(types)}.")
    return types[name]
