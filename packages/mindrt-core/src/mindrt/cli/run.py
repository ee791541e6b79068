"""`mindrt run`."""

import reprlib
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import click
import numpy as np

from mindrt.cli.files import to_json, widened, write_npz
from mindrt.cli.inputs import Inputs
from mindrt.cli.job import Job, takes_inputs, takes_job
from mindrt.cli.terminal import Examples, json_option, show_json, show_table, working
from mindrt.ir.signature import TensorType
from mindrt.ir.types import format_type

_MOST_SHOWN = 4
"""Of the elements of a sequence or a map."""


@click.command(
    cls=Examples,
    epilog="""
    mindrt run model.onnx --input feeds.npz --output results.npz
    mindrt run model.onnx -i audio=chunk.npy -i rate=16000 --json
    mindrt run model.onnx --dim batch=8
    """,
)
@takes_inputs
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the results to this .npz.")
@click.option("--only", multiple=True, metavar="NAME", help="Compute just this output. Repeat it for more.")
@click.option("--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Stop a run that takes longer.")
@json_option
@takes_job
def run(
    job: Job, inputs: Inputs, output: Path | None, only: tuple[str, ...], timeout: float | None, as_json: bool
) -> None:
    """Run a model once.

    MODEL is a file, or hf://org/repo[@revision]/file.
    """
    if output and output.suffix != ".npz":
        raise click.BadParameter("its name must end in .npz. For JSON, redirect --json.", param_hint="--output")
    model = job.load()
    feeds = inputs.one(model.report().signature)
    with working("Running"):
        results = model.run(feeds, outputs=only or None, timeout=timeout)
    if output:
        write_npz(output, results)
    if as_json:
        show_json({name: to_json(result) for name, result in results.items()})
    else:
        rows = ((name, _type_of(it, model.outputs[name]), _preview(it)) for name, it in results.items())
        show_table(("Output", "Type", "Values"), rows)


def _type_of(result: object, declared: TensorType) -> str:
    return format_type(result.dtype, result.shape) if isinstance(result, np.ndarray) else str(declared)


def _preview(result: object) -> str:
    if isinstance(result, list):
        return f"[{_first_few(map(_preview, result), len(result))}]"
    if isinstance(result, dict):
        return f"{{{_first_few((f'{key!r}: {_preview(it)}' for key, it in result.items()), len(result))}}}"
    if not isinstance(result, np.ndarray):
        return f"{result:.4g}" if isinstance(result, float) else reprlib.repr(result)
    elements = (result if result.dtype.hasobject else widened(result)).ravel()
    return np.array2string(
        elements, precision=4, threshold=8, edgeitems=3, max_line_width=1000, formatter={"object": reprlib.repr}
    )


def _first_few(previews: Iterable[str], count: int) -> str:
    rest = [f"and {count - _MOST_SHOWN:,} more"] if count > _MOST_SHOWN else []
    return ", ".join([*islice(previews, _MOST_SHOWN), *rest])
