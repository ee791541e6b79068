"""Finds what defines a node: a plugin's operator, one of the model's functions, a converter, or ONNX's own function."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from onnx import FunctionProto, TypeProto, defs, helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_node_outputs

import mindrt.frontends.onnx.converters  # noqa: F401 (registers them)
from mindrt.errors import ModelError, OperandError
from mindrt.frontends.onnx.element_types import DTYPES
from mindrt.frontends.onnx.external import ExternalData
from mindrt.frontends.onnx.limits import NEWEST_OPSET
from mindrt.frontends.onnx.parser import Parser
from mindrt.frontends.onnx.registry import BUILT_IN, DEFAULT, Converter, Registry
from mindrt.frontends.onnx.syntax import OnnxFunction, OnnxNode, Opsets
from mindrt.frontends.onnx.tensors import TensorReader
from mindrt.hooks.records import CustomOperator
from mindrt.ir import Value, printable, static
from mindrt.ir.scope import current

_CODES = {dtype: code for code, dtype in DTYPES.items()}


class _Schema(Protocol):
    """What is used of `onnx.defs.OpSchema`, whose stubs leave the functions out."""

    since_version: int
    attributes: Mapping[str, defs.OpSchema.Attribute]
    function_opset_versions: Sequence[int]
    context_dependent_function_opset_versions: Sequence[int]

    def get_function_with_opset_version(self, opset: int, /) -> bytes: ...

    def get_context_dependent_function_with_opset_version(
        self, opset: int, node: bytes, input_types: Sequence[bytes], /
    ) -> bytes: ...


@dataclass(frozen=True)
class StandardFunction:
    """An operator whose schema says how to make it from others."""

    schema: _Schema

    def specialise(self, node: OnnxNode, inputs: Sequence[object], attributes: Mapping[str, object]) -> OnnxFunction:
        """The body for one node. It may depend on the node's attributes and on its inputs' types."""
        function = self._message(node, inputs, attributes)
        if not function.output:
            # Some bodies can be written only for sizes that are numbers.
            for value in inputs:
                for size in value.shape if isinstance(value, Value) else ():
                    static(size)
            raise ModelError(f"{current().place}: its definition does not allow these inputs and attributes.")
        # A body leaves the outputs that the node omits undefined.
        function.output[:] = [
            inner if outer else "" for inner, outer in zip(function.output, node.outputs, strict=False)
        ]
        declared = self.schema.attributes.values()
        function.attribute_proto.extend(each.default_value for each in declared if each.default_value.type)
        return Parser(TensorReader(ExternalData())).function(function)

    def _message(self, node: OnnxNode, inputs: Sequence[object], attributes: Mapping[str, object]) -> FunctionProto:
        schema, message = self.schema, helper.make_node(node.kind, node.inputs, node.outputs)
        message.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        types = list(map(_type_message, inputs))
        try:
            # The code that writes a body takes for granted what inference checks.
            opsets = [helper.make_opsetid(DEFAULT, schema.since_version)]
            named = dict(zip(node.inputs, types, strict=True))
            infer_node_outputs(cast("defs.OpSchema", schema), message, named, opset_imports=opsets)
            if schema.function_opset_versions:
                body = schema.get_function_with_opset_version(max(schema.function_opset_versions))
            else:
                body = schema.get_context_dependent_function_with_opset_version(
                    max(schema.context_dependent_function_opset_versions),
                    message.SerializeToString(),
                    [each.SerializeToString() for each in types],
                )
        except (InferenceError, RuntimeError, ValidationError) as error:
            raise OperandError(f"{current().place}: {printable(str(error).splitlines()[0])}") from error
        return FunctionProto.FromString(body)


def _type_message(value: object) -> TypeProto:
    if not isinstance(value, Value):
        return TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(_CODES[value.dtype], shape)


Definition = Converter | OnnxFunction | StandardFunction


class Library:
    """The operators that one model can use."""

    def __init__(
        self, functions: Mapping[tuple[str, str, str], OnnxFunction], custom: Iterable[CustomOperator] = ()
    ) -> None:
        self._functions = functions
        self._custom = Registry(map(_converter_of, custom))

    def find(self, node: OnnxNode, opsets: Opsets) -> Definition | None:
        opset = opsets.get(node.domain, 1)
        return (
            self._custom.find(node.domain, node.kind, opset)
            or self._functions.get((node.domain, node.kind, node.overload))
            or built_in(node.domain, node.kind, opset)
        )


def _converter_of(custom: CustomOperator) -> Converter:
    """A plugin's function gets the inputs and attributes as they are, whatever its annotations say."""
    return Converter(custom.domain, custom.name, lambda *x, **attributes: custom.build(*x, **attributes), custom.since)


def built_in(domain: str, name: str, opset: int) -> Converter | StandardFunction | None:
    converter = BUILT_IN.find(domain, name, opset)
    if domain != DEFAULT or (converter and opset <= NEWEST_OPSET):
        return converter
    if not (name.isascii() and name.isalnum() and 0 < opset <= defs.onnx_opset_version() and defs.has(name, opset)):
        return None
    schema = cast("_Schema", defs.get_schema(name, opset))
    # Under an opset that is newer than the converters, they still serve the operators that have not changed.
    if converter and schema.since_version <= NEWEST_OPSET:
        return converter
    has_body = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    return StandardFunction(schema) if has_body else None
