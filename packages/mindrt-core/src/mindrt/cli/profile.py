"""`mindrt profile`."""

from dataclasses import asdict
from pathlib import Path

import click

from mindrt.cli.inputs import Inputs
from mindrt.cli.job import Job, takes_inputs, takes_job
from mindrt.cli.terminal import Examples, json_option, note, show_json, show_table, working
from mindrt.observers import Profiler


@click.command(
    cls=Examples,
    epilog="""
    mindrt profile model.onnx --dim batch=8 --top 10
    mindrt profile model.onnx --input feeds.npz --trace trace.json
    """,
)
@takes_inputs
@click.option("--runs", type=click.IntRange(min=1), default=10, show_default=True, help="After one that warms up.")
@click.option("--top", type=click.IntRange(min=1), default=20, show_default=True, help="The table's most rows.")
@click.option("--trace", type=click.Path(dir_okay=False, path_type=Path), help="Write a trace that Perfetto opens.")
@json_option
@takes_job
def profile(job: Job, inputs: Inputs, runs: int, top: int, trace: Path | None, as_json: bool) -> None:
    """Time each kernel of a model.

    Kernels are launched one by one for this, so their total is more than `mindrt bench` reports.
    """
    model = job.load()
    feeds, profiler = inputs.one(model.report().signature), Profiler()
    with working("Profiling", animated=False):
        model.run(feeds, observers=[Profiler()])
        for _ in range(runs):
            model.run(feeds, observers=[profiler])
    if trace:
        profiler.save_trace(trace)
        note(f"Wrote {trace}.")
    rows = profiler.rows()
    if as_json:
        show_json({"runs": runs, "kernels": list(map(asdict, rows))})
        return
    total = sum(row.seconds for row in rows)
    show_table(
        ("ms a run", "Share", "Kernel", "Device", "Nodes"),
        ((1e3 * it.seconds / runs, f"{it.seconds / total:.1%}", it.kernel, it.device, it.nodes) for it in rows[:top]),
    )
    click.echo(f"{len(rows)} kernels take {1e3 * total / runs:.4g} ms a run.")
