"""`mindrt inspect`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import click

from mindrt.cli.job import Job, takes_job
from mindrt.cli.picture import FORMATS, Box
from mindrt.cli.terminal import Examples, json_option, note, show_json, show_table
from mindrt.ir import dtypes
from mindrt.ir.signature import ContainerType, TensorType
from mindrt.program.report import GraphReport, KernelReport, Report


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
    """Show a model's signature, operators, kernels and fallbacks, and what --precision leaves in float32."""
    if picture and picture.suffix not in FORMATS:
        raise click.BadParameter(f"its name must end in {' or '.join(FORMATS)}.", param_hint="--picture")
    report = job.load().report()
    kernels = report.kernels
    fallbacks = report.fallbacks
    in_float32 = [kernel for kernel in kernels if kernel.stays_float32]
    declared = report.signature
    # Only a front end can count the nodes that were folded away.
    operators = Counter(declared.operators or (it.kind for it in {node for kernel in kernels for node in kernel.nodes}))
    sides = {"inputs": declared.inputs, "optional_inputs": declared.optional, "outputs": declared.outputs}
    if picture:
        picture.write_text(FORMATS[picture.suffix](_boxes(report)), encoding="utf-8")
        note(f"Wrote {picture}.")
    if as_json:
        signature = {side: {name: _type_as_json(type) for name, type in types.items()} for side, types in sides.items()}
        lists = {"kernels": kernels, "fallbacks": fallbacks, "stays_float32": in_float32}
        placed = {name: list(map(_as_json, listed)) for name, listed in lists.items()}
        show_json({**signature, "metadata": declared.metadata, "operators": dict(operators.most_common()), **placed})
        return
    for side, types in sides.items():
        show_table((side.replace("_", " ").capitalize(), "Type"), types.items())
    show_table(("Metadata", "Value"), declared.metadata.items())
    show_table(("Operator", "Nodes"), operators.most_common())
    if in_full:
        rows = (
            (_title(it), it.device, ", ".join(it.results), ", ".join(map(str, it.nodes)), it.note) for it in kernels
        )
        show_table(("Kernel", "Device", "Results", "Nodes", "Note"), rows)
    else:
        counts = Counter((_title(kernel), kernel.device) for kernel in kernels).most_common()
        show_table(("Kernel", "Device", "Count"), ((*kind, count) for kind, count in counts))
    show_table(("Stays in float32", "Kernels"), Counter(kernel.stays_float32 for kernel in in_float32).most_common())
    reasons = Counter((kernel.fallback, kernel.device) for kernel in fallbacks).most_common()
    show_table(("Fallback", "Runs on", "Kernels"), ((*reason, count) for reason, count in reasons))
    if not fallbacks:
        click.echo("Nothing fell back.")


def _title(kernel: KernelReport) -> str:
    return kernel.name if kernel.compute_dtype is None else f"{kernel.name} in {kernel.compute_dtype}"


def _type_as_json(type: TensorType) -> dict[str, object]:
    if isinstance(type, ContainerType):
        key = {} if type.key is None else {"key": dtypes.name(type.key)}
        return {"kind": type.kind, **key, "content": _type_as_json(type.content)}
    return {"dtype": None if type.dtype is None else dtypes.name(type.dtype), "shape": type.shape}


def _as_json(kernel: KernelReport) -> dict[str, object]:
    return {
        "name": kernel.name,
        "device": kernel.device,
        "results": kernel.results,
        "nodes": list(map(str, kernel.nodes)),
        "compute_dtype": None if kernel.compute_dtype is None else kernel.compute_dtype.name,
        "stays_float32": kernel.stays_float32,
        "fallback": kernel.fallback,
        "note": kernel.note,
    }


def _boxes(report: Report) -> list[Box]:
    """The inputs, the kernels and the outputs, each after all that it reads."""
    boxes: list[Box] = []

    def add(title: str, detail: str, kind: str, sources: Iterable[int] = ()) -> int:
        boxes.append(Box(title, detail, kind, tuple(dict.fromkeys(sources))))
        return len(boxes) - 1

    def draw(graph: GraphReport, inputs: Mapping[int, tuple[str, object]], outputs: Mapping[str, object]) -> None:
        makers: dict[int, int] = {}

        def sources(tensors: Iterable[int]) -> list[int]:
            for tensor in tensors:
                # Beside its first reader, so that a decoder's caches do not all pile up at the top.
                if tensor in inputs and tensor not in makers:
                    name, type = inputs[tensor]
                    makers[tensor] = add(name, f"input, {type}", "boundary")
            return [makers[tensor] for tensor in tensors if tensor in makers]

        for kernel in graph.kernels:
            title = f"{kernel.name} on {kernel.device}: {', '.join(kernel.results)}"
            kind = "fallback" if kernel.fallback else "kernel"
            box = add(title, ", ".join(map(str, kernel.nodes)), kind, sources(kernel.reads))
            makers.update(dict.fromkeys(kernel.gives, box))
            for body in kernel.bodies:
                draw(body, {}, {})
        for tensor, (name, type) in zip(graph.outputs, outputs.items(), strict=False):
            add(name, f"output, {type}", "boundary", sources([tensor]))

    signature = report.signature
    draw(report.graph, dict(zip(report.graph.inputs, signature.inputs.items(), strict=True)), signature.outputs)
    return boxes
