"""optimum and sentence-transformers give the same answers under `mindrt exec`, in a Python that has no onnxruntime."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from tests.compat.hugging_face import PROGRAMS
from tests.compat.without_onnxruntime import make_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(find_spec, ("optimum", "sentence_transformers", "onnxruntime"))),
        reason="needs optimum-onnx, sentence-transformers and onnxruntime",
    ),
]


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    return make_python(tmp_path_factory.mktemp("python"))


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_gives_the_same_answers(program, bare_python, pytestconfig):
    def answers(*python):
        command = [*python, "-m", "tests.compat.hugging_face", program]
        return json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath).splitlines()[-1])

    peer, expected_decisions, expected_numbers = answers(sys.executable)
    module, decisions, numbers = answers(sys.executable, "-m", "mindrt.cli", "exec", "--", bare_python)
    assert (module, peer) == ("mindrt.compat.onnxruntime", "onnxruntime")
    assert decisions == expected_decisions
    np.testing.assert_allclose(numbers, expected_numbers, rtol=0, atol=1e-4 * np.abs(expected_numbers).max())
