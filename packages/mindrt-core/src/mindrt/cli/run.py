"""`mindrt run`."""

from pathlib import Path

import click
import numpy as np

from mindrt.cli.files import widened, write_npz
from mindrt.cli.inputs import Inputs
from mindrt.cli.job import Job, takes_inputs, takes_job
from mindrt.cli.terminal import Examples, json_option, show_json, show_table, working
from mindrt.ir import Array
from mindrt.ir.types import format_type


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
        show_json({name: widened(array).tolist() for name, array in results.items()})
    else:
        rows = ((name, format_type(array.dtype, array.shape), _preview(array)) for name, array in results.items())
        show_table(("Output", "Type", "Values"), rows)


def _preview(array: Array) -> str:
    return np.array2string(widened(array).ravel(), precision=4, threshold=8, edgeitems=3, max_line_width=1000)
