"""Builds a model's main graph, with a symbol for each size that its inputs leave open, and its signature."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import asdict

from mindrt.frontends.onnx.containers import for_caller, from_caller
from mindrt.frontends.onnx.importer import Importer, Scope
from mindrt.frontends.onnx.library import Library
from mindrt.frontends.onnx.padded_sizes import GivenSizes, like_the_mask
from mindrt.frontends.onnx.survey import survey
from mindrt.frontends.onnx.syntax import OnnxGraph, OnnxModel
from mindrt.hooks.records import ImportContext
from mindrt.ir import Builder, Dim, Graph, Origin, Symbol, Value, ValueType, at, dtypes, prune
from mindrt.ir.signature import ContainerType, Signature, TensorType, is_optional


def build_graph(model: OnnxModel, context: ImportContext) -> tuple[Graph, Signature]:
    graph, signature = _build(model, context, {})
    # Padding can only be followed through sizes that are known to be the mask's.
    sizes = like_the_mask(graph, context.options.skip_padding)
    return _build(model, context, sizes) if sizes else (graph, signature)


def _build(model: OnnxModel, context: ImportContext, sizes: GivenSizes) -> tuple[Graph, Signature]:
    library, graph = Library(model.functions, context.operators), model.graph
    has_containers = survey(model, library) or any(isinstance(type, ContainerType) for type in graph.declared_inputs)
    boxes_sequences = any(map(_has_sequence, (*graph.declared_inputs, *graph.declared_outputs)))
    importer = Importer(library, has_containers, boxes_sequences)
    declared = dict(zip(graph.inputs, graph.declared_inputs, strict=True))
    optional = {name: declared[name] for name in graph.inputs if name in graph.initializers}
    inputs = {name: type for name, type in declared.items() if name not in optional}
    inputs |= {name: type for name, type in optional.items() if name in context.overridden}
    symbols: dict[str, Symbol] = {}
    with Builder(context.folder) as builder:
        given, outputs = {}, {}
        for name, type in inputs.items():
            value = builder.input(_input_type(name, type, symbols, sizes), name)
            with at(Origin(f"input {name!r}")):
                given[name] = from_caller(value, type)
        for name, result in zip(graph.outputs, importer.run(graph, given, Scope(model.opsets)), strict=True):
            with at(Origin(f"output {name!r}")):
                outputs[name] = for_caller(result)
        built = prune(builder.finish(value for value, _ in outputs.values()))
    pairs = zip(graph.outputs, graph.declared_outputs, strict=True)
    types = {name: _output_type(*outputs[name], type, symbols.values()) for name, type in pairs}
    description = asdict(model.description)
    metadata = description.pop("custom_metadata_map")
    operators = dict(Counter(_operators(graph)))
    return built, Signature(inputs, types, optional, metadata, operators, description, model.written_shapes)


def _operators(graph: OnnxGraph) -> Iterator[str]:
    for node in graph.nodes:
        yield node.operator
        for body in node.bodies:
            yield from _operators(body)


def _has_sequence(type: TensorType) -> bool:
    return isinstance(type, ContainerType) and (type.kind == "sequence" or _has_sequence(type.content))


def _input_type(name: str, declared: TensorType, symbols: dict[str, Symbol], sizes: GivenSizes) -> ValueType | None:
    if isinstance(declared, ContainerType):
        return ValueType(dtypes.BOX, ())
    if declared.dtype is None or declared.shape is None:
        return None
    shape: list[Dim] = []
    for axis, size in enumerate(declared.shape):
        if (name, axis) in sizes:
            shape.append(sizes[name, axis])
        elif isinstance(size, str):
            shape.append(symbols.setdefault(size, Symbol(size, f"input {name!r}")))
        else:
            shape.append(Symbol(f"{name}.shape[{axis}]", f"input {name!r}") if size is None else size)
    return ValueType(declared.dtype, tuple(shape))


def _output_type(value: Value, inferred: TensorType, declared: TensorType, named: Collection[Symbol]) -> TensorType:
    """What was inferred. Of the declared type only the names of sizes are used, since the numbers are often wrong."""
    if isinstance(inferred, ContainerType):
        return declared if isinstance(declared, ContainerType) and declared.kind == inferred.kind else inferred
    if value.known_type is None or is_optional(declared):
        return declared
    hints = declared.shape if declared.shape and len(declared.shape) == value.rank else (None,) * value.rank
    shape: list[int | str | None] = []
    for size, hint in zip(value.shape, hints, strict=True):
        if isinstance(size, Symbol) and size in named:
            shape.append(size.name)
        else:
            shape.append(size if isinstance(size, int) else hint if isinstance(hint, str) else None)
    return TensorType(value.dtype, tuple(shape))
