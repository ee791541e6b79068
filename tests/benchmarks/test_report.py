"""The harness gives every engine the same requests, and the docs show the figures that were saved."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np

from benchmarks import chart, latency, report, zoo
from benchmarks.section import Table
from benchmarks.workloads import WORKLOADS, Turn, play


def test_the_page_and_the_chart_are_those_of_the_saved_results():
    results, text = report.read(report.RESULTS), report.PAGE.read_text()
    assert report.page(text, results) == text
    assert "latency" not in results or report.chart(results) == report.CHART.read_text()


def test_results_become_a_table_and_a_chart(tmp_path):
    table = Table(latency.TITLE, ["Workload", "Ratio to peer", "Error"], [["a<b", 0.5, 1e-6], ["c", 2.0, None]])
    report.write({"latency": report.Measured("a machine", [table])}, tmp_path / "results.json")
    results = report.read(tmp_path / "results.json")
    text = report.page("<!-- results -->\nstale\n<!-- /results -->", results)
    assert "| a<b      | 0.500         | 1.0e-06 |" in text and "stale" not in text
    *_, short, long = ElementTree.fromstring(report.chart(results)).findall("{*}rect")
    assert float(long.get("width")) == 4 * float(short.get("width"))


def test_requests_are_fresh_and_follow_the_seed():
    def requests(seed):
        seen = []
        play(workload, lambda feeds: seen.append(tuple(feeds["input_ids"][0])) or [np.zeros(1)], seed)
        return seen

    workload = replace(WORKLOADS["minilm-stream"], requests=6)
    assert requests(1) == requests(1) != requests(2)
    assert len(set(map(len, requests(1)))) > 1


def test_a_row_has_ratios_the_floor_and_wrong_answers():
    def turns(milliseconds, answer):
        return [Turn([milliseconds / 1e3], [1e9], np.array([answer]))]

    table = Table("", [])
    latency.add_row(
        table, "minilm-1x16", {"mindrt": turns(4, 0.5), "peer": turns(6, 0.0)}, ["peer"], peak=1e12, bandwidth=1e12
    )
    assert table.rows == [["minilm-1x16", 4, 6, 1.5, 1.2, "25%", 0.5]]
    assert table.faults == ["minilm-1x16 differs from its peer by 0.5."]


def test_nan_and_another_shape_are_never_close():
    assert zoo.error(np.array([np.nan]), np.zeros(1)) == zoo.error(np.zeros(1), np.zeros(2)) == np.inf


def test_the_chart_leaves_out_a_peer_that_did_not_run():
    drawn = chart.bars({"both": [1.5, 20.0], "one": [2.5, None]}, ["first", "second"])
    assert re.findall(r">(\d+\.\d\d)<", drawn) == ["1.50", "20.00", "2.50"]
