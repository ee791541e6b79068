"""Libraries that were written for onnxruntime give the same answers, unchanged, after `install()`."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest


def answers(client, runtime, root):
    printed = subprocess.check_output([sys.executable, "-m", "tests.compat.clients", client, runtime], cwd=root)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("client", ["magika", "silero_vad", "fastembed"])
def test_a_client_gives_the_same_answers(client, pytestconfig):
    if not (find_spec(client) and find_spec("onnxruntime")):
        pytest.skip(f"needs {client} and onnxruntime")
    module, decisions, numbers = answers(client, "mindrt", pytestconfig.rootpath)
    peer, expected_decisions, expected_numbers = answers(client, "onnxruntime", pytestconfig.rootpath)
    assert (module, peer) == ("mindrt.compat.onnxruntime", "onnxruntime")
    assert len(decisions) > 1
    assert decisions == expected_decisions
    np.testing.assert_allclose(numbers, expected_numbers, rtol=0, atol=1e-4)
