"""A graph from AOTAutograd as a source, and the way between its caller's tensors and a Model's feeds and results.

The IR knows neither strides nor views. So each tensor crosses in the order of its memory, which needs no copy, and a
result that is a view crosses as its base and is made a view again outside. Then strides and aliasing are eager mode's.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import ref

import numpy as np
import sympy
import torch
from torch import fx
from torch.utils._sympy.value_ranges import ValueRanges

from mindrt.errors import UnsupportedError
from mindrt.frontends.torch.importer import Importer
from mindrt.frontends.torch.inputs import bind_sizes
from mindrt.frontends.torch.origins import is_effect, origin_of
from mindrt.frontends.torch.registry import operand
from mindrt.frontends.torch.scalars import SYMBOLIC, expression_of, hint, scalar_dtype
from mindrt.frontends.torch.storage import (
    Order,
    base_of,
    in_logical_order,
    in_memory_order,
    inverse,
    is_dense,
    memory_order,
    with_carrier_axes,
)
from mindrt.frontends.torch.tensors import from_array, from_carrier, to_array, to_carrier, torch_device
from mindrt.hooks.records import ImportContext
from mindrt.ir import Array, Builder, Dim, Graph, Layout, Origin, Value, ValueType, at, dtypes, from_elements, prune
from mindrt.ir.builder import require_fit
from mindrt.ir.signature import Signature, TensorType

DeviceArray = Array | torch.Tensor


@dataclass(slots=True)
class Call:
    """What one call's results are made from."""

    arguments: Sequence[torch.Tensor]
    outputs: list[torch.Tensor]
    """The Model's, in its order."""
    sizes: list[int]
    """The numbers that the results need and that only the run knew."""

    def resolve(self, sizes: Sequence[int | _Later]) -> list[int]:
        return [size if isinstance(size, int) else self.sizes[size.index] for size in sizes]


@dataclass(frozen=True)
class _Later:
    """One of `Call.sizes`."""

    index: int


Result = Callable[[Call], object]


@dataclass
class Boundary:
    """How a call's arguments become feeds, and how its results come from the Model's outputs."""

    feeds: list[tuple[int, Callable[..., DeviceArray]]] = field(default_factory=list)
    """For each input of the Model, the position of an argument and what converts it."""
    outputs: list[Callable[[DeviceArray], torch.Tensor]] = field(default_factory=list)
    has_sizes: bool = False
    """Whether one more output follows, with `Call.sizes`."""
    results: list[Result] = field(default_factory=list)

    def feeds_of(self, arguments: Sequence[torch.Tensor]) -> list[DeviceArray]:
        return [convert(arguments[position]) for position, convert in self.feeds]

    def results_of(self, arguments: Sequence[torch.Tensor], outputs: Sequence[DeviceArray]) -> list[object]:
        tensors = [convert(output) for convert, output in zip(self.outputs, outputs, strict=False)]
        call = Call(arguments, tensors, outputs[-1].tolist() if self.has_sizes else [])
        return [result(call) for result in self.results]


class TracedSource:
    """`frozen` holds the arguments that are to be constants, by position. Building fills in `boundary` and `opaque`."""

    def __init__(self, module: fx.GraphModule, frozen: Mapping[int, torch.Tensor]) -> None:
        self._module = module
        # A Model keeps its source, and must not keep the weights alive through it.
        self._frozen = {position: ref(tensor) for position, tensor in frozen.items()}
        self.boundary = Boundary()
        self.opaque: Mapping[Origin, str] = {}

    def build(self, context: ImportContext, /) -> tuple[Graph, Signature]:
        importer = Importer(context.options)
        with Builder(context.folder) as builder, at(Origin("the graph's arguments and results")):
            crossing = _Crossing(self._module.graph, importer, builder)
            alive = {position: tensor for position, weak in self._frozen.items() if (tensor := weak()) is not None}
            returned = importer.run(self._module.graph, crossing.declare_inputs(alive))
            outputs = crossing.declare_outputs(returned)
        importer.report()
        self.boundary, self.opaque = crossing.boundary, importer.opaque
        graph = prune(builder.finish(outputs))
        return graph, Signature(
            {value.name: TensorType.of(value.type) for value in graph.inputs},
            {f"output_{index}": TensorType.of(value.type) for index, value in enumerate(outputs)},
        )


class _Crossing:
    """Builds the two ends of a graph, and the `Boundary` that fits them."""

    def __init__(self, graph: fx.Graph, importer: Importer, builder: Builder) -> None:
        self.boundary = Boundary()
        self._importer, self._scalars, self._builder = importer, importer.scalars, builder
        self._positions = {node: position for position, node in enumerate(graph.find_nodes(op="placeholder"))}
        self._device = torch_device(importer.options.device)
        self._outputs: list[Value] = []
        self._tensors: dict[fx.Node, Callable[[Call], torch.Tensor]] = {}
        self._sizes: dict[Dim, _Later] = {}

    def declare_inputs(self, frozen: Mapping[int, torch.Tensor]) -> dict[fx.Node, object]:
        given: dict[fx.Node, object] = dict.fromkeys(self._positions)
        fed = []
        for node, position in self._positions.items():
            if position in frozen:
                given[node] = self._builder.constant(np.array(to_array(frozen[position]), order="C"), node.name)
            elif any(is_effect(user) and user.args[0] is node for user in node.users):
                # A token, which only orders effects. The caller passes None for it.
                given[node] = self._builder.constant(np.empty(0, np.float32))
            elif any(user.op != "output" for user in node.users) and not isinstance(
                node.meta.get("val"), (*SYMBOLIC, int, float)
            ):
                if not isinstance(node.meta.get("val"), torch.Tensor):
                    raise UnsupportedError(f"the graph's argument {node.name} is neither a tensor nor a number.")
                fed.append(node)
        bind_sizes(self._scalars, {node.name: node.meta["val"] for node in fed}, _describe)
        given.update({node: self._feed_tensor(node) for node in fed})
        for node in self._positions:
            if isinstance(number := node.meta.get("val"), SYMBOLIC) and not self._scalars.knows(number):
                self._scalars.on_demand[expression_of(number)] = partial(self._feed_number, node)
        return given

    def _feed_tensor(self, node: fx.Node) -> Value:
        traced = node.meta["val"]
        type = self._scalars.type_of(traced)
        order = with_carrier_axes(memory_order(traced), len(type.shape))
        direct = self._device is not None and traced.device.type == self._device.type
        convert: Callable[..., DeviceArray] = to_carrier if direct else to_array
        if order != tuple(sorted(order)):
            convert = partial(_reordered, convert, order)
        self.boundary.feeds.append((self._positions[node], convert))
        fed = self._builder.input(ValueType(type.dtype, Layout(order).physical_shape(type.shape)), node.name)
        return in_logical_order(fed, traced)

    def _feed_number(self, node: fx.Node) -> Dim | Value:
        number = node.meta["val"]
        self.boundary.feeds.append((self._positions[node], partial(np.array, dtype=scalar_dtype(number))))
        return self._scalars.read(number, self._builder.input(ValueType(scalar_dtype(number), ()), node.name))

    def declare_outputs(self, returned: Sequence[object]) -> list[Value]:
        tensors = {node for node in returned if isinstance(node, fx.Node) and _is_tensor(node)}
        sharing = Counter(map(base_of, tensors))
        for result in returned:
            if not isinstance(result, fx.Node):
                self.boundary.results.append(partial(_fixed, result))
            elif result in tensors:
                self.boundary.results.append(self._tensor_result(result, alone=sharing[base_of(result)] == 1))
            else:
                self.boundary.results.append(self._number_result(result.meta["val"]))
        self.boundary.has_sizes = bool(self._sizes)
        for size in self._sizes:
            require_fit(size, dtypes.INT64)
        return [*self._outputs, *([from_elements(list(self._sizes))] if self._sizes else [])]

    def _tensor_result(self, node: fx.Node, alone: bool) -> Result:
        base = base_of(node)
        view, whole = node.meta["val"], base.meta["val"]
        is_placed = self._scalars.knows(view.storage_offset())
        if base in self._positions:
            can_view = is_placed
        elif base_of(node, reinterpreted=True) in self._positions:
            can_view = False
        elif base is node:
            return self._whole(node)
        else:
            can_view = is_placed and is_dense(whole)
            if alone and (not can_view or (is_dense(view) and hint(view.numel()) == hint(whole.numel()))):
                return self._whole(node)
        if not can_view:
            # A copy would not do: AOTAutograd makes the view again, from the strides and offset of what we return.
            raise UnsupportedError(f"{origin_of(node)} returns a view of shared memory that mindrt cannot locate.")
        return self._whole(node) if base is node else self._view(self._whole(base), view, whole)

    def _view(self, source: Callable[[Call], torch.Tensor], view: torch.Tensor, whole: torch.Tensor) -> Result:
        shape, strides, offset = map(
            self._later, (view.shape, view.stride(), [view.storage_offset() - whole.storage_offset()])
        )

        def make_view(call: Call) -> torch.Tensor:
            tensor = source(call)
            start = tensor.storage_offset() + call.resolve(offset)[0]
            # AOTAutograd has planned for results that autograd does not know to be views.
            return tensor.as_strided(call.resolve(shape), call.resolve(strides), start).detach()

        return make_view

    def _whole(self, node: fx.Node) -> Callable[[Call], torch.Tensor]:
        """An argument itself, or an output of the Model that has the traced order in memory."""
        if node in self._positions:
            position = self._positions[node]
            return lambda call: call.arguments[position]
        if node not in self._tensors:
            traced, index = node.meta["val"], len(self._outputs)
            self._outputs.append(in_memory_order(self._importer.tensor(node), traced))
            self.boundary.outputs.append(
                partial(_as_result, traced.dtype, traced.device, inverse(memory_order(traced)))
            )
            self._tensors[node] = lambda call: call.outputs[index]
        return self._tensors[node]

    def _number_result(self, traced: object) -> Result:
        if not isinstance(traced, SYMBOLIC):
            return partial(_fixed, traced)
        if isinstance(traced, torch.SymFloat):
            index = len(self._outputs)
            self._outputs.append(operand(self._scalars.number(traced), scalar_dtype(traced)))
            self.boundary.outputs.append(torch.as_tensor)
            return lambda call: call.outputs[index].item()
        later, kind = self._later([traced]), bool if isinstance(traced, torch.SymBool) else int
        return lambda call: kind(call.resolve(later)[0])

    def _later(self, sizes: Sequence[int | torch.SymInt | torch.SymBool]) -> list[int | _Later]:
        return [
            size if isinstance(size, int) else self._sizes.setdefault(size, _Later(len(self._sizes)))
            for size in self._scalars.shape(sizes)
        ]


def _describe(size: torch.SymInt) -> tuple[str, ValueRanges[sympy.Expr]]:
    """Torch's guards keep each size within its range, and knowing that it is not 1 settles how it broadcasts."""
    return str(size.node.expr), size.node.shape_env.bound_sympy(size.node.expr)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _fixed(result: object, call: Call) -> object:
    return result


def _reordered(convert: Callable[[torch.Tensor], DeviceArray], order: Order, tensor: torch.Tensor) -> DeviceArray:
    carrier = convert(tensor)
    return carrier.permute(order) if isinstance(carrier, torch.Tensor) else carrier.transpose(order)


def _as_result(dtype: torch.dtype, device: torch.device, order: Order, output: DeviceArray) -> torch.Tensor:
    carrier = output.contiguous() if isinstance(output, torch.Tensor) else from_array(output)
    return from_carrier(carrier.to(device), dtype).permute(order).detach()
