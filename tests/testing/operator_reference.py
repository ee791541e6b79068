"""Writes docs/backend-operators.md from the operators' docstrings: `python -m tests.testing.operator_reference`."""

import inspect
import textwrap
from itertools import groupby
from pathlib import Path

from mindrt.backend import Fusion, Operator
from mindrt.backend import operators as op
from mindrt.operators.rules import name_dtypes
from mindrt.testing.cases import Draw
from mindrt.testing.kit import DTYPES
from mindrt.testing.table import CASES
from mindrt.testing.trials import graph_of

PAGE = Path(__file__).parents[2] / "docs" / "backend-operators.md"
OPERATORS = [each for _, each in inspect.getmembers(op) if isinstance(each, Operator)]

INTRODUCTION = """\
# Operators, for backend authors

These are the operators of `mindrt.backend.operators`, to which every ONNX and PyTorch model is reduced. This page is
generated from their docstrings by `python -m tests.testing.operator_reference`, and `help(op.take)` shows the same
text. [Writing a backend](backends.md) says how to give them kernels.

- Before the star are a node's inputs, and after it its attributes. A kernel is always given every attribute, with sizes
  as numbers. An optional input that is absent is left out.
- Core has checked the dtypes, shapes and attributes before a kernel runs. Only indices are for the kernel to check.
- Axes count from the front, and are never negative. Any size may be 0, and a tensor may have no axes.
- Floats are float16, bfloat16, float32 and float64, and follow IEEE 754. Integers have 8 to 64 bits, signed or not.
- A *composite* needs no kernel: where a device has none, core builds it from other operators.
- Strings, boxes and numbers of 8 bits or fewer other than bytes stay on the host, unless a device's `stores` claims
  them. So a backend needs no kernel for the operators on those.
"""

SECTIONS = {
    Fusion.ELEMENTWISE: "Element by element",
    Fusion.VIEW: "Views",
    Fusion.GENERATOR: "Generators",
    Fusion.GATHER: "Gathers",
    Fusion.REDUCTION: "Reductions and normalisations",
    Fusion.ANCHOR: "Products and windows",
    Fusion.OPAQUE: "Other kernels",
    Fusion.STRUCTURAL: "Run by core, with no kernel",
}


def example(case):
    """The types of one of the kit's nodes."""
    dtype = next(dtype for dtype in DTYPES if dtype in case.dtypes)
    samples = [sample for sample in case.samples(Draw(dtype)) if not sample.error]
    graph = graph_of(case, next((sample for sample in samples if sample.size > 3), samples[0]).fixed())
    (node,) = (node for node in graph.nodes if node.operator is case.operator)
    operands = [*(value.type for value in node.inputs), *(f"{name}={it}" for name, it in node.attributes.items())]
    return f"{case.name}({', '.join(map(str, operands))}) -> {', '.join(str(value.type) for value in node.outputs)}"


def entry(operator):
    usage, *paragraphs = operator.__doc__.split("\n\n")
    lines, remarks = [usage], []
    if operator.decomposition:
        remarks.append("A composite." if operator is not op.pad else 'A composite, except in the mode "constant".')
    for case in CASES:
        if case.operator is operator:
            lines.append(example(case))
            remarks.append(f"The kit tries {name_dtypes(case.dtypes)}.")
    if remarks:
        paragraphs.append(" ".join(remarks))
    text = [textwrap.fill(" ".join(each.split()), 120, break_on_hyphens=False) for each in paragraphs]
    return "\n\n".join([f"### {operator.name}", "\n".join(["```text", *lines, "```"]), *text]) + "\n"


def page():
    parts = [INTRODUCTION]
    for kind, group in groupby(sorted(OPERATORS, key=lambda it: list(SECTIONS).index(it.fusion)), lambda it: it.fusion):
        operators = list(group)
        parts.append(f"## {SECTIONS[kind]}\n\n" + "".join(f"[{it.name}](#{it.name})\n" for it in operators))
        parts.extend(map(entry, operators))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
