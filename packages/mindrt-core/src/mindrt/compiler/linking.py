"""Joins a graph's actors with arrows: for values, for the symbols that sizes need, for checks and for effects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from mindrt.actors.actor import OpActor
from mindrt.actors.actor_set import ActorSet
from mindrt.actors.boundary import EntryActor, ExitActor
from mindrt.actors.kernels import KernelActor, KernelInferActor
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import MindrtError
from mindrt.ir import Check, Graph, Node, Sizes, Symbol, Value, dims

_AT_ENTRY: frozenset[Node] = frozenset()
"""What the checks on the inputs' sizes wait for. Those hold up every actor."""


@dataclass
class _Checks:
    """The checks that wait for the same nodes to bind their symbols."""

    definers: frozenset[Node]
    checks: list[Check] = field(default_factory=list)
    symbols: set[Symbol] = field(default_factory=set)
    actor: OpActor | None = None


class Linker:
    """Takes the actors in the graph's order."""

    def __init__(self, graph: Graph, weights: Mapping[Value, DeviceTensor]) -> None:
        self._graph, self._weights = graph, weights
        self._entry = EntryActor(graph)
        self._actors: list[OpActor] = []
        self._sources: dict[Value, tuple[OpActor, int]] = {it: (self._entry, n) for n, it in enumerate(graph.inputs)}
        self._definers = {symbol: node for node in graph.nodes for symbol in node.defines}
        self._actor_of: dict[Node, OpActor] = {}
        self._last_effect: OpActor | None = None
        self._groups: dict[frozenset[Node], _Checks] = {}
        self._groups_over: defaultdict[Symbol, dict[frozenset[Node], _Checks]] = defaultdict(dict)
        for check in graph.checks:
            definers = self._definers_of(check.symbols)
            group = self._groups.setdefault(definers, _Checks(definers))
            group.checks.append(check)
            group.symbols |= check.symbols
            for symbol in check.symbols:
                self._groups_over[symbol][definers] = group

    def add(self, actor: OpActor, nodes: Iterable[Node]) -> None:
        nodes = tuple(nodes)
        symbols = dims.symbols_of(nodes).difference(*(node.defines for node in nodes))
        if isinstance(actor, KernelActor) and actor.route.steps:
            self._supply_plan(actor, symbols)
        else:
            self._wait_for_sizes(actor, symbols)
        if any(node.has_effects for node in nodes):
            if self._last_effect:
                self._last_effect.precede(actor)
            self._last_effect = actor
        self._attach(actor)
        self._sources.update({value: (actor, index) for index, value in enumerate(actor.outputs)})
        self._actor_of.update(dict.fromkeys(nodes, actor))

    def finish(self) -> ActorSet:
        for group in self._groups.values():
            self._enforcer_of(group)
        exit = ExitActor(self._graph)
        self._attach(exit)
        for actor in self._actors[:-1]:
            if not (actor.data_arrows or actor.control_arrows):
                actor.precede(exit)
        return ActorSet(self._entry, tuple(self._actors), exit)

    def _attach(self, actor: OpActor) -> None:
        for index, value in enumerate(actor.inputs):
            if value in self._weights:
                actor.bound[index] = self._weights[value]
            else:
                source, output = self._sources[value]
                source.connect(output, actor, index)
        if not actor.expected:
            self._entry.precede(actor)
        self._actors.append(actor)

    def _supply_plan(self, actor: KernelActor, symbols: frozenset[Symbol]) -> None:
        actor.bound.append(None)
        if not symbols:
            try:
                actor.bound[-1] = actor.plan(Sizes())
                return
            except MindrtError:
                pass  # It may lie in a branch that is never taken. If it is reached, its infer actor fails the run.
        # Where checks wait for just the same nodes, this infer actor enforces them, which saves one.
        group = self._groups.get(self._definers_of(symbols))
        own = group if group and group.actor is None else None
        inferrer = KernelInferActor(actor, symbols.union(own.symbols) if own else symbols, own.checks if own else ())
        if own:
            own.actor = inferrer
        self._wait_for_sizes(inferrer, symbols)
        self._attach(inferrer)
        inferrer.connect(0, actor, len(actor.inputs))

    def _wait_for_sizes(self, actor: OpActor, symbols: frozenset[Symbol]) -> None:
        """Make `actor` wait until `symbols` are bound, and until the checks on them that can be made have passed."""
        for node in self._definers_of(symbols):
            self._actor_of[node].precede(actor)
        relevant = {_AT_ENTRY: self._groups[_AT_ENTRY]} if _AT_ENTRY in self._groups else {}
        for symbol in symbols:
            relevant.update(self._groups_over[symbol])
        for group in relevant.values():
            if group.actor is not actor and group.definers <= self._actor_of.keys():
                self._enforcer_of(group).precede(actor)

    def _enforcer_of(self, group: _Checks) -> OpActor:
        if group.actor is None:
            group.actor = KernelInferActor(None, group.symbols, group.checks)
            for node in group.definers:
                self._actor_of[node].precede(group.actor)
            self._attach(group.actor)
        return group.actor

    def _definers_of(self, symbols: Iterable[Symbol]) -> frozenset[Node]:
        return frozenset(self._definers[symbol] for symbol in symbols if symbol in self._definers)
