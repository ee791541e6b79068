"""The compiler's steps, in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from weakref import ref

from mindrt import operators as op
from mindrt.actors.actor import OpActor
from mindrt.actors.actor_set import ActorSet
from mindrt.actors.context import Counters
from mindrt.actors.factory import Part, Program
from mindrt.compiler.building import SMALL_CONSTANT, ProgramBuilder
from mindrt.compiler.folding import HostFolder
from mindrt.compiler.layouts import Boundary, choose_layouts
from mindrt.compiler.linking import Linker
from mindrt.compiler.selection import Selector
from mindrt.compiler.stretches import cut, inputs_of, outputs_of
from mindrt.compiler.templates import split_template
from mindrt.errors import UnsupportedError
from mindrt.hooks.devices import open_device, open_host
from mindrt.hooks.records import Pass, PassContext
from mindrt.hooks.registry import Registry
from mindrt.ir import Folder, Fusion, Graph, Value, prune
from mindrt.options import Options


class Compiler:
    """Compiles graphs for one device under one set of options. Any thread may use it."""

    def __init__(self, registry: Registry, options: Options) -> None:
        self.registry = registry
        self.options = options
        self.device = open_device(registry, options)
        self.host = open_host(registry, self.device)
        self.devices = {device.name: device for device in (self.device, self.host) if device}
        self.folder: Folder | None = HostFolder(self.host) if self.host else None
        self.counters = Counters()
        self._selector = Selector(self.device, self.host, self.folder)
        self._pass_context = PassContext(options, self.device, self.folder, self._selector.on_device)
        self._bodies: dict[ref[Graph], ActorSet] = {}

    def compile(self, graph: Graph, *, consume: bool = False, outermost: bool = False) -> Program:
        """Under `consume` the graph is not used again: its large constants are emptied once they are not needed.

        An `outermost` graph takes its inputs at `Program.input_devices`, and leaves its results where they are made.
        """
        self.counters.graph_builds += 1
        graph = prune(split_template(prune(graph)))
        constants = _Constants(graph, consume)
        graph = self._apply(self.registry.passes_before_selection, graph, constants)
        graph = self._selector.select(graph)
        boundary = Boundary.of_model(graph, self.device) if outermost else Boundary(self.device)
        graph = choose_layouts(graph, boundary, self.devices)
        graph = self._apply(self.registry.passes_after_selection, graph, constants)
        if not all(node.info for node in graph.nodes):
            graph = self._selector.select(graph)
        return ProgramBuilder(boundary, self.devices, self._selector).build(graph, constants.follow(graph))

    def compile_plainly(self, graph: Graph) -> Program:
        """For eager mode: no passes, no layouts, and kernels that need no compilation."""
        selector = Selector(self.device, self.host, None, plain=True)
        builder = ProgramBuilder(Boundary(self.device), self.devices, selector, plain=True)
        return builder.build(selector.select(split_template(graph)), set())

    def schedule(self, program: Program, outputs: Sequence[int] | None = None) -> ActorSet:
        """Link the actors for all of a program's outputs, or for those at the given positions."""
        if outputs is not None:
            self.counters.graph_builds += 1
            wanted = replace(program.graph, outputs=tuple(program.graph.outputs[index] for index in outputs))
            program = replace(program, graph=prune(wanted))
        linker, results = Linker(program.graph, program.weights), frozenset(program.graph.outputs)
        for nodes in cut(program, merged=self.options.strategy == "merged"):
            first = nodes[0]
            stretch = first in program.steps
            inputs = inputs_of(nodes, program) if stretch else first.inputs
            given = outputs_of(nodes, program, results) if stretch else first.outputs
            device = self.devices[first.info.device] if first.info else self.device
            linker.add(self._actor_for(Part(nodes, inputs, given, device, program, self)), nodes)
        return linker.finish()

    def body(self, graph: Graph) -> ActorSet:
        # A WeakKeyDictionary would run Python code when a graph goes, and a Ctrl-C that arrives in that is lost.
        key = ref(graph, self._bodies.pop)
        if key not in self._bodies:
            self._bodies[key] = self.schedule(self.compile(graph))
        return self._bodies[key]

    def unfused(self) -> Compiler:
        """A twin on the same devices that leaves every node a kernel of its own."""
        twin = copy(self)
        twin.options = replace(self.options, fuse=False)
        twin._pass_context = replace(self._pass_context, options=twin.options)
        twin._bodies = {}
        return twin

    @property
    def compiles(self) -> int:
        return self.counters.graph_builds + sum(device.compiles for device in self.devices.values())

    def _apply(self, passes: Sequence[Pass], graph: Graph, constants: _Constants) -> Graph:
        for each in passes:
            graph = each.run(graph, self._pass_context)
            constants.follow(graph)
        return graph

    def _actor_for(self, part: Part) -> OpActor:
        for factory in self.registry.actor_factories:
            if actor := factory.create(part):
                return actor
        raise UnsupportedError(f"{part.nodes[0].place}: no plugin has an actor for {part.nodes[0].operator.name}.")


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
