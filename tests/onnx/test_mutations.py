"""A damaged model runs or raises a MindrtError: it neither crashes nor hangs."""

import subprocess
import sys

import pytest

SLOW = [pytest.param(first, first + 1200, marks=pytest.mark.slow) for first in range(200, 5000, 1200)]


@pytest.mark.parametrize(("first", "last"), [(0, 200), *SLOW])
def test_mutations(first, last, pytestconfig):
    command = [sys.executable, "-m", "tests.onnx.mutations", str(first), str(last)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert result.returncode == 0, result.stdout + result.stderr[-4000:]
