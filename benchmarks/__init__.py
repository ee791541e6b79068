"""mindrt's benchmarks, and the real models that they and the tests use. `python -m benchmarks --help` lists them."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything imports onnxruntime
