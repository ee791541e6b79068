"""Draw speed ratios as an SVG bar chart."""

import math
from collections.abc import Mapping, Sequence
from html import escape

COLOURS = ("#0072b2", "#e69f00", "#009e73")  # told apart with any common colour blindness
LEFT, TOP, PLOT, BAR, GAP = 150, 56, 540, 13, 10
LONGEST = 6
"""A greater ratio is drawn as this, so that those near 1 can still be told apart."""


def bars(ratios: Mapping[str, Sequence[float | None]], series: Sequence[str]) -> str:
    """A group of bars for each name, with a line at 1. None is a peer that did not run."""
    highest = min(LONGEST, math.ceil(max(1, *(value or 0 for row in ratios.values() for value in row))))
    scale = PLOT / highest
    group = BAR * len(series) + GAP
    bottom = TOP + group * len(ratios)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        label(LEFT, 20, "The peer's time over mindrt's. Past the dark line, mindrt is faster."),
    ]
    for index, name in enumerate(series):
        parts += [box(LEFT + 170 * index, 31, BAR, COLOURS[index]), label(LEFT + 170 * index + 18, 41, name)]
    for row, (name, values) in enumerate(ratios.items()):
        top = TOP + group * row + GAP / 2
        parts.append(label(LEFT - 8, top + BAR * len(series) / 2 + 4, name, "end"))
        for index, value in enumerate(values):
            if value is not None:
                width = min(value, highest) * scale
                parts.append(box(LEFT, top + BAR * index, width, COLOURS[index]))
                parts.append(label(LEFT + width + 4, top + BAR * index + 10, f"{value:.2f}"))
    parts.append(f'<path d="M{LEFT + scale:.1f} {TOP}V{bottom}" stroke="black"/>')
    parts += [label(LEFT + tick * scale, bottom + 16, str(tick), "middle") for tick in range(highest + 1)]
    size = f'width="{LEFT + PLOT + 50}" height="{bottom + 26}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *parts, "</svg>\n"])


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{BAR - 1}" fill="{colour}"/>'


def label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
