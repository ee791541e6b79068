"""The oldest Torch that the front end reads. Older ones lack private names that it imports."""

import re

from mindrt.errors import UnsupportedError

OLDEST = (2, 9)


def require_recent_torch() -> None:
    """Call it before importing the rest of the front end."""
    import torch

    # Only the first two numbers count, so that a vendor's build of 2.9.0a0 passes.
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST:
        needed = ".".join(map(str, OLDEST))
        raise UnsupportedError(
            f"mindrt needs torch {needed} or later for PyTorch models, but this is torch {torch.__version__}. "
            f"Run `pip install 'torch>={needed}'`, or export the model to ONNX."
        )
