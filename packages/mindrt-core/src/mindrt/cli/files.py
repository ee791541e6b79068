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
from mindrt.ir.signature import ContainerType, TensorType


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
        reason = (
            "it holds Python objects, and mindrt loads no pickles. Save numbers, or `np.str_`." if pickled else error
        )
        raise InputError(f"cannot read {str(path)!r} as {path.suffix}: {reason}") from error


def parse_json(text: str | bytes) -> object:
    return json.loads(text, object_pairs_hook=_without_repeats)


def feed_from(data: object, type: TensorType) -> object:
    """What a file or the command line holds, as a feed of this type."""
    if not isinstance(type, ContainerType):
        return as_array(data, among=dtypes.STORABLE) if isinstance(data, np.ndarray) else from_json(data, type.dtype)
    if type.kind == "optional":
        return None if data is None else feed_from(data, type.content)
    if type.kind == "sequence" and isinstance(data, list):
        return [feed_from(element, type.content) for element in data]
    if type.kind == "map" and isinstance(data, dict):
        return {_key_from(key, type.key): feed_from(value, type.content) for key, value in data.items()}
    raise InputError(f"the model takes {type}, as a JSON {'array' if type.kind == 'sequence' else 'object'}.")


def _key_from(text: str, dtype: DType | None) -> object:
    """JSON's keys are all strings."""
    try:
        return text if dtype == dtypes.STRING else int(text)
    except ValueError:
        raise InputError(f"the key {text[:40]!r} is not a whole number.") from None


def from_json(data: object, dtype: DType | None) -> Array:
    """Nested lists as an array. JSON has one kind of number, so 3.0 serves as an integer."""
    cells = np.array(data, object)
    flat, integers = cells.reshape(-1), dtype in dtypes.BITS | dtypes.SMALL_INTEGERS
    wanted = "string" if dtype is dtypes.STRING else "whole number" if integers else "number"
    kinds = (str,) if dtype is dtypes.STRING else (int,) if integers else (int, float)
    for index, cell in enumerate(flat):
        if isinstance(cell, list):
            raise InputError("its lists are of unequal lengths or depths. Pad them to one shape.")
        if integers and isinstance(cell, float) and cell.is_integer():
            flat[index] = int(cell)
        elif not isinstance(cell, kinds):
            place = list(map(int, np.unravel_index(index, cells.shape)))
            raise InputError(f"{json.dumps(cell)[:40]} at {place} is not a {wanted}.")
    return as_array(cells.tolist(), dtype, dtypes.STORABLE)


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
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"the output {name!r} is no tensor, so no .npz can hold it. Use --json, or --only.")
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, widened(array), allow_pickle=False)


def widened(array: Array) -> Array:
    """In a dtype that NumPy's files have without a pickle."""
    if array.dtype == dtypes.STRING:
        return array.astype(np.str_)
    if array.dtype in dtypes.SMALL_INTEGERS:
        return array.astype(np.int8)
    return array.astype(np.float32) if array.dtype in dtypes.SMALL_FLOATS | {dtypes.BFLOAT16} else array


def to_json(result: object) -> object:
    if isinstance(result, np.ndarray):
        return (result if result.dtype == dtypes.STRING else widened(result)).tolist()
    if isinstance(result, dict):
        return {key: to_json(value) for key, value in result.items()}
    return list(map(to_json, result)) if isinstance(result, list) else result
