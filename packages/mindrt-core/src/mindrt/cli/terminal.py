"""What the commands print. Results go to standard output and progress to standard error; a model's names stay text."""

import inspect
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from mindrt.ir import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Examples(click.Command):
    """A command whose epilog is a list of examples, which are shown as they were typed."""

    def format_epilog(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for line in inspect.cleandoc(self.epilog or "").strip().splitlines():
                formatter.write(f"  {line}\n")


def safe(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def show_json(data: object) -> None:
    """JSON has no NaN and no infinity, so those become the strings "NaN", "Infinity" and "-Infinity"."""
    click.echo(json.dumps(json.loads(json.dumps(data), parse_constant=str)))


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Nothing is shown for no rows."""
    table = Table(*(Column(name, overflow="fold") for name in columns), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text(_text_of(cell)) for cell in row))
    if table.rows:
        console = Console()
        if not console.is_terminal:
            console.width = 10_000  # one line a row, for grep
        with console.capture() as capture:
            console.print(table)
        click.echo("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))


def _text_of(cell: object) -> str:
    return f"{cell:.4g}" if isinstance(cell, float) else "" if cell is None else printable(str(cell))


@contextmanager
def working(description: str, *, animated: bool = True) -> Iterator[None]:
    """A line on a terminal for as long as the work lasts. Animation takes a thread, which would disturb a timing."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    hidden = not console.is_terminal
    with Progress(*columns, console=console, transient=True, auto_refresh=animated, disable=hidden) as progress:
        progress.add_task(printable(description), total=None)
        yield
