"""`mindrt verify`."""

from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass
from statistics import median

import click

from mindrt.cli.bench import take_turns
from mindrt.cli.comparing.bisection import Bisection
from mindrt.cli.comparing.differences import OutputError, difference
from mindrt.cli.comparing.layers import LayerError, layer_errors
from mindrt.cli.inputs import Feeds, Inputs
from mindrt.cli.job import Job, takes_inputs, takes_job
from mindrt.cli.terminal import Examples, json_option, note, safe, show_json, show_table, working
from mindrt.ir import dtypes
from mindrt.model import Model, Results

_TOLERANCES = {None: 1e-4, "float16": 2e-2, "bfloat16": 2e-2, "int8": 1e-1}


@click.command(
    cls=Examples,
    epilog="""
    mindrt verify model.onnx --dim batch=2
    mindrt verify model.onnx --input feeds.npz --device cuda --against cpu
    mindrt verify model.onnx --input feeds.npz --precision int8
    """,
)
@takes_inputs
@click.option("--against", metavar="DEVICE", help="The reference's device.  [default: the same as --device]")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="The largest difference, as a share of a tensor's largest value where that is above 1.  "
    "[default: 1e-4, or 2e-2 for 16-bit floats, or 1e-1 for int8]",
)
@click.option(
    "--layers",
    type=click.IntRange(min=0),
    default=10,
    show_default=True,
    help="With --precision, how many of the layers that lose most to show. 0 saves a run for each layer.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=1.0,
    show_default=True,
    help="With --precision, how long to time the model with it, and again without.",
)
@json_option
@takes_job
def verify(
    job: Job, inputs: Inputs, against: str | None, tolerance: float | None, layers: int, seconds: float, as_json: bool
) -> None:
    """Check a model against its unfused graph, or another device, and show what --precision costs and gains.

    The reference is unfused, at the model's own precision. If the outputs differ, this names the first node that
    does, and exits with the status 1.
    """
    subject = job.load()
    with job.load(device=against or job.options["device"], fuse=False, precision=None) as reference:
        feeds = inputs.one(subject.signature)
        with working("Running both"):
            expected, actual = reference.run(feeds), subject.run(feeds)
    differences = {name: difference(actual[name], expected[name]) for name in expected}
    precision = job.options["precision"]
    if tolerance is None:
        halves = any(getattr(it, "dtype", None) in dtypes.HALVES for it in (*feeds.values(), *expected.values()))
        tolerance = _TOLERANCES[precision or ("float16" if halves else None)]
    if precision and not inputs.given:
        note("These inputs are made up. Pass real ones with --input to see what the precision costs on your data.")
    trade = _Trade.of(job, subject, feeds, (actual, expected), layers, seconds) if precision else None
    agrees = all(each <= tolerance for each in differences.values())
    bisect = Bisection(subject.source, (subject.options, reference.options), feeds, tolerance).first_to_differ
    culprit = None if agrees else bisect()
    if as_json:
        place = {"first_node": culprit and culprit.node, "within": culprit.within if culprit else ()}
        verdict = {"agrees": agrees, "tolerance": tolerance, "differences": differences, **place}
        show_json(verdict | ({"precision": asdict(trade)} if trade else {}))
    else:
        if trade:
            trade.show(differences)
        else:
            show_table(("Output", "Difference"), differences.items())
        blame = culprit and f"The first to differ is {', in '.join((culprit.node, *culprit.within))}."
        click.echo(safe(blame or f"All agree within {tolerance:g}."))
    if not agrees:
        raise click.exceptions.Exit(1)


@dataclass(frozen=True)
class _Trade:
    """What a precision costs and gains."""

    name: str
    outputs: dict[str, OutputError]
    layers: list[LayerError]
    narrowed_kernels: int
    milliseconds: float
    own_milliseconds: float
    """At the model's own precision, and otherwise with the same options."""

    @staticmethod
    def of(
        job: Job, subject: Model, feeds: Feeds, results: tuple[Results, Results], layers: int, seconds: float
    ) -> "_Trade":
        with job.load(precision=None) as own, working("Timing", animated=False):
            own.run(feeds)
            times = take_turns({"subject": subject.run, "own": own.run}, feeds, seconds)
        actual, expected = results
        return _Trade(
            name=str(subject.options.precision),
            outputs={name: OutputError.of(actual[name], expected[name]) for name in expected},
            layers=layer_errors(subject, feeds)[:layers] if layers else [],
            narrowed_kernels=sum(kernel.compute_dtype is not None for kernel in subject.report().kernels),
            milliseconds=median(times["subject"]),
            own_milliseconds=median(times["own"]),
        )

    def show(self, differences: Mapping[str, float]) -> None:
        columns = ("Output", "Difference", "Relative error", "Least cosine", "Same largest")
        show_table(columns, ((name, differences[name], *astuple(error)) for name, error in self.outputs.items()))
        show_table(("Layer", "Its own error", "What it alone does to the outputs"), map(astuple, self.layers))
        if not self.narrowed_kernels:
            click.echo(f"No kernel computes in {self.name}. `mindrt inspect --precision {self.name}` says why.")
        click.echo(
            f"A run takes {self.milliseconds:.4g} ms with {self.name}, and {self.own_milliseconds:.4g} ms without: "
            f"{self.own_milliseconds / self.milliseconds:.2f} times the speed."
        )
