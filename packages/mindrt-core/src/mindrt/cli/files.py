"""Read and write tensors as .npy, .npz and JSON. No pickle is ever loaded."""

import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from tokenize import TokenError

import numpy as np

from mindrt.device.foreign import as_array
from mindrt.errors import InputError
from mindrt.ir import Array, DType, dtypes


def read_file(path: Path) -> object:
    """One tensor, as an array or nested lists, or a dict of them by name."""
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"cannot read {str(path)!r}: inputs come from {', '.join(_READERS)} files.")
    try:
        if not path.stat().st_size:
            raise ValueError("the file is empty.")
        return reader(path)
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}.") from error
    except (ValueError, EOFError, RuntimeError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "allow_pickle" in str(error)  # NumPy's own message advises loading it
        reason = "it holds Python objects, and mindrt loads no pickles. Save arrays of numbers." if pickled else error
        raise InputError(f"cannot read {str(path)!r} as {path.suffix}: {reason}") from error


def parse_json(text: str | bytes) -> object:
    return json.loads(text, object_pairs_hook=_without_repeats)


def from_json(data: object, dtype: DType | None) -> Array:
    """Nested lists as an array. JSON has one kind of number, so 3.0 serves as an integer."""
    cells = np.array(data, object)
    flat, integers = cells.reshape(-1), dtype in dtypes.BITS
    for index, cell in enumerate(flat):
        if isinstance(cell, list):
            raise InputError("its lists are of unequal lengths or depths. Pad them to one shape.")
        if integers and isinstance(cell, float) and cell.is_integer():
            flat[index] = int(cell)
        elif not isinstance(cell, int if integers else (int, float)):
            place = list(map(int, np.unravel_index(index, cells.shape)))
            raise InputError(f"{json.dumps(cell)[:40]} at {place} is not a {'whole ' if integers else ''}number.")
    return as_array(cells.tolist(), dtype)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{name!r} appears twice.")
        found[name] = value
    return found


def _read_npy(path: Path) -> Array:
    with path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_npz(path: Path) -> dict[str, Array]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return dict(archive)


_READERS: Mapping[str, Callable[[Path], object]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".json": lambda path: parse_json(path.read_bytes()),
}


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """`np.savez` would take an array named "file" for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, widened(array), allow_pickle=False)


def widened(array: Array) -> Array:
    """bfloat16, which NumPy's files lack, as float32."""
    return array.astype(np.float32) if array.dtype == dtypes.BFLOAT16 else array
