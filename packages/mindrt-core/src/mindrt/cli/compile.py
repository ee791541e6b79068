"""`mindrt compile`."""

from functools import partial
from pathlib import Path

import click

from mindrt.cli.inputs import Inputs
from mindrt.cli.job import Job, takes_inputs, takes_job
from mindrt.cli.terminal import Examples, note, safe, working
from mindrt.loading.ahead import compile_ahead
from mindrt.loading.cached import folder_at
from mindrt.options import CACHE_VARIABLE, Options


@click.command(
    "compile",
    cls=Examples,
    epilog="""
    mindrt compile model.onnx --cache build/mindrt
    mindrt compile model.onnx --cache build/mindrt --target avx2 --target avx512
    mindrt compile vad.onnx --cache build/mindrt --input sample.npz
    mindrt compile --cache build/mindrt --prune
    """,
)
@takes_inputs
@click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="NAME",
    help="Compile for this instruction set. Repeat it for more.  [default: this machine's]",
)
@click.option("--prune", is_flag=True, help="Remove the entries that this version cannot use.")
@partial(takes_job, optional=True)
def compile_command(job: Job, inputs: Inputs, targets: tuple[str, ...], prune: bool) -> None:
    """Compile a model into a folder, from which `load(..., cache=FOLDER)` starts at once.

    Given inputs, it also runs the model, which compiles the parts whose types only a run shows.
    """
    options = Options.from_keywords(**job.options)
    if (folder := options.cache_folder) is None:
        raise click.UsageError(f"name the folder, with --cache or {CACHE_VARIABLE}.")
    if not job.source and not prune:
        raise click.UsageError("name a MODEL to compile, or pass --prune.")
    if prune:
        for path in folder_at(folder).prune():
            click.echo(safe(f"Removed {path}"))
    if not job.source:
        return
    if inputs.are_given:
        with job.load() as model, working("Running"):
            for _, feeds in inputs.each(model.report().signature):
                model.run(feeds)
    with working(f"Compiling {job.source}"):
        entries = compile_ahead(job.source, options, Path(folder), targets or [None])
    for entry in entries:
        click.echo(safe(f"Wrote {entry.path} ({entry.path.stat().st_size / 1e6:.1f} MB)"))
    if any(not it.variants.values() for program in entries[0].program.family() for it in program.templates):
        note(
            "Some parts are compiled only when a run shows their types. Pass --input to compile those that it reaches."
        )
