"""The compiler's steps, in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from weakref import ref

from mindrt import operators as op
from mindrt.actors.actor_set import ActorSet
from mindrt.actors.linking import link
from mindrt.compiler.building import SMALL_CONSTANT, BuiltGraph, KernelBuilder
from mindrt.compiler.folding import HostFolder
from mindrt.compiler.layouts import Boundary, choose_layouts
from mindrt.compiler.selection import Selector
from mindrt.compiler.tabulating import Tabulator
from mindrt.compiler.templates import split_template
from mindrt.errors import UnsupportedError
from mindrt.hooks.records import Pass, PassContext
from mindrt.hooks.setup import Setup
from mindrt.ir import Folder, Fusion, Graph, Value, prune
from mindrt.program.table import Program


class Compiler:
    """Compiles graphs for one device under one set of options. Any thread may use it."""

    def __init__(self, setup: Setup, *, unfused: bool = False) -> None:
        """`unfused` leaves every node a kernel of its own."""
        self.setup = setup
        self.options = replace(setup.options, fuse=setup.fuses and not unfused)
        self.folder: Folder | None = HostFolder(setup.host) if setup.host else None
        self._selector = Selector(setup.device, setup.host, self.folder)
        self._pass_context = PassContext(self.options, setup.device, self.folder, self._selector.on_device)
        self._bodies: dict[ref[Graph], Program] = {}

    def compile(self, graph: Graph, *, consume: bool = False, outermost: bool = False) -> BuiltGraph:
        """Under `consume` the graph is not used again: its large constants are emptied once they are not needed.

        An `outermost` graph takes its inputs at its `input_devices`, and leaves its results where they are made.
        """
        setup = self.setup
        setup.counters.graph_builds += 1
        graph = prune(split_template(prune(graph)))
        constants = _Constants(graph, consume)
        context = replace(self._pass_context, outermost=outermost)
        graph = _apply(setup.registry.passes_before_selection, graph, context, constants)
        if outermost and self.options.skip_padding is not None and not graph.padding:
            raise UnsupportedError("skip_padding needs the passes of mindrt-graphkernel. Install that package.")
        graph = self._selector.select(graph)
        boundary = Boundary.of_model(graph, setup.device) if outermost else Boundary(setup.device)
        graph = choose_layouts(graph, boundary, setup.devices)
        graph = _apply(setup.registry.passes_after_selection, graph, context, constants)
        if not all(node.info for node in graph.nodes):
            graph = self._selector.select(graph)
        return KernelBuilder(boundary, setup.devices, self._selector).build(graph, constants.follow(graph))

    def compile_plainly(self, graph: Graph) -> BuiltGraph:
        """For eager mode: no passes, no layouts, and kernels that need no compilation."""
        setup = self.setup
        selector = Selector(setup.device, setup.host, None, plain=True)
        builder = KernelBuilder(Boundary(setup.device), setup.devices, selector, plain=True)
        return builder.build(selector.select(split_template(graph)), set())

    def tabulate(self, built: BuiltGraph) -> Program:
        return Tabulator(built, self).tabulate()

    def program_of(self, graph: Graph) -> Program:
        return self.tabulate(self.compile(graph))

    def program_of_body(self, graph: Graph) -> Program:
        """A control-flow body is compiled once, however many variants of a template hold it."""
        # A WeakKeyDictionary would run Python code when a graph goes, and a Ctrl-C that arrives in that is lost.
        key = ref(graph, self._bodies.pop)
        if key not in self._bodies:
            self._bodies[key] = self.program_of(graph)
        return self._bodies[key]

    def schedule(self, built: BuiltGraph) -> ActorSet:
        """For a plugin's actor: the actors for a graph that it has had compiled."""
        return link(self.tabulate(built))

    def body(self, graph: Graph) -> ActorSet:
        """For a plugin's actor: the actors for a body."""
        return link(self.program_of_body(graph))


def _apply(passes: Sequence[Pass], graph: Graph, context: PassContext, constants: _Constants) -> Graph:
    for each in passes:
        graph = each.run(graph, context)
        constants.follow(graph)
    return graph


class _Constants:
    """Empties the large constants that a pass has replaced.

    Old graphs are full of cycles, so without this their weights would stay until the garbage collector came round.
    """

    def __init__(self, graph: Graph, consume: bool) -> None:
        bodies = [
            body for node in graph.nodes if node.operator.fusion is Fusion.STRUCTURAL for body in node.bodies.values()
        ]
        # Bodies are compiled later, and a deferred node may read any constant at all when it is built.
        self._active = consume and not any(node.operator is op.deferred for it in _within(bodies) for node in it.nodes)
        self._shared = {value for body in _within(bodies) for value in _large_constants(body)}
        self._alive: set[Value] = set()
        self.follow(graph)

    def follow(self, graph: Graph) -> set[Value]:
        """Returns the constants of `graph` that may be emptied in their turn."""
        if self._active:
            alive = _large_constants(graph) - self._shared
            for value in self._alive - alive:
                value.constant = None
            self._alive = alive
        return self._alive


def _within(graphs: Sequence[Graph]) -> Iterator[Graph]:
    for graph in graphs:
        yield graph
        yield from _within([body for node in graph.nodes for body in node.bodies.values()])


def _large_constants(graph: Graph) -> set[Value]:
    values = (*graph.outputs, *(value for node in graph.nodes for value in node.inputs))
    return {value for value in values if value.constant is not None and value.constant.size > SMALL_CONSTANT}
