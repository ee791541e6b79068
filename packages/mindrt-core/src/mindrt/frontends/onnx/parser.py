"""Turns protobuf messages into the records of `syntax`, and refuses graphs that are not well formed."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TypeProto

from mindrt.errors import ModelError, UnsupportedError
from mindrt.frontends.onnx.element_types import DTYPES, dtype_of
from mindrt.frontends.onnx.limits import MOST_NESTING, MOST_NODES, TOO_DEEP
from mindrt.frontends.onnx.syntax import Description, OnnxFunction, OnnxGraph, OnnxModel, OnnxNode, Opsets, Reference
from mindrt.frontends.onnx.tensors import TensorReader, text
from mindrt.frontends.onnx.weights import Span, Stored
from mindrt.ir import Array
from mindrt.ir.signature import ContainerType, TensorType

_NO_NAME = frozenset({"", "?", "*", "-1", "None"})
"""What exporters call a size that has no name. Two such sizes need not be equal."""


class Parser:
    """Parses the messages of one model."""

    def __init__(self, tensors: TensorReader) -> None:
        self._tensors = tensors
        self._nodes = self._depth = 0
        self._attribute_readers: dict[int, Callable[[AttributeProto], object]] = {
            AttributeProto.FLOAT: lambda attribute: attribute.f,
            AttributeProto.INT: lambda attribute: attribute.i,
            AttributeProto.STRING: lambda attribute: text(attribute.s),
            AttributeProto.TENSOR: lambda attribute: tensors.dense(attribute.t),
            AttributeProto.SPARSE_TENSOR: lambda attribute: tensors.sparse(attribute.sparse_tensor),
            AttributeProto.GRAPH: lambda attribute: self._body(attribute.g),
            AttributeProto.TYPE_PROTO: lambda attribute: attribute.tp.WhichOneof("value") or "",
            AttributeProto.FLOATS: lambda attribute: tuple(attribute.floats),
            AttributeProto.INTS: lambda attribute: tuple(attribute.ints),
            AttributeProto.STRINGS: lambda attribute: tuple(map(text, attribute.strings)),
        }

    def model(self, model: ModelProto, weights: Mapping[int, Span]) -> OnnxModel:
        """`weights` has the data that was left in the file, by the index of its initializer."""
        if not model.graph.output:
            raise ModelError("there is no graph with outputs in it, so it is cut short or is not an ONNX model.")
        if not model.opset_import:
            raise ModelError("it does not say which opset it uses, so it is cut short or is not an ONNX model.")
        for side, declarations in (("input", model.graph.input), ("output", model.graph.output)):
            for declaration in declarations:
                _require_supported(declaration.type, f"the {side} {text(declaration.name)!r}")
        graph = self.graph(model.graph, weights)
        _require_closed(graph)
        functions = {
            (_domain(function.domain), text(function.name), text(function.overload)): self.function(function)
            for function in model.functions
        }
        texts = (model.producer_name, model.graph.name, model.graph.doc_string, model.domain, model.doc_string)
        producer, name, summary, domain, documentation = map(text, texts)
        metadata = {text(entry.key): text(entry.value) for entry in model.metadata_props}
        description = Description(producer, name, summary, domain, documentation, model.model_version, metadata)
        shapes = {text(each.name): _written_shape(each.type) for each in (*model.graph.output, *model.graph.input)}
        return OnnxModel(graph, _opsets(model.opset_import), functions, description, shapes)

    def function(self, function: FunctionProto) -> OnnxFunction:
        inputs, outputs = _names(function.input), _names(function.output)
        nodes, captures = _sort(self._parse_nodes(function.node), inputs, outputs)
        body = OnnxGraph(inputs, outputs, nodes, {}, captures)
        _require_closed(body)
        return OnnxFunction(body, _opsets(function.opset_import), self._attributes(function.attribute_proto))

    def graph(self, graph: GraphProto, weights: Mapping[int, Span]) -> OnnxGraph:
        inputs, outputs = (_names(each.name for each in side) for side in (graph.input, graph.output))
        if len(set(inputs)) < len(inputs):
            raise ModelError(f"two of the inputs {list(inputs)} have one name.")
        names = _names(tensor.name for tensor in (*graph.initializer, *(s.values for s in graph.sparse_initializer)))
        nodes, captures = _sort(self._parse_nodes(graph.node), (*inputs, *names), outputs)
        tensors: list[Array | Stored] = [
            *(self._tensors.dense(tensor, weights.get(index)) for index, tensor in enumerate(graph.initializer)),
            *map(self._tensors.sparse, graph.sparse_initializer),
        ]
        declared = (tuple(_declared_type(each.type) for each in side) for side in (graph.input, graph.output))
        return OnnxGraph(inputs, outputs, nodes, dict(zip(names, tensors, strict=True)), captures, *declared)

    def _body(self, graph: GraphProto) -> OnnxGraph:
        if self._depth == MOST_NESTING:
            raise ModelError(TOO_DEEP)
        self._depth += 1
        body = self.graph(graph, {})
        self._depth -= 1
        return body

    def _parse_nodes(self, nodes: Sequence[NodeProto]) -> list[OnnxNode]:
        self._nodes += len(nodes)
        if self._nodes > MOST_NODES:
            raise ModelError(f"it has more than {MOST_NODES:,} nodes, which is the limit.")
        return list(map(self._node, nodes))

    def _node(self, node: NodeProto) -> OnnxNode:
        # ONNX leaves names that start with two underscores to the tools that write them.
        attributes = self._attributes(each for each in node.attribute if not text(each.name).startswith("__"))
        bodies = tuple(attribute for attribute in attributes.values() if isinstance(attribute, OnnxGraph))
        captures = tuple(dict.fromkeys(name for body in bodies for name in body.captures))
        inputs, outputs = _without_omitted_tail(node.input), _without_omitted_tail(node.output)
        kind, overload, name = text(node.op_type), text(node.overload), text(node.name)
        return OnnxNode(_domain(node.domain), kind, overload, name, inputs, outputs, attributes, bodies, captures)

    def _attributes(self, attributes: Iterable[AttributeProto]) -> dict[str, object]:
        found: dict[str, object] = {}
        for attribute in attributes:
            name, reader = text(attribute.name), self._attribute_readers.get(attribute.type)
            if attribute.ref_attr_name:
                found[name] = Reference(text(attribute.ref_attr_name))
            elif reader is None:
                kind = AttributeProto.AttributeType.Name(attribute.type)
                raise ModelError(f"the attribute {name!r} is of the type {kind}, which no operator takes.")
            else:
                found[name] = reader(attribute)
        return found


def _names(fields: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(text, fields))


def _without_omitted_tail(fields: Iterable[str]) -> tuple[str, ...]:
    names = list(map(text, fields))
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def _opsets(imports: Iterable[OperatorSetIdProto]) -> Opsets:
    return {_domain(entry.domain): entry.version for entry in imports}


def _require_supported(type: TypeProto, what: str) -> None:
    kind = type.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        _require_supported(getattr(type, kind).elem_type, what)
    elif kind == "map_type":
        dtype_of(type.map_type.key_type, what)
        _require_supported(type.map_type.value_type, what)
    elif kind not in ("tensor_type", None):
        kind = kind.removesuffix("_type").replace("_", " ")
        raise UnsupportedError(f"{what} is of {kind} type, which mindrt does not support.")
    elif type.tensor_type.elem_type:
        dtype_of(type.tensor_type.elem_type, what)


def _written_shape(type: TypeProto) -> tuple[int | str | None, ...]:
    shape: list[int | str | None] = []
    for size in type.tensor_type.shape.dim:
        if size.HasField("dim_value"):
            shape.append(size.dim_value if size.dim_value >= 0 else None)
        else:
            shape.append(text(size.dim_param) or None)
    return tuple(shape)


def _declared_type(type: TypeProto) -> TensorType:
    match type.WhichOneof("value"):
        case "sequence_type":
            return ContainerType("sequence", _declared_type(type.sequence_type.elem_type))
        case "optional_type":
            return ContainerType("optional", _declared_type(type.optional_type.elem_type))
        case "map_type":
            return ContainerType("map", _declared_type(type.map_type.value_type), DTYPES.get(type.map_type.key_type))
    tensor = type.tensor_type
    shape = tuple(None if size in _NO_NAME else size for size in _written_shape(type))
    return TensorType(DTYPES.get(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _require_closed(graph: OnnxGraph) -> None:
    for name in graph.captures:
        reader = next((node for node in graph.nodes if name in (*node.inputs, *node.captures)), "the list of outputs")
        raise ModelError(f"the value {name!r} is undefined: {reader} needs it, but no node or input gives it.")


def _sort(
    nodes: Sequence[OnnxNode], given: Iterable[str], outputs: Iterable[str]
) -> tuple[tuple[OnnxNode, ...], tuple[str, ...]]:
    """The nodes in an order in which they can run, as near to the file's as can be, and the names left undefined."""
    producers: dict[str, int | None] = dict.fromkeys(given)
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producers:
                raise ModelError(f"the value {name!r} is defined twice, the second time by {node}.")
            producers[name] = index
    needs = [[*filter(None, node.inputs), *node.captures] for node in nodes]
    undefined = dict.fromkeys(
        name for names in (*needs, filter(None, outputs)) for name in names if name not in producers
    )
    waiting = [{source for name in names if (source := producers.get(name)) is not None} for names in needs]
    readers = defaultdict(list)
    for index, sources in enumerate(waiting):
        for source in sources:
            readers[source].append(index)
    ready, order = [index for index, sources in enumerate(waiting) if not sources], []
    while ready:
        done = heapq.heappop(ready)
        order.append(nodes[done])
        for reader in readers[done]:
            waiting[reader].remove(done)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        # Going back from a node that never became ready ends up on the cycle.
        index, seen = next(index for index, sources in enumerate(waiting) if sources), set()
        while index not in seen:
            seen.add(index)
            index = min(waiting[index])
        raise ModelError(f"the graph has a cycle: {nodes[index]} depends on its own output.")
    return tuple(order), tuple(undefined)
