"""What the converters of control flow are given for an attribute that is a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mindrt.frontends.onnx.syntax import OnnxGraph
from mindrt.ir import require


@dataclass(frozen=True)
class Body:
    """Calling it builds the graph's nodes on the given inputs, wherever nodes are being added at that moment."""

    graph: OnnxGraph
    run: Callable[[dict[str, object]], Sequence[object]]

    def __call__(self, *inputs: object) -> Sequence[object]:
        names = self.graph.inputs
        # Before IR version 4, a graph had to list its initializers among its inputs.
        fits = len(inputs) <= len(names) and all(name in self.graph.initializers for name in names[len(inputs) :])
        require(fits, "the body takes {} inputs, but is given {}", len(names), len(inputs))
        return self.run(dict(zip(names, inputs, strict=False)))
