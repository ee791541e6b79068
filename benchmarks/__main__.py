"""Run the benchmarks: `python -m benchmarks [section | workload | model ...]`."""

import argparse
import os
import sys
from importlib import import_module
from pathlib import Path

from benchmarks import gpu, machine, padding, report, zoo
from benchmarks.engines import ENGINES
from benchmarks.latency import EVERY_WORKLOAD
from benchmarks.section import Settings

SECTIONS = {
    "latency": True,
    "padding": True,
    "decoding": True,
    "footprint": True,
    "startup": True,
    "scaling": True,
    "overheads": True,
    "other_types": True,
    "trees": True,
    "serving": True,
    "torch_compile": True,
    "gpu": False,
}
"""The modules that `benchmarks.section` describes, and whether each runs without being named."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        epilog=f"Sections: {', '.join(SECTIONS)}. Workloads: {', '.join(EVERY_WORKLOAD)}. "
        f"Models: {', '.join(zoo.MODELS)}.",
    )
    parser.add_argument(
        "names", nargs="*", help="sections, and workloads or models to keep to; workloads alone: latency"
    )
    parser.add_argument("--quick", action="store_true", help="a few seconds a workload")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--peer", action="append", choices=ENGINES.keys() - {"mindrt"}, help="by default, each")
    parser.add_argument("--device", default=Settings.device, help="for the section gpu; torch-cpu is a dry run")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--save", action="store_true", help="replace these sections' figures in docs/performance.md")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names) - {
        *SECTIONS,
        *EVERY_WORKLOAD,
        *gpu.WORKLOADS,
        *padding.NAMES,
        *zoo.MODELS,
        "small-mlp",
    }:
        parser.error(f"there is no {', '.join(unknown)}. {parser.epilog}")
    in_part = arguments.quick or arguments.peer or arguments.device == "torch-cpu"
    if arguments.save and (in_part or set(arguments.names) - set(SECTIONS)):
        parser.error("--save takes whole sections, measured in full.")
    return arguments


def main() -> int:
    arguments = parse()
    names = [name for name in arguments.names if name not in SECTIONS]
    sections = [name for name in arguments.names if name in SECTIONS]
    if not sections:
        sections = ["latency"] if names else [name for name, by_default in SECTIONS.items() if by_default]
    settings = Settings(arguments.threads, arguments.quick, names, arguments.peer or Settings.peers, arguments.device)
    results: report.Results = {}
    for section in sections:
        record = results[section] = report.Measured(machine.describe(settings.threads), [])
        for table in import_module(f"benchmarks.{section}").measure(settings):
            print(report.markdown(table), flush=True)
            record.tables.append(table)
        # After each section, so that one that fails does not take the earlier figures with it.
        if arguments.json:
            report.write(results, arguments.json)
        if arguments.save:
            kept = report.read(report.RESULTS) | results
            report.publish({name: kept[name] for name in SECTIONS if name in kept})
    return any(table.faults for record in results.values() for table in record.tables)


if __name__ == "__main__":
    sys.exit(main())
