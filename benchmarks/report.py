"""Show results as Markdown, keep them as JSON, and write them into docs/performance.md."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks import latency
from benchmarks.chart import bars
from benchmarks.section import Cell, Table

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results.json"
PAGE = ROOT / "docs" / "performance.md"
CHART = ROOT / "docs" / "performance.svg"


@dataclass(frozen=True)
class Measured:
    """One run of one section."""

    machine: str
    tables: list[Table]


Results = dict[str, Measured]


def read(file: Path) -> Results:
    return {
        section: Measured(record["machine"], [Table(**table) for table in record["tables"]])
        for section, record in json.loads(file.read_text()).items()
    }


def write(results: Results, file: Path) -> None:
    file.write_text(json.dumps({section: asdict(record) for section, record in results.items()}, indent=1) + "\n")


def text_of(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.1e}" if 0 < cell < 1e-3 else f"{cell:#.3g}"
    return "" if cell is None else str(cell)


def markdown(table: Table) -> str:
    """Padded, so that it also reads in a terminal."""
    lines = [list(table.columns), *([text_of(cell) for cell in row] for row in table.rows)]
    widths = [max(2, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    grid = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
    faults = (f"**Wrong:** {fault}" for fault in table.faults)
    return "\n\n".join(filter(None, (f"### {table.title}", grid, table.note, *faults))) + "\n"


def page(text: str, results: Results) -> str:
    """The page's text, with these results between its markers."""
    parts = [f"![Each workload's speed, as a ratio to each peer]({CHART.name})\n"] if "latency" in results else []
    for section, record in results.items():
        parts += [*map(markdown, record.tables), f"From `python -m benchmarks {section}` on: {record.machine}.\n"]
    return re.sub(r"(?s)(?<=<!-- results -->\n).*(?=<!-- /results -->)", lambda _: "\n" + "\n".join([*parts, ""]), text)


def chart(results: Results) -> str:
    table = next(table for table in results["latency"].tables if table.title == latency.TITLE)
    series = {name: index for index, name in enumerate(table.columns) if name.startswith("Ratio")}
    return bars({row[0]: [row[index] for index in series.values()] for row in table.rows}, list(series))


def publish(results: Results) -> None:
    write(results, RESULTS)
    PAGE.write_text(page(PAGE.read_text(), results))
    if "latency" in results:
        CHART.write_text(chart(results))
