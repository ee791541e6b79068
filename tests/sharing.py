"""Shares the suite between two environments, so that each test runs in exactly one.

The first records the tests that it ran. The second, which has more installed, runs all the others: those that the first
skipped, and those that it could not even collect. So no test needs a mark that says where it belongs.
"""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--record-to", type=Path, metavar="FILE", help="list the tests that passed or failed in FILE")
    parser.addoption("--skip-recorded", type=Path, metavar="FILE", help="leave out those that FILE lists, if it exists")


def pytest_terminal_summary(terminalreporter, config):
    if record := config.getoption("record_to"):
        ran = [report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, ())]
        record.write_text("".join(f"{report.nodeid}\n" for report in ran), encoding="utf-8")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    record = config.getoption("skip_recorded")
    if record and record.exists():
        ran = set(record.read_text(encoding="utf-8").splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in ran])
        items[:] = [item for item in items if item.nodeid not in ran]
