"""One file of a folder of compiled programs.

    a mark | a checksum of all that follows | the lengths of the next two | header | table | ... | arrays and code

The header and the table are JSON. The arrays start on a page, and are mapped and never copied.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from mindrt.device.saving import SEGMENT_ALIGNMENT
from mindrt.program.digests import checksum, checksum_file
from mindrt.program.encoding import Encoder, Makers, decode

DRAFT_SUFFIX = ".draft"
_MARK = b"mindrt 1"
_CHECKED_FROM = len(_MARK) + 64
_LENGTHS = struct.Struct("<QQ")
_HEADER_START = _CHECKED_FROM + _LENGTHS.size
_SLACK_BYTES = 4096
"""After the last array, since a kernel may load a whole vector at the end of its weights."""


class Damaged(Exception):
    """The file is not what was written."""


class Header(NamedTuple):
    name: str
    """The file's own, which says what it was compiled from."""
    software: str
    """A digest of mindrt and the installed plugins."""
    external: Mapping[str, str]
    """The digest of each file of external data, by its location."""


def write_entry(path: Path, header: Header, encoder: Encoder, root: object) -> None:
    """The file appears whole or not at all, so writers may race or be killed."""
    texts = [json.dumps(part, separators=(",", ":")).encode() for part in (header, encoder.table(root))]
    start = _data_start(*map(len, texts))
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}{DRAFT_SUFFIX}")
    try:
        # `tempfile` would keep it from other users, whatever the umask.
        with draft.open("x+b") as file:
            file.write(_MARK.ljust(_CHECKED_FROM) + _LENGTHS.pack(*map(len, texts)) + b"".join(texts))
            for offset, contents in encoder.pieces:
                file.seek(start + offset)
                file.write(contents.data)
            file.truncate(start + encoder.size + _SLACK_BYTES)
            file.seek(len(_MARK))
            file.write(checksum_file(draft, _CHECKED_FROM).encode())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


class Entry:
    """An open file. Making one reads only its header, which cannot be trusted until `verify` has passed."""

    def __init__(self, path: Path) -> None:
        self._file: BinaryIO = path.open("rb")
        try:
            self._contents = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
            self._header_length, self._table_length = _LENGTHS.unpack_from(self._contents, _CHECKED_FROM)
            self.header = Header(*self._json(_HEADER_START, self._header_length))
            if self._contents[: len(_MARK)] != _MARK or self.header.name != path.name:
                raise ValueError("it is another file")
            if not isinstance(self.header.external, dict):
                raise ValueError("its header has another form")
        except (OSError, TypeError, ValueError, RecursionError, struct.error) as error:
            self._file.close()
            raise Damaged from error

    def verify(self) -> None:
        if checksum(self._contents[_CHECKED_FROM:]).encode() != self._contents[len(_MARK) : _CHECKED_FROM]:
            raise Damaged

    def read(self, makers: Makers) -> Any:
        """The root that was written. Its arrays keep the file mapped."""
        self.verify()
        table = self._json(_HEADER_START + self._header_length, self._table_length)
        start = _data_start(self._header_length, self._table_length)
        return decode(table, makers, self._contents[start:], self._file, start)

    def _json(self, start: int, length: int) -> Any:
        return json.loads(bytes(self._contents[start : start + length]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()


def _data_start(header_length: int, table_length: int) -> int:
    end = _HEADER_START + header_length + table_length
    return end + -end % SEGMENT_ALIGNMENT
