"""Expands the composites whose kind says nothing of how they fuse, where all their parts are of kinds that do.

A normalisation or an activation has a kind, so it stays one node until its group is lowered.
"""

from mindrt.backend import (
    DEFAULT_LAYOUT,
    Builder,
    Fusion,
    FusionSupport,
    Graph,
    Node,
    UnsupportedError,
    at,
    decompose,
    layout_of,
    prune,
)
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.fusion.assembly import Assembly
from mindrt_graphkernel.fusion.roles import handles_dtypes

_FUSING = (Fusion.ELEMENTWISE, Fusion.VIEW, Fusion.GENERATOR, Fusion.GATHER, Fusion.REDUCTION)


def expand_composites(graph: Graph, callback: Callback, support: FusionSupport) -> Graph:
    candidates = [node for node in graph.nodes if _is_candidate(node, callback, support)]
    if not candidates:
        return graph
    assembly, wanted = Assembly(graph, callback), set(candidates)
    for node in graph.nodes:
        if node not in wanted or not _expand(node, assembly, callback, support):
            assembly.keep(node)
    return prune(assembly.finish())


def _is_candidate(node: Node, callback: Callback, support: FusionSupport) -> bool:
    operator = node.operator
    if operator.fusion is not Fusion.OPAQUE or not operator.decomposition or node.defines or node.bodies:
        return False
    stays_whole = operator in support.anchors or operator in support.operators
    return not stays_whole and callback.processor(node) == callback.target()


def _expand(node: Node, assembly: Assembly, callback: Callback, support: FusionSupport) -> bool:
    with Builder(callback.context.folder) as builder, at(*node.origins):
        try:
            results = decompose(node.clone(assembly.renamed(node.inputs)))
        except UnsupportedError:
            return False
    parts = builder.nodes
    if results is None or not all(part.operator.fusion in _FUSING or part.operator is op.concat for part in parts):
        return False
    # The results must lie as the node's did, since its readers have been selected for that.
    layouts = {value: callback.output_format(node, index) for index, value in enumerate(results)}
    if any(value.producer not in parts and layout_of(value) != layout for value, layout in layouts.items()):
        return False
    for part in parts:
        # Asking the device is slow, and needless where its loops are known to serve.
        known = part.operator in support.operators and handles_dtypes(part, callback, support)
        (callback.set_empty_kernel_info if known else callback.reset_kernel_info)(part)
        if part.info is None:
            return False
        callback.set_basic_kernel_info(part, [layouts.get(value, DEFAULT_LAYOUT) for value in part.outputs])
    assembly.add(parts, dict(zip(node.outputs, results, strict=True)), builder.checks.values())
    return True
