"""`mindrt inspect`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mindrt.actors.factory import ActorFactory, Part
from mindrt.cli.job import Job, takes_job
from mindrt.cli.picture import FORMATS, Box
from mindrt.cli.terminal import Examples, json_option, note, show_json, show_table
from mindrt.hooks.markers import hookimpl
from mindrt.ir import Node, Value, origins_of
from mindrt.model import Model

if TYPE_CHECKING:
    from mindrt.frontends.onnx.syntax import OnnxGraph


@dataclass(frozen=True)
class Placed:
    """A kernel, or a node that has an actor of its own, such as a branch or a copy."""

    name: str
    device: str
    results: list[str]
    nodes: list[str]
    """The model's own, which it stands for."""
    fallback: str
    """Why the device's own kernel for them is not in use."""
    note: str


class Census:
    """A plugin that notes each node as its actor is made, within control flow too."""

    def __init__(self) -> None:
        self.placed: dict[Node, Placed] = {}

    @hookimpl
    def mindrt_actors(self) -> Iterable[ActorFactory]:
        return [ActorFactory("census", self._note, priority=2**31)]

    def _note(self, part: Part) -> None:
        for node in part.nodes:
            step = part.program.steps.get(node)
            self.placed[node] = Placed(
                name=step.kernel.name if step else node.operator.name,
                device=part.device.name,
                results=[str(value.known_type or "any") for value in node.outputs],
                nodes=list(map(str, node.origins)),
                fallback=node.info.note if node.info else "",
                note=step.kernel.note if step else "",
            )


@click.command(
    cls=Examples,
    epilog="""
    mindrt inspect model.onnx --kernels
    mindrt inspect model.onnx --device cuda --picture graph.svg
    """,
)
@click.option("--kernels", "in_full", is_flag=True, help="List every kernel with its nodes, not just their counts.")
@click.option(
    "--picture",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the compiled graph into this .svg file, or .dot for Graphviz.",
)
@json_option
@takes_job
def inspect(job: Job, in_full: bool, picture: Path | None, as_json: bool) -> None:
    """Show a model's signature, operators, kernels and fallbacks."""
    if picture and picture.suffix not in FORMATS:
        raise click.BadParameter(f"its name must end in {' or '.join(FORMATS)}.", param_hint="--picture")
    census = Census()
    model = job.load(plugins=[census])
    kernels = list(census.placed.values())
    fallbacks = [kernel for kernel in kernels if kernel.fallback]
    operators = Counter(_operators(model, census.placed)).most_common()
    sides = {"inputs": model.inputs, "optional_inputs": model._signature.optional, "outputs": model.outputs}
    if picture:
        picture.write_text(FORMATS[picture.suffix](_boxes(model, census)), encoding="utf-8")
        note(f"Wrote {picture}.")
    if as_json:
        signature = {
            side: {name: {"dtype": type.dtype and type.dtype.name, "shape": type.shape} for name, type in types.items()}
            for side, types in sides.items()
        }
        placed = {"kernels": list(map(asdict, kernels)), "fallbacks": list(map(asdict, fallbacks))}
        show_json({**signature, "metadata": model.metadata, "operators": dict(operators), **placed})
        return
    for side, types in sides.items():
        show_table((side.replace("_", " ").capitalize(), "Type"), types.items())
    show_table(("Metadata", "Value"), model.metadata.items())
    show_table(("Operator", "Nodes"), operators)
    if in_full:
        rows = ((it.name, it.device, ", ".join(it.results), ", ".join(it.nodes), it.note) for it in kernels)
        show_table(("Kernel", "Device", "Results", "Nodes", "Note"), rows)
    else:
        counts = Counter((kernel.name, kernel.device) for kernel in kernels).most_common()
        show_table(("Kernel", "Device", "Count"), ((*kind, count) for kind, count in counts))
    reasons = Counter((kernel.fallback, kernel.device) for kernel in fallbacks).most_common()
    show_table(("Fallback", "Runs on", "Kernels"), ((*reason, count) for reason, count in reasons))
    if not fallbacks:
        click.echo("Nothing fell back.")


def _operators(model: Model, compiled: Iterable[Node]) -> Iterable[str]:
    """The kind of each of the model's own nodes. Only an ONNX source keeps those that were folded away."""
    from mindrt.frontends.onnx import OnnxSource

    def within(graph: "OnnxGraph") -> Iterator[str]:
        for node in graph.nodes:
            yield node.operator
            for body in node.bodies:
                yield from within(body)

    if isinstance(model._source, OnnxSource):
        return within(model._source.model.graph)
    return [origin.kind for origin in origins_of(compiled)]


def _boxes(model: Model, census: Census) -> list[Box]:
    """The inputs, the kernels and the outputs, each after all that it reads."""
    graph = model._built().program.graph
    boxes: list[Box] = []
    makers: dict[Value, int] = {}
    inputs = dict(zip(graph.inputs, model.inputs.items(), strict=True))

    def add(title: str, detail: str, kind: str, reads: Iterable[Value], gives: Iterable[Value] = ()) -> None:
        for value in reads:
            if value in inputs:  # beside its first reader, so that a decoder's caches do not all pile up at the top
                name, type = inputs.pop(value)
                add(name, f"input, {type}", "boundary", (), [value])
        boxes.append(Box(title, detail, kind, tuple({makers[value]: None for value in reads if value in makers})))
        makers.update(dict.fromkeys(gives, len(boxes) - 1))

    for node, kernel in census.placed.items():
        title = f"{kernel.name} on {kernel.device}: {', '.join(kernel.results)}"
        add(title, ", ".join(kernel.nodes), "fallback" if kernel.fallback else "kernel", node.inputs, node.outputs)
    for value, (name, type) in zip(graph.outputs, model.outputs.items(), strict=True):
        add(name, f"output, {type}", "boundary", [value])
    return boxes
