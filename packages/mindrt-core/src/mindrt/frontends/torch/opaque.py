"""Opaque nodes: one operator of the graph, run by Torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from mindrt import operators as op
from mindrt.frontends.torch.registry import Number, operand
from mindrt.frontends.torch.scalars import SYMBOLIC, scalar_dtype
from mindrt.frontends.torch.storage import in_memory_order, inverse, memory_order
from mindrt.frontends.torch.tensors import from_array, from_carrier, to_array, to_carrier, torch_device
from mindrt.ir import Array, Value

if TYPE_CHECKING:
    from mindrt.frontends.torch.importer import Importer

_RETURNED = (torch.Tensor, *SYMBOLIC)


@dataclass(frozen=True)
class _Slot:
    """Stands among an operator's arguments for one input of the node."""

    index: int
    dtype: torch.dtype | None = None
    """None for a number."""
    device: torch.device | None = None
    order: tuple[int, ...] = ()
    """Brings the input back from memory order: a custom kernel or a random draw may depend on the traced strides."""

    def fill(self, carriers: Sequence[torch.Tensor]) -> object:
        carrier = carriers[self.index]
        if self.dtype is None:
            return carrier.item()
        return from_carrier(carrier.to(self.device).contiguous(), self.dtype).permute(self.order)


@dataclass(frozen=True)
class _TorchCall:
    target: Callable[..., object]
    arguments: object
    """The positional and the keyword ones, as a pair."""
    wanted: tuple[bool, ...]
    """Which leaves of the result are outputs of the node."""
    device: torch.device | None
    """Where the results are to lie, or None if they are to be NumPy arrays."""

    def __call__(self, *inputs: Array | torch.Tensor) -> tuple[Array | torch.Tensor, ...]:
        carriers = [x if isinstance(x, torch.Tensor) else from_array(x) for x in inputs]
        arguments, keywords = tree_map_only(_Slot, lambda slot: slot.fill(carriers), self.arguments)
        with torch.no_grad(), torch._C._DisableAutocast():
            leaves = tree_leaves(self.target(*arguments, **keywords))
        results = [_as_tensor(leaf) for leaf, wanted in zip(leaves, self.wanted, strict=False) if wanted]
        return tuple(to_carrier(result).to(self.device) if self.device else to_array(result) for result in results)


def _as_tensor(result: torch.Tensor | float) -> torch.Tensor:
    return torch.tensor(result, dtype=torch.float64) if isinstance(result, float) else torch.as_tensor(result)


def call_torch(importer: Importer, node: fx.Node) -> object:
    """Add an opaque node for `node`, and return its results in the structure of the traced ones."""
    inputs: list[Value] = []

    def slot_for(source: fx.Node) -> object:
        traced, resolved = source.meta.get("val"), importer.resolve(source)
        if isinstance(traced, SYMBOLIC):
            inputs.append(operand(cast("Number", resolved), scalar_dtype(traced)))
            return _Slot(len(inputs) - 1)
        if not (isinstance(resolved, Value) and isinstance(traced, torch.Tensor)):
            return resolved
        inputs.append(in_memory_order(resolved, traced))
        return _Slot(len(inputs) - 1, traced.dtype, traced.device, inverse(memory_order(traced)))

    def result_for(traced: object) -> op.Result:
        if not isinstance(traced, torch.Tensor):
            return op.Result(scalar_dtype(traced), ())
        type_ = importer.scalars.type_of(traced)
        return op.Result(type_.dtype, tuple(None if size == -1 else size for size in type_.shape))

    arguments = tree_map_only(fx.Node, slot_for, (node.args, node.kwargs))
    traced = node.meta.get("val")
    leaves = tree_leaves(traced)
    results = tuple(result_for(leaf) for leaf in leaves if isinstance(leaf, _RETURNED))
    wanted = tuple(isinstance(leaf, _RETURNED) for leaf in leaves)
    device = importer.options.device
    function = _TorchCall(cast("Callable[..., object]", node.target), arguments, wanted, torch_device(device))
    direct = device == "cpu" or function.device is not None
    outputs = iter(
        op.python_call.many(
            *inputs, function=function, count=len(results), results=op.Results(results), on_device=direct
        )
    )
    return tree_map(lambda leaf: next(outputs) if isinstance(leaf, _RETURNED) else None, traced)
