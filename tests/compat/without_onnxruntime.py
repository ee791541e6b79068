"""A Python that has all of this one's packages but onnxruntime."""

import os
import site
import sysconfig
import venv
from pathlib import Path


def make_python(folder):
    """Its executable. It is to be run without PYTHONPATH, or with one that does not have onnxruntime."""
    builder = venv.EnvBuilder(symlinks=os.name != "nt")
    builder.create(folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for own in filter(Path.is_dir, map(Path, site.getsitepackages())):
        for entry in own.iterdir():
            if not entry.name.startswith("onnxruntime") and not (packages / entry.name).exists():
                (packages / entry.name).symlink_to(entry)
    return builder.ensure_directories(folder).env_exe
