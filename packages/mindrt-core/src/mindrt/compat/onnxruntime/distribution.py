"""Package metadata for an onnxruntime that is not installed: libraries ask for its version before they import it."""

import os
from collections.abc import Iterator
from importlib.metadata import Distribution, DistributionFinder, MetadataPathFinder
from pathlib import Path

from mindrt.compat.onnxruntime.functions import VERSION, get_build_info

_NAME = "onnxruntime"


class _StandIn(Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\nSummary: {get_build_info()}\n"
        return {"METADATA": metadata, "top_level.txt": f"{_NAME}\n"}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent.parent / path


def find_distributions(context: DistributionFinder.Context) -> Iterator[Distribution]:
    is_asked_for = (context.name or _NAME).lower() == _NAME and "path" not in vars(context)
    if is_asked_for and not any(MetadataPathFinder.find_distributions(DistributionFinder.Context(name=_NAME))):
        yield _StandIn()
