"""The front end for a graph that was built by hand in the IR."""

from dataclasses import dataclass, replace

from mindrt.hooks.records import ImportContext, Source
from mindrt.ir import Graph, Value, rewrite
from mindrt.ir.signature import Signature, TensorType
from mindrt.options import Options


@dataclass(frozen=True)
class GraphSource:
    """Unnamed inputs are called `input_0` and so on, and the outputs `output_0` and so on."""

    graph: Graph

    def build(self, context: ImportContext, /) -> tuple[Graph, Signature]:
        graph = self.graph
        names = [value.name or f"input_{index}" for index, value in enumerate(graph.inputs)]
        copies = {value: Value(value.known_type, name) for value, name in zip(graph.inputs, names, strict=True)}

        def copy_of(value: Value) -> Value:
            # The compiler empties the constants of the graph that it is given.
            return copies.get(value) or copies.setdefault(value, replace(value))

        nodes = []
        for node in graph.nodes:
            nodes.append(node.clone(map(copy_of, node.inputs)))
            copies.update(zip(node.outputs, nodes[-1].outputs, strict=True))
        inputs, outputs = tuple(map(copy_of, graph.inputs)), tuple(map(copy_of, graph.outputs))
        signature = Signature(
            {value.name: TensorType.of(value.known_type) for value in inputs},
            {f"output_{index}": TensorType.of(value.known_type) for index, value in enumerate(outputs)},
        )
        copy = replace(graph, inputs=inputs, outputs=outputs, nodes=tuple(nodes))
        return rewrite(copy, lambda node: None, context.folder), signature


def open_source(source: object, options: Options) -> Source | None:
    if isinstance(source, Graph):
        return GraphSource(source)
    return source if isinstance(source, GraphSource) else None
