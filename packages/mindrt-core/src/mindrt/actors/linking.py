"""Gives each part of a program its actor, and joins them with arrows: for values, symbols, checks and effects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from mindrt.actors.actor import OpActor
from mindrt.actors.actor_set import ActorSet
from mindrt.actors.any_type import AnyTypeKernelActor
from mindrt.actors.boundary import EntryActor, ExitActor
from mindrt.actors.control_flow import BranchActor, LoopActor
from mindrt.actors.host import CopyActor, FindTokensActor, PythonCallActor, ReadShapeActor, ReadSizesActor
from mindrt.actors.kernels import KernelActor, KernelInferActor, Plan, SuperKernelActor
from mindrt.errors import MindrtError
from mindrt.ir import Check, Sizes, Symbol
from mindrt.program import rows
from mindrt.program.rows import OpRuntimeInfo, Slot
from mindrt.program.table import Program, Stretch

_AT_ENTRY: frozenset[OpRuntimeInfo] = frozenset()
"""What the checks on the inputs' sizes wait for. Those hold up every actor."""


def link(program: Program) -> ActorSet:
    linker = _Linker(program)
    for part in program.parts:
        if isinstance(part, Stretch):
            actor = (SuperKernelActor if program.merged else KernelActor)(program, part)
            linker.add(actor, part.rows, part.inputs, part.outputs)
        else:
            linker.add(_structural_actor(program, part), [part], part.inputs, part.outputs)
    return linker.finish()


def _structural_actor(program: Program, row: OpRuntimeInfo) -> OpActor:
    match row.action:
        case rows.Branch() as branch:
            return BranchActor(program, row, branch, link)
        case rows.Repeat() as repeat:
            return LoopActor(program, row, repeat, link)
        case rows.Specialise(template):
            return AnyTypeKernelActor(row.place, row.inputs, row.outputs, program.templates[template], link)
        case rows.Transfer():
            return CopyActor(program, row)
        case rows.ReadSizes():
            return ReadSizesActor(program, row)
        case rows.ReadShape():
            return ReadShapeActor(program, row)
        case rows.FindTokens() as rule:
            return FindTokensActor(program, row, rule)
        case rows.CallPython() as call:
            return PythonCallActor(program, row, call)
        case rows.PluginActor(maker, _):
            actor: OpActor = program.functions[maker]()
            return actor
    raise AssertionError(f"{row.place} has no action")


class _Checks:
    """The checks that wait for the same rows to bind their symbols."""

    def __init__(self, definers: frozenset[OpRuntimeInfo]) -> None:
        self.definers = definers
        self.checks: list[Check] = []
        self.symbols: set[Symbol] = set()
        self.actor: OpActor | None = None


class _Linker:
    """Takes the actors in the program's order."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._entry = EntryActor(program)
        self._actors: list[OpActor] = []
        self._sources: dict[Slot, tuple[OpActor, int]] = {it: (self._entry, n) for n, it in enumerate(program.inputs)}
        self._definers = {symbol: row for row in program.rows for symbol in row.defines}
        self._actor_of: dict[OpRuntimeInfo, OpActor] = {}
        self._last_effect: OpActor | None = None
        self._groups: dict[frozenset[OpRuntimeInfo], _Checks] = {}
        self._groups_over: defaultdict[Symbol, dict[frozenset[OpRuntimeInfo], _Checks]] = defaultdict(dict)
        for check in program.checks:
            definers = self._definers_of(check.symbols)
            group = self._groups.setdefault(definers, _Checks(definers))
            group.checks.append(check)
            group.symbols |= check.symbols
            for symbol in check.symbols:
                self._groups_over[symbol][definers] = group

    def add(
        self, actor: OpActor, members: Sequence[OpRuntimeInfo], inputs: Sequence[Slot], outputs: Sequence[Slot]
    ) -> None:
        symbols = frozenset().union(*(row.symbols for row in members)).difference(*(row.defines for row in members))
        if isinstance(members[0].action, rows.RunKernel):
            assert isinstance(actor, KernelActor)
            self._supply_plan(actor, symbols)
        else:
            self._wait_for_sizes(actor, symbols)
        if any(row.effects for row in members):
            if self._last_effect:
                self._last_effect.precede(actor)
            self._last_effect = actor
        self._attach(actor, inputs)
        self._sources.update({slot: (actor, index) for index, slot in enumerate(outputs)})
        self._actor_of.update(dict.fromkeys(members, actor))

    def finish(self) -> ActorSet:
        for group in self._groups.values():
            self._enforcer_of(group)
        exit = ExitActor(self._program)
        self._attach(exit, self._program.outputs)
        for actor in self._actors[:-1]:
            if not (actor.data_arrows or actor.control_arrows):
                actor.precede(exit)
        return ActorSet(self._program, self._entry, tuple(self._actors), exit)

    def _attach(self, actor: OpActor, inputs: Sequence[Slot] = ()) -> None:
        for index, slot in enumerate(inputs):
            if slot in self._program.weights:
                actor.bound[index] = self._program.weights[slot]
            else:
                source, output = self._sources[slot]
                source.connect(output, actor, index)
        if not actor.expected:
            self._entry.precede(actor)
        self._actors.append(actor)

    def _supply_plan(self, actor: KernelActor, symbols: frozenset[Symbol]) -> None:
        actor.bound.append(None)
        if not symbols:
            try:
                actor.bound[-1] = Plan(actor, Sizes())
                return
            except MindrtError:
                pass  # It may lie in a branch that is never taken. If it is reached, its infer actor fails the run.
        # Where checks wait for just the same rows, this infer actor enforces them, which saves one.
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
        for row in self._definers_of(symbols):
            self._actor_of[row].precede(actor)
        relevant = {_AT_ENTRY: self._groups[_AT_ENTRY]} if _AT_ENTRY in self._groups else {}
        for symbol in symbols:
            relevant.update(self._groups_over[symbol])
        for group in relevant.values():
            if group.actor is not actor and group.definers <= self._actor_of.keys():
                self._enforcer_of(group).precede(actor)

    def _enforcer_of(self, group: _Checks) -> OpActor:
        if group.actor is None:
            group.actor = KernelInferActor(None, group.symbols, group.checks)
            for row in group.definers:
                self._actor_of[row].precede(group.actor)
            self._attach(group.actor)
        return group.actor

    def _definers_of(self, symbols: Iterable[Symbol]) -> frozenset[OpRuntimeInfo]:
        return frozenset(self._definers[symbol] for symbol in symbols if symbol in self._definers)
