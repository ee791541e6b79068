"""Walks a functional graph of ATen operators, and adds the IR of each node to the graph that is being built."""

from __future__ import annotations

import logging
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import fx
from torch._ops import OpOverload

from mindrt import operators as op
from mindrt.errors import MindrtError, UnsupportedError
from mindrt.frontends.torch import converters  # noqa: F401 (fills the registry)
from mindrt.frontends.torch.decompositions import draws_random_numbers
from mindrt.frontends.torch.opaque import call_torch
from mindrt.frontends.torch.origins import origin_of
from mindrt.frontends.torch.registry import Unconvertible, converter_for, reshaped
from mindrt.frontends.torch.scalars import SYMBOLIC, Scalars
from mindrt.frontends.torch.structure import STRUCTURAL
from mindrt.frontends.torch.tensors import IR_DTYPES, to_array
from mindrt.ir import Origin, Value, at, constant
from mindrt.options import Options

logger = logging.getLogger("mindrt")

_PLACEMENT = {
    "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad", "implicit",
    "sparse_grad", "output_dtype",
}  # fmt: skip
"""Keywords that the type of the result already reflects, or that mean nothing to the IR."""


@dataclass
class Importer:
    """Imports one graph and the bodies of its control flow. Each node's `meta["val"]` is its traced result."""

    options: Options
    scalars: Scalars = field(default_factory=Scalars)
    values: dict[fx.Node, object] = field(default_factory=dict)
    """For each node its `Value`, or a list for several results. Symbolic numbers are in `scalars` instead."""
    opaque: dict[Origin, str] = field(default_factory=dict)
    """The nodes that are left to Torch, and why."""

    def run(self, graph: fx.Graph, given: Mapping[fx.Node, object]) -> Sequence[object]:
        """Import the nodes, given the placeholders, and return the arguments of the output node."""
        self.values.update(given)
        for node in graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(graph.owning_module)
                self.values[node] = constant(to_array(held)) if isinstance(held, torch.Tensor) else held
            elif node.op == "call_function" and not self._is_arithmetic_on_sizes(node):
                with at(origin_of(node)):
                    self.values[node] = self._import(node)
        returned = graph.output_node().args[0]
        return returned if isinstance(returned, tuple | list) else [returned]

    def report(self) -> None:
        """Tell of the opaque nodes, all together."""
        if not self.opaque:
            return
        listed = "; ".join(f"{origin} ({reason})" for origin, reason in self.opaque.items())
        if not self.options.fallback:
            raise UnsupportedError(f"mindrt cannot run {listed}. With fallback=True, such nodes run in Torch.")
        logger.warning("these nodes run in Torch, as opaque nodes: %s", listed)

    def resolve(self, argument: object) -> object:
        """An argument of a node as converters take it."""
        if isinstance(argument, tuple | list):
            return [self.resolve(part) for part in argument]
        if not isinstance(argument, fx.Node):
            return argument
        traced = argument.meta.get("val")
        if isinstance(traced, SYMBOLIC):
            return self.scalars.number(traced)
        return traced if isinstance(traced, int | float) else self.values[argument]

    def tensor(self, argument: object) -> Value:
        value = self.resolve(argument)
        if not isinstance(value, Value):
            raise UnsupportedError(f"expected a tensor from {argument}, not {value!r}.")
        return value

    def _is_arithmetic_on_sizes(self, node: fx.Node) -> bool:
        traced = node.meta.get("val")
        return isinstance(traced, (*SYMBOLIC, int, float)) and self.scalars.knows(traced)

    def _import(self, node: fx.Node) -> object:
        traced = node.meta.get("val")
        if node.target is operator.getitem:
            return operator.getitem(*self.resolve(node.args))  # type: ignore[misc]  # a list of results, and an index
        if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            raise UnsupportedError(
                f"{origin_of(node)} changes a tensor in place, in a graph that should be functional."
            )
        try:
            result = self._convert(node, traced)
        except Unconvertible as refusal:
            # Drawing from Torch's generator is what makes `torch.manual_seed` give eager mode's numbers.
            if converter_for(str(node.target)) or not draws_random_numbers(node.target):
                self.opaque[origin_of(node)] = str(refusal)
            result = call_torch(self, node)
        return self._conform(result, traced)

    def _convert(self, node: fx.Node, traced: object) -> object:
        target = node.target
        if structural := STRUCTURAL.get(str(target)):
            return structural(self, node)
        convert = converter_for(str(target))
        if convert is None or not isinstance(target, OpOverload):
            raise Unconvertible("mindrt lacks this operator")
        results = traced if isinstance(traced, tuple | list) else [traced]
        for part in (*results, *node.args, *(source.meta.get("val") for source in node.all_input_nodes)):
            if isinstance(part, complex) or (isinstance(part, torch.Tensor) and part.dtype not in IR_DTYPES):
                raise Unconvertible(f"mindrt has no arithmetic on {getattr(part, 'dtype', 'complex numbers')}")
        arguments, keywords = self._arguments(node, target)
        types = [self.scalars.type_of(part) if isinstance(part, torch.Tensor) else None for part in results]
        is_list = isinstance(target._schema.returns[0].type, torch.ListType)
        try:
            converted = convert(types if is_list else types[0], *arguments, **keywords)
        except Unconvertible:
            raise
        except (MindrtError, TypeError) as error:
            # Torch has traced this node, so it is valid. Either the IR is stricter, or Torch has a new overload.
            raise Unconvertible(str(error).removeprefix(f"{origin_of(node)}: ").rstrip(".")) from error
        read = [cast("int", user.args[1]) for user in node.users if user.target is operator.getitem and user.users]
        if not isinstance(converted, Value) and any(index >= len(converted) and types[index] for index in read):
            raise Unconvertible("the graph reads a result that only Torch's own kernels need")
        return converted

    def _arguments(self, node: fx.Node, target: OpOverload) -> tuple[list[object], dict[str, object]]:
        arguments, keywords = [], {}
        for index, parameter in enumerate(target._schema.arguments):
            given = (
                node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name, parameter.default_value)
            )
            if not parameter.kwarg_only:
                arguments.append(self.resolve(given))
            elif parameter.name not in _PLACEMENT:
                keywords[parameter.name] = self.resolve(given)
        return arguments, keywords

    def _conform(self, result: object, traced: object) -> object:
        """`result` in the traced types, whose sizes that depend on data it binds."""
        if isinstance(traced, tuple | list):
            results = result if isinstance(result, tuple | list) else [result]
            padded = [*results, *[None] * (len(traced) - len(results))]
            return [self._conform(part, expected) for part, expected in zip(padded, traced, strict=True)]
        if isinstance(traced, SYMBOLIC) and isinstance(result, Value):
            self.scalars.bind(traced, self.scalars.read(traced, result))
        if not (isinstance(traced, torch.Tensor) and isinstance(result, Value)):
            return None
        if result.rank >= traced.ndim:
            for size, actual in zip(traced.shape, result.shape, strict=False):
                if isinstance(size, torch.SymInt):
                    self.scalars.bind(size, actual)
        expected = self.scalars.type_of(traced)
        return reshaped(op.cast(result, expected.dtype), expected.shape)
