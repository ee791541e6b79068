"""The compile half's last step: from a built graph to a Program, which points at no node."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

from mindrt import operators as op
from mindrt.caching import OnceCache
from mindrt.compiler.building import BuiltGraph
from mindrt.compiler.stretches import Borders, cut, joined, schedule
from mindrt.compiler.templates import instantiate
from mindrt.errors import UnsupportedError
from mindrt.hooks.records import ActorFactory, Part
from mindrt.ir import Demand, Graph, Node, Operator
from mindrt.program import rows, table
from mindrt.program.rows import Action, OpRuntimeInfo
from mindrt.program.table import Declaration, Program, Template

if TYPE_CHECKING:
    from mindrt.compiler.pipeline import Compiler


class Tabulator:
    """Gives each structural row its action, which compiles the bodies, and lets plugins take the parts they want."""

    def __init__(self, built: BuiltGraph, compiler: Compiler) -> None:
        self._built = built
        self._compiler = compiler
        self._templates: list[Template] = []
        self._functions: list[Callable[..., Any]] = []

    def tabulate(self) -> Program:
        built = self._built
        graph = built.graph
        program = Program(
            slots=[Declaration(value.name, value.known_type) for value in built.slots],
            inputs=tuple(built.slots[value] for value in graph.inputs),
            input_devices=tuple(device.name for device in built.input_devices),
            outputs=tuple(built.slots[value] for value in graph.outputs),
            defines=graph.defines,
            checks_inputs=bool(graph.defines) or not graph.symbols,
            checks=graph.checks,
            parts=(),
            merged=self._compiler.options.strategy == "merged",
            weights={slot: built.weights[value] for value, slot in built.slots.items() if value in built.weights},
            kernels=[launcher.kernel for launcher in built.steps.values()],
            devices=self._compiler.setup.devices,
            templates=self._templates,
            functions=self._functions,
            padding=graph.padding,
        )
        return schedule(program, list(self._rows(program)), built.index)

    def _rows(self, program: Program) -> Iterator[OpRuntimeInfo]:
        every = list(self._built.index.nodes)
        borders = Borders(program, every)
        factories = self._compiler.setup.registry.actor_factories
        for part in cut(every, program.merged):
            node = self._built.index.nodes[part[0]]
            is_stretch = part[0].action is not None
            is_built_in = is_stretch or node.operator in _ACTIONS
            # The built-in actors rank as if they had the priority 0, and go before their equals.
            asked = [factory for factory in factories if factory.priority > 0 or not is_built_in]
            if asked and (taken := self._offer(part, borders if is_stretch else None, asked)):
                yield taken
            elif is_stretch:
                yield from part
            elif is_built_in:
                yield replace(part[0], action=_ACTIONS[node.operator](self, node))
            else:
                raise UnsupportedError(f"{node.place}: no plugin has an actor for {node.operator.name}.")

    def _offer(
        self, part: Sequence[OpRuntimeInfo], borders: Borders | None, factories: Sequence[ActorFactory]
    ) -> OpRuntimeInfo | None:
        built = self._built
        nodes, values = built.index
        offer = Part(
            nodes=tuple(nodes[row] for row in part),
            inputs=tuple(values[slot] for slot in (borders.inputs_of(part) if borders else part[0].inputs)),
            outputs=tuple(values[slot] for slot in (borders.outputs_of(part) if borders else part[0].outputs)),
            device=self._compiler.setup.devices[part[0].device],
            program=built,
            compiler=self._compiler,
        )
        for factory in factories:
            if actor := factory.create(offer):
                # Linking gives an actor its arrows, so each later actor set needs one of its own.
                actors = chain([actor], iter(partial(factory.create, offer), None))
                action = rows.PluginActor(self._keep(partial(next, actors)), tuple(actor.describe()))
                ends = ([built.slots[value] for value in side] for side in (actor.inputs, actor.outputs))
                return replace(joined(part, *ends), action=action)
        return None

    def _keep(self, function: Callable[..., Any]) -> int:
        self._functions.append(function)
        return len(self._functions) - 1

    def _branch(self, node: Node) -> Action:
        if_true, if_false = (self._body(node, name) for name in ("if_true", "if_false"))
        return rows.Branch(if_true, if_false, cast("int | None", node.attributes["equals"]))

    def _repeat(self, node: Node) -> Action:
        return rows.Repeat(self._body(node, "body"), node.attribute("carried", int))

    def _body(self, node: Node, name: str) -> Program:
        return self._compiler.program_of_body(node.attribute(name, Graph))

    def _find_tokens(self, node: Node) -> Action:
        keeps_empty, only_ends = (node.attribute(name, bool) for name in ("keeps_empty", "only_ends"))
        return rows.FindTokens(node.integers("read"), keeps_empty, only_ends)

    def _call_python(self, node: Node) -> Action:
        function = cast("Callable[..., Any]", node.attributes["function"])
        return rows.CallPython(self._keep(function), bool(node.attributes["on_device"]))

    def _specialise(self, node: Node) -> Action:
        asked = zip(node.inputs, node.attribute("demands", tuple), strict=True)
        demands = tuple(None if value.known_type and demand is Demand.RANK else demand for value, demand in asked)
        transform = partial(instantiate, node.attribute("template", Graph), self._compiler.folder)
        self._templates.append(Template(demands, transform, self._compiler.program_of, OnceCache(table.MOST_VARIANTS)))
        return rows.Specialise(len(self._templates) - 1)


_ACTIONS: Mapping[Operator, Callable[[Tabulator, Node], Action]] = {
    op.any_type: Tabulator._specialise,
    op.branch: Tabulator._branch,
    op.find_tokens: Tabulator._find_tokens,
    op.python_call: Tabulator._call_python,
    op.read_shape: lambda _, node: rows.ReadShape(),
    op.read_sizes: lambda _, node: rows.ReadSizes(),
    op.repeat: Tabulator._repeat,
    op.transfer: lambda _, node: rows.Transfer(node.attribute("source", str)),
}
