"""Merges products of one input with several weights, such as those of attention, into one wider product."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mindrt.backend import Array, Fusion, Graph, Node, Rewriter, Value, at, constant, dtypes, origins_of
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.rewrites.folding import has_epilogue

_FARTHEST = 64
"""Siblings more nodes apart than this belong to different layers, and merging them would keep their results alive."""


@dataclass(frozen=True)
class _Layer:
    """A product with constant weights, and the addition of its bias if it has one."""

    nodes: tuple[Node, ...]
    weights: Array
    bias: Array | None


def merge_sibling_products(graph: Graph, callback: Callback) -> Graph:
    families = {layer.nodes[-1].output: family for family in _families(graph, callback) for layer in family}
    if not families:
        return graph
    rewriter = Rewriter(graph, callback.context.folder)
    originals = iter(graph.nodes)
    parts: dict[Value, Value] = {}

    def replace_layer(node: Node) -> Value | None:
        output = next(iter(next(originals).outputs), None)
        if output not in families:
            return None
        if output not in parts:
            left = families[output][0].nodes[0].inputs[0]
            parts.update(_merge(rewriter.renamed.get(left, left), families[output]))
        return parts[output]

    return rewriter.apply(replace_layer)


def _families(graph: Graph, callback: Callback) -> Iterator[Sequence[_Layer]]:
    outputs = set(graph.outputs)
    found: defaultdict[Value, list[tuple[int, list[_Layer]]]] = defaultdict(list)
    for position, node in enumerate(graph.nodes):
        if node.operator is op.matmul and (layer := _as_layer(node, graph, outputs, callback)):
            families = found[node.inputs[0]]
            if not families or position - families[-1][0] > _FARTHEST:
                families.append((position, []))
            families[-1][1].append(layer)
    return (family for families in found.values() for _, family in families if len(family) > 1)


def _as_layer(product: Node, graph: Graph, outputs: set[Value], callback: Callback) -> _Layer | None:
    weights = product.inputs[1].constant
    if weights is None or weights.ndim != 2 or len(graph.consumers[product.inputs[1]]) > 1:
        return None
    if callback.output_type(product) not in dtypes.FLOATS or product.output in outputs:
        return None
    layer, readers = _Layer((product,), weights, None), graph.consumers.get(product.output, ())
    if len(readers) == 1 and readers[0].operator is op.add:
        for bias in (operand.constant for operand in readers[0].inputs):
            if bias is not None and bias.shape == weights.shape[1:]:
                layer = _Layer((product, readers[0]), weights, bias)
    # A result that is cut from a wider one has no epilogue of its own, and must be copied to become an output.
    result = layer.nodes[-1].output
    only_viewed = all(reader.operator.fusion is Fusion.VIEW for reader in graph.consumers.get(result, ()))
    return layer if result not in outputs and (only_viewed or not has_epilogue(product, callback)) else None


def _merge(left: Value, family: Sequence[_Layer]) -> Iterator[tuple[Value, Value]]:
    """Each layer's old result, and its columns of the merged one."""
    widths = tuple(layer.weights.shape[1] for layer in family)
    with at(*origins_of(node for layer in family for node in layer.nodes)):
        merged = op.matmul(left, constant(np.concatenate([layer.weights for layer in family], axis=1)))
        if any(layer.bias is not None for layer in family):
            biases = [
                np.full(width, -0.0, left.dtype) if layer.bias is None else layer.bias
                for layer, width in zip(family, widths, strict=True)
            ]
            merged = op.add(merged, constant(np.concatenate(biases)))
    return zip((layer.nodes[-1].output for layer in family), op.split(merged, merged.rank - 1, widths), strict=True)
