"""What each layer's lower precision does to a model's outputs, by itself.

Two compilations serve for all the layers. In both, each product's result passes through Python. The narrowed one goes
on from the exact results, which shows each layer's own error. The exact one then runs once for each layer, with only
that error added.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from mindrt.cli.comparing.differences import relative_error
from mindrt.cli.comparing.editing import Edited, body_names, passed_through, with_body_edited
from mindrt.cli.inputs import Feeds
from mindrt.cli.terminal import working
from mindrt.ir import Array, Fusion, Graph, Node, Origin, Value, dtypes, rewrite
from mindrt.ir.graph import name_origins
from mindrt.model import Model, Results

Layer = tuple[Origin, ...]


@dataclass(frozen=True)
class LayerError:
    """Both are relative errors."""

    layer: str
    own_error: float
    output_error: float
    """In the output that it harms most."""


def layer_errors(subject: Model, feeds: Feeds) -> list[LayerError]:
    """The worst first. A layer that loses nothing is left out."""
    narrowed = {origin for kernel in subject.report().kernels if kernel.compute_dtype for origin in kernel.nodes}
    if not narrowed:
        return []
    switch = _Switch(narrowed)
    source = Edited(subject.source, switch.wire)
    results: dict[Layer, list[Array]] = defaultdict(list)
    errors: dict[Layer, list[Array]] = defaultdict(list)

    def keep(layer: Layer, turn: int, result: Array) -> Array:
        results[layer].append(result.copy())
        return result

    def correct(layer: Layer, turn: int, result: Array) -> Array:
        if not _has(results[layer], turn, result):
            return result
        with np.errstate(all="ignore"):
            errors[layer].append(np.where(result == results[layer][turn], 0, result - results[layer][turn]))
        return results[layer][turn]

    def disturb(chosen: Layer, layer: Layer, turn: int, result: Array) -> Array:
        return result + errors[layer][turn] if layer == chosen and _has(errors[layer], turn, result) else result

    found = []
    with Model(source, replace(subject.options, precision=None)) as exact:
        with working("Measuring each layer"), Model(source, subject.options) as narrow:
            expected = switch.run(exact, feeds, keep)
            switch.run(narrow, feeds, correct)
        lossy = [layer for layer, turns in errors.items() if any(error.any() for error in turns)]
        for number, layer in enumerate(lossy, 1):
            with working(f"Following the error of layer {number} of {len(lossy)}"):
                actual = switch.run(exact, feeds, partial(disturb, layer))
            own = max(relative_error(it + error, it) for it, error in zip(results[layer], errors[layer], strict=False))
            harm = max(relative_error(actual[name], expected[name]) for name in expected)
            found.append(LayerError(name_origins(layer), own, harm))
    return sorted(found, key=lambda it: (-it.output_error, -it.own_error))


def _has(turns: list[Array], turn: int, result: Array) -> bool:
    """An error may change how often a loop runs, or a size."""
    return turn < len(turns) and turns[turn].shape == result.shape


class _Switch:
    """Passes the results of the narrowed products to a function, which each run chooses anew."""

    def __init__(self, narrowed: Collection[Origin]) -> None:
        self._narrowed = narrowed
        self._function: Callable[[Layer, int, Array], Array] = lambda layer, turn, result: result
        self._turns: dict[Layer, Iterator[int]] = {}

    def run(self, model: Model, feeds: Feeds, function: Callable[[Layer, int, Array], Array]) -> Results:
        self._function = function
        self._turns = defaultdict(count)
        return model.run(feeds)

    def wire(self, graph: Graph) -> Graph:
        return rewrite(replace(graph, nodes=tuple(map(self._with_bodies_wired, graph.nodes))), self._wire_product)

    def _with_bodies_wired(self, node: Node) -> Node:
        for name in body_names(node):
            node = with_body_edited(node, name, self.wire)
        return node

    def _wire_product(self, node: Node) -> Value | None:
        is_product = (node.operator.factors or node.operator.fusion is Fusion.ANCHOR) and len(node.outputs) == 1
        if not (
            is_product and node.output.dtype == dtypes.FLOAT32 and any(it in self._narrowed for it in node.origins)
        ):
            return None
        layer = node.origins
        return passed_through(node, lambda result: self._function(layer, next(self._turns[layer]), result))
