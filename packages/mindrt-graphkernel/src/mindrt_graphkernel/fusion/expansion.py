"""Expands the composites whose kind says nothing of how they fuse, where all their parts are of kinds that do.

A normalisation or an activation has a kind, so it stays one node until its group is lowered.
"""

from collections.abc import Sequence

from mindrt.backend import (
    DEFAULT_LAYOUT,
    Builder,
    Fusion,
    FusionSupport,
    Graph,
    Node,
    UnsupportedError,
    Value,
    at,
    decompose,
    prune,
)
from mindrt.backend import operators as op
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.fusion.assembly import Assembly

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
    if (
        operator.fusion is not Fusion.OPAQUE
        or not operator.decomposition
        or operator in support.anchors | support.operators
    ):
        return False
    return not node.defines and not node.bodies and callback.processor(node) == callback.target()


def _expand(node: Node, assembly: Assembly, callback: Callback, support: FusionSupport) -> bool:
    with Builder(callback.context.folder) as builder, at(*node.origins):
        try:
            results: Sequence[Value] | None = decompose(node.clone(assembly.renamed(node.inputs)))
        except UnsupportedError:
            return False
    if results is None or not all(p.operator.fusion in _FUSING or p.operator is op.concat for p in builder.nodes):
        return False
    layouts = {value: callback.output_format(node, index) for index, value in enumerate(results)}
    if any(value.producer not in builder.nodes and layout != DEFAULT_LAYOUT for value, layout in layouts.items()):
        return False
    for part in builder.nodes:
        if part.operator not in support.operators or any(
            x.dtype not in support.dtypes for x in (*part.inputs, *part.outputs)
        ):
            callback.reset_kernel_info(part)
            if part.info is None:
                return False
        callback.set_basic_kernel_info(part, [layouts.get(value, DEFAULT_LAYOUT) for value in part.outputs])
    assembly.add(builder.nodes, dict(zip(node.outputs, results, strict=True)), builder.checks.values())
    return True
