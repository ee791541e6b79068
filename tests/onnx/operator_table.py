"""Writes docs/operators.md from the registry: `python -m tests.onnx.operator_table`."""

from itertools import groupby
from operator import itemgetter
from pathlib import Path

from onnx import defs

from mindrt.frontends.onnx.library import built_in
from mindrt.frontends.onnx.limits import NEWEST_OPSET
from mindrt.frontends.onnx.registry import BUILT_IN, DEFAULT, Converter

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
OPSETS = range(7, NEWEST_OPSET + 1)

TEMPLATE = """\
# ONNX operators

This page is generated from the registry by `python -m tests.onnx.operator_table`. Every operator here runs on every
device, except that the host runs those on strings, maps and images. [ONNX models](onnx.md) gives the element types and
the limits, and shows how to add an operator.

## The default domain, opsets {first} to {last}

An operator is built by a converter, or from the function body that its ONNX schema holds.

| Operator | Opsets | Built from |
|---|---|---|
{rows}

Not supported: {missing}.

onnxruntime's additions to this domain: {additions}.
{domains}"""


def _ranges(opsets):
    starts = [opset for opset in opsets if opset - 1 not in opsets]
    ends = [opset for opset in opsets if opset + 1 not in opsets]
    return ", ".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))


def definitions(name):
    """What builds the operator under each opset that has it, or None."""
    current = [opset for opset in OPSETS if defs.has(name, opset) and not defs.get_schema(name, opset).deprecated]
    return {opset: built_in(DEFAULT, name, opset) for opset in current}


def names():
    schemas = defs.get_all_schemas_with_history()
    return sorted({schema.name for schema in schemas if not schema.domain and schema.since_version <= NEWEST_OPSET})


def page():
    rows, missing = [], []
    for name in names():
        found = {opset: definition for opset, definition in definitions(name).items() if definition}
        ways = sorted({"converter" if isinstance(each, Converter) else "function body" for each in found.values()})
        if found:
            rows.append(f"| {name} | {_ranges(found)} | {', '.join(ways)} |")
        else:
            missing.append(name)
    others = groupby(sorted(pair for pair in BUILT_IN.operators if pair[0] != DEFAULT), itemgetter(0))
    domains = "".join(f"\n## {domain}\n\n" + ",\n".join(name for _, name in pairs) + ".\n" for domain, pairs in others)
    parts = {"rows": "\n".join(rows), "missing": ", ".join(missing), "domains": domains}
    parts["additions"] = ", ".join(sorted({name for domain, name in BUILT_IN.operators if not domain} - {*names()}))
    return TEMPLATE.format(first=OPSETS[0], last=OPSETS[-1], **parts)


if __name__ == "__main__":
    PAGE.write_text(page())
