"""mindrt's benchmarks, and the real models that they and the tests use. `python -m benchmarks --help` lists them."""

import os

# The peers report their use over the network unless these are set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
