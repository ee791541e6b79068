"""Random chains of nodes, of the kinds that exporters write, against onnxruntime at several input shapes.

Elements are small whole numbers throughout, so that no rounding can tip a comparison.
"""

import pytest

import mindrt
from tests.fuzz.programs import RUNS, to_onnx
from tests.fuzz.trials import feeds_of, generate
from tests.onnx.making import assert_same, peer


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 120))])
def test_a_random_program(seed):
    pytest.importorskip("onnxruntime")
    program = generate(seed, plain=True)
    source = to_onnx(program.steps, [output.name for output in program.outputs])
    loaded = mindrt.load(source)
    compiles = loaded.stats().compiles
    for run in range(RUNS):
        feeds = feeds_of(program.steps, run)
        assert_same(loaded.run(feeds).values(), peer(source, feeds), tolerance=0)
    assert loaded.stats().compiles == compiles
