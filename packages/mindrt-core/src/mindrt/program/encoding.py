"""Nested plain data as one flat table that JSON can hold, and the bytes of its arrays.

An entry of the table is a tag and its fields. A field is a JSON scalar, or `[n]` for the earlier entry `n`. Reading
calls only the makers that it is given, so a table cannot name code as a pickle can.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from mindrt.device.saving import SEGMENT_ALIGNMENT, Segment
from mindrt.errors import UnsupportedError
from mindrt.ir import Array, Expression, dtypes
from mindrt.ir.size_table import read_sizes, write_sizes

Form: TypeAlias = tuple[str, Iterable[object]]
"""A tag, and the fields from which that tag's maker builds the object again."""
Makers: TypeAlias = Mapping[str, Callable[..., object]]

_ARRAY_ALIGNMENT = 64
_SCALARS = (type(None), bool, int, float, str)


class Encoder:
    """An object that is met twice is written once."""

    def __init__(self, form_of: Callable[[object], Form | None]) -> None:
        """`form_of` is asked about all that is not a scalar."""
        self._form_of = form_of
        self._entries: list[list[object]] = []
        self._met: dict[int, tuple[object, list[int]]] = {}
        """By `id`, with the object, so that no other takes that `id`."""
        self._written: dict[str, list[int]] = {}
        self._sizes: dict[Expression, list[object]] = {}
        self._offsets: dict[tuple[int, int], int] = {}
        self.pieces: list[tuple[int, Array]] = []
        """The bytes that belong at each offset."""
        self.size = 0

    def table(self, root: object) -> dict[str, object]:
        self._field((root,))
        sizes, places = write_sizes(self._sizes)
        for size, entry in self._sizes.items():
            entry.append(places[size])
        return {"sizes": sizes, "entries": self._entries}

    def _field(self, part: object) -> object:
        if type(part) in _SCALARS:
            return part
        if id(part) not in self._met:
            self._met[id(part)] = part, self._add(part)
        return self._met[id(part)][1]

    def _add(self, part: object) -> list[int]:
        if isinstance(part, Expression):
            return self._append(self._sizes.setdefault(part, ["size"]))
        tag, fields = self._form_of(part) or self._plain_form(part)
        entry = [tag, *map(self._field, fields)]
        if tag in ("list", "dict") or (tag != "tuple" and type(part).__eq__ is object.__eq__):
            return self._append(entry)
        # Equal values that cannot change are one entry too. Text tells 1 from 1.0 and True, as `==` does not.
        text = repr(entry)
        return self._written.get(text) or self._written.setdefault(text, self._append(entry))

    def _append(self, entry: list[object]) -> list[int]:
        self._entries.append(entry)
        return [len(self._entries) - 1]

    def _plain_form(self, part: object) -> Form:
        match part:
            case Segment(contents):
                return "segment", (self._place(np.frombuffer(contents, np.uint8), SEGMENT_ALIGNMENT), len(contents))
            case np.ndarray() if part.dtype == dtypes.STRING:
                return "strings", (part.shape, *part.flat)
            case np.ndarray():
                return "array", self._array_fields(part)
            case np.generic():
                return "scalar", (part.dtype, part.tobytes())
            case np.dtype():
                return "dtype", (dtypes.name(part) if part is dtypes.BOX else part.name,)
            case bytes():
                return "bytes", (part.hex(),)
            case tuple():
                return "tuple", part
            case list():
                return "list", part
            case frozenset():
                return "frozenset", part
            case dict():
                return "dict", part.items()
        raise UnsupportedError(f"a {type(part).__name__} is no plain data.")

    def _array_fields(self, array: Array) -> tuple[object, ...]:
        """A transposed or broadcast array keeps its strides, since they decide the order of a kernel's sums."""
        distinct = array[(..., *(slice(None) if stride else slice(1) for stride in array.strides))]
        dense = distinct.transpose(sorted(range(array.ndim), key=lambda axis: -distinct.strides[axis]))
        if not dense.flags.c_contiguous:
            array = dense = array.copy()
        contents = dense.reshape(-1).view(np.uint8)
        return self._place(contents, _ARRAY_ALIGNMENT), array.dtype, array.shape, array.strides

    def _place(self, contents: Array, alignment: int) -> int:
        key = (contents.ctypes.data, contents.size)
        if key not in self._offsets:
            self._offsets[key] = self.size + -self.size % alignment
            self.pieces.append((self._offsets[key], contents))
            self.size = self._offsets[key] + contents.size
        return self._offsets[key]


def decode(table: Mapping[str, Sequence[Any]], makers: Makers, data: memoryview, file: BinaryIO, start: int) -> Any:
    """The root of a table whose bytes are `data`, which lie at `start` in `file`."""
    makers = {
        **makers,
        "size": read_sizes(table["sizes"]).__getitem__,
        "segment": lambda offset, size: Segment(data[offset : offset + size], file, start + offset),
        "array": lambda offset, dtype, shape, strides: np.ndarray(shape, dtype, data, offset, strides),
        "strings": lambda shape, *strings: np.array(strings, dtypes.STRING).reshape(shape),
        "scalar": lambda dtype, contents: np.frombuffer(contents, dtype)[0],
        "dtype": lambda name: dtypes.BOX if name == "box" else np.dtype(name),
        "bytes": bytes.fromhex,
        "tuple": lambda *parts: parts,
        "list": lambda *parts: list(parts),
        "frozenset": lambda *parts: frozenset(parts),
        "dict": lambda *pairs: dict(pairs),
    }
    made: list[Any] = []
    for tag, *fields in table["entries"]:
        made.append(makers[tag](*[made[field[0]] if type(field) is list else field for field in fields]))
    return made[-1][0]
