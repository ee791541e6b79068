"""Install mindrt's packages with each dependency at the lowest version that they allow.

python tools/install_lowest.py 'mindrt-core[hub]' mindrt-cpu
"""

import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

PACKAGES = Path(__file__).parents[1] / "packages"


def arguments_for(package: Requirement) -> Iterator[str]:
    project = tomllib.loads((PACKAGES / package.name / "pyproject.toml").read_text())["project"]
    extras = [line for extra in package.extras for line in project["optional-dependencies"][extra]]
    yield f"--editable={PACKAGES / package.name}"
    for dependency in map(Requirement, [*project["dependencies"], *extras]):
        marker = f"; {dependency.marker}" if dependency.marker else ""
        for bound in dependency.specifier:
            if bound.operator == ">=":
                yield f"{dependency.name}=={bound.version}{marker}"


if __name__ == "__main__":
    arguments = [argument for name in sys.argv[1:] for argument in arguments_for(Requirement(name))]
    sys.exit(subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]))
