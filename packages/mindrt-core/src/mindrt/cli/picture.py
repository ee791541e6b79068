"""Draw a graph as SVG, or write it for Graphviz. Whatever a label holds, it is shown as text."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from mindrt.ir import printable

COLOURS = {"boundary": "#e4e4e4", "kernel": "#d6eaf8", "fallback": "#fde3b8"}
LEFT, WIDTH, HEIGHT, STEP = 170, 690, 38, 54
"""In pixels: the margin for arcs, a box's size, and the distance from one box to the next."""
CHARACTERS = 100
"""Of a line within a box."""


@dataclass(frozen=True)
class Box:
    title: str
    detail: str
    kind: str
    """One of `COLOURS`."""
    sources: tuple[int, ...]
    """The positions of the earlier boxes that it reads."""

    @property
    def lines(self) -> list[str]:
        whole = map(printable, (self.title, self.detail))
        return [line if len(line) <= CHARACTERS else line[: CHARACTERS - 3] + "..." for line in whole]


def svg(boxes: Sequence[Box]) -> str:
    """One column in the order of launch. A value that skips boxes goes round them in an arc."""
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 10}" height="{STEP * len(boxes) + 10}" '
        'font-family="monospace" font-size="11">',
        '<marker id="head" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="6" markerHeight="6" orient="auto">'
        '<path d="M0 0L6 3L0 6z" fill="#555"/></marker>',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for row, box in enumerate(boxes):
        top, (title, detail) = 10 + STEP * row, map(escape, box.lines)
        parts += [
            *(
                f'<path d="{_arrow(source, row)}" fill="none" stroke="#555" marker-end="url(#head)"/>'
                for source in box.sources
            ),
            f"<g><title>{escape(printable(f'{box.title}; {box.detail}'))}</title>",
            f'<rect x="{LEFT}" y="{top}" width="{WIDTH}" height="{HEIGHT}" rx="5" fill="{COLOURS[box.kind]}"/>',
            f'<text x="{LEFT + 8}" y="{top + 16}" font-weight="bold">{title}</text>',
            f'<text x="{LEFT + 8}" y="{top + 30}">{detail}</text></g>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def _arrow(source: int, row: int) -> str:
    start, end = 10 + STEP * source + HEIGHT, 10 + STEP * row
    if row == source + 1:
        return f"M{LEFT + 60} {start}V{end}"
    bend = LEFT - min(1.25 * LEFT, 20 + 25 * math.log2(row - source))  # longer arcs swing wider, so that few overlap
    return f"M{LEFT} {start - 8}C{bend:.0f} {start - 8} {bend:.0f} {end + 12} {LEFT} {end + 12}"


def dot(boxes: Sequence[Box]) -> str:
    lines = ["digraph {", '  node [shape=box, style="filled,rounded", fontname=monospace]']
    for row, box in enumerate(boxes):
        # Graphviz reads both backslashes and entities within a label.
        label = "\\n".join(escape(line).replace("\\", "\\\\") for line in box.lines)
        lines.append(f'  {row} [label="{label}", fillcolor="{COLOURS[box.kind]}"]')
        lines += [f"  {source} -> {row}" for source in box.sources]
    return "\n".join([*lines, "}\n"])


FORMATS: Mapping[str, Callable[[Sequence[Box]], str]] = {".svg": svg, ".dot": dot}
