"""Cuts a program into the parts that get an actor each, and has the device record what it can of a stretch."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from mindrt.actors.factory import Part, Program
from mindrt.device.kernel import Declined
from mindrt.device.recording import Recording
from mindrt.device.runtime_info import OpRuntimeInfo
from mindrt.device.step import Step
from mindrt.ir import Layout, Node, Value


def cut(program: Program, merged: bool) -> Iterator[tuple[Node, ...]]:
    """A stretch ends at a change of device, after a data-dependent shape, and at a structural node."""
    stretch: list[Node] = []
    for node in program.graph.nodes:
        step = program.steps.get(node)
        if stretch and not (step and step.device is program.steps[stretch[0]].device):
            yield tuple(stretch)
            stretch = []
        stretch.append(node)
        if not (merged and step) or node.defines:
            yield tuple(stretch)
            stretch = []
    if stretch:
        yield tuple(stretch)


def inputs_of(nodes: Sequence[Node], program: Program) -> tuple[Value, ...]:
    """What `nodes` read from outside, less the weights."""
    own = {value for node in nodes for value in node.outputs}
    read = (value for node in nodes for value in node.inputs)
    return tuple(dict.fromkeys(value for value in read if value not in own and value not in program.weights))


def outputs_of(nodes: Sequence[Node], program: Program, results: Collection[Value]) -> tuple[Value, ...]:
    """What `nodes` produce that is one of the `results`, or that a node outside them reads."""
    inside, consumers = set(nodes), program.graph.consumers
    produced = (value for node in nodes for value in node.outputs)
    return tuple(it for it in produced if it in results or not inside.issuperset(consumers.get(it, ())))


def record(part: Part) -> list[Step]:
    """The stretch's steps, with each run of recordable kernels joined into one where the device agrees."""
    steps, results = [part.program.steps[node] for node in part.nodes], frozenset(part.outputs)
    joined = []
    for recordable, group in groupby(steps, lambda step: step.kernel.recordable and not step.info.defines):
        members = list(group)
        joined.extend((_record_run(members, part.program, results) if recordable else None) or members)
    return joined


def _record_run(steps: Sequence[Step], program: Program, results: Collection[Value]) -> list[Step] | None:
    # An alias has no bytes of its own to return. So one that is needed later is made again after the recording.
    needed = set(outputs_of([step.nodes[0] for step in steps], program, results))
    after: list[Step] = []
    inside: list[Step] = []
    read_inside: set[Value] = set()
    for step in reversed(steps):
        if step.kernel.aliases_input and step.info.outputs[0] in needed:
            after.insert(0, step)
            needed.add(step.info.inputs[0])
        if not step.kernel.aliases_input or step.info.outputs[0] in read_inside:
            inside.append(step)
            read_inside.update(step.info.inputs)
    inside.reverse()
    if len(inside) < 2:
        return None

    nodes = [step.nodes[0] for step in inside]
    made = [(value, layout) for step in inside if not step.kernel.aliases_input for value, layout in _results(step)]
    outputs = {value: layout for value, layout in made if value in needed}
    weights = {value: program.weights[value].array for value in read_inside if value in program.weights}
    recording = Recording(
        inputs_of(nodes, program),
        tuple(outputs),
        tuple((step.nodes[0], step.kernel) for step in inside),
        {value: array for value, array in weights.items() if array is not None},
    )
    device = steps[0].device
    kernel = device.record(recording)
    if isinstance(kernel, Declined):
        return None
    kernel.prepare()
    types = tuple(value.type for value in outputs)
    sizes = tuple(type.byte_size for type in types)
    info = OpRuntimeInfo(recording.inputs, recording.outputs, types, tuple(outputs.values()), sizes, kernel.workspaces)
    return [Step(nodes, kernel, info, device), *after]


def _results(step: Step) -> Iterator[tuple[Value, Layout]]:
    return zip(step.info.outputs, step.info.output_formats, strict=True)
