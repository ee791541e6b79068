"""Splits off what cannot be built before a run, and builds it once a run has shown enough."""

from contextlib import suppress
from dataclasses import replace

from mindrt import operators as op
from mindrt.errors import MindrtError
from mindrt.ir import Builder, Demand, Folder, Graph, Node, Renaming, Symbol, Value, ValueType, inline, prune
from mindrt.program.table import Key, Program, Seen


def split_template(graph: Graph) -> Graph:
    """Move the deferred nodes, and all that depends on them, into `any_type` nodes at the graph's end."""
    early: list[Node] = []
    late: list[Node] = []
    values: set[Value] = set()
    symbols: set[Symbol] = set()
    effects = False
    for node in graph.nodes:
        follows = late and (
            not values.isdisjoint(node.inputs)
            or (symbols and not symbols.isdisjoint(node.symbols))
            or (effects and node.has_effects)
        )
        if follows or node.operator is op.deferred:
            late.append(node)
            values.update(node.outputs)
            symbols.update(node.defines)
            effects = effects or node.has_effects
        else:
            early.append(node)
    if not late:
        return graph

    late_checks = tuple(check for check in graph.checks if not symbols.isdisjoint(check.symbols))
    stages = _cut_after_calls(late)
    last_reader = {value: index for index, stage in enumerate(stages) for node in stage for value in node.inputs}
    last_reader |= dict.fromkeys(graph.outputs, len(stages))
    renamed = Renaming()
    for index, stage in enumerate(stages):
        own = [value for node in stage for value in node.outputs]
        results = tuple(value for value in own if last_reader.get(value, index) > index)
        checks = late_checks if stage is stages[-1] else ()
        template, demands = _make_template(Graph((), results, tuple(stage), checks), set(own))
        attributes = {"template": template, "demands": tuple(demands.values())}
        holder = Node(op.any_type, renamed.of(demands), attributes, (), stage[0].origins)
        holder.outputs = tuple(Value(None, value.name, holder) for value in results)
        renamed.update(zip(results, holder.outputs, strict=True))
        early.append(holder)
    return replace(
        graph,
        outputs=renamed.of(graph.outputs),
        nodes=tuple(early),
        checks=tuple(check for check in graph.checks if symbols.isdisjoint(check.symbols)),
    )


def _cut_after_calls(late: list[Node]) -> list[list[Node]]:
    """What follows a Python call waits for another run in any case. Nested, each such rest would be copied again.

    A cut loses the types and the symbols of what crosses it, so there is none after the first of those.
    """
    stages: list[list[Node]] = [[]]
    is_untyped = True
    for node in late:
        if is_untyped and stages[-1] and stages[-1][-1].operator is op.python_call and stages[-1][-1].outputs:
            stages.append([])
        stages[-1].append(node)
        is_untyped = is_untyped and not node.defines and not any(value.known_type for value in node.outputs)
    return stages


def _make_template(late: Graph, own: set[Value]) -> tuple[Graph, dict[Value, Demand]]:
    """`late` with inputs for what it reads from outside, and how much must be known of each of those."""
    demands: dict[Value, Demand] = {}
    repeated: dict[Node, None] = {}
    for node in late.nodes:
        asked = node.attribute("demands", tuple) if node.operator is op.deferred else ()
        for value, demand in zip(node.inputs, asked or [Demand.RANK] * len(node.inputs), strict=True):
            if value in own or value.constant is not None:
                continue
            if value.producer and value.producer.operator is op.sizes and demand is Demand.RANK:
                # Repeated inside, where its elements stay known as expressions.
                repeated[value.producer] = None
            else:
                demands[value] = max(demand, demands.get(value, demand))
    nodes = (*(node for node in repeated if node.output not in demands), *late.nodes)
    return replace(late, inputs=tuple(demands), nodes=nodes), demands


def instantiate(template: Graph, folder: Folder | None, key: Key) -> Graph:
    """A copy of `template` for inputs of the kind that `key` describes."""
    with Builder(folder) as builder:
        inputs = [input_for(builder, value, seen) for value, seen in zip(template.inputs, key, strict=True)]
        return prune(builder.finish(inline(template, *inputs)))


def specialise_like(program: Program, like: Program) -> None:
    """Compile the variants that `like` has, which is another compilation of the same model."""
    for template, known in zip(program.templates, like.templates, strict=False):
        if template.demands == known.demands:
            for key, variant in known.variants.items():
                # On another target the templates may differ, and a run compiles whatever it then misses.
                with suppress(MindrtError):
                    specialise_like(template.variant(key), variant)
    for body, known_body in zip(program.bodies, like.bodies, strict=False):
        specialise_like(body, known_body)


def input_for(builder: Builder, value: Value, seen: Seen | None) -> Value:
    """Add the input that stands for `value`, and return what the graph should read in its place."""
    if seen is None:
        return builder.input(value.known_type, value.name, defines=())
    if seen.shape is None:
        source = f"input {value.name!r}" if value.name else ""
        shape = tuple(Symbol(f"{value.name or 'value'}.shape[{axis}]", source) for axis in range(seen.rank))
        return builder.input(ValueType(seen.dtype, shape), value.name)
    added = builder.input(ValueType(seen.dtype, seen.shape), value.name)
    return added if seen.contents is None else builder.constant(seen.contents, value.name)
