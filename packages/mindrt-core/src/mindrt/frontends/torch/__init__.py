"""The PyTorch front end: graphs of ATen operators become the IR. Importing this package does not import Torch."""

import io
import os
import sys
import zipfile

from mindrt.errors import ModelError
from mindrt.frontends.torch.version import require_recent_torch
from mindrt.hooks.records import Source
from mindrt.options import Options


def open_source(source: object, options: Options) -> Source | None:
    """Open an `ExportedProgram`, or the path or bytes of a `.pt2` file. Anything else gives None."""
    if isinstance(source, bytes | bytearray | memoryview):
        if not _is_archive(source):
            return None
    elif isinstance(source, str | os.PathLike):
        if not os.fsdecode(source).lower().endswith(".pt2"):
            return None
    # Whoever holds an ExportedProgram has imported its module.
    elif (export := sys.modules.get("torch.export")) and isinstance(source, export.ExportedProgram):
        require_recent_torch()
        from mindrt.frontends.torch.exported import ExportedSource

        return ExportedSource(source)
    else:
        return None

    if not options.trusted:
        raise ModelError(
            "a .pt2 file can hold pickles, and reading a pickle can run any code. "
            "Pass trusted=True if you trust whoever made this file."
        )
    try:
        require_recent_torch()
        from mindrt.frontends.torch.exported import read_archive
    except ImportError as error:
        raise ModelError(f"reading a .pt2 file needs torch, which cannot be imported: {error}.") from error
    return read_archive(os.fsdecode(source) if isinstance(source, str | os.PathLike) else bytes(source))


def _is_archive(data: bytes | bytearray | memoryview) -> bool:
    """Whether `data` is a zip file, as a `.pt2` file is. An ONNX file may hold one, but cannot start with one."""
    return data[:2] == b"PK" and zipfile.is_zipfile(io.BytesIO(data))
