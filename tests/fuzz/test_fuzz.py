"""A fixed set of the fuzzer's seeds, and proof that it tells a wrong result from a rounded one."""

import numpy as np
import pytest

from mindrt import operators as op
from mindrt.frontends.onnx.converters import arithmetic
from tests.fuzz import trials
from tests.fuzz.programs import RUNS, Program
from tests.fuzz.rounding import unexplained

SEEDS = 240
SEEDS_IN_A_TEST = 20


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_IN_A_TEST))
def test_random_graphs(first):
    reports = list(filter(None, map(trials.check, range(first, first + SEEDS_IN_A_TEST))))
    assert not reports, "\n\n".join(reports)


def fed(program, *numbers):
    return program.given([np.float32(numbers)] * RUNS)


def wrong_places(program, output, *result):
    return np.flatnonzero(unexplained(program.steps, output, 0, np.float32(result))).tolist()


def test_each_element_has_the_tolerance_that_its_conditioning_needs():
    program = Program(0)
    difference = program.node("Sub", program.node("Exp", fed(program, 0, 0, 0)), fed(program, 0.99999, 0, np.inf))
    near, far, endless = difference.arrays[0]
    assert wrong_places(program, difference, near * 1.01, far * 1.0000002, endless) == []
    assert wrong_places(program, difference, near * 2, far * 1.00001, np.nan) == [0, 1, 2]


def test_only_a_result_at_a_step_may_tip():
    program = Program(0)
    whole = program.node("Floor", program.node("Sqrt", fed(program, 4, 5)))
    assert wrong_places(program, whole, 1, 1) == [1]


def test_exact_nodes_have_no_tolerance():
    program = Program(0)
    negated = program.node("Neg", program.node("Relu", fed(program, 1, 2)))
    assert wrong_places(program, negated, -1, np.nextafter(np.float32(-2), 0)) == [1]


def test_a_fault_is_reduced_to_the_nodes_that_it_needs(monkeypatch):
    def wrongly_fused(a, b):
        return op.add(a, b) if a.producer and a.producer.operator is op.tanh else None

    monkeypatch.setattr(arithmetic, "_log_softmax", wrongly_fused)
    program = Program(0)
    x = fed(program, 1, 2)
    output = program.node("Abs", program.node("Sub", program.node("Tanh", program.node("Neg", x)), x))
    monkeypatch.setattr(trials, "generate", lambda seed: program)
    program.outputs = [output]
    report = trials.check(7)
    assert report.startswith("seed 7, native, fused:")
    assert [kind for kind in ("Neg", "Tanh", "Sub", "Abs") if f"= {kind} " in report] == ["Tanh", "Sub"]
