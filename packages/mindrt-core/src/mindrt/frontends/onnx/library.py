"""Finds what defines a node: a plugin's operator, one of the model's functions, a converter, or ONNX's own function."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import defs, helper

import mindrt.frontends.onnx.converters  # noqa: F401 (registers them)
from mindrt.errors import ModelError
from mindrt.frontends.onnx.element_types import DTYPES
from mindrt.frontends.onnx.external import ExternalFiles
from mindrt.frontends.onnx.limits import NEWEST_OPSET
from mindrt.frontends.onnx.parser import Parser
from mindrt.frontends.onnx.registry import BUILT_IN, DEFAULT, Converter, Registry
from mindrt.frontends.onnx.syntax import OnnxFunction, OnnxNode, Opsets
from mindrt.frontends.onnx.tensors import TensorReader
from mindrt.hooks.records import CustomOperator
from mindrt.ir import Value

_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class StandardFunction:
    """An operator whose schema says how to make it from others."""

    schema: defs.OpSchema

    def specialise(self, node: OnnxNode, inputs: Sequence[object], attributes: Mapping[str, object]) -> OnnxFunction:
        """The body for one node. It may depend on the node's attributes and on its inputs' types."""
        schema = self.schema
        if schema.has_function:
            body = schema.get_function_with_opset_version(max(schema.function_opset_versions))
        else:
            message = helper.make_node(node.kind, node.inputs, node.outputs)
            message.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
            body = schema.get_context_dependent_function_with_opset_version(
                max(schema.context_dependent_function_opset_versions),
                message.SerializeToString(),
                [_type_message(value).SerializeToString() for value in inputs],
            )
        function = onnx.FunctionProto.FromString(body)
        if not function.output:
            raise ModelError(f"{node.operator} {node} has inputs or attributes that its definition does not allow.")
        function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.type)
        return Parser(TensorReader(ExternalFiles())).function(function)


def _type_message(value: object) -> onnx.TypeProto:
    if not isinstance(value, Value):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(_CODES[value.dtype], shape)


Definition = Converter | OnnxFunction | StandardFunction


class Library:
    """The operators that one model can use."""

    def __init__(
        self, functions: Mapping[tuple[str, str, str], OnnxFunction], custom: Iterable[CustomOperator] = ()
    ) -> None:
        self._functions = functions
        self._custom = Registry(Converter(each.domain, each.name, each.build, each.since) for each in custom)

    def find(self, node: OnnxNode, opsets: Opsets) -> Definition | None:
        opset = opsets.get(node.domain, 1)
        return (
            self._custom.find(node.domain, node.kind, opset)
            or self._functions.get((node.domain, node.kind, node.overload))
            or built_in(node.domain, node.kind, opset)
        )


def built_in(domain: str, name: str, opset: int) -> Converter | StandardFunction | None:
    converter = BUILT_IN.find(domain, name, opset)
    if domain != DEFAULT or (converter and opset <= NEWEST_OPSET):
        return converter
    if not (name.isascii() and name.isalnum() and 0 < opset <= defs.onnx_opset_version() and defs.has(name, opset)):
        return None
    schema = defs.get_schema(name, opset)
    # Under an opset that is newer than the converters, they still serve the operators that have not changed.
    if converter and schema.since_version <= NEWEST_OPSET:
        return converter
    return StandardFunction(schema) if schema.has_function or schema.has_context_dependent_function else None
