"""Writes the metadata of some of this repository's packages into a folder, without pip or a network.

With that folder and the packages' sources on PYTHONPATH, their entry points are found as if they were installed.
Usage: python tools/register.py FOLDER PACKAGE...
"""

import sys
import tomllib
from pathlib import Path


def register(folder: Path, package: str) -> None:
    settings = Path(__file__).parents[1] / "packages" / package / "pyproject.toml"
    project = tomllib.loads(settings.read_text(encoding="utf-8"))["project"]
    metadata = folder / f"{package.replace('-', '_')}-{project['version']}.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {project['version']}\n")
    lines = []
    for group, entries in project.get("entry-points", {}).items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        register(Path(sys.argv[1]), name)
