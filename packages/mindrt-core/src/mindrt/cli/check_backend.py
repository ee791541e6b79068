"""`mindrt check-backend`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.progress import track

from mindrt.cli.terminal import Examples, json_option, safe, show_json, show_table

if TYPE_CHECKING:
    from mindrt.testing import Report


@click.command(
    "check-backend",
    cls=Examples,
    epilog="""
    mindrt check-backend cpu
    mindrt check-backend mine --operator matmul --dtype float32
    """,
)
@click.argument("name")
@click.option(
    "--operator",
    "operators",
    metavar="NAME",
    multiple=True,
    help="Check only this operator, or `fused` groups. Repeatable.",
)
@click.option("--dtype", "dtypes", metavar="NAME", multiple=True, help="Check only this dtype. Repeatable.")
@json_option
def check_backend(name: str, operators: tuple[str, ...], dtypes: tuple[str, ...], as_json: bool) -> None:
    """Check the kernels of the device NAME against references, and against the rules that kernels must keep.

    Each operator or fused group, in each dtype, is passed, declined or wrong. Declining is no failure: the exit status
    is 1 only if something is wrong.
    """
    from mindrt.testing.kit import Kit

    console = Console(stderr=True)
    progress = partial(track, description="Checking", console=console, transient=True, disable=not console.is_terminal)
    report = Kit({"device": name}, operators, dtypes).report(progress)
    if as_json:
        show_json({**asdict(report), "ok": report.ok})
    else:
        show_table(("Operator", "Passed", "Declined", "Wrong"), _operator_rows(report))
        show_table(("Rule", "Verdict"), ((it.name, it.verdict) for it in report.findings if it.dtype is None))
        click.echo(safe(str(report)))
    if not report.ok:
        raise SystemExit(1)


def _operator_rows(report: "Report") -> Iterator[list[str]]:
    from mindrt.testing import Verdict

    found = defaultdict[str, dict[str, Verdict]](dict)
    for finding in report.findings:
        if finding.dtype:
            found[finding.name][finding.dtype] = finding.verdict
    for name, verdicts in found.items():
        columns = ([dtype for dtype, own in verdicts.items() if own is verdict] for verdict in Verdict)
        yield [name, *("all" if len(dtypes) == len(verdicts) > 1 else " ".join(dtypes) for dtypes in columns)]
