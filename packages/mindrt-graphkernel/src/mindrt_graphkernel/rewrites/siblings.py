"""Merges products of one input with several weights, such as those of attention, into one wider product."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mindrt.backend import Array, Fusion, Graph, Node, Operator, Rewriter, Value, at, constant, dtypes, origins_of
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.rewrites.folding import has_epilogue
from mindrt_graphkernel.rewrites.matching import either_order

_FARTHEST = 64
"""Siblings more nodes apart than this belong to different layers, and merging them would keep their results alive."""
_COLUMN_AXES: dict[Operator, dict[int, int]] = {
    op.matmul: {1: -1},
    op.integer_matmul: {1: -1, 3: -1},
    op.block_matmul: {1: 0, 2: 0, 3: 0},
    op.rounded_block_matmul: {1: 0, 2: 0, 3: 0},
}
"""For each product, the operands that belong to its columns, and the axis of each along which those lie."""


@dataclass(frozen=True)
class _Layer:
    """A product with constant weights, the scaling that makes floats of integer sums, and the addition of a bias."""

    nodes: tuple[Node, ...]
    weights: dict[int, Array]
    """By the operand's position."""
    scales: Array | None = None
    input_scale: Value | None = None
    """A further factor of the scales, which is computed."""
    bias: Array | None = None

    @property
    def product(self) -> Node:
        return self.nodes[0]

    @property
    def result(self) -> Value:
        return self.nodes[-1].output

    @property
    def width(self) -> int:
        return int(self.weights[1].shape[_COLUMN_AXES[self.product.operator][1]])

    @property
    def kin(self) -> Hashable:
        """What siblings have in common."""
        product, axes = self.product, _COLUMN_AXES[self.product.operator]
        shared = tuple(it for place, it in enumerate(product.inputs) if place not in axes)
        forms = tuple((it.dtype, *np.delete(it.shape, axes[place])) for place, it in self.weights.items())
        scaling = self.scales is None, self.input_scale
        return product.operator, tuple(product.attributes.items()), shared, forms, scaling, self.result.dtype


def merge_sibling_products(graph: Graph, callback: Callback) -> Graph:
    families = {layer.result: family for family in _families(graph, callback) for layer in family}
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
            parts.update(_merge(families[output], rewriter))
        return parts[output]

    return rewriter.apply(replace_layer)


def _families(graph: Graph, callback: Callback) -> Iterator[Sequence[_Layer]]:
    outputs = set(graph.outputs)
    found: defaultdict[Hashable, list[tuple[int, list[_Layer]]]] = defaultdict(list)
    for position, node in enumerate(graph.nodes):
        if node.operator in _COLUMN_AXES and (layer := _as_layer(node, graph, outputs, callback)):
            families = found[layer.kin]
            if not families or position - families[-1][0] > _FARTHEST:
                families.append((position, []))
            families[-1][1].append(layer)
    return (family for families in found.values() for _, family in families if len(family) > 1)


def _as_layer(product: Node, graph: Graph, outputs: set[Value], callback: Callback) -> _Layer | None:
    def reader_of(value: Value, operator: Operator) -> Node | None:
        readers = graph.consumers.get(value, ())
        return readers[0] if len(readers) == 1 and readers[0].operator is operator and value not in outputs else None

    if (weights := _weights_of(product)) is None or len(graph.consumers[product.inputs[1]]) > 1:
        return None
    layer = _Layer((product,), weights)
    if product.operator is op.integer_matmul:
        conversion = reader_of(layer.result, op.convert)
        if conversion and (scaling := reader_of(conversion.output, op.multiply)):
            layer = _scaled(layer, conversion, scaling)
    if layer.result.dtype not in dtypes.FLOATS:
        return None
    if addition := reader_of(layer.result, op.add):
        for bias in (operand.constant for operand in addition.inputs):
            if bias is not None and bias.shape == (layer.width,):
                layer = replace(layer, nodes=(*layer.nodes, addition), bias=bias)
    # A result that is cut from a wider one has no epilogue of its own, and must be copied to become an output.
    only_viewed = all(reader.operator.fusion is Fusion.VIEW for reader in graph.consumers.get(layer.result, ()))
    return layer if layer.result not in outputs and (only_viewed or not has_epilogue(product, callback)) else None


def _weights_of(product: Node) -> dict[int, Array] | None:
    """The operands that belong to the columns, if they are constant and the same for all of a batch."""
    operands = {place: it for place, it in enumerate(product.inputs) if place in _COLUMN_AXES[product.operator]}
    weights = {place: it.constant for place, it in operands.items() if it.constant is not None}
    if len(weights) < len(operands) or (_COLUMN_AXES[product.operator][1] == -1 and weights[1].ndim != 2):
        return None
    if product.operator is op.integer_matmul:
        weights[3] = np.broadcast_to(weights[3].ravel(), weights[1].shape[1:])
    return weights


def _scaled(layer: _Layer, conversion: Node, scaling: Node) -> _Layer:
    """The layer with these two nodes, if they scale each column by a constant, or by that times one number."""
    for floats, scale in either_order(scaling.output, op.multiply):
        for scales, input_scale in ((scale, None), *either_order(scale, op.multiply)):
            fits = scales.shape in ((), (layer.width,)) and (input_scale is None or input_scale.shape == ())
            if floats is conversion.output and scales.constant is not None and fits:
                nodes = (*layer.nodes, conversion, scaling)
                return _Layer(nodes, layer.weights, np.broadcast_to(scales.constant, layer.width), input_scale)
    return layer


def _merge(family: Sequence[_Layer], rewriter: Rewriter) -> Iterator[tuple[Value, Value]]:
    """Each layer's old result, and its columns of the merged one."""
    first, dtype = family[0], family[0].result.dtype
    operands = [rewriter.renamed.get(value, value) for value in first.product.inputs]
    for place in first.weights:
        axis = _COLUMN_AXES[first.product.operator][place]
        operands[place] = constant(np.concatenate([layer.weights[place] for layer in family], axis))
    with at(*origins_of(node for layer in family for node in layer.nodes)):
        merged = first.product.operator(*operands, **first.product.attributes)
        if scales := [layer.scales for layer in family if layer.scales is not None]:
            scale = constant(np.concatenate(scales))
            if first.input_scale:
                scale = op.multiply(rewriter.renamed.get(first.input_scale, first.input_scale), scale)
            merged = op.multiply(op.cast(merged, dtype), scale)
        if any(layer.bias is not None for layer in family):
            biases = [np.full(layer.width, -0.0, dtype) if layer.bias is None else layer.bias for layer in family]
            merged = op.add(merged, constant(np.concatenate(biases)))
    widths = tuple(layer.width for layer in family)
    return zip((layer.result for layer in family), op.split(merged, merged.rank - 1, widths), strict=True)
