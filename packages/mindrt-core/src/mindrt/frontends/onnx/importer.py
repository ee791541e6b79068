"""Builds a graph's nodes in order, each through its converter or its function's body."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from mindrt.errors import MindrtError, ModelError, OperandError, UnsupportedError
from mindrt.frontends.onnx.bits import is_packed
from mindrt.frontends.onnx.bodies import Body
from mindrt.frontends.onnx.containers import with_boxes
from mindrt.frontends.onnx.library import Library, StandardFunction
from mindrt.frontends.onnx.registry import Converter
from mindrt.frontends.onnx.syntax import OnnxFunction, OnnxGraph, OnnxNode, Opsets, Reference
from mindrt.frontends.onnx.weights import Stored, array_of
from mindrt.ir import Origin, Value, at, constant, defer, printable
from mindrt.ir.scope import current

Names = Mapping[str, object]
"""What each name stands for: a tensor, a packed weight, a container, or None for a function's omitted input."""


@dataclass(frozen=True)
class Scope:
    """Where a graph is being built: in the model itself, or within a call of a function."""

    opsets: Opsets
    attributes: Mapping[str, object] = field(default_factory=dict)
    """Those of the call."""
    path: str = ""
    """The names of the calls, which go before the names of nodes."""
    origin: Origin | None = None
    """Within one of ONNX's own functions, the node that it defines: the user has never seen the ones inside."""


@dataclass(frozen=True)
class Importer:
    """Builds the graphs of one model. It is kept by the nodes whose building is deferred to a run."""

    library: Library
    has_containers: bool
    boxes_sequences: bool = False
    """Whether sequences go through control flow in boxes, as they do where the caller gives or takes one."""

    def run(self, graph: OnnxGraph, given: Names, scope: Scope) -> list[object]:
        """The outputs of `graph`, where `given` has its inputs and the outer values that it reads."""
        names = {"": None, **given}
        for name, tensor in graph.initializers.items():
            if name not in given:
                waits = isinstance(tensor, Stored) and is_packed(tensor.dtype)
                names[name] = tensor if waits else current().constant(array_of(tensor), name)
        for node in graph.nodes:
            name = node.name and scope.path + node.name
            origin = scope.origin or Origin(printable(node.kind), name, node.inputs, node.location)
            with at(origin):
                results = self._node(node, [_read(names, name) for name in (*node.inputs, *node.captures)], scope)
            names.update((name, result) for name, result in zip(node.outputs, results, strict=True) if name)
        return [_read(names, name) for name in graph.outputs]

    def _node(self, node: OnnxNode, operands: Sequence[object], scope: Scope) -> Sequence[object]:
        definition = self.library.find(node, scope.opsets)
        if definition is None:
            raise UnsupportedError(f"{current().place}: it needs {node.operator}, which mindrt does not support.")
        present = [operand for operand in operands if operand is not None]
        tensors = [operand for operand in present if isinstance(operand, Value)]
        # Only tensors can wait for a run, so whatever may take or give a container is built now, piece by piece.
        if (
            isinstance(definition, OnnxFunction)
            or (isinstance(definition, Converter) and definition.containers)
            or len(tensors) < len(present)
            or (node.bodies and self.has_containers)
        ):
            return self._build(definition, node, operands, scope)
        omitted = [operand is None for operand in operands]

        def build(*typed: Value) -> Sequence[Value]:
            remaining = iter(typed)
            results = self._build(definition, node, [None if gap else next(remaining) for gap in omitted], scope)
            return [result if isinstance(result, Value) else constant(False) for result in results]

        return defer(build, tensors, len(node.outputs))

    def _build(
        self,
        definition: Converter | OnnxFunction | StandardFunction,
        node: OnnxNode,
        operands: Sequence[object],
        scope: Scope,
    ) -> Sequence[object]:
        place, inputs = current().place, operands[: len(node.inputs)]
        attributes = self._attributes(node, dict(zip(node.captures, operands[len(inputs) :], strict=True)), scope)
        if node.bodies and self.boxes_sequences:
            inputs = list(map(with_boxes, inputs))
        try:
            if isinstance(definition, Converter):
                definition.check_inputs(place, inputs)
                opset = scope.opsets.get(node.domain, 1)
                result = definition.build(*inputs, **definition.keywords(place, attributes, opset, len(node.outputs)))
            elif isinstance(definition, StandardFunction):
                inner = replace(scope, origin=current().origins[0])
                result = self._call(definition.specialise(node, inputs, attributes), inputs, attributes, inner)
            else:
                inner = replace(scope, path=f"{scope.path}{node.name or node.kind}/")
                result = self._call(definition, inputs, attributes, inner)
        except OperandError as error:
            if node.bodies or isinstance(definition, OnnxFunction) or not (settings := _settings(attributes)):
                raise
            raise OperandError(f"{error} It has {settings}.") from None
        except MindrtError:
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            # Converters and plugins check what a sound model could get wrong, not every way to be nonsense.
            raise ModelError(f"{place}: its inputs and attributes do not fit together ({error}).") from error
        results = list(result) if isinstance(result, list | tuple) else [result]
        for index, name in enumerate(node.outputs):
            if index >= len(results) or (name and results[index] is None):
                raise ModelError(f"{place}: it lists {len(node.outputs)} outputs, but has no output {index}.")
        return results[: len(node.outputs)]

    def _attributes(self, node: OnnxNode, captured: Names, scope: Scope) -> dict[str, object]:
        attributes = {}
        for name, attribute in node.attributes.items():
            if isinstance(attribute, Reference):
                if attribute.name in scope.attributes:
                    attributes[name] = scope.attributes[attribute.name]
            elif isinstance(attribute, OnnxGraph):
                attributes[name] = Body(attribute, partial(self._run_body, attribute, captured, scope))
            else:
                attributes[name] = array_of(attribute) if isinstance(attribute, Stored) else attribute
        return attributes

    def _run_body(self, body: OnnxGraph, captured: Names, scope: Scope, inputs: Names) -> list[object]:
        results = self.run(body, {**{name: captured[name] for name in body.captures}, **inputs}, scope)
        return list(map(with_boxes, results)) if self.boxes_sequences else results

    def _call(
        self, function: OnnxFunction, inputs: Sequence[object], attributes: Mapping[str, object], scope: Scope
    ) -> list[object]:
        names = function.body.inputs
        if len(inputs) > len(names):
            raise ModelError(f"{current().place}: it has {len(inputs)} inputs, but takes at most {len(names)}.")
        defaults = {name: array_of(x) if isinstance(x, Stored) else x for name, x in function.defaults.items()}
        scope = replace(scope, opsets={**scope.opsets, **function.opsets}, attributes={**defaults, **attributes})
        return self.run(function.body, dict.fromkeys(names) | dict(zip(names, inputs, strict=False)), scope)


def _read(names: Names, name: str) -> object:
    """A weight of fewer than 8 bits is unpacked only for as long as its reader's converter needs it."""
    item = names[name]
    return current().constant(array_of(item), name) if isinstance(item, Stored) else item


def _settings(attributes: Mapping[str, object]) -> str:
    """A node's numbers and words. Operators do not know ONNX's names, so their errors cannot say which is at fault."""
    plain = {name: value for name, value in attributes.items() if isinstance(value, int | float | str | tuple)}
    return printable(", ".join(f"{name}={reprlib.repr(value)}" for name, value in plain.items()))
