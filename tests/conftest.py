"""Settings for every test."""

import os

# onnxruntime reports over the network unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

try:
    from hypothesis import HealthCheck, settings
except ImportError:
    pass  # The smoke cells have only pytest.
else:
    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")
