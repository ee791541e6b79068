"""Which arguments of a traced graph are a module's weights, and whether they are still the ones that were frozen."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput


@dataclass(frozen=True)
class Weights:
    """Positions among the arguments of a graph."""

    parameters: tuple[int, ...] = ()
    buffers: tuple[int, ...] = ()


def weights_among(module: fx.GraphModule, inputs: Sequence[object]) -> Weights:
    """Among the inputs of a graph from Dynamo."""
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    return Weights(
        tuple(index for index, given in enumerate(inputs) if isinstance(given, torch.nn.Parameter)),
        # Dynamo marks buffers as static, but so do people mark their caches. It names an input for its path.
        tuple(
            index
            for index, (name, given) in enumerate(zip(names, inputs, strict=True))
            if "_buffers_" in name and hasattr(given, "_dynamo_static_input_type")
        ),
    )


def unchanging(weights: Weights, module: fx.GraphModule) -> Weights:
    """Those of Dynamo's `weights` that a graph from AOTAutograd takes as they are and does not write to."""
    results = module.graph.output_node().meta.get("desc", ())
    written = {result.mutated_input for result in results if isinstance(result, InputMutationAOTOutput)}
    positions = {
        source.idx: position
        for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if isinstance(source := node.meta.get("desc"), PlainAOTInput)
        and source not in written
        and isinstance(traced := node.meta.get("val"), torch.Tensor)
        and all(isinstance(size, int) for size in traced.shape)
    }
    return Weights(
        tuple(positions[index] for index in weights.parameters if index in positions),
        tuple(positions[index] for index in weights.buffers if index in positions),
    )


class WeightWatch:
    """Notices that another graph, or eager code, has written or replaced a frozen weight."""

    def __init__(self, positions: Sequence[int], arguments: Sequence[torch.Tensor]) -> None:
        self._seen = [(at, weakref.ref(arguments[at]), _version(arguments[at])) for at in positions]

    def changed(self, arguments: Sequence[torch.Tensor]) -> list[int]:
        return [
            at for at, seen, version in self._seen if seen() is not arguments[at] or _version(arguments[at]) != version
        ]


def _version(tensor: torch.Tensor) -> int:
    # A tensor that was made in inference mode does not count its writes.
    return 0 if tensor.is_inference() else tensor._version
