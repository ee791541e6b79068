"""`mindrt verify`."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace

import click
import numpy as np

from mindrt.cli.inputs import Feeds, Inputs
from mindrt.cli.job import Job, takes_inputs, takes_job
from mindrt.cli.terminal import Examples, json_option, safe, show_json, show_table, working
from mindrt.compiler.pipeline import Compiler
from mindrt.hooks.records import ImportContext, Source
from mindrt.hooks.setup import Setup
from mindrt.ir import Array, Graph, Node, dtypes
from mindrt.ir.signature import Signature, TensorType
from mindrt.model import Model
from mindrt.options import Options


@click.command(
    cls=Examples,
    epilog="""
    mindrt verify model.onnx --dim batch=2
    mindrt verify model.onnx --input feeds.npz --device cuda --against cpu
    """,
)
@takes_inputs
@click.option("--against", metavar="DEVICE", help="The reference's device.  [default: the same as --device]")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="The largest difference, as a share of a tensor's largest value where that is above 1.  "
    "[default: 1e-4, or 2e-2 for 16-bit floats]",
)
@json_option
@takes_job
def verify(job: Job, inputs: Inputs, against: str | None, tolerance: float | None, as_json: bool) -> None:
    """Check a model against its unfused graph, or another device.

    The reference is unfused, at the model's own precision. If the outputs differ, this names the first node that
    does, and exits with the status 1.
    """
    subject = job.load()
    reference = job.load(device=against or job.options["device"], fuse=False, precision=None)
    feeds = inputs.one(subject.report().signature)
    with working("Running both"):
        expected = reference.run(feeds)
        differences = _differences(subject.run(feeds), expected)
    if tolerance is None:
        halves = any(array.dtype in dtypes.HALVES for array in (*feeds.values(), *expected.values()))
        tolerance = 2e-2 if halves or job.options["precision"] else 1e-4
    agrees = all(difference <= tolerance for difference in differences.values())
    culprit = (
        None
        if agrees
        else _first_to_differ(subject.source, (subject.options, reference.options), feeds, tolerance).place
    )
    if as_json:
        show_json({"agrees": agrees, "tolerance": tolerance, "differences": differences, "first_node": culprit})
    else:
        show_table(("Output", "Difference"), differences.items())
        click.echo(safe(f"The first to differ is {culprit}.") if culprit else f"All agree within {tolerance:g}.")
    if not agrees:
        raise click.exceptions.Exit(1)


def _differences(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> dict[str, float]:
    return {name: _difference(actual[name], expected[name]) for name in expected}


def _difference(actual: Array, expected: Array) -> float:
    """Infinite where the shapes, the integers, or the places of NaN and the infinities are unlike."""
    if actual.shape != expected.shape:
        return np.inf
    if expected.dtype not in dtypes.FLOATS:
        return 0.0 if np.array_equal(actual, expected) else np.inf
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return np.inf
    return float(np.abs(ours[finite] - theirs[finite]).max(initial=0) / np.abs(theirs[finite]).max(initial=1))


def _first_to_differ(source: Source, sides: tuple[Options, Options], feeds: Feeds, tolerance: float) -> Node:
    """Bisects over beginnings of the graph.

    To watch every value in one run would undo the fusions that are under suspicion. A cut undoes only the one that it
    goes through.
    """
    compiler = Compiler(Setup(sides[1]))
    context = ImportContext(compiler.options, compiler.folder, compiler.setup.registry.operators)
    graph, signature = source.build(context)
    if overridden := frozenset(feeds.keys() - signature.inputs.keys()):
        graph, _ = source.build(replace(context, overridden=overridden))

    def differs(last: int) -> bool:
        with working(f"Comparing the first {last + 1} of {len(graph.nodes)} nodes"):
            results = []
            for options in sides:
                with Model(_Beginning(source, last + 1), options) as beginning:
                    results.append(beginning.run(feeds))
            return any(difference > tolerance for difference in _differences(*results).values())

    return graph.nodes[bisect_left(range(len(graph.nodes) - 1), True, key=differs)]


@dataclass(frozen=True)
class _Beginning:
    """A model's first nodes. Its outputs are whatever the rest would have read of them."""

    source: Source
    count: int

    def build(self, context: ImportContext, /) -> tuple[Graph, Signature]:
        graph, signature = self.source.build(context)
        kept, rest = graph.nodes[: self.count], graph.nodes[self.count :]
        needed = {*graph.outputs, *(value for node in rest for value in node.inputs)}
        outputs = tuple(value for node in kept for value in node.outputs if value in needed)
        unbound = {symbol for node in rest for symbol in node.defines}
        checks = tuple(check for check in graph.checks if not check.symbols & unbound)
        types = {str(index): TensorType.of(value.known_type) for index, value in enumerate(outputs)}
        return replace(graph, nodes=kept, outputs=outputs, checks=checks), replace(signature, outputs=types)
