"""Ray Data and Ray Serve, on a real local Ray.

At start Ray asks cloud metadata addresses, and Serve listens on every interface. So each scenario runs in a network
namespace that has only the loopback, and in a process namespace, which no process of Ray's outlives.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks import zoo

ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"),
]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["data", "serve"])
def test_on_a_local_ray(scenario, pytestconfig):
    if not find_spec("ray"):
        pytest.skip("needs the extra 'ray'")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("no network namespace can be made here")
    files = [zoo.path("minilm"), zoo.on_hub(zoo.MINILM, "tokenizer.json")()]
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders make paths too long for Ray's sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # with this Ray skips the metadata requests
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": str(pytestconfig.rootpath),
        }
        command = [*ISOLATED, sys.executable, "-m", "tests.compat.ray_scenarios", scenario, *files]
        subprocess.run(command, env=os.environ | settings, check=True, timeout=400)
