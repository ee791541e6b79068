"""Finds the node with which two compilations of a model begin to differ.

To watch every value in one run would undo the fusions that are under suspicion. A cut through the graph undoes only
the one that it goes through, so this bisects over cuts.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mindrt import operators as op
from mindrt.cli.comparing.differences import difference
from mindrt.cli.comparing.editing import Edited, body_names, watcher, with_body_edited, with_node
from mindrt.cli.inputs import Feeds
from mindrt.cli.terminal import working
from mindrt.compiler.pipeline import Compiler
from mindrt.hooks.records import ImportContext, Source
from mindrt.hooks.setup import Setup
from mindrt.ir import Array, Graph, Node, Value
from mindrt.ir.signature import Signature, TensorType
from mindrt.model import Model
from mindrt.options import Options

Path = tuple[tuple[int, str], ...]
"""The way to a body: at each level, a node's position and which of its bodies."""


@dataclass(frozen=True)
class Culprit:
    node: str
    within: tuple[str, ...] = ()
    """The branches and loops around it, from the inside out."""


@dataclass(frozen=True)
class Bisection:
    source: Source
    sides: tuple[Options, Options]
    """The subject's, and the reference's."""
    feeds: Feeds
    tolerance: float

    def first_to_differ(self) -> Culprit:
        compiler = Compiler(Setup(self.sides[1]))
        context = ImportContext(compiler.options, compiler.folder, compiler.setup.registry.operators)
        graph, signature = self.source.build(context)
        if overridden := frozenset(self.feeds.keys() - signature.inputs.keys()):
            graph, _ = self.source.build(replace(context, overridden=overridden))

        def differs(last: int) -> bool:
            with working(f"Comparing the first {last + 1} of {len(graph.nodes)} nodes"):
                beginning = _Beginning(self.source, last + 1)
                return difference(*(self._run(beginning, options) for options in self.sides)) > self.tolerance

        position = bisect_left(range(len(graph.nodes) - 1), True, key=differs)
        return self._inside(graph.nodes[position], position, ())

    def _inside(self, node: Node, position: int, outer: Path) -> Culprit:
        """The culprit within a node whose results differ, or else that node."""
        for name in body_names(node):
            path = (*outer, (position, name))
            with working(f"Looking inside {node.place}"):
                ours, theirs = self._watch(path, _Cut())
                pairs = enumerate(zip(ours.seen, theirs.seen, strict=False))
                turn = next((turn for turn, pair in pairs if difference(*pair) > self.tolerance), None)
                if turn is None or not theirs.nodes:
                    continue
                culprit = self._bisect_body(path, theirs.nodes, turn)
            if node.operator is op.deferred:
                return culprit
            branch = "first" if name == "if_true" else "second"
            where = f"run {turn + 1} of the body" if node.operator is op.repeat else f"the {branch} branch"
            return replace(culprit, within=(*culprit.within, f"{where} of {node.place}"))
        return Culprit(node.place)

    def _bisect_body(self, path: Path, nodes: Sequence[Node], turn: int) -> Culprit:
        def differs(last: int) -> bool:
            return difference(*(cut.seen for cut in self._watch(path, _Cut(last + 1, turn)))) > self.tolerance

        position = bisect_left(range(len(nodes) - 1), True, key=differs)
        return self._inside(nodes[position], position, path)

    def _watch(self, path: Path, like: "_Cut") -> list["_Cut"]:
        cuts = [replace(like, path=path, seen=[]) for _ in self.sides]
        for cut, options in zip(cuts, self.sides, strict=True):
            self._run(Edited(_Beginning(self.source, path[0][0] + 1), cut.apply), options)
        return cuts

    def _run(self, source: Source, options: Options) -> object:
        with Model(source, options) as model:
            return model.run(self.feeds)


@dataclass
class _Cut:
    """Keeps what crosses one cut through a body, each time that the body runs."""

    count: int | None = None
    """The nodes before the cut. None puts it at the end."""
    only: int | None = None
    """The one run of the body that is of interest."""
    path: Path = ()
    seen: list[list[Array]] = field(default_factory=list)
    nodes: Sequence[Node] = ()
    """The body's, once it has been built."""
    turns: int = 0

    def apply(self, graph: Graph, depth: int = 0) -> Graph:
        if depth == len(self.path):
            self.nodes = graph.nodes
            count = len(graph.nodes[: self.count])
            watching = watcher(_crossing(graph, count), self._see)
            return replace(graph, nodes=(*graph.nodes[:count], watching, *graph.nodes[count:]))
        position, name = self.path[depth]
        # A deferred node may build other nodes for other types.
        if position >= len(graph.nodes) or name not in body_names(graph.nodes[position]):
            return graph
        edited = with_body_edited(graph.nodes[position], name, lambda body: self.apply(body, depth + 1))
        return with_node(graph, position, edited)

    def _see(self, *arrays: Array) -> tuple[()]:
        if self.only in (None, self.turns):
            self.seen.append([array.copy() for array in arrays])
        self.turns += 1
        return ()


def _crossing(graph: Graph, count: int) -> tuple[Value, ...]:
    """What the first nodes give that the rest, or the caller, read."""
    needed = {*graph.outputs, *(value for node in graph.nodes[count:] for value in node.inputs)}
    return tuple(value for node in graph.nodes[:count] for value in node.outputs if value in needed)


@dataclass(frozen=True)
class _Beginning:
    """A model's first nodes. Its outputs are whatever the rest would have read of them."""

    source: Source
    count: int

    def build(self, context: ImportContext, /) -> tuple[Graph, Signature]:
        graph, signature = self.source.build(context)
        kept, rest = graph.nodes[: self.count], graph.nodes[self.count :]
        outputs = _crossing(graph, self.count)
        unbound = {symbol for node in rest for symbol in node.defines}
        checks = tuple(check for check in graph.checks if not check.symbols & unbound)
        types = {str(index): TensorType.of(value.known_type) for index, value in enumerate(outputs)}
        return replace(graph, nodes=kept, outputs=outputs, checks=checks), replace(signature, outputs=types)
