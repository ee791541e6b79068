"""Builds a model's main graph, with a symbol for each size that its inputs leave open, and its signature."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import asdict

from mindrt.errors import UnsupportedError
from mindrt.frontends.onnx.importer import Importer, Scope
from mindrt.frontends.onnx.library import Library
from mindrt.frontends.onnx.survey import survey
from mindrt.frontends.onnx.syntax import OnnxGraph, OnnxModel
from mindrt.hooks.records import ImportContext
from mindrt.ir import Builder, Dim, Graph, Symbol, Value, ValueType, prune
from mindrt.ir.signature import Signature, TensorType


def build_graph(model: OnnxModel, context: ImportContext) -> tuple[Graph, Signature]:
    library, graph = Library(model.functions, context.operators), model.graph
    importer = Importer(library, survey(model, library))
    declared = dict(zip(graph.inputs, graph.declared_inputs, strict=True))
    optional = {name: declared[name] for name in graph.inputs if name in graph.initializers}
    inputs = {name: type for name, type in declared.items() if name not in optional}
    inputs |= {name: type for name, type in optional.items() if name in context.overridden}
    symbols: dict[str, Symbol] = {}
    with Builder(context.folder) as builder:
        values = {name: builder.input(_input_type(name, type, symbols), name) for name, type in inputs.items()}
        results = importer.run(graph, values, Scope(model.opsets))
        outputs = {name: _tensor(name, result) for name, result in zip(graph.outputs, results, strict=True)}
        built = prune(builder.finish(outputs.values()))
    pairs = zip(graph.outputs, graph.declared_outputs, strict=True)
    types = {name: _output_type(outputs[name], type, symbols.values()) for name, type in pairs}
    description = asdict(model.description)
    metadata = description.pop("custom_metadata_map")
    operators = dict(Counter(_operators(graph)))
    return built, Signature(inputs, types, optional, metadata, operators, description, model.written_shapes)


def _operators(graph: OnnxGraph) -> Iterator[str]:
    for node in graph.nodes:
        yield node.operator
        for body in node.bodies:
            yield from _operators(body)


def _tensor(name: str, result: object) -> Value:
    if not isinstance(result, Value):
        raise UnsupportedError(f"the output {name!r} is {result!r}, but a model's outputs must be tensors.")
    return result


def _input_type(name: str, declared: TensorType, symbols: dict[str, Symbol]) -> ValueType | None:
    if declared.dtype is None or declared.shape is None:
        return None
    shape: list[Dim] = []
    for axis, size in enumerate(declared.shape):
        if isinstance(size, str):
            shape.append(symbols.setdefault(size, Symbol(size, f"input {name!r}")))
        else:
            shape.append(Symbol(f"{name}.shape[{axis}]", f"input {name!r}") if size is None else size)
    return ValueType(declared.dtype, tuple(shape))


def _output_type(value: Value, declared: TensorType, named: Collection[Symbol]) -> TensorType:
    """What was inferred. Of the declared type only the names of sizes are used, since the numbers are often wrong."""
    if value.known_type is None:
        return declared
    hints = declared.shape if declared.shape and len(declared.shape) == value.rank else (None,) * value.rank
    shape: list[int | str | None] = []
    for size, hint in zip(value.shape, hints, strict=True):
        if isinstance(size, Symbol) and size in named:
            shape.append(size.name)
        else:
            shape.append(size if isinstance(size, int) else hint if isinstance(hint, str) else None)
    return TensorType(value.dtype, tuple(shape))
