"""Groups for a backend that compiles whole graphs: as large as the nodes that it cannot compile allow."""

from collections import Counter, defaultdict

from mindrt.backend import Fusion, FusionSupport, Graph, Node, Value
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.fusion.assembly import Assembly, uses_in
from mindrt_graphkernel.fusion.roles import handles_dtypes


def fuse_whole_graphs(graph: Graph, callback: Callback, support: FusionSupport) -> Graph:
    assembly = Assembly(graph, callback)
    uses = uses_in(graph)
    for stage, nodes in sorted(_stages(graph, callback, support).items()):
        step = support.most_nodes if stage % 2 else 1
        for group in (nodes[start : start + step] for start in range(0, len(nodes), step)):
            if len(group) == 1:
                assembly.keep(group[0])
                continue
            inside = Counter(value for node in group for value in node.inputs)
            outputs = [value for node in group for value in node.outputs if uses[value] > inside[value]]
            fused = assembly.fused(group, outputs)
            assembly.add([fused], dict(zip(outputs, fused.outputs, strict=True)))
    return assembly.finish()


def _stages(graph: Graph, callback: Callback, support: FusionSupport) -> dict[int, list[Node]]:
    """Each node in the first stage that its inputs allow: odd if the backend compiles it, otherwise even.

    No value flows to an earlier stage, so making one node of a stage cannot create a cycle.
    """
    stages: defaultdict[int, list[Node]] = defaultdict(list)
    ready: dict[Value, int] = {}
    floor = last = 0
    for node in graph.nodes:
        is_barrier = bool(node.defines) or node.has_effects
        stage = last if is_barrier else max([floor, *(ready.get(value, 0) for value in node.inputs)])
        if stage % 2 != (not is_barrier and _is_compiled(node, callback, support)):
            stage += 1
        stages[stage].append(node)
        ready.update(dict.fromkeys(node.outputs, stage))
        floor, last = stage if is_barrier else floor, max(last, stage)
    return stages


def _is_compiled(node: Node, callback: Callback, support: FusionSupport) -> bool:
    if node.operator not in support.operators or node.operator.fusion is Fusion.STRUCTURAL or node.operator.random:
        return False
    return handles_dtypes(node, callback, support)
